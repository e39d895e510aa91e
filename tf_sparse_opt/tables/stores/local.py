"""The store for rows that lie in one variable on one device."""

from __future__ import annotations

import weakref

import tensorflow as tf

from tf_sparse_opt.backends.choice import choose
from tf_sparse_opt.backends.pending import Pending
from tf_sparse_opt.backends.protocol import Backend
from tf_sparse_opt.core.bags import Bags
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.shards import Shard
from tf_sparse_opt.tables.stores.protocol import Store


class LocalStore(Store):
    """Chooses the back end for one copy or one shard of a table, and has it read the rows.

    `fused` is the `fused` option of the table's optimizer: whether to use this package's kernels.
    """

    #: Whether steps of the table can be deferred.
    deferrable = False

    def __init__(self, variable: tf.Variable, fused: bool | None) -> None:
        # A deferred store is held by its variable, and a cycle would keep the memory for longer.
        self._variable, self._fused = weakref.ref(variable), fused

    def _backend(self, name: str) -> Backend:
        return choose(self._variable(), name, fused=self._fused)

    def pending(self) -> Pending | None:
        """The pending steps that a read must apply. None if there can be none."""
        return None

    def read(self, ids: Tensor, name: str) -> Tensor:
        table = Parameter(name, self._variable(), deferrable=self.deferrable)
        return self._backend(name).lookup(table, ids, self.pending())

    def pool(self, bags: Bags, name: str, shard: Shard | None = None) -> Tensor:
        table = Parameter(name, self._variable(), shard=shard)
        return self._backend(name).pool(table, bags, self.pending())
