"""Keeping the batches of a Python generator, which cannot start over.

Under a strategy Keras looks at the first batch, and then makes a new iterator. All that the first
one has fetched ahead would be lost.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tf_sparse_opt.keras3 import private as keras_private

#: A first pass of more batches is no look at the first one, as that of `predict` is not.
_MOST_AHEAD = 64


def without_losses(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """If it is of such a generator, one whose second pass begins where its first did."""
    if (start := keras_private.generator_of(dataset)) is None:
        return dataset
    # It fetches two ahead. AUTOTUNE could fetch more than are kept.
    replaying = _Replaying(start)
    return tf.data.Dataset.from_generator(
        replaying, output_signature=dataset.element_spec
    ).prefetch(2)


class _Replaying:
    def __init__(self, start: Callable[[], Iterator[Any]]) -> None:
        self._start, self._passes = start, itertools.count()
        self._again: Iterator[Any] | None = None

    def __call__(self) -> Iterator[Any]:
        if next(self._passes):
            again, self._again = self._again, None
            yield from again or self._start()
            return
        first, self._again = itertools.tee(self._start())
        for number, batch in enumerate(first):
            if number == _MOST_AHEAD:
                self._again = None
            yield batch
