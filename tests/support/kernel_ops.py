"""The ops that serve many variables, called for one."""

import tensorflow as tf

from tf_sparse_opt import kernels


def described(*shapes):
    sizes = [size for shape in shapes for size in shape]
    return {"names": ["w"] * len(shapes), "ranks": list(map(len, shapes)), "sizes": sizes}


def group(indices, values, shape, bags=None, scales=None, threads=0):
    """The distinct ids, their starts and the order; then the scales in that order, if any."""
    bags, scales = ([] if x is None else [x] for x in (bags, scales))
    about = {"axes": [0], "sorted": [0], "bagged": [len(bags)], "scaled": [len(scales)]}
    outputs = kernels.ops().tso_group(
        [tf.cast(indices, tf.int64)],
        [values],
        bags,
        scales,
        1,
        threads=threads,
        **about,
        **described(shape),
    )
    return [tensor for output in outputs for tensor in output]
