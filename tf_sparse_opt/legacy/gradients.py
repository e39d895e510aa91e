"""Gradients in the form that Keras 2's hooks take: real tensors, paired with their variables.

The engine normally unscales, sums and clips a gradient as part of writing the weights. A hook that
a subclass overrides must be given the results, so these functions compute them separately.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

import tensorflow as tf

from tf_sparse_opt.backends.portable import BACKEND
from tf_sparse_opt.backends.portable.gradient import PortableGradient
from tf_sparse_opt.backends.portable.summation import sum_groups
from tf_sparse_opt.checks import MASKED
from tf_sparse_opt.core.scalars import cast_fields, integer, is_fixed_at
from tf_sparse_opt.core.slices import ColumnSlices, Slices, map_values, swap_axis
from tf_sparse_opt.core.types import Number, Tensor
from tf_sparse_opt.engine import norms, replicas
from tf_sparse_opt.engine.context import Context
from tf_sparse_opt.engine.options import Options
from tf_sparse_opt.engine.update import Source, Update
from tf_sparse_opt.frontend import scaling
from tf_sparse_opt.frontend.gradients import to_engine_gradient
from tf_sparse_opt.rules.sgd import Sgd
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.regions import WHOLE, along
from tf_sparse_opt.tf_compat import xla_ops

#: Gradients and their variables, as in Keras 2's `grads_and_vars`.
Pairs: TypeAlias = list[tuple[Any, tf.Variable]]


def parameter_of(variable: tf.Variable) -> Parameter:
    """Returns the variable as a `Parameter` that has no optimizer state yet."""
    if not isinstance(variable, tf.Variable):
        raise TypeError(
            "The optimizers in `legacy` update TensorFlow and Keras 2 variables; those of Keras 3 "
            "need the top-level classes. In a Keras 2 model, take the layers from `tf_keras` and "
            f"`tso.legacy.layers`. Received: {type(variable).__name__}"
        )
    return Parameter(variable.name.removesuffix(":0"), variable, constraint=variable.constraint)


def unscaled(pairs: Pairs, factor: Number) -> Pairs:
    """Returns the pairs with each gradient multiplied by `factor`, the inverse loss scale."""
    if is_fixed_at(factor, 1):
        return pairs
    return [(map_values(lambda x: scaling.multiply(x, factor), g), v) for g, v in pairs]


def summed_over_replicas(pairs: Pairs) -> Pairs:
    """Returns the pairs with each gradient summed over the replicas, as the engine sums it.

    Keras 2's own sum does not take `ColumnSlices`, and pads int64 indices with an op that has no
    GPU kernel.
    """
    if not replicas.are_several():
        return pairs
    given = [(place, parameter_of(v), g) for place, (g, v) in enumerate(pairs) if g is not None]
    parameters = [parameter for _, parameter, _ in given]
    raws = [to_engine_gradient(gradient, parameter) for _, parameter, gradient in given]
    totals = replicas.run_once(lambda sums: [each[0] for each in sums if each], parameters, raws)
    pairs = list(pairs)
    for (place, parameter, _), raw, total in zip(given, raws, totals, strict=True):
        if not isinstance(raw, Slices):
            gradient = tf.cast(total, raw.dtype)
        elif raw.axis:
            gradient = ColumnSlices(total.values, total.indices)
        else:
            gradient = tf.IndexedSlices(total.values, total.indices, integer(list(parameter.shape)))
        pairs[place] = gradient, pairs[place][1]
    return pairs


def sum_duplicates(slices: Slices, parameter: Parameter) -> tuple[Tensor, Tensor]:
    """Sums the values of repeated indices, and keeps the number and order of the entries.

    Returns the new values, with each index's sum at its first occurrence and zeros at its repeats,
    and a bool vector that is true at the first occurrences.
    """
    rows = tf.cast(slices.as_rows(), parameter.compute_dtype)
    group, count = tf.unique(slices.indices).idx, tf.size(slices.indices)
    places = tf.range(count)
    first = tf.equal(tf.gather(tf.math.unsorted_segment_min(places, group, count), group), places)
    sums = tf.gather(sum_groups(rows, group, count, parameter), group)
    return swap_axis(tf.where(along(first, 0, len(parameter.shape)), sums, 0), slices.axis), first


def of_static_length(slices: Slices) -> Slices:
    """Under XLA, pads rows that came from `tf.unique` with masked ones, to a static length.

    The engine pads only the indices. TensorFlow 2.15 cannot compile its step unless the values have
    a static length too.
    """
    if slices.indices.shape.is_fully_defined():
        return slices
    values, ids = map(xla_ops.at_full_length, (slices.values, slices.indices))
    is_real = tf.range(tf.size(ids)) < tf.size(slices.indices)
    return Slices(values, tf.where(is_real, tf.cast(ids, tf.int64), integer(MASKED)), axis=0)


def clipped(pairs: Iterable[tuple[Any, tf.Variable]], options: Options) -> Pairs:
    """Returns the pairs with the gradients clipped by `options`, as the engine clips them.

    Duplicates are summed first, and all parts of a partitioned variable share one norm.
    """
    pairs, context = list(pairs), Context(Sgd(), options, {}, calls=None)
    parts, updates = {}, []
    for place, (gradient, variable) in enumerate(pairs):
        if gradient is not None:
            parameter = parameter_of(variable)
            raw = to_engine_gradient(gradient, parameter)
            values = sum_duplicates(raw, parameter)[0] if isinstance(raw, Slices) else raw
            part = parts[place] = PortableGradient(WHOLE, tf.cast(values, parameter.compute_dtype))
            updates.append(Update(context, parameter, BACKEND, raw, part, None, [], _source(part)))
    for (place, part), measured in zip(parts.items(), norms.measure(context, updates), strict=True):
        values = cast_fields(measured.transform, part.values.dtype).gradient(part.values, None)
        pairs[place] = _with_values(pairs[place][0], values), pairs[place][1]
    return pairs


def _source(part: PortableGradient) -> Source:
    return Source(lambda visit: visit(part), part.region.is_nonempty, gate=None)


def _with_values(gradient: Any, values: Tensor) -> Any:
    return map_values(lambda old: tf.cast(values, old.dtype), gradient)
