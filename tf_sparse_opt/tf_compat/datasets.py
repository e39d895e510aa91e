"""A distributed dataset whose elements the package makes itself. It rests on private names."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.distribute import input_lib


class Dealer(NamedTuple):
    """How a strategy's replicas get their elements from an ordinary iterator."""

    strategy: tf.distribute.Strategy
    #: The spec of one replica's part of an element.
    part_spec: Any
    #: Takes the dealer and the iterator, and gives the next element as an optional.
    deal: Callable[[Dealer, tf.data.Iterator], tf.experimental.Optional]

    @property
    def spec(self) -> Any:
        return input_lib._create_distributed_tensor_spec(self.strategy, self.part_spec)


def spec_of_first_replica(spec: Any) -> Any:
    """From the `element_spec` of any distributed dataset."""
    return tf.nest.map_structure(lambda leaf: getattr(leaf, "_value_specs", [leaf])[0], spec)


class DealtDataset(input_lib._IterableInput):
    """A `tf.distribute.DistributedDataset` that fetches no further ahead than its source does."""

    def __init__(self, source: tf.data.Dataset, dealer: Dealer) -> None:
        self._source, self._dealer = source, dealer

    def __iter__(self) -> _Iterator:
        with tf.device("CPU:0"):
            return _Iterator(iter(self._source), self._dealer)

    @property
    def element_spec(self) -> Any:
        return self._dealer.spec

    @property
    def cardinality(self) -> int:
        return int(input_lib._cardinality(self._source))


class _Iterator(tf.distribute.DistributedIterator, tf.__internal__.CompositeTensor):
    """As a composite tensor, a new iterator does not make a function that takes it trace again."""

    def __init__(self, source: tf.data.Iterator, dealer: Dealer) -> None:
        self._source, self._dealer = source, dealer

    def __iter__(self) -> _Iterator:
        return self

    def __next__(self) -> Any:
        try:
            return self.get_next()
        except tf.errors.OutOfRangeError:
            raise StopIteration from None

    def get_next_as_optional(self) -> tf.experimental.Optional:
        return self._dealer.deal(self._dealer, self._source)

    def get_next(self, name: str | None = None) -> Any:
        optional = self.get_next_as_optional()

        def past_the_end() -> Any:
            missing = self._source.get_next()  # It raises `OutOfRangeError`.
            with tf.control_dependencies(tf.nest.flatten(missing)[:1]):
                return optional.get_value()

        with tf.device("CPU:0"):
            return tf.cond(optional.has_value(), optional.get_value, past_the_end)

    @property
    def element_spec(self) -> Any:
        return self._dealer.spec

    @property
    def _type_spec(self) -> _IteratorSpec:
        return _IteratorSpec(tf.type_spec_from_value(self._source), self._dealer)


class _IteratorSpec(tf.TypeSpec):
    value_type = _Iterator

    def __init__(self, source: tf.data.IteratorSpec, dealer: Dealer) -> None:
        self._source, self._dealer = source, dealer

    def _serialize(self) -> tuple[Any, ...]:
        return self._source, id(self._dealer.strategy), id(self._dealer.deal)

    def most_specific_common_supertype(self, others: Any) -> _IteratorSpec | None:
        return self if all(self == other for other in others) else None

    def _without_tensor_names(self) -> _IteratorSpec:
        return self

    @property
    def _component_specs(self) -> tf.data.IteratorSpec:
        return self._source

    def _to_components(self, value: _Iterator) -> tf.data.Iterator:
        return value._source

    def _from_components(self, source: tf.data.Iterator) -> _Iterator:
        return _Iterator(source, self._dealer)
