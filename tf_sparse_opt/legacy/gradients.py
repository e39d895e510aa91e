"""Gradients in the form that Keras 2's hooks take: real tensors, paired with their variables.

The engine unscales, sums and clips on the way to its write. A hook must be shown the results.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

import tensorflow as tf

from tf_sparse_opt.backends.portable import BACKEND
from tf_sparse_opt.backends.portable.gradient import PortableGradient
from tf_sparse_opt.backends.portable.summation import sum_groups
from tf_sparse_opt.core.scalars import cast_fields, integer, is_fixed_at
from tf_sparse_opt.core.slices import ColumnSlices, Slices, map_values, swap_axis
from tf_sparse_opt.core.types import Number, Tensor
from tf_sparse_opt.engine import norms, replicas
from tf_sparse_opt.engine.context import Context
from tf_sparse_opt.engine.options import Options
from tf_sparse_opt.engine.update import Source, Update
from tf_sparse_opt.frontend import scaling
from tf_sparse_opt.frontend.gradients import standardise
from tf_sparse_opt.rules.sgd import Sgd
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.regions import WHOLE, along

Pairs: TypeAlias = list[tuple[Any, Any]]


def describe(variable: tf.Variable) -> Parameter:
    if not isinstance(variable, tf.Variable):
        raise TypeError(
            "The optimizers in `legacy` update TensorFlow and Keras 2 variables; those of Keras 3 "
            "need the top-level classes. In a Keras 2 model, take the layers from `tf_keras` and "
            f"`tso.legacy.layers`. Received: {type(variable).__name__}"
        )
    return Parameter(variable.name.removesuffix(":0"), variable, constraint=variable.constraint)


def unscaled(pairs: Pairs, factor: Number) -> Pairs:
    if is_fixed_at(factor, 1):
        return pairs
    return [(map_values(lambda x: scaling.multiply(x, factor), g), v) for g, v in pairs]


def summed(pairs: Pairs) -> Pairs:
    """Sums over replicas as the engine does.

    Keras 2's sum knows no columns, and pads int64 indices with an op that has no GPU kernel.
    """
    if not replicas.are_several():
        return pairs
    given = [(place, describe(v), g) for place, (g, v) in enumerate(pairs) if g is not None]
    parameters = [parameter for _, parameter, _ in given]
    raws = [standardise(gradient, parameter) for _, parameter, gradient in given]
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


def pool(slices: Slices, parameter: Parameter) -> tuple[Tensor, Tensor]:
    """Values with each index's sum at its first place and zeros at its repeats; which are first."""
    rows = tf.cast(slices.as_rows(), parameter.compute_dtype)
    group, count = tf.unique(slices.indices).idx, tf.size(slices.indices)
    places = tf.range(count)
    first = tf.equal(tf.gather(tf.math.unsorted_segment_min(places, group, count), group), places)
    sums = tf.gather(sum_groups(rows, group, count, parameter), group)
    return swap_axis(tf.where(along(first, 0, len(parameter.shape)), sums, 0), slices.axis), first


def clipped(pairs: Iterable[tuple[Any, Any]], options: Options) -> Pairs:
    """Clips as the engine does: after duplicates are summed, and with one norm for all shards."""
    pairs, context = list(pairs), Context(Sgd(), options, {}, calls=None)
    parts, updates = {}, []
    for place, (gradient, variable) in enumerate(pairs):
        if gradient is not None:
            parameter = describe(variable)
            raw = standardise(gradient, parameter)
            values = pool(raw, parameter)[0] if isinstance(raw, Slices) else raw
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
