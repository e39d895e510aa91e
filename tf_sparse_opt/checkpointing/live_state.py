"""The live state of a run: the variables of a model and its optimizer, and their description."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.cluster.workers import Workers
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.variables import require_built_model, variables_of
from tf_sparse_opt.optimizers import describing
from tf_sparse_opt.state import fitting, models, paths
from tf_sparse_opt.state.description import Description
from tf_sparse_opt.storage.shards import workers_of


def workers_of_model(model: keras.Model) -> Workers:
    """Returns the workers that train a model.

    The tables are asked first. A model that was put together outside the strategy's scope does not
    know the strategy, although its tables do.
    """
    of_tables = (workers_of(keras_private.tf_variable(v)) for v in model.variables)
    return next((w for w in of_tables if w.are_several), Workers.of(model.distribute_strategy))


class LiveState:
    """A live model and its optimizer, as a save or a warm start sees them.

    Each variable has a *place*, which is its position in this order: the model's weights and seeds,
    any other variables that the optimizer trains, and the optimizer's state.

    Args:
        model: A built model.
        optimizer: None stands for the model's compiled optimizer, if it has one.
        action: The name of the public function that was called, for error messages.
    """

    def __init__(self, model: keras.Model, optimizer: keras.Optimizer | None, action: str) -> None:
        require_built_model(model, action)
        if not tf.executing_eagerly():
            raise RuntimeError(f"`{action}` cannot be called inside `tf.function`.")
        self.model = model
        self.optimizer: Any = optimizer or getattr(model, "optimizer", None)
        self._weights, self.workers = variables_of(model), workers_of_model(model)

    def keras_variables(self) -> list[keras.Variable]:
        """Returns all variables of the run, in the order of their places."""
        state = [] if self.optimizer is None else [*self._outside(), *self.optimizer.variables]
        return list({id(variable): variable for variable in (*self._weights, *state)}.values())

    def variables(self) -> list[tf.Variable]:
        """Returns the TensorFlow variable within each of `keras_variables`."""
        return list(map(keras_private.tf_variable, self.keras_variables()))

    def build(self, variables: Iterable[keras.Variable] | None = None) -> None:
        """Builds the optimizer unless it is built, by default for all trainable variables."""
        if self.optimizer is not None and not self.optimizer.built:
            variables = self.model.trainable_variables if variables is None else variables
            with keras_private.creating_variables(keras_private.strategy(self.optimizer)):
                self.optimizer.build(list(variables))

    def describe(self, save_format: int | None = None) -> Description:
        """Describes the run as it is now. An optimizer that is not built has no slots yet.

        With `save_format`, the description has only what a save of that format records.
        """
        description = models.describe(self.model)
        if self.optimizer is not None:
            places = {id(variable): place for place, variable in enumerate(self.keras_variables())}
            description = replace(
                description,
                optimizers=describing.describe(self.optimizer, places),
                outside=tuple(models.entry_of(v, places[id(v)]) for v in self._outside()),
            )
        return paths.as_in_format_1(description, self.model) if save_format == 1 else description

    def saved(self, manifest: dict[str, Any]) -> Description:
        """Returns the description in a save, to compare with `describe(manifest["format"])`."""
        if manifest["format"] == 1:
            return paths.of_format_1(manifest["run"], self.model)
        return Description.from_json(manifest["run"])

    def targets(self, manifest: dict[str, Any]) -> dict[int, tf.Variable]:
        """Returns, by its place in a save, the live variable that each saved variable goes into."""
        places = fitting.places(self.saved(manifest), self.describe(manifest["format"]))
        variables = self.variables()
        return {old: variables[new] for old, new in sorted(places.items())}

    def misfit(self, manifest: dict[str, Any]) -> str:
        """Returns why a save cannot be restored, or an empty string if it can.

        If the model fits and the optimizer is not built, this builds the optimizer for the weights
        that the saved one trained. Only then can their slots be compared.
        """
        saved, own = self.saved(manifest), self.describe(manifest["format"])
        if not (saved.optimizers and own.optimizers) or self.optimizer.built:
            return fitting.misfit(saved, own)
        rules = [[part.rule for part in each.optimizers] for each in (saved, own)]
        # An optimizer that cannot fit is not built, and is compared as it is.
        is_hopeless = rules[0] != rules[1] or bool(saved.outside)
        if reason := fitting.misfit(saved, own if is_hopeless else replace(own, optimizers=())):
            return reason
        places, entries = fitting.places(saved, replace(own, optimizers=())), saved.entries()
        trained = {places[place] for place in saved.optimizers[0].slots}
        # A weight that has been unfrozen since the save needs slots, which the save then lacks.
        thawed = {new for old, new in places.items() if not entries[old].trainable}
        in_order = {id(v): v for v in (*self.model.trainable_variables, *self._weights)}
        own_places = {id(variable): place for place, variable in enumerate(self._weights)}
        self.build(
            variable
            for key, variable in in_order.items()
            if own_places[key] in trained or (own_places[key] in thawed and variable.trainable)
        )
        return fitting.misfit(saved, self.describe(manifest["format"]))

    def after_restore(self) -> None:
        """Refreshes each `Normalization` layer, which computes with copies of its variables."""
        for layer in keras_private.all_layers(self.model):
            if isinstance(layer, keras.layers.Normalization) and layer.built:
                layer.finalize_state()

    def _outside(self) -> list[keras.Variable]:
        """Returns the variables that the optimizer trains and that are not the model's."""
        known = set(map(id, self._weights))
        return [v for v in describing.trained_by(self.optimizer) if id(v) not in known]
