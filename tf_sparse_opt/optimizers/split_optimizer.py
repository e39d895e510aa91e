"""`SplitOptimizer` for Keras 3."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.core.ranges import POSITIVE
from tf_sparse_opt.core.scalars import times
from tf_sparse_opt.core.types import Number, Tensor
from tf_sparse_opt.engine import step
from tf_sparse_opt.frontend import scaling
from tf_sparse_opt.frontend.wrappers import fused_of
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.variables import describe, name_of, require_tensorflow
from tf_sparse_opt.optimizers import split_rates
from tf_sparse_opt.optimizers.base import SparseOptimizer, pair_up
from tf_sparse_opt.optimizers.row_access import RowAccess
from tf_sparse_opt.optimizers.split_choice import DENSE, TABLES, Choice
from tf_sparse_opt.optimizers.split_saving import SplitState
from tf_sparse_opt.optimizers.swapped_averages import SplitAverages
from tf_sparse_opt.tables import bad_ids

#: Every Keras optimizer has these attributes. Here they would do nothing.
_OF_THE_PARTS = (
    "weight_decay",
    "clipnorm",
    "clipvalue",
    "global_clipnorm",
    "use_ema",
    "ema_momentum",
    "ema_overwrite_frequency",
    "gradient_accumulation_steps",
)


@keras.saving.register_keras_serializable("tf_sparse_opt")
class SplitOptimizer(RowAccess, keras.optimizers.Optimizer):
    """One optimizer for the tables and another for everything else, in one step.

    Every gradient is checked before either part writes, and inside `tso.LossScaleOptimizer` the
    step is skipped as a whole. Each part has its own options.

    - The parts are not yet built, and are no loss scaler, `MultiOptimizer` or `SplitOptimizer`. The
      split is made when it is built. It warns then if there is no table, or a pattern matches
      nothing.
    - `global_clipnorm` takes the norm of that part's gradients. `flush`, `finalize_variable_values`
      and `exclude_from_weight_decay` reach both parts. `SwapEMAWeights` swaps the variables of
      those with `use_ema`, and makes a passing copy of all others.
    - A stock `dense` gets gradients that are summed over replicas and duplicates. If it gets none,
      it counts no step.
    - Write a `LearningRateScheduler`, or a `min_lr`, for the rate of `dense`. The proportion of the
      rates is kept through 0 and in files, so create the parts with their full rates. Setting one
      part's rate changes the proportion. With a schedule in a part, or in a `tf.function`, setting
      the rate of the whole raises.
    - Files hold the split itself, since loading can change paths. If `select` then matches other
      variables, a `.keras` file keeps the saved split, a `.weights.h5` file warns and loads only
      the weights, and a `tf.train.Checkpoint` raises. `tf.saved_model.save` logs that the split
      will not be restored, which is harmless.

    Args:
        tables: One of this package's optimizers.
        dense: One of this package's optimizers, or any other Keras optimizer.
        select: Regular expressions. A variable is a table if one is found in its `path`. By
            default, the tables are those of this package's layers.
        loss_scale_factor: A fixed loss scale for both parts.
        name: The optimizer's name.

    Attributes:
        tables, dense: The parts.
        learning_rate: That of `dense`. Setting it scales the rates of both parts alike.
        iterations: The number of steps taken, whatever the parts accumulate.

    Example:

    >>> model = keras.Sequential([tso.layers.Embedding(1000, 8), keras.layers.Dense(1)])
    >>> optimizer = tso.SplitOptimizer(tables=tso.RowwiseAdagrad(0.5), dense=tso.Adam(0.125))
    >>> model.compile(optimizer, "mse")
    >>> _ = model.fit(np.arange(64), np.ones(64), verbose=0)
    >>> optimizer.learning_rate = 0.0625
    >>> float(optimizer.tables.learning_rate), float(optimizer.dense.learning_rate)
    (0.25, 0.0625)
    """

    #: Set by a wrapper that has just handed over state which was saved in its own place.
    _state_is_elsewhere = False

    fused = fused_of("tables")

    def __init__(
        self,
        tables: SparseOptimizer,
        dense: keras.optimizers.Optimizer,
        select: Sequence[str] | None = None,
        *,
        loss_scale_factor: float | None = None,
        name: str | None = None,
    ) -> None:
        require_tensorflow("SplitOptimizer")
        _check_kinds(tables, dense)
        choice = Choice(select)
        if loss_scale_factor is not None:
            loss_scale_factor = POSITIVE.check("loss_scale_factor", loss_scale_factor)
        # With a function as its rate, Keras makes no variable for one.
        super().__init__(lambda: 0.0, loss_scale_factor=loss_scale_factor, name=name)
        self.tables, self.dense, self._choice = tables, dense, choice
        self._check_parts()
        self._registry.scaling_taken_over = False
        unknown = keras.initializers.Constant(split_rates.UNKNOWN)
        with keras_private.creating_variables(keras_private.strategy(self)):
            self._rate_ratio = self.add_variable((), unknown, "float64", name="rate_ratio")
        self._state = SplitState(self, choice)

    def __setattr__(self, name: str, value: Any) -> None:
        ready = "_state" in vars(self)
        if ready and name in ("tables", "dense"):
            raise AttributeError(f"`{name}` cannot be replaced. Create a new SplitOptimizer.")
        if ready and name in _OF_THE_PARTS:
            raise AttributeError(
                f"Each part of a SplitOptimizer has its own `{name}`. Give it to `tables`, to "
                "`dense` or to both."
            )
        super().__setattr__(name, value)
        if ready and name == "loss_scale_factor":
            self._registry.scaling_taken_over = value is None

    def __dir__(self) -> list[str]:
        """Keras saves every optimizer that it finds here. `SplitState` saves the parts."""
        return [name for name in super().__dir__() if name not in ("tables", "dense", "_parts")]

    @property
    def _registry(self) -> Any:
        """Where loss scalers leave their signs. `tables` reads them for both parts."""
        return self.tables._registry

    @property
    def _parts(self) -> list[Any]:
        return [self.tables, self.dense]

    @property
    def select(self) -> list[str] | None:
        return None if self._choice.select is None else list(self._choice.select)

    @property
    def variables(self) -> list[Any]:
        return [*keras_private.own_variables(self), *self.tables.variables, *self.dense.variables]

    @property
    def learning_rate(self) -> Tensor:
        # Not the variable, whose `assign` would leave the tables' rate behind.
        return tf.convert_to_tensor(self.dense.learning_rate)

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        split_rates.set_rates(self.tables, self.dense, self._rate_ratio, value)

    def _check_parts(self) -> None:
        for name, part in (("tables", self.tables), ("dense", self.dense)):
            if part.loss_scale_factor is not None:
                raise ValueError(
                    f"`{name}` has a `loss_scale_factor`, but both parts share one loss. Give it "
                    "to the SplitOptimizer instead."
                )
            if part.built and not self.built:
                raise ValueError(
                    f"`{name}` is built already. A SplitOptimizer builds each part with its share "
                    "of the variables, so give it new optimizers."
                )

    def build(self, variables: Sequence[Any]) -> None:
        """Splits the variables, and builds each part with its own. `apply` calls it if need be."""
        if self.built:
            return
        self._check_parts()
        variables = list(variables)
        for variable in variables:
            describe(variable)  # Raises if it is none.
        pairs = list(zip(variables, self._choice.make(variables), strict=True))
        self._state.build(
            [
                functools.partial(self.tables.build, [v for v, part in pairs if part == TABLES]),
                functools.partial(self.dense.build, [v for v, part in pairs if part == DENSE]),
                functools.partial(super().build, variables),
            ]
        )
        if self.tables.use_ema or self.dense.use_ema:
            # `keras.callbacks.SwapEMAWeights` reads this.
            self._model_variables_moving_average = SplitAverages(self)

    def _owners(self) -> dict[Hashable, Any]:
        """The part that trains each variable that the optimizer was built with."""
        parts = (self.tables, self.dense)
        return {self._var_key(v): p for p in parts for v in keras_private.built_variables(p)}

    def _part_for(self, variable: Any) -> Any:
        """The part that trains a variable or, before the build, the one that is selected for it."""
        selected = self.tables if self._choice.selects(variable) else self.dense
        return self._owners().get(self._var_key(variable), selected) if self.built else selected

    def _var_key(self, variable: Any) -> Hashable:
        return keras_private.variable_key(self, variable)

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        """Takes one step of both parts.

        Args:
            grads: For each variable a tensor, `tf.IndexedSlices`, `ColumnSlices` or None.
            trainable_variables: By default, those that the optimizer was built with.
        """
        if len(grads):
            variables = pair_up(self, grads, trainable_variables)
            step.take(self._plan(grads, variables, guard=self.tables._may_be_in_stock_scaler()))

    def _plan(
        self, grads: Sequence[Any], variables: Sequence[Any], guard: bool, unscale: Number = 1.0
    ) -> step.Step:
        self._check_parts()
        unscale = times(unscale, 1 / float(self.loss_scale_factor or 1))
        of_tables, of_dense = self._partition(grads, variables)
        plan = self.tables._plan(*of_tables, guard, unscale)
        counters = [*plan.counters, keras_private.tf_variable(keras_private.call_counter(self))]
        if isinstance(self.dense, SparseOptimizer):
            other = self.dense._plan(*of_dense, guard, unscale)
            return replace(plan, others=[other], counters=[*counters, *other.counters])
        return replace(
            plan, others=_as_external_part(self.dense, *of_dense, unscale), counters=counters
        )

    def _partition(
        self, grads: Sequence[Any], variables: Sequence[Any]
    ) -> list[tuple[list[Any], list[Any]]]:
        """The gradients and variables of `tables`, and those of `dense`."""
        owners, seen = self._owners(), set()
        shares: list[tuple[list[Any], list[Any]]] = [([], []), ([], [])]
        for gradient, variable in zip(grads, variables, strict=True):
            key = self._var_key(describe(variable).variable)
            if key not in owners:
                raise ValueError(
                    f"Unknown variable: '{name_of(variable)}'. An optimizer updates only the "
                    "variables that it was built with. Build it with all of them, or use another."
                )
            if key in seen:
                raise ValueError(
                    f"Variable '{name_of(variable)}' was passed twice. Pass it once, with the sum "
                    "of its gradients."
                )
            seen.add(key)
            share = shares[owners[key] is self.dense]
            share[0].append(gradient)
            share[1].append(variable)
        return shares

    def flush(self) -> None:
        """As on each part that is one of this package's optimizers."""
        for part in (self.tables, self.dense):
            if isinstance(part, SparseOptimizer):
                part.flush()

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        """As on each part, with its own variables among these."""
        bad_ids.report(map(keras_private.tf_variable, var_list))  # A part may be stock.
        given = {self._var_key(variable) for variable in var_list}
        for part in (self.tables, self.dense):
            own = [v for v in keras_private.built_variables(part) if self._var_key(v) in given]
            if isinstance(part, SparseOptimizer):
                part.finalize_variable_values(own)
            elif own:
                # Until its first step, a stock optimizer's averages are zeros.
                stepped = tf.convert_to_tensor(keras_private.call_counter(part)) > 0
                finalize = functools.partial(part.finalize_variable_values, own)
                tf.cond(stepped, finalize, lambda: None)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        """As on both parts. As in Keras, it replaces what they excluded before."""
        if self.built:
            raise ValueError("Call `exclude_from_weight_decay` before the optimizer is built.")
        for part in (self.tables, self.dense):
            part.exclude_from_weight_decay(var_list, var_names)

    def set_weights(self, weights: Sequence[Any]) -> None:
        if not self.built:
            raise ValueError("Call `optimizer.build(variables)` before `set_weights`.")
        expected = [tuple(variable.shape) for variable in self.variables]
        if (shapes := [tuple(weight.shape) for weight in weights]) != expected:
            raise ValueError(f"Expected weights of shapes {expected}. Received: {shapes}")
        for variable, weight in zip(self.variables, weights, strict=True):
            variable.assign(weight)
        for part in self._parts:
            if isinstance(part, SparseOptimizer):
                part._note_loaded(None)

    def save_own_variables(self, store: Any) -> None:
        self._state.save(store)

    def load_own_variables(self, store: Any) -> None:
        if self._state_is_elsewhere:
            self._state_is_elsewhere = False
        else:
            self._state.load(store)

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "tables": keras.saving.serialize_keras_object(self.tables),
            "dense": keras.saving.serialize_keras_object(self.dense),
            "select": self.select,
            "loss_scale_factor": self.loss_scale_factor,
            "rate_ratio": float(self._rate_ratio.numpy()),
            "record": self._choice.record,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> SplitOptimizer:
        config = dict(config)
        for part in ("tables", "dense"):
            config[part] = keras.saving.deserialize_keras_object(config[part], custom_objects)
        ratio = config.pop("rate_ratio", split_rates.UNKNOWN)
        record = config.pop("record", None)
        optimizer = cls(**config)
        optimizer._choice.record = record
        optimizer._rate_ratio.assign(tf.constant(ratio, tf.float64))
        return optimizer


def _check_kinds(tables: Any, dense: Any) -> None:
    for name, part in (("tables", tables), ("dense", dense)):
        if isinstance(part, keras.optimizers.LossScaleOptimizer):
            raise TypeError(
                f"`{name}` is a LossScaleOptimizer, but both parts share one loss. Wrap the whole: "
                "`tso.LossScaleOptimizer(tso.SplitOptimizer(tables, dense))`."
            )
        if isinstance(part, SplitOptimizer) or keras_private.members(part)[0] is not part:
            raise TypeError(
                f"`{name}` is a {type(part).__name__}. Each part must be a single optimizer."
            )
    if not isinstance(tables, SparseOptimizer):
        raise TypeError(
            "`tables` must be one of this package's Keras 3 optimizers, such as "
            f"`tso.RowwiseAdagrad()`. Received: tables={tables!r}"
        )
    if not isinstance(dense, keras.optimizers.Optimizer):
        raise TypeError(
            f"`dense` must be a Keras 3 optimizer, such as `tso.Adam()`. Received: dense={dense!r}"
        )
    if tables is dense:
        raise ValueError("`tables` and `dense` are the same object. Create one for each part.")


def _as_external_part(
    stock: Any, grads: Sequence[Any], variables: Sequence[Any], unscale: Number
) -> list[step.ExternalPart]:
    """A stock optimizer's part of the step. Without any gradient it has none: it would raise."""
    if all(gradient is None for gradient in grads):
        if variables:
            warnings.warn(
                f"Gradients do not exist for variables {list(map(name_of, variables))}. If you use "
                "`model.compile`, check that the loss depends on them.",
                stacklevel=2,
            )
        return []
    parameters = [describe(variable) for variable in variables]

    def apply(sums: list[Any]) -> None:
        stock.apply(scaling.shares(sums, parameters), variables)

    return [scaling.external_part(parameters, grads, unscale, apply)]
