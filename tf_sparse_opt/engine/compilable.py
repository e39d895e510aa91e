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
    options, is_sharded = context.options, shards_of(parameter.variable) is not None
    # Shards share these slots, which lie on the host. A call gets and returns their values.
    shared = context.rule.slot_names("variable") if is_sharded else ()
    for copy in (copy for shard in parameter.shards() for copy in shard.copies()):
        devices = {slot.device for name, slot in copy.state.items() if name not in shared}
        if not variables.is_on_gpu(copy.variable) or devices - {copy.variable.device}:
            return False
    # These options keep more state on the host for all shards, or need a further exchange of norms.
    has_state = options.accumulation_steps > 1 or options.ema_momentum is not None
    if is_sharded and (has_state or (shared and options.l2)):
        return False
    is_partitioned = tf_private.partitioned_variable_of(parameter.variable) is not None
    if is_partitioned or (parameter.overwrite and isinstance(gradient, Slices)):
        return False
    return parameter.constraint is None or is_plain_arithmetic(parameter)
