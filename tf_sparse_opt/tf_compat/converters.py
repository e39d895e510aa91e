"""What a traced function shows to the converters for ONNX and TFLite. It rests on private names.

Neither Keras nor a converter tells a layer what it is being traced for, and any SavedModel may be
converted later. So the graph itself has to suit both TensorFlow and the converters.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.tf_compat import tf_private
from tf_sparse_opt.tf_compat.rewrites import PRESERVED

#: The attribute that stops tf2onnx. It holds a layer's name, and changes no result.
ONNX_REFUSAL = "_tso_onnx_refusal"


def may_be_converted() -> bool:
    """Whether a function is being traced that is no step, and not compiled or vectorised."""
    if tf.executing_eagerly() or tf_private.in_step():
        return False
    return not (tf_private.in_xla() or tf_private.in_vectorized_map())


def without_bfloat16(tensor: Tensor) -> Tensor:
    """Casts bfloat16 to float32 if the tensor may reach tf2onnx, which misreads that dtype."""
    is_at_risk = tensor.dtype == tf.bfloat16 and may_be_converted()
    return tf.cast(tensor, tf.float32) if is_at_risk else tensor


def refused_by_onnx(tensor: Tensor, reason: str) -> Tensor:
    """Passes the tensor through an op at which tf2onnx raises, with `reason` in its message.

    An op that ONNX lacks would not do, since tf2onnx only logs it. But it raises for an attribute
    that refers to a function, and prints that attribute. TensorFlow and TFLite ignore it.
    """
    if not may_be_converted():
        return tensor

    def cannot_be_exported_to_onnx() -> None:
        """The attribute must name a real function, for `tf.saved_model.load`."""

    function = tf.function(cannot_be_exported_to_onnx, autograph=False).get_concrete_function()
    function.add_to_graph()
    value, tensor = tf.compat.v1.AttrValue, tf.identity(tensor)
    refusal = tf.compat.v1.NameAttrList(
        name=function.name, attr={"reason": value(s=reason.encode())}
    )
    tensor.op._set_attr(ONNX_REFUSAL, value(func=refusal))
    tensor.op._set_attr(*PRESERVED)
    return tensor


def with_convertible_form(
    name: str, fast: Callable[[], Tensor], convertible: Callable[[], Tensor], used: Sequence[Any]
) -> Tensor:
    """The result of two functions that agree: TensorFlow runs `fast`, converters see `convertible`.

    The graph calls `convertible`. Grappler's implementation selector puts `fast` in its place,
    as it does for the LSTM of Keras 2. Wherever it does not, the result is the same.

    Args:
        name: TensorFlow may exchange any functions of one name, even those of different layers.
            So it must determine the result for given inputs, and the shapes of the variables.
        fast, convertible: Functions without arguments.
        used: Every variable and tensor that either function reads.
    """
    if not may_be_converted():
        return fast()
    inputs = [x.handle if isinstance(x, tf.Variable) else x for x in used]
    if any(x.dtype != tf.resource and not tf.is_symbolic_tensor(x) for x in inputs):
        name = uuid.uuid4().hex  # An eager tensor may become a constant of the functions.
    interface = " ".join([name, *(f"{x.dtype.name}{x.shape}" for x in inputs)])

    def traced(function: Callable[[], Tensor], **attributes: str) -> Any:
        def with_inputs_in_order() -> Tensor:
            for tensor in inputs:
                tf.compat.v1.get_default_graph().capture(tensor)
            return function()

        attributes["api_implements"] = interface
        return tf.function(
            with_inputs_in_order, autograph=False, experimental_attributes=attributes
        ).get_concrete_function()

    called = traced(convertible)
    for device in ("CPU", "GPU"):  # A SavedModel may be served on either.
        replacement = traced(fast, api_preferred_device=device)
        assert list(map(id, replacement.captured_inputs)) == list(map(id, called.captured_inputs))
        replacement.add_to_graph()
    return called()
