"""`Store`: the two reads that every kind of table offers."""

from __future__ import annotations

import abc

from tf_sparse_opt.core.bags import Bags
from tf_sparse_opt.core.types import Tensor


class Store(abc.ABC):
    """Reads the rows of one table as they are now, with any pending steps applied.

    Both reads raise for an id that is out of range, and call the table `name` in that error. XLA
    cannot raise, and gives NaN. The gradient for the table is `tf.IndexedSlices`.
    """

    @abc.abstractmethod
    def read(self, ids: Tensor, name: str) -> Tensor:
        """Returns the rows at int64 ids of any shape."""

    @abc.abstractmethod
    def pool(self, bags: Bags, name: str) -> Tensor:
        """Returns the weighted sum of each bag's rows, in at least 32 bits."""
