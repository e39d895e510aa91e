"""Which variables get their updates in compiled calls, when XLA does not compile the whole step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tf_sparse_opt.core.slices import RawGradient, Slices
from tf_sparse_opt.engine.context import Context
from tf_sparse_opt.engine.features.constraints import is_plain_arithmetic
from tf_sparse_opt.storage import variables
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.shards import shards_of
from tf_sparse_opt.tf_compat import compiled_calls, tf_private


def marked(
    context: Context, parameters: Sequence[Parameter], gradients: Sequence[RawGradient | None]
) -> Sequence[Parameter]:
    """Returns one optimizer's parameters, with `in_compiled_call` set where that is possible."""
    if not compiled_calls.are_possible():
        return parameters
    flags = [_can_be_compiled(context, *pair) for pair in zip(parameters, gradients, strict=True)]
    options = context.options
    if options.global_clipnorm and options.accumulation_steps > 1:
        # The sums of gradients are measured in the call that writes them, which must have them all.
        devices = {tuple(copy.variable.device for copy in p.copies()) for p in parameters}
        if len(devices) > 1 or not all(flags):
            return parameters
    return [replace(p, in_compiled_call=flag) for p, flag in zip(parameters, flags, strict=True)]


def _can_be_compiled(context: Context, parameter: Parameter, gradient: RawGradient | None) -> bool:
    for copy in (copy for shard in parameter.shards() for copy in shard.copies()):
        is_beside = all(each.device == copy.variable.device for each in copy.state.values())
        if not (variables.is_on_gpu(copy.variable) and is_beside):
            return False
    if tf_private.partitioned_variable_of(parameter.variable) is not None:
        return False
    if shards_of(parameter.variable) and _has_state_for_all_shards(context):
        return False
    if parameter.overwrite and isinstance(gradient, Slices):
        return False
    return parameter.constraint is None or is_plain_arithmetic(parameter)


def _has_state_for_all_shards(context: Context) -> bool:
    """Whether the optimizer keeps state that a table's shards use together, on the host."""
    options = context.options
    has_options = options.accumulation_steps > 1 or options.ema_momentum is not None
    return has_options or bool(context.rule.slot_names("variable"))
