"""A distributed dataset whose elements the package makes itself. It rests on private names."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.distribute import input_lib, values


class BatchSplitter(NamedTuple):
    """The function and spec by which a `SplitDataset` gives each replica its part of a batch."""

    strategy: tf.distribute.Strategy
    #: The spec of one replica's part of an element.
    part_spec: Any
    #: Takes the splitter and the iterator, and gives the next element as an optional.
    split_next: Callable[[BatchSplitter, tf.data.Iterator], tf.experimental.Optional]

    @property
    def spec(self) -> Any:
        """The spec of a distributed element. A None in it stands once for all replicas."""

        def of_leaf(spec: tf.TypeSpec) -> tf.TypeSpec:
            if spec.value_type is type(None):
                return spec
            return values.PerReplicaSpec(*[spec] * len(self.strategy.extended.worker_devices))

        return tf.nest.map_structure(of_leaf, self.part_spec)


def spec_of_first_replica(spec: Any) -> Any:
    """Returns the first replica's part of the `element_spec` of any distributed dataset."""
    return tf.nest.map_structure(lambda leaf: getattr(leaf, "_value_specs", [leaf])[0], spec)


class _Distributed(tf.__internal__.CompositeTensor):
    """The base of the distributed dataset and its iterator.

    It is a composite tensor, so that a new instance does not make a function that takes it trace
    again.
    """

    def __init__(self, source: Any, splitter: BatchSplitter) -> None:
        self._source, self._splitter = source, splitter

    @property
    def element_spec(self) -> Any:
        return self._splitter.spec

    @property
    def _type_spec(self) -> _Spec:
        return _Spec(type(self), tf.type_spec_from_value(self._source), self._splitter)


class SplitDataset(_Distributed, input_lib.DistributedDataset):
    """A distributed dataset whose `BatchSplitter` splits each element of a source dataset.

    It fetches no further ahead than its source does. Keras recognises it by its second base class.
    """

    def __iter__(self) -> _Iterator:
        with tf.device("CPU:0"):
            return _Iterator(iter(self._source), self._splitter)

    @property
    def cardinality(self) -> int:
        return int(input_lib._cardinality(self._source))


class _Iterator(_Distributed, tf.distribute.DistributedIterator):
    """The iterator of a `SplitDataset`."""

    def __iter__(self) -> _Iterator:
        return self

    def __next__(self) -> Any:
        try:
            return self.get_next()
        except tf.errors.OutOfRangeError:
            raise StopIteration from None

    def get_next_as_optional(self) -> tf.experimental.Optional:
        return self._splitter.split_next(self._splitter, self._source)

    def get_next(self, name: str | None = None) -> Any:
        def past_the_end() -> Any:
            """The branch for an exhausted source, whose `get_next` raises `OutOfRangeError`.

            The rest of the branch never runs, but it puts a collective into the branch, so a traced
            step with collectives waits for the branch. Otherwise the step's counter might advance
            first, and on some workers only.
            """
            with tf.control_dependencies(tf.nest.flatten(self._source.get_next())[:1]):
                return self.get_next_as_optional().get_value()

        optional = self.get_next_as_optional()
        with tf.device("CPU:0"):
            return tf.cond(optional.has_value(), optional.get_value, past_the_end)


class _Spec(tf.TypeSpec):
    """The type spec of a `_Distributed`, whose only component is its source."""

    def __init__(
        self, kind: type[_Distributed], source: tf.TypeSpec, splitter: BatchSplitter
    ) -> None:
        self._kind, self._source, self._splitter = kind, source, splitter

    @property
    def value_type(self) -> type[_Distributed]:
        return self._kind

    def _serialize(self) -> tuple[Any, ...]:
        return self._source, id(self._splitter.strategy), id(self._splitter.split_next)

    def most_specific_common_supertype(self, others: Any) -> _Spec | None:
        return self if all(self == other for other in others) else None

    def _without_tensor_names(self) -> _Spec:
        return self

    @property
    def _component_specs(self) -> tf.TypeSpec:
        return self._source

    def _to_components(self, value: _Distributed) -> Any:
        return value._source

    def _from_components(self, source: Any) -> _Distributed:
        return self._kind(source, self._splitter)
