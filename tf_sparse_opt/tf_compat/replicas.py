"""Values that differ between the replicas of a strategy, and values that are the same on all."""

from __future__ import annotations

import collections
from collections.abc import Iterable, MutableSequence
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute.values import Mirrored

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.tf_compat import tf_private


class ReplicaList(MutableSequence[Any]):
    """A list of which each replica sees its own. Code outside the replicas sees the first one's.

    Replicas share their Python objects, and take turns at every merge call. So with a plain list,
    a replica would find the next one's entries after such a call.
    """

    def __init__(self, entries: Iterable[Any] = ()) -> None:
        self._lists: dict[int, list[Any]] = collections.defaultdict(list)
        self.extend(entries)

    @property
    def _own(self) -> list[Any]:
        return self._lists[tf_private.local_replica() or 0]

    def __len__(self) -> int:
        return len(self._own)

    def __getitem__(self, index: Any) -> Any:
        return self._own[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._own[index] = value

    def __delitem__(self, index: Any) -> None:
        del self._own[index]

    def insert(self, index: int, value: Any) -> None:
        self._own.insert(index, value)


def mirrored(strategy: tf.distribute.Strategy, value: Tensor) -> Any:
    """Declares that all workers have this value, so that its mean over them needs no collective."""
    return Mirrored([value] * len(strategy.extended.worker_devices))
