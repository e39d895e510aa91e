"""Small uses of TensorFlow's private names. Larger ones have their own files in this folder."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.eager import context, forwardprop_util, record
from tensorflow.python.framework import op_callbacks
from tensorflow.python.ops.control_flow_v2_func_graphs import (
    CondBranchFuncGraph,
    WhileBodyFuncGraph,
)
from tensorflow.python.ops.parallel_for import pfor
from tensorflow.python.ops.resource_variable_ops import (
    ResourceVariable,
    default_variable_creator_v2,
    variable_accessed,
)
from tensorflow.python.saved_model import save_context

#: The name scope in which `tf.vectorized_map` traces its function.
_VECTORIZED = re.compile(r"(^|/)loop_body(_\d+)?(/|$)")
_ABOUT, _TRACE_AGAIN, _DRY_RUN = "_tso_about", "tso_trace_again", "dry run"
_Value = TypeVar("_Value")


def in_xla() -> bool:
    """Whether the code being traced will be compiled by XLA."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def with_gradient(
    name: str, about: str, result: tf.Tensor, inputs: Sequence[tf.Tensor]
) -> tf.Tensor:
    """Returns `result`, with the gradient that `register_gradient` has registered as `name`.

    That gradient is taken with respect to `inputs`, and is given the text `about`.
    `tf.custom_gradient` would register a new function for each call, which keeps its variables
    alive for ever.
    """
    inputs = list(map(tf.convert_to_tensor, inputs))  # Tapes must see a handle being captured.
    with unrecorded():
        inputs.insert(0, tf.stop_gradient(result))
        if tf.executing_eagerly():
            result = tf.identity(result)
        else:
            with result.graph.gradient_override_map({"IdentityN": name}):
                result = tf.identity_n(inputs)[0]
            result.op._set_attr(_ABOUT, tf.compat.v1.AttrValue(s=about.encode()))
    tf.__internal__.record_gradient(name, inputs, (_ABOUT, about), [result])
    return result


def register_gradient(name: str, function: Callable[..., Sequence[Any]]) -> None:
    """Registers a gradient for `with_gradient`.

    `function` gets the text `about`, the inputs, a flag for each that says whether its gradient is
    wanted, the result, and the gradient of the result.
    """

    @tf.RegisterGradient(name)
    def gradient(op: Any, upstream: tf.Tensor, *others: Any) -> list[Any]:
        if op is None:  # A SavedModel asks, so that the loaded function can be differentiated.
            tf.Assert(False, ["A CUDA kernel of tf_sparse_opt has no gradient in a SavedModel."])
            return [None] * (1 + len(others))
        about = op.get_attr(_ABOUT).decode() if isinstance(op, tf.Operation) else op.attrs[1]
        wanted = [is_gradient_wanted(op, i) for i in range(1, len(op.inputs))]
        return [None, *function(about, op.inputs[1:], wanted, op.inputs[0], upstream)]


def with_backward(value: tf.Tensor, backward: Callable[[Any], Any]) -> tf.Tensor:
    """Returns the value, whose gradient then passes through `backward`.

    A saved graph has a plain `Identity` in its place.
    """
    with unrecorded():
        result = tf.identity(value)
    if not tf.executing_eagerly():
        result.op._gradient_function = lambda _, gradient: backward(gradient)
    record.record_operation("Identity", [result], [value], lambda g: [backward(g)], lambda t: [t])
    return result


def in_saved_model() -> bool:
    """Whether the function being traced is going into a SavedModel."""
    return bool(save_context.in_save_context())


def can_merge_replicas() -> bool:
    """Whether the current strategy lets a replica call `merge_call`."""
    return not tf.__internal__.distribute.strategy_supports_no_merge_call()


def is_sharded(variable: Any) -> bool:
    """Whether it is one of TensorFlow's partitioned variables, as on parameter servers."""
    return isinstance(variable, tf.__internal__.distribute.ShardedVariable)


def partitioned_variable_of(variable: tf.Variable) -> Any:
    """The partitioned variable of which this variable is a part, or None."""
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
    """Returns the mirrored variable of which this is a copy. Any other is returned as it is."""
    variable = _uncast(variable)
    if isinstance(variable, ResourceVariable):
        container = getattr(variable.handle, "_distributed_container", None)
    else:
        container = vars(variable).get("_distributed_container")
    mirrored = container and container()
    return variable if mirrored is None else mirrored


def in_branch() -> bool:
    """Whether a branch of `tf.cond` is being traced."""
    return isinstance(next(traced_graphs(), None), CondBranchFuncGraph)


def keep_as_one_op(result: tf.Tensor) -> None:
    """Keeps the `tf.cond` that gave `result` as one op. Lowered, it would visit both branches."""
    op = result.op.inputs[0].op
    op._set_attr("_lower_using_switch_merge", tf.compat.v1.AttrValue(b=False))


def in_loop() -> bool:
    """Whether what is being traced lies, at any depth, in the body of a `tf.while_loop`."""
    return any(isinstance(graph, WhileBodyFuncGraph) for graph in traced_graphs())


def local_replica() -> int | None:
    """The place of the current replica among several of this process; None outside of one."""
    replica = tf.distribute.get_replica_context()
    if replica is None or replica.num_replicas_in_sync == 1:
        return None
    return replica_number() % len(replica.strategy.extended.worker_devices)


def replica_number() -> int:
    """The place of the current replica among those of all workers."""
    return int(tf.distribute.get_replica_context()._replica_id_in_sync_group)


@contextlib.contextmanager
def across_replicas() -> Iterator[None]:
    """Within it, an assignment in one replica's thread reaches every copy of a variable."""
    mode = distribute_lib._CrossReplicaThreadMode(tf.distribute.get_strategy())
    distribute_lib._push_per_thread_mode(mode)
    try:
        yield
    finally:
        distribute_lib._pop_per_thread_mode()


def has_tangent(value: Any) -> bool:
    """Whether a `tf.autodiff.ForwardAccumulator` is following the tensor or variable."""
    if isinstance(value, tf.Variable):  # In a graph, it follows the captured handle.
        value = tf.convert_to_tensor(value.handle)
    return bool(forwardprop_util.pack_tangents([value]).tangents)


def unrecorded() -> contextlib.AbstractContextManager[None]:
    """Hides the ops within from every tape and forward accumulator."""
    return record.stop_recording()


def run_independently(op: tf.Operation) -> None:
    """Takes a stateful op that uses no variable out of the chain in which a function runs those.

    The op still runs in each call. But it waits for no other, and no other waits for it.
    """
    if (manager := getattr(op.graph, "experimental_acd_manager", None)) is not None:
        manager.run_independently(op)


def in_vectorized_map() -> bool:
    return any(is_vectorized_scope(graph.get_name_scope()) for graph in traced_graphs())


def is_vectorized_scope(name: str) -> bool:
    """Whether the name of a scope or of an op lies within a function that is being vectorised."""
    return bool(_VECTORIZED.search(name))


def vectorizes_sparse_reads() -> bool:
    """Whether `tf.vectorized_map` can convert `ResourceGather`, as it cannot in older releases."""
    return "ResourceGather" in pfor._pfor_converter_registry


def function_graph(op: tf.Operation, name: str) -> Any:
    """The graph of a function that the op calls, or None if its own graph does not hold it."""
    function = op.graph._get_function(name)
    return None if function is None else function.graph


def read_dtype(variable: tf.Variable) -> tf.DType:
    """The dtype that a read gives: for Keras 2's AutoCastVariable, that of the layer."""
    return getattr(variable, "_cast_dtype", variable.dtype)


def watching_ops(watch: Callable[[str, Any], None]) -> contextlib.AbstractContextManager[None]:
    """Calls `watch` with the type and inputs of each op that this thread has run or traced."""
    return with_op_callback(lambda kind, inputs, *_, **__: watch(tf.compat.as_str(kind), inputs))


@contextlib.contextmanager
def with_op_callback(callback: Callable[..., Any]) -> Iterator[None]:
    """Within the block, TensorFlow calls `callback` for each op that this thread runs or traces."""
    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


@contextlib.contextmanager
def without_op_callbacks() -> Iterator[None]:
    """Hides this thread's ops from TensorFlow's debugging tools, and from `watching_ops`."""
    callbacks = context.context().op_callbacks
    before = list(callbacks)
    callbacks.clear()
    try:
        yield
    finally:
        callbacks[:] = before


def traced_graphs() -> Iterator[tf.Graph]:
    """The function graphs under construction, innermost first."""
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while isinstance(graph, tf.__internal__.FuncGraph):
        yield graph
        graph = graph.outer_graph


def under_tape() -> bool:
    """Whether a gradient tape may be recording."""
    return bool(record.could_possibly_record())


def in_step() -> bool:
    """Whether the caller is under a gradient tape or within `Strategy.run`.

    Keras takes each step of `fit`, `evaluate` and `predict` through `run`, also without a strategy.
    A function that is traced to be exported is in neither.
    """
    replica = tf.distribute.get_replica_context()
    return under_tape() or replica not in (None, distribute_lib._get_default_replica_context())


def note_access(variable: tf.Variable) -> None:
    """Makes tapes watch a variable that an op is about to use through its handle."""
    variable_accessed(variable)


def is_gradient_wanted(op: Any, index: int) -> bool:
    """In a gradient function, whether the caller needs the gradient of the input at `index`."""
    return index not in (getattr(op, "skip_input_indices", None) or ())


def function_being_traced() -> tf.Graph | None:
    """The graph of the innermost function being traced, skipping branches and loops; or None."""
    return next((graph for graph in traced_graphs() if not graph.is_control_flow_graph), None)


def in_graph_without_function() -> bool:
    """Whether ops are going into a graph that was opened by hand, and not by a `tf.function`."""
    graph = function_being_traced()
    return graph is not None and graph.structured_input_signature is None


def declare_dry_run() -> None:
    """Declares that the function being traced will never run. Those that it calls still may."""
    notes_of_function().add(_DRY_RUN)


def in_dry_run() -> bool:
    return _DRY_RUN in notes_of_function()


def in_lasting_function() -> bool:
    """Whether a function is being traced that may later run on this process's variables.

    That is false for a dry run, and for a function that is going into a SavedModel.
    """
    return not (tf.executing_eagerly() or in_saved_model() or in_dry_run())


def has_value(variable: tf.Variable) -> bool:
    """Whether the variable is initialised. Inside the `tf.function` that creates it, it is not."""
    with tf.init_scope():
        return bool(tf.raw_ops.VarIsInitializedOp(resource=variable.handle))


def is_captured(variable: tf.Variable) -> bool:
    """Whether a function that is being traced has already used the variable."""
    captures = (outer for graph in traced_graphs() for outer in graph.external_captures)
    return any(outer is variable.handle for outer in captures)


def once_per_graph(
    key: Hashable, make: Callable[[], _Value], graph: tf.Graph | None = None
) -> _Value:
    """Returns the result of `make`, which is called once for each key and graph.

    The graph is by default the one being traced. An eager caller gets a new result each time.
    """
    if tf.executing_eagerly():
        return make()
    graph = tf.compat.v1.get_default_graph() if graph is None else graph
    made = graph._tso_shared = getattr(graph, "_tso_shared", {})
    if key not in made:
        made[key] = make()
    return made[key]


def notes_of_function() -> set[str]:
    """A set of notes about the function being traced, which its branches and loops share."""
    graph = function_being_traced()
    return set() if graph is None else once_per_graph(notes_of_function, set, graph)


def without_second_trace() -> contextlib.AbstractContextManager[Any]:
    """Hides new variables from a `tf.function`, which would trace itself again on seeing one.

    They must be made eagerly. Every other variable creator, such as a strategy's, still runs.
    """

    def create(seen: Callable[..., Any], **arguments: Any) -> Any:
        is_seen = arguments.get("name") == _TRACE_AGAIN
        return (seen if is_seen else default_variable_creator_v2)(**arguments)

    return tf.compat.v1.get_default_graph()._variable_creator_scope(create, 60)


def trace_again() -> None:
    """Makes a `tf.function` that is in its first trace make a second, by creating a variable."""
    tf.Variable(0.0, trainable=False, name=_TRACE_AGAIN)


@contextlib.contextmanager
def unoptimized() -> Iterator[None]:
    """Within the block, this thread's functions run as traced, with no constant folded."""
    config, eager = tf.compat.v1.ConfigProto(), context.context()
    config.CopyFrom(eager.config)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    before = eager.function_call_options
    eager.function_call_options = context.FunctionCallOptions(config_proto=config)
    try:
        yield
    finally:
        eager.function_call_options = before
