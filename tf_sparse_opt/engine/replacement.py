"""Keras's `overwrite_with_gradient`: variables that are set to their gradient, with no rule."""

from __future__ import annotations

import tensorflow as tf

from tf_sparse_opt.backends.portable.gradient import PortableGradient
from tf_sparse_opt.core.slices import RawGradient
from tf_sparse_opt.core.types import Gate
from tf_sparse_opt.engine.features.accumulation import SUM
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.regions import both_gates, gated
from tf_sparse_opt.storage.variables import assign, read
from tf_sparse_opt.tf_compat import tf_private


def replace_value(parameter: Parameter, raw: RawGradient, due: Gate, gate: Gate) -> None:
    """Sets the variable to the gradient `raw`, if `gate` allows.

    With accumulation, as in Keras, it keeps the element-wise maximum of the gradients, and sets the
    variable to that when the accumulation is `due`.
    """
    gradient = PortableGradient.of(raw, parameter, tf_private.in_xla())
    value = gradient.dense(parameter)
    if due is not None:
        peak = parameter.state[SUM]
        old = read(peak)
        value = tf.maximum(value, old)
        assign(peak, gated(gate, tf.where(due, tf.zeros_like(value), value), old))
    value = tf.cast(value, parameter.dtype)
    assign(parameter.variable, gated(both_gates(gate, due), value, read(parameter.variable)))
