"""The types of the package's tensors and scalars."""

from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

#: TensorFlow's name for the host: the CPU, with the machine's main memory.
HOST = "/device:CPU:0"

Tensor: TypeAlias = tf.Tensor
Array: TypeAlias = np.ndarray[Any, Any]
#: A Python float where the value is fixed, which costs no op; otherwise a scalar tensor.
Number: TypeAlias = float | Tensor
#: Whether a write takes effect: a bool scalar, or None for always. Gating writes, instead of
#: branching around them, keeps the decision on the device and XLA's updates in place.
Gate: TypeAlias = Tensor | None
