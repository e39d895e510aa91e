"""Looking inside a method that `tf.function` decorates. It rests on private names."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.eager.polymorphic_function.tf_method_target import TfMethodTarget


def unwrapped(method: Any) -> tuple[Any, Callable[..., Any]]:
    """Returns the object that a method is bound to, and the method without its `tf.function`.

    The returned method is still bound to the object. For a plain function, the object is None. A
    method that XLA compiles keeps its `tf.function`, and is also returned with None as its object.
    """
    target = getattr(getattr(method, "__wrapped__", None), "__self__", None)
    if not isinstance(target, TfMethodTarget):
        return getattr(method, "__self__", None), method
    if method._jit_compile:
        return None, method
    plain = method.__wrapped__.__func__.__get__(target.target)
    return target.target, autograph.convert(recursive=True)(plain) if method._autograph else plain
