"""The store for rows that lie in one variable on one device."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable

import tensorflow as tf

from tf_sparse_opt.backends.choice import choose
from tf_sparse_opt.backends.pending import Pending
from tf_sparse_opt.backends.protocol import Backend
from tf_sparse_opt.core.bags import Bags
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.shards import Shard
from tf_sparse_opt.tables.stores.compiled import CompiledStore, may_compile
from tf_sparse_opt.tables.stores.protocol import Preparation, Store
from tf_sparse_opt.tf_compat import python_gradients, tf_private


class LocalStore(Store):
    """Chooses the back end for one copy or one shard of a table, and has it read the rows.

    `fused` is the `fused` option of the table's optimizer: whether to use this package's kernels.
    """

    #: Whether steps of the table can be deferred.
    deferrable = False

    def __init__(self, variable: tf.Variable, fused: bool | None) -> None:
        # A deferred store is held by its variable, and a cycle would keep the memory for longer.
        self._variable, self._fused = weakref.ref(variable), fused
        self._shard: Shard | None = None

    @property
    def variable(self) -> tf.Variable:
        return self._variable()

    def _backend(self, name: str) -> Backend:
        return choose(self.variable, name, fused=self._fused)

    def pending(self) -> Pending | None:
        """The pending steps that a read must apply. None if there can be none."""
        return None

    def read(self, ids: Tensor, name: str) -> Tensor:
        table = Parameter(name, self.variable, shard=self._shard, deferrable=self.deferrable)
        return self._backend(name).lookup(table, ids, self.pending())

    def sums(self, bags: Bags, name: str) -> Tensor:
        table = Parameter(name, self.variable, shard=self._shard)
        return self._backend(name).pool(table, bags, self.pending())

    def as_shard(self, shard: Shard) -> LocalStore:
        """Returns the same store for a shard, whose reads tapes and exports do not see."""
        store = copy.copy(self)
        store._shard = shard
        return store

    def compiled(self, preparation: Preparation) -> Store | None:
        if not may_compile([variable := self.variable]):
            return None

        def tie(rows: Tensor, slices_of: Callable[[Tensor], tf.IndexedSlices]) -> Tensor:
            tf_private.note_access(variable)
            return python_gradients.also_for(variable.handle, rows, slices_of)

        return CompiledStore([self], tuple(variable.shape), preparation, self, tie)
