"""`Store`: the reads that every kind of table offers."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from tf_sparse_opt.core.bags import Bags
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.tables.combiners import combined


@dataclass(frozen=True)
class Preparation:
    """What the caller of a lookup has done for it already, and what must still be done first."""

    #: Whether every id is sure to be in range. A compiled lookup then has no check, for which the
    #: host would wait.
    ids_are_valid: bool = False
    #: Is called with the copy, or with each local shard, just before its rows are read, and on its
    #: device. In a compiled lookup that is inside the call. So it may use no variable of another
    #: device, and each tensor in its closure must have a static length or be padded.
    first: Callable[[tf.Variable], None] | None = None


UNPREPARED = Preparation()


class Store(abc.ABC):
    """Reads the rows of one table as they are now, with any pending steps applied.

    All reads raise for an id that is out of range, and call the table `name` in that error. XLA
    cannot raise, and gives NaN. The gradient for the table is `tf.IndexedSlices`.
    """

    @abc.abstractmethod
    def read(self, ids: Tensor, name: str) -> Tensor:
        """Returns the rows at int64 ids of any shape."""

    @abc.abstractmethod
    def sums(self, bags: Bags, name: str) -> Tensor:
        """Returns the weighted sum of each bag's rows, in at least 32 bits."""

    def pool(self, bags: Bags, name: str) -> Tensor:
        """Returns the sums with the bags' combiner applied."""
        return combined(functools.partial(self.sums, name=name), bags)

    def compiled(self, preparation: Preparation) -> Store | None:
        """Returns a store that reads the same rows in compiled calls; None if there is none.

        That store carries out the preparation itself.
        """
        return None
