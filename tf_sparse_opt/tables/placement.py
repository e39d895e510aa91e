"""Creating a table and its optimizer state on the devices that a layer's `placement` asks for."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import tensorflow as tf

from tf_sparse_opt.cluster.workers import Workers
from tf_sparse_opt.core.types import HOST, Tensor
from tf_sparse_opt.storage import rows, shards
from tf_sparse_opt.storage.parameter import Parameter, StateSpec
from tf_sparse_opt.tables.stores import sharded
from tf_sparse_opt.tables.table import Table
from tf_sparse_opt.tf_compat import tf_views
from tf_sparse_opt.tf_compat.host_variables import HostVariable, InPlace

PLACEMENTS = ("replicated", "sharded", "host")


@dataclass(frozen=True)
class Placement:
    """The devices and workers over which the rows of a table are spread."""

    #: This worker's devices. Empty if the table is replicated as the current strategy decides.
    devices: tuple[str, ...] = ()
    workers: Workers = field(default_factory=Workers)

    def shards(self, size: int) -> int:
        """The number of shards for `size` rows. It is 0 if the table is replicated.

        On a cluster, a table with fewer rows than there are devices is replicated.
        """
        count = self.workers.count * len(self.devices)
        if self.workers.are_several:
            return count if size >= count else 0
        return min(count, max(size, 1))


def resolve(placement: str, layer: str) -> Placement:
    """Returns what a `placement` argument means under the current strategy. Errors name `layer`."""
    if placement == "replicated":
        return Placement()
    strategy, kinds = tf.distribute.get_strategy(), tf.distribute
    served = isinstance(strategy, kinds.MirroredStrategy | kinds.OneDeviceStrategy)
    served |= placement == "sharded" and isinstance(strategy, kinds.MultiWorkerMirroredStrategy)
    if tf.distribute.has_strategy() and not served:
        raise ValueError(
            f"Layer '{layer}' cannot have `placement=\"{placement}\"` under "
            f"{type(strategy).__name__}. Use `MirroredStrategy` on one machine, or leave out "
            '`placement`. To split a table among machines, use `placement="sharded"` under '
            "`tso.distribute.MultiWorkerMirroredStrategy`."
        )
    if placement == "host":
        return Placement((HOST,))
    if strategy.num_replicas_in_sync == 1:
        return Placement()
    return Placement(tuple(strategy.extended.worker_devices), Workers.of(strategy))


def table_on(
    home: Placement, shape: tuple[int, ...], dtype: tf.DType, parts: Iterable[Tensor], name: str
) -> tf.Variable:
    """Creates a sharded or host table. `parts` yields its initial rows, whole or in chunks."""
    count = home.shards(shape[0])
    if count == 1:
        with tf.device(HOST):
            (value,) = parts
        table = _one_on(home.devices[0], lambda: value, name, trainable=True)
    else:
        table = _sharded(home, count, shape, lambda own: tf.zeros(own, dtype), name, trainable=True)
        with tf.device(HOST):
            first = 0
            for part in parts:
                for some, ids in rows.in_chunks(part.shape):
                    rows.write(table, ids + first, part[some])
                first += len(part)
    Table.of(table).place(home.devices)
    return table


def state_for(parameter: Parameter, spec: StateSpec, name: str) -> tf.Variable:
    """Creates one state variable for a sharded or host table.

    State that has an entry for each row lies on the same device as that row. Other state lies on
    the host of each worker.
    """

    def filled(shape: tuple[int, ...]) -> Tensor:
        return tf.fill(shape, tf.constant(spec.initial, spec.dtype))

    variable = parameter.variable
    if spec.by_rows and (own := shards.shards_of(variable)):
        home = Placement(tuple(part.device for part in own.parts), own.workers)
        return _sharded(home, home.shards(parameter.rows), spec.shape, filled, name, False)
    device = HOST if spec.by_rows and isinstance(variable, InPlace) else variable.device
    return _one_on(device, lambda: filled(spec.shape), name, trainable=False)


def _sharded(
    home: Placement,
    count: int,
    shape: tuple[int, ...],
    filled: Callable[[tuple[int, ...]], Tensor],
    name: str,
    trainable: bool,
) -> tf.Variable:
    parts, numbers = [], range(home.workers.index, count, home.workers.count)
    for number, device in zip(numbers, home.devices, strict=False):
        with tf.device(device):
            own = (len(range(number, shape[0], count)), *shape[1:])
            parts.append(tf_views.unmirrored(filled(own), name, trainable=False))
    return sharded.create(parts, shape[0], home.workers, name, trainable)


def _one_on(device: str, value: Callable[[], Tensor], name: str, trainable: bool) -> tf.Variable:
    with tf.device(device):
        if device == HOST:
            return HostVariable(value(), trainable, name=name)
        return tf_views.unmirrored(value(), name, trainable)
