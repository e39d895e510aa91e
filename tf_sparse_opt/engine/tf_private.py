"""Every private TensorFlow name that the engine relies on."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.saved_model import save_context


def in_xla() -> bool:
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def in_saved_model() -> bool:
    """Whether the function being traced is going into a SavedModel."""
    return bool(save_context.in_save_context())


def can_merge_replicas() -> bool:
    return not tf.__internal__.distribute.strategy_supports_no_merge_call()


def is_sharded(variable: Any) -> bool:
    return isinstance(variable, tf.__internal__.distribute.ShardedVariable)


def sharded_owner(variable: tf.Variable) -> Any:
    """The partitioned variable of which this is a shard, or None."""
    container = getattr(variable, "_sharded_container", None)
    return container and container()


def local_copy(variable: tf.Variable) -> tf.Variable:
    """The copy of a mirrored variable that belongs to the current replica or device."""
    variable = getattr(variable, "_variable", variable)  # Keras 2's AutoCastVariable.
    if isinstance(variable, tf.distribute.DistributedValues):
        return variable._get_on_device_or_primary()
    return variable


def read_dtype(variable: tf.Variable) -> tf.DType:
    """The dtype that a read gives: for Keras 2's AutoCastVariable, that of the layer."""
    return getattr(variable, "_cast_dtype", variable.dtype)


def traced_graphs() -> Iterator[Any]:
    """The function graphs under construction, innermost first."""
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while isinstance(graph, tf.__internal__.FuncGraph):
        yield graph
        graph = graph.outer_graph


def before_each_call(key: Hashable, hook: Callable[[], None]) -> None:
    """Runs `hook` eagerly before each call of the function being traced; when eager, runs it now.

    It adds nothing to the graph, so it works under XLA and does not stand in the way of export.
    """

    def capture() -> tuple[()]:
        hook()
        return ()

    if tf.executing_eagerly():
        hook()
    elif not in_saved_model():
        for graph in traced_graphs():
            if not graph.is_control_flow_graph:
                graph.capture_call_time_value(capture, (), key=key)
