"""Which ops have no GPU kernel in TensorFlow's registry."""

import contextlib
import functools

import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

kernels_of = functools.cache(kernels.get_registered_kernels_for_op)
needs_registry = pytest.mark.skipif(
    not tf.test.is_built_with_cuda(), reason="this TensorFlow has no GPU kernels to list"
)


@contextlib.contextmanager
def soft_placement():
    """As users have it: such an op runs on the host. It is only for a stock optimizer's own."""
    before = tf.config.get_soft_device_placement()
    tf.config.set_soft_device_placement(True)
    try:
        yield
    finally:
        tf.config.set_soft_device_placement(before)


def has_gpu_kernel(op):
    def allows(constraint):
        value = op.get_attr(constraint.name)
        return value.as_datatype_enum in constraint.allowed_values.list.type

    return any(
        kernel.device_type in ("GPU", "DEFAULT") and all(map(allows, kernel.constraint))
        for kernel in kernels_of(op.type).kernel
    )


def is_error_message(op):
    """The text of an index check, which is pinned to the host."""
    return op.type == "Const" and op.outputs[0].dtype == tf.string and "CPU" in op.device


def missing(ops):
    ops = [op for op in ops if not is_error_message(op)]
    types = lambda op: [tensor.dtype.name for tensor in op.inputs]  # noqa: E731
    return {f"{op.type} {types(op)}" for op in ops if not has_gpu_kernel(op)}
