"""Choosing what a step does with the idle rows of each variable.

The choice is one of five modes. The first three are also values of the optimizer's `idle_rows`.

- "skip": idle rows and their slots stay as they are.
- "update": every idle row takes an idle step at once, in a pass over the table.
- "defer": the idle steps are noted, and a row gets them when it is next needed.
- "project": as "skip", but idle rows get the variable's constraint once.
- "fade": the slots of idle rows decay, and their weights stay.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from tf_sparse_opt.core.slices import RawGradient, Slices
from tf_sparse_opt.engine.context import Context
from tf_sparse_opt.engine.options import Options
from tf_sparse_opt.rules.base import Rule
from tf_sparse_opt.rules.idle import Shrinking
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.tables.deferred.slots import DeferredSlots
from tf_sparse_opt.tables.optimizer_state import cost_warning
from tf_sparse_opt.tables.table import Table
from tf_sparse_opt.tf_compat import tf_private

#: Up to this many elements, a pass over a table is cheaper than deferring (benchmarks/lookups.py).
SMALL = 1 << 18

#: Values of `Choice.cause`: why a step passes over a whole table, and the remedy.
STOCK_LOOKUP = (
    "this package does not see every read of it. For a stock Embedding call `tso.convert(model)`. "
    "Otherwise use a `keras.Variable`, read it with `tso.gather` before any `tf.function` uses it "
    'in another way, and pass `idle_rows="defer"`'
)
_NO_OWNER = (
    "no layer of this package built it, so an earlier `tf.function` might read stale rows. If "
    'none reads it other than by `tso.gather`, pass `idle_rows="defer"`'
)
_DENSE = (
    "its gradient is dense. For a tied softmax use `tso.layers.SampledSoftmax`, for a regularizer "
    "the optimizer's `weight_decay`, and otherwise read it with `tso.gather`"
)
_CONSTRAINED = (
    "it has a constraint. Remove that, or use one of Keras's own that acts on each row, such as "
    "`MaxNorm(axis=1)`, with `Adagrad` or plain `SGD`"
)
_KERAS_2 = "Keras 2's class moves them on every step, and only Keras 3 can defer. Move to that"


class Choice(NamedTuple):
    """The mode that a variable's idle rows get in a step, and the cause if that is costly."""

    mode: str
    #: Why the step must visit every row, and the remedy. It is empty if the step is flat, or if the
    #: cost deserves no warning, as when the table is small or the user asked for "update".
    cause: str = ""


def is_small(shape: tuple[int, ...]) -> bool:
    return math.prod(shape) <= SMALL


def no_closed_form(rule: Rule, options: Options) -> str | None:
    """Returns why an optimizer with this rule and options cannot defer; None if it can."""
    idle = rule.idle()
    if idle is None or options.fixed is None:
        return "its idle steps have no closed form"
    if options.l2 and not idle.takes_l2:
        return "with `l2` its idle steps have no closed form (with `weight_decay` they have)"
    if options.ema_momentum is not None:
        return "with `use_ema` its idle steps have no closed form"
    return idle.objection(options.fixed)


def choose(parameter: Parameter, rule: Rule, options: Options, axis: int | None) -> Choice:
    """Returns the cheapest mode that gives the results which `options.idle_rows` asks for.

    `axis` is 0 for a gradient of rows, 1 for a gradient of columns, and None for a dense one.
    """
    asked, table = options.idle_rows, Table.of(parameter.variable)
    if asked in ("skip", "update"):
        return Choice(asked)
    is_still = _leaves_idle_rows_alone(parameter, rule, options)
    if is_still and parameter.constraint is None:
        return Choice("skip")
    # The small table of a converted layer is left as it was, even if "defer" is asked for later.
    may_defer = asked == "defer" and not table.state.has_stock_traces
    is_cheap = is_small(parameter.unsharded_shape) and not may_defer
    is_no_table = axis is None and table.pending is None
    every_row = "fade" if asked == "fade" else "update"
    if is_cheap or is_no_table or tf_private.in_saved_model():
        return Choice(every_row)
    if options.fixed is None:
        return Choice(every_row, _KERAS_2)
    if cause := _why_reads_may_be_stale(table, asked):
        return Choice("update", cause)
    if axis is None:
        return Choice("update", _DENSE)
    if axis == 1:
        return Choice("update", "its gradient has columns. Keep what is looked up in rows")
    if parameter.constraint is not None:
        if is_still and parameter.projection and options.ema_momentum is None:
            return Choice("project")
        return Choice("update", _CONSTRAINED)
    if reason := no_closed_form(rule, options):
        return Choice("update", f"for this optimizer, {reason}. Use other settings or another rule")
    if options.master_weights and parameter.is_16_bit:
        return Choice("update", "it has `master_weights`. Leave them out")
    return Choice("defer")


def _leaves_idle_rows_alone(parameter: Parameter, rule: Rule, options: Options) -> bool:
    """Whether an idle step is known to change neither weights nor slots, constraints aside."""
    if options.fixed is None or not isinstance(rule.idle(), Shrinking):
        return False
    decays = parameter.decays and options.fixed["weight_decay"] != 0
    return not (decays or options.l2)


def _why_reads_may_be_stale(table: Table, asked: str) -> str | None:
    """Returns why a read of the table might miss pending steps; None if no read would.

    `asked` is the optimizer's `idle_rows`.
    """
    if table.state.has_stock_traces:
        return (
            "it was converted without the fused kernels, which stop earlier traces from reading "
            'stale rows. Install them or, with no such trace, convert with `idle_rows="defer"`'
        )
    if table.pending is not None:
        return None if table.state.owned_by_layer or asked == "defer" else _NO_OWNER
    if table.state.owned_by_layer:
        return "it is not an ordinary variable of this machine. Keep it off parameter servers"
    return STOCK_LOOKUP


def prepare(
    parameter: Parameter, raw: RawGradient | None, context: Context, slots: DeferredSlots | None
) -> list[Parameter]:
    """Chooses the mode for idle rows, and returns the parameter's copies with that mode set.

    It warns if the step must pass over a large table. `raw` is the gradient, or None without one.
    `slots` are the optimizer's slots that deferring moves to the backlog, if it may defer.
    """
    axis = raw.axis if isinstance(raw, Slices) else 0 if raw is None else None
    mode, cause = choose(parameter, context.rule, context.options, axis)
    if cause and raw is not None:
        cost_warning(parameter)(cause)
    if context.options.idle_rows == "update":
        Table.of(parameter.variable).note_idle_rows_updated()
    if slots is None:
        return replace(parameter, idle_rows=mode).copies()
    idle, fixed = context.idle if mode == "defer" else None, context.options.fixed
    terms = idle.terms(fixed) if idle and fixed else None
    return slots.for_step(replace(parameter, idle_rows=mode), idle, terms)
