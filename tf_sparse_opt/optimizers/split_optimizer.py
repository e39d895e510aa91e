"""`SplitOptimizer` for Keras 3."""

from __future__ import annotations

import functools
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
from tf_sparse_opt.frontend.wrappers import forwarded_fused
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.private import KeyedByInnerVariable, variable_key
from tf_sparse_opt.keras3.variables import describe, require_tensorflow
from tf_sparse_opt.optimizers import base, split_rates
from tf_sparse_opt.optimizers.base import SparseOptimizer, Variables
from tf_sparse_opt.optimizers.row_access import RowAccess
from tf_sparse_opt.optimizers.split_choice import DENSE, TABLES, SplitChoice
from tf_sparse_opt.optimizers.split_saving import SplitState
from tf_sparse_opt.optimizers.swapped_averages import SplitAverages
from tf_sparse_opt.tables import bad_ids

#: The options of Keras that each part has for itself. On the whole they would do nothing.
_OPTIONS_OF_PARTS = set(SparseOptimizer._positional) - {"loss_scale_factor", "name"}


class SplitOptimizer(RowAccess, KeyedByInnerVariable, keras.optimizers.Optimizer):
    """Trains the tables with one optimizer and all other variables with another, in one step.

    The two optimizers are called its *parts*, and each has its own options. Every gradient is
    checked before either part writes. Inside `tso.LossScaleOptimizer`, a step is skipped for both
    parts or for neither.

    - The variables are split when the optimizer is built. It warns then if it finds no table, or if
      a pattern in `select` matches nothing.
    - A part's `global_clipnorm` uses the norm of that part's gradients alone.
    - `flush`, `finalize_variable_values` and `exclude_from_weight_decay` reach both parts.
    - `SwapEMAWeights` swaps the variables of each part that has `use_ema`. It makes a temporary
      copy of all other variables.
    - A stock `dense` gets gradients that are summed over replicas and duplicate ids. A step in
      which none of its variables has a gradient does not count in its `iterations`.
    - Callbacks see and set the learning rate of `dense`, so write a `LearningRateScheduler` or a
      `min_lr` for that rate. The rate of `tables` follows in proportion. The proportion is saved,
      and survives a rate of 0, so for a warm-up create the parts with their full rates. Setting one
      part's rate directly changes the proportion.
    - Setting `learning_rate` raises if a part has a schedule, and inside a `tf.function`.
    - Saved files hold the split itself, since loading can change the variables' paths. If `select`
      matches other variables after loading, a `.keras` file keeps the saved split, a `.weights.h5`
      file warns and loads only the weights, and a `tf.train.Checkpoint` raises.
      `tf.saved_model.save` logs that the split will not be restored, which is harmless.

    Args:
        tables: The optimizer for the tables: one of this package's, not yet built.
        dense: The optimizer for all other variables: one of this package's or any other Keras
            optimizer, not yet built. Neither part may be a loss scaler, a `MultiOptimizer` or a
            `SplitOptimizer`.
        select: A list of regular expressions. A variable is a table if one of them is found in its
            `path`. None selects the tables of this package's layers.
        loss_scale_factor: A fixed loss scale for both parts, or None for no scaling.
        name: The optimizer's name.

    Attributes:
        tables, dense: The parts.
        learning_rate: The learning rate of `dense`. Setting it multiplies the rates of both parts
            by the same factor.
        iterations: The number of steps taken, including those in which a part only accumulated its
            gradients.

    Example:

    >>> model = keras.Sequential([tso.layers.Embedding(1000, 8), keras.layers.Dense(1)])
    >>> optimizer = tso.SplitOptimizer(tables=tso.RowwiseAdagrad(0.5), dense=tso.Adam(0.125))
    >>> model.compile(optimizer, "mse")
    >>> _ = model.fit(np.arange(64), np.ones(64), verbose=0)
    >>> optimizer.learning_rate = 0.0625
    >>> float(optimizer.tables.learning_rate), float(optimizer.dense.learning_rate)
    (0.25, 0.0625)
    """

    #: See `SavedState._skips_next_load`.
    _skips_next_load = False

    fused = forwarded_fused("tables")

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
        choice = SplitChoice(select)
        if loss_scale_factor is not None:
            loss_scale_factor = POSITIVE.check("loss_scale_factor", loss_scale_factor)
        # Given a function as the learning rate, Keras creates no variable for the rate.
        super().__init__(lambda: 0.0, loss_scale_factor=loss_scale_factor, name=name)
        self.tables, self.dense, self._choice = tables, dense, choice
        self._check_parts()
        # The registry records whether a loss scaler wraps this optimizer. `tables` reads that for
        # both parts.
        self._registry = tables._registry
        self._registry.scaling_taken_over = False
        unknown = keras.initializers.Constant(split_rates.UNKNOWN)
        with keras_private.creating_variables(keras_private.strategy(self)):
            self._rate_ratio = self.add_variable((), unknown, "float64", name="rate_ratio")
        self._state = SplitState(self, choice)

    def __setattr__(self, name: str, value: Any) -> None:
        ready = "_state" in vars(self)
        if ready and name in ("tables", "dense"):
            raise AttributeError(f"`{name}` cannot be replaced. Create a new SplitOptimizer.")
        if ready and name in _OPTIONS_OF_PARTS:
            raise AttributeError(
                f"Each part of a SplitOptimizer has its own `{name}`. Give it to `tables`, to "
                "`dense` or to both."
            )
        super().__setattr__(name, value)
        if ready and name == "loss_scale_factor":
            self._registry.scaling_taken_over = value is None

    def __dir__(self) -> list[str]:
        """Hides the parts, because Keras saves each optimizer listed. `SplitState` saves them."""
        return [name for name in super().__dir__() if name not in ("tables", "dense", "_parts")]

    @property
    def _parts(self) -> list[keras.Optimizer]:
        return [self.tables, self.dense]

    @property
    def select(self) -> list[str] | None:
        return None if self._choice.select is None else list(self._choice.select)

    @property
    def variables(self) -> list[keras.Variable]:
        return [*keras_private.own_variables(self), *self.tables.variables, *self.dense.variables]

    @property
    def learning_rate(self) -> Tensor:
        # Return a tensor: an `assign` to the variable would not change the rate of `tables`.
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

    def build(self, variables: Variables) -> None:
        """Splits the variables, and builds each part with its own. The first `apply` calls it."""
        if self.built:
            return
        self._check_parts()
        variables = list(variables)
        for variable in variables:
            describe(variable)  # Raises if it is not a variable.
        pairs = list(zip(variables, self._choice.make(variables), strict=True))
        self._state.build(
            tables=functools.partial(self.tables.build, [v for v, part in pairs if part == TABLES]),
            dense=functools.partial(self.dense.build, [v for v, part in pairs if part == DENSE]),
            own=functools.partial(super().build, variables),
        )
        if self.tables.use_ema or self.dense.use_ema:
            keras_private.set_averages(self, SplitAverages(self))

    def _part_by_key(self) -> dict[Hashable, keras.Optimizer]:
        """Returns the part that was built with each variable, by Keras's key for the variable."""
        return {
            variable_key(self, v): p for p in self._parts for v in keras_private.built_variables(p)
        }

    def _part_for(self, variable: keras.Variable) -> keras.Optimizer:
        """Returns the part that trains a variable or, before `build`, the part that would."""
        selected = self.tables if self._choice.selects(variable) else self.dense
        if not self.built:
            return selected
        return self._part_by_key().get(variable_key(self, variable), selected)

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Sequence[Any], trainable_variables: Variables | None = None) -> None:
        """Takes one step of both parts.

        Args:
            grads: One gradient for each variable: a tensor, `tf.IndexedSlices`, `ColumnSlices`, or
                None if the variable has no gradient.
            trainable_variables: The variables to update. None stands for all that the optimizer was
                built with, in that order.
        """
        if len(grads):
            variables = base.variables_to_update(self, grads, trainable_variables)
            step.take(
                self._plan(grads, variables, skips_nonfinite=self.tables._may_be_in_stock_scaler())
            )

    def _plan(
        self,
        grads: Sequence[Any],
        variables: Variables,
        skips_nonfinite: bool,
        unscale: Number = 1.0,
    ) -> step.Step:
        """Returns one step that holds both parts. See `SparseOptimizer._plan`."""
        self._check_parts()
        unscale = times(unscale, 1 / float(self.loss_scale_factor or 1))
        part_by_key = self._part_by_key()
        parts = [part_by_key[key] for key in base.checked_keys(self, variables, part_by_key)]

        def given_to(part: keras.Optimizer) -> tuple[list[Any], list[keras.Variable]]:
            places = [i for i, each in enumerate(parts) if each is part]
            return [grads[i] for i in places], [variables[i] for i in places]

        plan = self.tables._plan(*given_to(self.tables), skips_nonfinite, unscale)
        counters = [*plan.counters, base.step_counter(self)]
        if isinstance(self.dense, SparseOptimizer):
            other = self.dense._plan(*given_to(self.dense), skips_nonfinite, unscale)
            return replace(plan, others=[other], counters=[*counters, *other.counters])
        others = _as_external_part(self.dense, *given_to(self.dense), unscale)
        return replace(plan, others=others, counters=counters)

    def finalize_variable_values(self, var_list: Variables) -> None:
        """Calls `finalize_variable_values` of each part, with its own among these variables."""
        # A stock part would not report bad ids.
        bad_ids.report(map(keras_private.tf_variable, var_list))
        given = {variable_key(self, variable) for variable in var_list}
        for part in self._parts:
            own = [v for v in keras_private.built_variables(part) if variable_key(self, v) in given]
            if isinstance(part, SparseOptimizer):
                part.finalize_variable_values(own)
            elif own:
                # Until its first step, a stock optimizer's averages are zeros.
                stepped = tf.convert_to_tensor(keras_private.call_counter(part)) > 0
                finalize = functools.partial(part.finalize_variable_values, own)
                tf.cond(stepped, finalize, lambda: None)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        """Exempts variables from both parts' weight decay. It replaces any earlier exemptions."""
        if self.built:
            raise ValueError("Call `exclude_from_weight_decay` before the optimizer is built.")
        for part in self._parts:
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
        if self._skips_next_load:
            self._skips_next_load = False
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


def _check_kinds(tables: keras.Optimizer, dense: keras.Optimizer) -> None:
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
    stock: keras.Optimizer, grads: Sequence[Any], variables: Variables, unscale: Number
) -> list[step.ExternalPart]:
    """Returns a list with a stock optimizer's part of the step.

    The list is empty if no variable has a gradient, because the stock optimizer would raise.
    """
    if all(gradient is None for gradient in grads):
        base.warn_of_missing_gradients(grads, variables)
        return []
    parameters = [describe(variable) for variable in variables]
    apply = functools.partial(scaling.apply_in_keras_3, stock, variables, parameters)
    return [scaling.external_part(parameters, grads, unscale, apply)]
