"""How the rows of a sharded variable are laid out. tables/stores/sharded.py reads them.

Of n shards, shard i % n has row i, as its row `i // n`. Of w workers, worker k has the shards k,
k + w and so on, which make up its share (see cluster/routing.py). The variable itself stores
nothing, but to files, exports and gradient tapes it looks like an ordinary one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_opt.checks import MASKED
from tf_sparse_opt.cluster.workers import Workers
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.storage import rows
from tf_sparse_opt.storage.variables import copies, on_device_of
from tf_sparse_opt.tf_compat import tf_private, tf_views


class Shard(NamedTuple):
    """Says which shard a variable is: it is shard `number`, and there are `of` in all."""

    number: int
    of: int
    #: The shape of the unsharded variable, and a number that tells it from other variables.
    shape: tuple[int, ...]
    table_id: int
    workers: Workers

    @property
    def place(self) -> int:
        """The shard's place among those of this worker."""
        return self.number // self.workers.count

    @property
    def is_last_here(self) -> bool:
        """Whether it is the last of this worker's shards."""
        return self.number + self.workers.count >= self.of

    def unsharded_ids(self, own: Tensor) -> Tensor:
        """Converts numbers of rows within the shard to ids of the whole table."""
        return own * integer(self.of) + integer(self.number)


def route(ids: Tensor, count: int, only: int | None = None) -> list[tuple[Tensor, Tensor]]:
    """Splits a vector of int64 ids among `count` shards, or picks those of shard `only`.

    For each shard, returns the places of its ids in the vector, and their rows within the shard.
    """
    own = ids // integer(count)  # Division is the slowest op here, so it is done only once.
    holders = ids - own * integer(count)
    numbers = range(count) if only is None else [only]
    places = [tf.reshape(tf.where(tf.equal(holders, integer(i))), [-1]) for i in numbers]
    return [(among, tf.gather(own, among)) for among in places]


def own_ids(ids: Tensor, count: int, place: int, fill: int = MASKED) -> Tensor:
    """Like `route` for one of `count` shards, but keeps the shape: all other ids become `fill`."""
    if count == 1:
        return ids
    own = ids // integer(count)
    is_own = (ids >= 0) & tf.equal(ids - own * integer(count), integer(place))
    return tf.where(is_own, own, integer(fill))


def shards_of(variable: Any) -> Shards | None:
    """Returns the variable's shards; None if it has none, or while a SavedModel is traced."""
    guard = None if tf_private.in_saved_model() else tf_views.guard_of(variable)
    return guard if isinstance(guard, Shards) else None


def parts_of(variable: tf.Variable) -> Sequence[tf.Variable]:
    """The variables that store this worker's rows: its shards, or the variable itself."""
    guard = tf_views.guard_of(variable)
    return guard.parts if isinstance(guard, Shards) else [variable]


def workers_of(variable: tf.Variable) -> Workers:
    """The workers that hold the variable's shards. For an unsharded one, just this process."""
    guard = tf_views.guard_of(variable)
    return guard.workers if isinstance(guard, Shards) else Workers()


def spans_workers(variable: tf.Variable) -> bool:
    return workers_of(variable).are_several


def share_shape(variable: tf.Variable) -> tuple[int, ...]:
    """The shape of this worker's share. Unless the variable spans workers, that is all of it."""
    if not (workers := workers_of(variable)).are_several:
        return tuple(variable.shape)
    return (len(range(workers.index, variable.shape[0], workers.count)), *variable.shape[1:])


class Shards:
    """The shards of one variable that this worker holds. `ShardedStore` reads and writes them."""

    def __init__(
        self, shape: Sequence[int], parts: Sequence[tf.Variable], workers: Workers
    ) -> None:
        self.shape, self.parts, self.workers = tuple(shape), tuple(parts), workers

    def __iter__(self) -> Iterator[tuple[Shard, tf.Variable]]:
        workers = self.workers
        for place, part in enumerate(self.parts):
            number, count = workers.index + workers.count * place, workers.count * len(self.parts)
            yield Shard(number, count, self.shape, id(self), workers), part


def read_common(variable: tf.Variable, ids: Tensor) -> Tensor:
    """Reads rows for which all workers ask at once. If there are no ids, nothing is sent."""
    if not spans_workers(variable):
        with on_device_of(copies(variable)[0]):
            return rows.read(variable, ids)
    none = tf.zeros([0, *variable.shape[1:]], variable.dtype)
    return tf.cond(tf.size(ids) > 0, lambda: rows.read(variable, ids), lambda: none)
