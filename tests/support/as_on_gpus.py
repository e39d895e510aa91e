"""A step in its form for GPUs, on CPUs. The first CPU is the host, and two others are GPUs."""

import contextlib
import functools
from unittest import mock

import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness
from tf_sparse_opt.storage import variables
from tf_sparse_opt.tf_compat import compiled_calls, tf_private

#: The portable path; and the default, where the CUDA kernels have their stand-in.
PATHS = {"portable": False} | ({"cuda": None} if "CPU" in harness.CUDA_DEVICES else {})
each_path = pytest.mark.parametrize("fused", PATHS.values(), ids=PATHS)

_NO_WORK = {"Const", "Identity", "IdentityN", "NoOp", "Placeholder", "ReadVariableOp"}
#: On a GPU, the host needs a result of the device to run these, or to go on after them.
_WAITS = {"Assert", "If", "StatelessIf", "While", "StatelessWhile", "Unique", "Where"}
_WAITS |= {"DynamicPartition", "PyFunc"}
#: These give a tensor's shape, which the host knows without waiting for its values.
_SHAPES = {"Shape", "ShapeN", "Size", "VariableShape"}


def is_off_host(placed):
    return not placed.device.endswith("CPU:0")


def scope():
    return mock.patch.object(variables, "is_on_gpu", is_off_host)


@functools.cache
def two_gpus():
    return tso.distribute.MirroredStrategy(["CPU:1", "CPU:2"])


def is_compiled_call(op):
    return op.node_def.attr["_XlaMustCompile"].b


def called_graph(op):
    return tf_private.function_graph(op, op.get_attr("f").name)


def counted_ops(graph):
    """The ops that TensorFlow would launch one by one, and those that it would prune."""
    ops = []
    for op in graph.get_operations():
        if "PartitionedCall" in op.type and not is_compiled_call(op):
            ops += counted_ops(called_graph(op))
        elif op.type not in _NO_WORK:
            ops.append(op)
    return ops


def compiled_calls_of(graph):
    """The name and the device's number of each compiled call."""
    calls = filter(is_compiled_call, counted_ops(graph))
    return [(called_graph(op).name, op.device.rpartition(":")[2]) for op in calls]


def waits_in_a_row(graph):
    """The most times that the host must wait for a GPU, one after another, to run the graph."""

    @functools.cache
    def visit(op):
        """The waits up to the op's end, and whether a GPU has computed its result."""
        inputs = [visit(tensor.op) for tensor in op.inputs]
        inputs = [(waits, is_computed and op.type not in _SHAPES) for waits, is_computed in inputs]
        controls = list(map(visit, op.control_inputs))
        is_on_host = not is_off_host(op)
        needs_values = op.type in _WAITS or is_on_host
        depths = [waits + (is_computed and needs_values) for waits, is_computed in inputs]
        depths += [waits + (is_computed and is_on_host) for waits, is_computed in controls]
        is_computed = op.type in ("ReadVariableOp", "ResourceGather") or is_compiled_call(op)
        is_computed |= any(each for _, each in inputs)
        return max(depths, default=0), is_computed and not needs_values

    for op in graph.get_operations():  # In this order the recursion stays shallow.
        visit(op)
    ends = [tensor.op for tensor in graph.outputs] + list(graph.control_outputs)
    return max(visit(op)[0] for op in ends)


@contextlib.contextmanager
def counting_programs():
    """Gives a list that has, for each compiled call, the set of the shapes that it has run with.

    XLA compiles a program for each of them.
    """
    programs, call = [], compiled_calls.call

    def watched(function, device, name):
        result, seen = call(function, device, name), set()
        operations = tf.compat.v1.get_default_graph().get_operations()
        op = next(filter(is_compiled_call, reversed(operations)))
        with tf.device("CPU:0"):
            shapes = [tf.shape(x) for x in op.inputs if x.dtype != tf.resource]
            tf.numpy_function(lambda x: seen.add(tuple(x)), [tf.concat(shapes, 0)], [])
        programs.append(seen)
        return result

    with mock.patch.object(compiled_calls, "call", watched):
        yield programs
