"""The variables of a run, and whether a save fits them."""

from __future__ import annotations

import warnings
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.resources import vocabularies_of
from tf_sparse_opt.keras3.variables import name_of, require_built_model, variables_of
from tf_sparse_opt.optimizers.base import SparseOptimizer
from tf_sparse_opt.optimizers.row_access import single_optimizers
from tf_sparse_opt.optimizers.rule_names import rule_of_class
from tf_sparse_opt.storage.shards import workers_of
from tf_sparse_opt.storage.workers import Workers


def workers_of_model(model: Any) -> Workers:
    """Those that train it. Only its tables tell, if it was made outside the strategy's scope."""
    of_tables = (workers_of(keras_private.tf_variable(v)) for v in model.variables)
    return next((w for w in of_tables if w.are_several), Workers.of(model.distribute_strategy))


class Run:
    """A model with its seeds, then what else the optimizer trains, then the optimizer's state."""

    def __init__(self, model: Any, optimizer: Any, action: str) -> None:
        require_built_model(model, action)
        if not tf.executing_eagerly():
            raise RuntimeError(f"`{action}` cannot be called inside `tf.function`.")
        self._model = model
        self._optimizer: Any = optimizer or getattr(model, "optimizer", None)
        self._weights, self.workers = variables_of(model), workers_of_model(model)

    def weights(self) -> list[Any]:
        """The first of `variables`, which are the model's."""
        return list(map(keras_private.tf_variable, self._weights))

    def variables(self) -> list[Any]:
        """TensorFlow's variables."""
        return list(map(keras_private.tf_variable, [*self._weights, *self._state()]))

    def describe(self) -> dict[str, Any]:
        """What a save says of its run. It builds the optimizer, as the first step would."""
        description: dict[str, Any] = {
            "model": list(map(_described, self._weights)),
            "vocabularies": [checksum for _, checksum in vocabularies_of(self._model)],
        }
        if self._optimizer is None:
            return description | {"optimizer": None}
        self._build(self._model.trainable_variables)
        places = {id(variable): place for place, variable in enumerate(self._weights)}
        parts = list(single_optimizers(self._optimizer))
        optimizer = {
            "rules": _rules(self._optimizer),
            "trains": [places.get(id(variable)) for variable in self._trained()],
            "roles": [part._roles() for part in parts if isinstance(part, SparseOptimizer)],
            "variables": list(map(_described, self._state())),
        }
        return description | {"optimizer": optimizer}

    def match(self, saved: dict[str, Any], where: str) -> list[Any]:
        """The variables for the first entries of a save. Raises if it is another run's."""
        if misfit := self._misfit(saved):
            raise ValueError(f"Nothing was restored, since {where} is of another run: {misfit}.")
        if saved["optimizer"] is None and self._optimizer is not None:
            warnings.warn(
                f"{where} holds no optimizer, so only the model is restored.", stacklevel=4
            )
            return self.weights()
        return self.variables()

    def after_restore(self) -> None:
        """Keras's `Normalization` computes with copies of its variables."""
        for layer in keras_private.all_layers(self._model):
            if isinstance(layer, keras.layers.Normalization):
                layer.finalize_state()

    def _misfit(self, saved: dict[str, Any]) -> str:
        if misfit := _misfit_of(saved["model"], list(map(_described, self._weights)), "model"):
            return misfit
        for (name, own), other in zip(
            vocabularies_of(self._model), saved["vocabularies"], strict=False
        ):
            if own != other:
                return f"layer '{name}' had another vocabulary, which you must give it again"
        if self._optimizer is None or (theirs := saved["optimizer"]) is None:
            return ""
        if (rules := _rules(self._optimizer)) != theirs["rules"]:
            return f"its optimizer is {theirs['rules']}, and this one is {rules}. {_WEIGHTS_ALONE}"
        if None in theirs["trains"] and not self._optimizer.built:
            return "its optimizer also trains variables outside the model. Build this one with them"
        self._build([self._weights[place] for place in theirs["trains"] if place is not None])
        ours = self.describe()["optimizer"]
        if ours["trains"] != theirs["trains"]:
            return f"its optimizer was built with other variables. {_WEIGHTS_ALONE}"
        if ours["roles"] != theirs["roles"]:
            here, there = (sorted(set().union(*each["roles"])) for each in (ours, theirs))
            return f"its optimizer keeps {there}, and this one {here}. {_WEIGHTS_ALONE}"
        return _misfit_of(theirs["variables"], ours["variables"], "optimizer")

    def _build(self, variables: list[Any]) -> None:
        if not self._optimizer.built:
            with keras_private.creating_variables(keras_private.strategy(self._optimizer)):
                self._optimizer.build(variables)

    def _trained(self) -> list[Any]:
        return keras_private.built_variables(self._optimizer)

    def _state(self) -> list[Any]:
        if self._optimizer is None:
            return []
        known = set(map(id, self._weights))
        others = (v for v in (*self._trained(), *self._optimizer.variables) if id(v) not in known)
        return list({id(variable): variable for variable in others}.values())


_WEIGHTS_ALONE = (
    "To keep its state, compile with the saved optimizer and call `CheckpointManager.restore`; "
    "then `convert`, or compile anew with `LossScaleOptimizer(model.optimizer)`. To take the "
    "weights alone, restore before `compile`"
)


def _described(variable: Any) -> dict[str, Any]:
    dtype = keras_private.tf_variable(variable).dtype
    if dtype == tf.string:
        raise TypeError(f"Variable '{name_of(variable)}' holds strings, which cannot be saved.")
    return {"path": name_of(variable), "shape": list(variable.shape), "dtype": dtype.name}


def _rules(optimizer: Any) -> str:
    """As in `LossScaleOptimizer(tso.adam)`. Keras's own classes lay out their state otherwise."""
    if isinstance(optimizer, SparseOptimizer):
        return f"tso.{rule_of_class(type(optimizer)) or type(optimizer).__name__}"
    name = type(optimizer).__name__
    name = f"keras.optimizers.{name}" if type(optimizer).__module__.startswith("keras.") else name
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return f"{name}({_rules(optimizer.inner_optimizer)})"
    parts = [_rules(part) for part in single_optimizers(optimizer) if part is not optimizer]
    return f"{name}({', '.join(parts)})" if parts else name


def _on_resizing(saved: dict[str, Any], own: dict[str, Any]) -> str:
    """A keyed table has more rows than its capacity, so only the difference helps."""
    theirs, ours = saved["shape"], own["shape"]
    if saved["dtype"] != own["dtype"] or not (theirs and ours) or theirs[1:] != ours[1:]:
        return ""
    return (
        f". If it is a table, build it with {abs(theirs[0] - ours[0])} "
        f"{'more' if theirs[0] > ours[0] else 'fewer'} rows, restore, and then call `tso.resize`"
    )


def _misfit_of(saved: list[dict[str, Any]], own: list[dict[str, Any]], what: str) -> str:
    """Variables are matched by position, since Keras numbers names anew in each process."""
    if len(saved) != len(own):
        return f"its {what} has {len(saved)} variables, and this one has {len(own)}"
    for theirs, ours in zip(saved, own, strict=True):
        if (theirs["shape"], theirs["dtype"]) != (ours["shape"], ours["dtype"]):
            return (
                f"variable '{ours['path']}' is {ours['dtype']} of shape {ours['shape']}, and there "
                f"{theirs['dtype']} of shape {theirs['shape']}{_on_resizing(theirs, ours)}"
            )
    paths = [[variable["path"] for variable in each] for each in (saved, own)]
    if paths[0] != paths[1] and sorted(paths[0]) == sorted(paths[1]):
        return f"its {what} has the same variables in another order"
    return ""
