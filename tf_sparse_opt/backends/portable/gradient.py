"""A gradient whose sums are stored: an update is gather, rule, scatter."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_opt.backends.portable import summation
from tf_sparse_opt.backends.protocol import CatchUp, Gradient
from tf_sparse_opt.core import precision
from tf_sparse_opt.core.checks import check_shape
from tf_sparse_opt.core.parameter import Parameter
from tf_sparse_opt.core.regions import WHOLE, Region, along, gated
from tf_sparse_opt.core.scalars import cast_fields
from tf_sparse_opt.core.slices import RawGradient, Slices, swap_axis
from tf_sparse_opt.core.transform import Transform
from tf_sparse_opt.core.types import Gate, Tensor
from tf_sparse_opt.rules.base import Rule


class PortableGradient(Gradient):
    def __init__(self, region: Region, values: Tensor, checks: Sequence[Any] = ()) -> None:
        self.region, self.values, self.checks = region, values, list(checks)
        if region.ids is not None:
            self.length = region.ids.shape[0]

    @classmethod
    def of(cls, raw: RawGradient, parameter: Parameter, static: bool) -> PortableGradient:
        if isinstance(raw, Slices):
            return cls(*summation.sum_duplicates(raw, parameter, static))
        checks = check_shape(raw, parameter)
        values = tf.cast(raw, parameter.compute_dtype)
        values.set_shape(parameter.shape)
        return cls(WHOLE, values, checks)

    def with_idle_rows(self, parameter: Parameter) -> PortableGradient:
        axis = self.region.axis
        if axis is None:
            return self
        rows = swap_axis(self.region.once(self.values), axis)
        size = tf.constant(parameter.shape[axis], tf.int64)
        dense = tf.math.unsorted_segment_sum(rows, self.region.ids, size)
        return PortableGradient(WHOLE, swap_axis(dense, axis))

    def is_finite(self, parameter: Parameter) -> Tensor:
        return tf.reduce_all(tf.math.is_finite(self.region.once(self.values)))

    def square_sum(self, parameter: Parameter, transform: Transform) -> Tensor:
        w = precision.load(parameter, self.region) if transform.l2 else None
        g = cast_fields(transform, parameter.compute_dtype).gradient(self.values, w)
        return tf.cast(tf.reduce_sum(tf.square(self.region.once(g))), tf.float64)

    def update(
        self,
        parameter: Parameter,
        rule: Rule,
        coefficients: Any,
        transform: Transform,
        gate: Gate,
        rounding_key: Tensor | None = None,
        catch_up: CatchUp | None = None,
    ) -> None:
        assert catch_up is None
        region = self.region
        c = cast_fields(coefficients, parameter.compute_dtype)
        transform = cast_fields(transform, parameter.compute_dtype)
        slots = [parameter.state[name] for name in rule.slot_names("element")]
        old_w, *old_slots = precision.load(parameter, region), *map(region.read, slots)
        g = transform.gradient(self.values, old_w)
        for name in rule.slot_names("row"):
            c = self._begin_rows(parameter, parameter.state[name], rule, c, g, gate)
        w, *new_slots = rule.update(c, transform.weight(old_w), g, *old_slots)
        for slot, new, old in zip(slots, new_slots, old_slots, strict=True):
            region.write(slot, gated(gate, new, old))
        precision.store(parameter, region, w, old_w, gate, rounding_key)

    def _begin_rows(
        self, parameter: Parameter, slot: tf.Variable, rule: Rule, c: Any, g: Tensor, gate: Gate
    ) -> Any:
        rank, rows = len(parameter.shape), self.region.of_axis(0)
        squares = tf.square(self.region.once(g) if self.region.axis == 1 else g)
        total = tf.reduce_sum(squares, list(range(1, rank)), keepdims=True)
        old = along(rows.read(slot), 0, rank)
        c, new = rule.begin_rows(c, total / max(math.prod(parameter.shape[1:]), 1), old)
        rows.write(slot, tf.reshape(gated(gate, new, old), [-1]))
        return c
