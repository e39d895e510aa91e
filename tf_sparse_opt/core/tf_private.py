"""Every private TensorFlow name that the package relies on."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.control_flow_v2_func_graphs import CondBranchFuncGraph
from tensorflow.python.ops.resource_variable_ops import ResourceVariable
from tensorflow.python.saved_model import save_context

#: A function that has lost a variable that it created cannot be called.
_RETRACE_TOKENS: list[tf.Variable] = []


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


def _uncast(variable: Any) -> Any:
    """The variable inside Keras 2's AutoCastVariable."""
    return vars(variable).get("_variable", variable)  # `getattr` would read a mirrored variable.


def local_copy(variable: tf.Variable) -> tf.Variable:
    """The copy of a mirrored variable that belongs to the current replica or device."""
    variable = _uncast(variable)
    if isinstance(variable, tf.distribute.DistributedValues):
        return variable._get_on_device_or_primary()
    return variable


def all_copies(variable: Any) -> Any:
    """The mirrored variable of which this is one copy; otherwise the variable itself."""
    variable = _uncast(variable)
    holder = variable.handle if isinstance(variable, ResourceVariable) else variable
    container = vars(holder).get("_distributed_container")
    mirrored = container and container()
    return variable if mirrored is None else mirrored


def in_branch() -> bool:
    """Whether a branch of `tf.cond` is being traced."""
    return isinstance(next(traced_graphs(), None), CondBranchFuncGraph)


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

    if in_saved_model():
        return
    if tf.executing_eagerly():
        hook()
    for graph in traced_graphs():
        if not graph.is_control_flow_graph:
            _hooks_of(graph)[key] = hook


def _hooks_of(graph: Any) -> dict[Hashable, Callable[[], None]]:
    if not hasattr(graph, "_tso_hooks"):
        hooks: dict[Hashable, Callable[[], None]] = {}

        def capture() -> tuple[()]:
            # While another function is traced around this one, that passes the hooks on to it.
            for key, hook in hooks.items():
                before_each_call(key, hook)
            return ()

        # A value that is captured at call time, but that is no tensor and has no placeholder.
        graph.capture_call_time_value(capture, (), key=capture)
        graph._function_captures.by_ref_external[capture] = capture
        del graph._function_captures.by_ref_internal[capture]
        graph._tso_hooks = hooks
    return graph._tso_hooks


def has_hook(key: Hashable) -> bool:
    """Whether the function being traced already has that hook."""
    return any(key in getattr(graph, "_tso_hooks", ()) for graph in traced_graphs())


def trace_again() -> bool:
    """Makes the `tf.function` being traced discard this trace and start over, if it still can.

    It does so when its first trace creates a variable.
    """
    graph = next(traced_graphs())
    if not graph._variable_creator_stack:
        return False
    try:
        _RETRACE_TOKENS.append(tf.Variable(False, trainable=False))
    except ValueError:
        return False
    return True


@contextlib.contextmanager
def outside_saving() -> Iterator[None]:
    """Runs eagerly in the midst of `tf.saved_model.save`, seeing every copy of a variable."""
    context = save_context._save_context
    options = context.options()
    context.exit_save_context()
    try:
        with tf.__internal__.eager_context.eager_mode():
            yield
    finally:
        context.enter_save_context(options)
