"""Making sure that nobody sees the stale rows of a Keras variable whose idle steps are deferred.

`gather` reads rows as they would be by now. Every other use of the variable or of its slots goes
through `WatchedVariable`, and flushes first. A function that was traced before the deferral began
flushes it before each call.
"""

from __future__ import annotations

import gc
import warnings
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.backends.choice import choose
from tf_sparse_opt.core import tf_private
from tf_sparse_opt.core.parameter import Parameter
from tf_sparse_opt.core.slices import RawGradient, Slices
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.core.variables import beside
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.rules.base import Rule
from tf_sparse_opt.tables.backlog import Backlog, initial_state

_NOT_GATHERED = "it is not read through `tso.layers.Embedding` or `tso.gather`"
_READ_WHOLE = "something other than `tso.layers.Embedding` or `tso.gather` reads it as well"


class _Table:
    """What is known about one Keras variable, kept on it."""

    def __init__(self) -> None:
        self.gathered = False
        #: One for each optimizer that may owe it steps. Only the last can be open.
        self.deferrals: list[Deferral] = []

    @staticmethod
    def of(variable: Any) -> _Table:
        return vars(variable).setdefault("_tso_table", _Table())

    def settle(self, aware_of: Deferral | None) -> None:
        """Flushes all but the deferral that the caller takes into account."""
        for each in list(self.deferrals):
            if each is not aware_of:
                each.flush()
                if each.optimizer() is None:
                    self.deferrals.remove(each)

    def settle_before_each_call(self, aware_of: Deferral | None) -> None:
        tf_private.before_each_call((self, aware_of), lambda: self.settle(aware_of))

    def before_use(self) -> None:
        for each in self.deferrals:
            each.before_use()
        if not tf.executing_eagerly():  # For a deferral that has yet to begin.
            self.settle_before_each_call(next((d for d in self.deferrals if d.is_open), None))


def watch(variable: Any) -> None:
    """From now on, functions that read the variable are ready for a deferral that begins later."""
    if type(variable) is keras.Variable:
        _notify(variable, _Table.of(variable).before_use)


def _notify(variable: Any, before_use: Callable[[], None]) -> None:
    variable.__class__, variable.before_use = keras_private.WatchedVariable, before_use


class Deferral:
    """One optimizer's deferral of one variable. It starts when `gather` has read the variable."""

    def __init__(
        self, optimizer: Any, rule: Rule, variable: Any, parameter: Parameter, slots: Iterable[Any]
    ) -> None:
        self.optimizer, self.rule, self.fused = weakref.ref(optimizer), rule, optimizer.fused
        self.parameter, self._slots = parameter, list(slots)
        self.started = self._warned = False
        #: Why the variable gets every step in full from now on, if it does.
        self.closed: str | None = None
        if type(variable) not in (keras.Variable, keras_private.WatchedVariable):
            self.closed = "it is not a `keras.Variable`, so reads of it cannot be noticed"
        elif parameter.is_16_bit or parameter.overwrite or not all(parameter.shape or [0]):
            self.closed = "only float32 and float64 tables can be deferred"
        else:
            table = _Table.of(variable)
            table.deferrals.append(self)
            # `fit` builds the optimizer after it has traced the lookup.
            if tf_private.has_hook((table, None)) and not tf_private.trace_again():
                self.closed = (
                    "the optimizer was built after its lookup was traced; call "
                    "`optimizer.build(variables)` before the first step"
                )
            elif table.gathered:
                self.start()

    def start(self) -> None:
        optimizer = self.optimizer()
        if self.started or self.closed or optimizer is None:
            return
        with keras_private.creating_variables(optimizer, beside=self.parameter.variable):
            initial = initial_state(self.parameter, self.rule)
            state = {
                name: tf.Variable(x, name=name, trainable=False) for name, x in initial.items()
            }
        self.parameter = replace(self.parameter, state={**self.parameter.state, **state})
        self.started = True
        for slot in self._slots:
            _notify(slot, self.before_use)

    @property
    def is_open(self) -> bool:
        return self.started and not self.closed and not tf_private.in_saved_model()

    def backlog(self, parameter: Parameter) -> Backlog:
        # `fused=True` is about the step. A lookup or a flush under XLA must still work.
        return Backlog(
            parameter,
            self.rule,
            choose(
                parameter.variable, parameter.name, self.rule, None if self.fused else self.fused
            ),
        )

    def flush(self) -> None:
        if not self.started:
            return
        if tf_private.in_saved_model():
            with tf_private.outside_saving():
                return self.flush()
        context = None if tf.executing_eagerly() else tf.distribute.get_replica_context()
        in_replica = context is not None and context.num_replicas_in_sync > 1
        for copy in [self.parameter.local()] if in_replica else self.parameter.copies():
            with beside(copy.variable):
                self.backlog(copy).flush()

    def before_use(self) -> None:
        if tf.executing_eagerly() or tf_private.in_saved_model():
            self.flush()
            return
        if self.is_open and not self._warned:
            gc.collect()  # `compile` may have just replaced the optimizer.
        if self.optimizer() is None:
            self.closed = "its optimizer is gone"
        if self.is_open:  # One call of the function may take many steps.
            self.warn(_READ_WHOLE)
            self.flush()
        else:
            tf_private.before_each_call(self, self.flush)

    def warn(self, reason: str) -> None:
        if not self._warned and not tf_private.in_saved_model():
            self._warned = True
            warnings.warn(
                f"`idle_rows=\"defer\"` brings all of variable '{self.parameter.name}' up to date "
                f"on every such step, because {reason}. The results are right, but the cost "
                "follows the size of the table.",
                stacklevel=2,
            )


def retire_others(variable: Any) -> None:
    """A new optimizer takes the variable over from any that deferred it before."""
    for each in _Table.of(variable).deferrals if isinstance(variable, keras.Variable) else ():
        each.closed = each.closed or "another optimizer has since been built for it"


def reader(variable: Any, axis: int) -> Callable[[Tensor, Tensor], Tensor]:
    """Readies a Keras variable for `gather`. Returns what brings the rows read up to date."""
    table, is_rows = _Table.of(variable), axis in (0, -len(variable.shape))
    table.gathered |= is_rows
    watch(variable)
    last = table.deferrals[-1] if table.deferrals and is_rows else None
    if last is not None:
        last.start()
    if last is not None and last.is_open:
        table.settle_before_each_call(aware_of=last)
        return last.backlog(last.parameter.local()).caught_up
    table.before_use()
    return lambda rows, indices: rows


def for_step(
    variable: Any, own: Deferral | None, parameter: Parameter, gradient: RawGradient | None
) -> Parameter:
    """The parameter as this step is to treat it: deferred or not."""
    if own is not None and gradient is not None:
        if parameter.constraint is not None:
            own.closed = own.closed or "it has a constraint"
        elif isinstance(gradient, Slices) and gradient.axis == 1:
            own.closed = own.closed or "only rows can be deferred, and its gradient has columns"
        elif not own.started:
            own.closed = own.closed or _NOT_GATHERED
        if own.closed and isinstance(gradient, Slices):
            own.warn(own.closed)
        elif own.is_open and not isinstance(gradient, Slices):
            own.warn("its gradient is dense, as with tied weights or a lookup inside a loop")
    own = own if own is not None and own.is_open else None
    if isinstance(variable, keras.Variable) and _Table.of(variable).deferrals:
        _Table.of(variable).settle_before_each_call(aware_of=own)
    return (
        parameter if own is None else replace(parameter, state=own.parameter.state, deferred=True)
    )
