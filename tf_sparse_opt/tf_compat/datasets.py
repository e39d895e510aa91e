"""What a dataset is made of. It rests on private names."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

#: The readers whose files TensorFlow deals out to the workers.
_READERS = ("TFRecordDataset", "TextLineDataset", "FixedLengthRecordDataset")


def reads_files(dataset: tf.data.Dataset) -> bool:
    """A reader is a stage, or an op in a stage's function or in one that this calls."""
    names = []
    for stage in _stages(dataset):
        names.append(type(stage).__name__)
        for graph in _graphs(stage):
            names += [n.op for f in graph.as_graph_def().library.function for n in f.node_def]
            names += [op.type for op in graph.get_operations()]
    return any(name.startswith(_READERS) for name in names)


def shuffles_without_seed(dataset: tf.data.Dataset) -> bool:
    """By `Dataset.shuffle`, or as older releases of Keras 3 shuffle arrays."""
    seeds = []
    for stage in _stages(dataset):
        if type(stage).__name__ == "_ShuffleDataset":
            seeds.append([tf.get_static_value(seed) for seed in (stage._seed, stage._seed2)])
        seeds += [
            [op.get_attr("seed"), op.get_attr("seed2")]
            for graph in _graphs(stage)
            for op in graph.get_operations()
            if op.type == "RandomShuffle" and graph.name.endswith("_permutation")
        ]
    return [0, 0] in seeds


def _stages(dataset: tf.data.Dataset) -> Iterator[Any]:
    yield dataset
    for source in dataset._inputs():
        yield from _stages(source)


def _graphs(stage: Any) -> list[tf.Graph]:
    return [each.function.graph for each in stage._functions()]
