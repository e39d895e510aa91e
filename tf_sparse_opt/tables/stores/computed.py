"""The store for rows that no kernel can read, because they do not lie in a variable of floats."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from tf_sparse_opt.backends.portable import pooling, rows
from tf_sparse_opt.core.bags import Bags
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.tables.stores.protocol import Store


@dataclass(frozen=True, eq=False)
class ComputedStore(Store):
    """Gets its rows from a function, and checks and pools them with stock ops.

    It serves tensors, partitioned variables, integer variables and optimizers' slots.
    """

    #: Returns the rows at some ids. It need not check them.
    rows_at: Callable[[Tensor], Tensor]
    shape: tf.TensorShape

    def read(self, ids: Tensor, name: str) -> Tensor:
        return rows.checked(self.rows_at, ids, name, self.shape)

    def sums(self, bags: Bags, name: str) -> Tensor:
        read = functools.partial(rows.checked, self.rows_at, name=name, shape=self.shape)
        return pooling.pool(bags, read)
