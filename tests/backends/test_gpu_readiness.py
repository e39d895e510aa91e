"""What can be known about GPUs on a machine without one."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

import tf_sparse_opt as tso
from support import harness
from support.harness import KERAS_3, Run, random_sparse
from support.options import OPTIONS

#: Ops that make a GPU wait for the host, or the host for a GPU.
ROUND_TRIPS = {"If", "StatelessIf", "While", "StatelessWhile", "Unique", "Where", "PrintV2"}

kernels_of = functools.cache(kernels.get_registered_kernels_for_op)


def has_gpu_kernel(op):
    def allows(constraint):
        value = op.get_attr(constraint.name)
        return value.as_datatype_enum in constraint.allowed_values.list.type

    return any(
        kernel.device_type in ("GPU", "DEFAULT") and all(map(allows, kernel.constraint))
        for kernel in kernels_of(op.type).kernel
    )


def portable_ops(front, name, dtype="float32", axis=0, **arguments):
    """The ops of a lookup and a loss-scaled step, in the form that they take on a GPU."""
    weights, wrap = [np.ones((9, 4)), np.ones(3)], front.ours.LossScaleOptimizer
    run = Run(front, harness.STATIC, name, weights, dtype=dtype, wrap=wrap, **arguments).build()
    gradients = run.tensors([random_sparse(np.random.default_rng(0), (9, 4), axis=axis), [1, 1, 1]])

    def step(gradients):
        tso.gather(run.variables[0], gradients[0].indices, axis)
        run.optimizer.scale_loss(1.0)
        run.apply(gradients)

    with run.path.scope():
        return list(
            harness.all_operations(
                tf.function(step, autograph=False).get_concrete_function(gradients).graph
            )
        )


def is_error_message(op):
    """The text of an index check, which is pinned to the host."""
    return op.type == "Const" and op.outputs[0].dtype == tf.string and "CPU" in op.device


def missing(ops):
    ops = [op for op in ops if not is_error_message(op)]
    types = lambda op: [tensor.dtype.name for tensor in op.inputs]  # noqa: E731
    return {f"{op.type} {types(op)}" for op in ops if not has_gpu_kernel(op)}


needs_registry = pytest.mark.skipif(
    not tf.test.is_built_with_cuda(), reason="this TensorFlow has no GPU kernels to list"
)


@needs_registry
@harness.each_case
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_rule_has_gpu_kernels_and_no_round_trip(front, name, arguments, dtype):
    ops = portable_ops(front, name, dtype, **arguments)
    assert missing(ops) == set()
    assert not {op.type for op in ops} & ROUND_TRIPS


@needs_registry
@pytest.mark.parametrize("option", ["clipvalue", "clipnorm", "update", "together"])
@pytest.mark.parametrize(
    "dtype, master_weights", [("float32", False), ("float16", True), ("bfloat16", False)]
)
@pytest.mark.parametrize("axis", [0, 1])
def test_every_option_has_gpu_kernels(option, dtype, master_weights, axis):
    options = OPTIONS[option] | {"master_weights": master_weights}
    ops = portable_ops(KERAS_3, "NovoGrad", dtype, axis, **options)
    assert missing(ops) == set()
    assert not {op.type for op in ops} & ROUND_TRIPS


@needs_registry
def test_the_check_sees_an_op_without_a_gpu_kernel():
    graph = tf.function(lambda: tf.strings.as_string(1.0)).get_concrete_function().graph
    assert missing(graph.get_operations()) == {"AsString ['float32']"}


@harness.each_layout
def test_the_mixed_precision_train_step_compiles_under_xla(front, device, name, arguments):
    front.keras.mixed_precision.set_global_policy("mixed_float16")
    with tf.device(device):
        model = harness.table_model(front)
        inner = getattr(front.ours, name)(**arguments)
        model.compile(
            front.ours.LossScaleOptimizer(inner, initial_scale=8.0), "mse", jit_compile=True
        )
        before = model.get_weights()[0]
        model.train_on_batch(*harness.table_data())
    assert model.jit_compile
    assert (model.get_weights()[0] != before).any()
