"""Whether the CUDA kernels can run on a device."""

from __future__ import annotations

import functools

import tensorflow as tf

from tf_sparse_opt.backends.cuda import nvrtc, pooling
from tf_sparse_opt.core.bags import Bags
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.tf_compat import tf_private, tf_views

#: The first TensorFlow whose XLA is known to launch PTX.
_FIRST = (2, 22)


def absence(device: str) -> str | None:
    """Returns why the CUDA kernels cannot run on the device; None if they can."""
    if tuple(map(int, tf.__version__.split(".")[:2])) < _FIRST:
        return f"The CUDA kernels need TensorFlow {_FIRST[0]}.{_FIRST[1]}, not {tf.__version__}."
    if nvrtc.library() is None:
        return "The CUDA kernels need NVRTC 12: `pip install 'tensorflow[and-cuda]'`."
    return trial(device)


@functools.cache
def trial(device: str) -> str | None:
    """Tries a tiny pooled lookup on the device. Returns what went wrong, or None.

    An old GPU or driver then fails here, and not in a user's step.
    """
    with tf.init_scope(), tf.device(device), tf_private.unrecorded():
        table = Parameter("trial", tf_views.unmirrored(tf.eye(4), "trial", False))
        bags = Bags(tf.constant([[1, 3]], tf.int64), None, None, False)
        try:
            sums = pooling.pool(table, bags, None).numpy().tolist()
        except (tf.errors.OpError, RuntimeError) as error:
            return f"The CUDA kernels do not run on {device}: {error}"
    return None if sums == [[0, 1, 0, 1]] else f"A CUDA kernel gave a wrong result on {device}."
