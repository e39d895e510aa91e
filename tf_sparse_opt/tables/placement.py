"""Where a table and its state lie: the devices of each `placement`, and variables on them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.storage import shards
from tf_sparse_opt.storage.parameter import Parameter, State
from tf_sparse_opt.storage.variables import HOST
from tf_sparse_opt.tables.table import Table
from tf_sparse_opt.tf_compat import tf_views
from tf_sparse_opt.tf_compat.host_variables import HostVariable, InPlace

PLACEMENTS = ("replicated", "sharded", "host")


def check(placement: Any) -> str:
    if placement not in PLACEMENTS:
        raise ValueError(
            f"`placement` must be one of {PLACEMENTS}. Received: placement={placement!r}"
        )
    return placement


def devices_for(placement: str, layer: str) -> tuple[str, ...]:
    """The devices that share out the rows. Empty if the current strategy decides."""
    if placement == "replicated":
        return ()
    strategy = tf.distribute.get_strategy()
    served = isinstance(strategy, tf.distribute.MirroredStrategy | tf.distribute.OneDeviceStrategy)
    if tf.distribute.has_strategy() and not served:
        raise ValueError(
            f"Layer '{layer}' cannot have `placement=\"{placement}\"` under "
            f"{type(strategy).__name__}. Use `MirroredStrategy` on one machine, or leave out "
            "`placement`. To split a table among machines, use `tso.legacy` with a "
            "`ParameterServerStrategy`."
        )
    if placement == "host":
        return (HOST,)
    return tuple(strategy.extended.worker_devices) if strategy.num_replicas_in_sync > 1 else ()


def table_on(devices: Sequence[str], initial: Callable[[], Tensor], name: str) -> tf.Variable:
    """The initial value is made whole, on the host, so that it does not depend on the devices."""
    with tf.device(HOST):
        value = initial()
    used = devices[: max(len(value), 1)]

    def part(number: int) -> Tensor:
        with tf.device(HOST):
            return value if len(used) == 1 else value[number :: len(used)]

    table = _on(used, part, name, trainable=True, on_host=tuple(devices) == (HOST,))
    for variable in (table, *shards.parts_of(table)):
        Table.of(variable).devices = tuple(devices)
    return table


def state_for(parameter: Parameter, spec: State, name: str) -> tf.Variable:
    """Each row's state lies beside the row, and all other state on the host."""
    parts = shards.parts_of(parameter.variable) if spec.by_rows else [parameter.variable]

    def part(number: int) -> Tensor:
        shape = (parts[number].shape[0], *spec.shape[1:]) if spec.by_rows else spec.shape
        return tf.fill(shape, tf.constant(spec.initial, spec.dtype))

    on_host = spec.by_rows and isinstance(parameter.variable, InPlace)
    return _on([each.device for each in parts], part, name, trainable=False, on_host=on_host)


def _on(
    devices: Sequence[str], part: Callable[[int], Tensor], name: str, trainable: bool, on_host: bool
) -> tf.Variable:
    if on_host:
        with tf.device(HOST):
            return HostVariable(part(0), trainable, name=name)
    parts = []
    for number, device in enumerate(devices):
        with tf.device(device):
            parts.append(tf_views.unmirrored(part(number), name, trainable and len(devices) == 1))
    return parts[0] if len(parts) == 1 else shards.create(parts, name, trainable)
