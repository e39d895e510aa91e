"""One variable's share of a step, on one device."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import tensorflow as tf

from tf_sparse_opt.engine import (
    accumulation,
    averaging,
    constraints,
    deferral,
    paths,
    precision,
    tf_private,
)
from tf_sparse_opt.engine.fused import FusedGradient
from tf_sparse_opt.engine.gradient import Gradient
from tf_sparse_opt.engine.parameter import Parameter, assign, beside, read
from tf_sparse_opt.engine.portable import PortableGradient
from tf_sparse_opt.engine.regions import WHOLE, Gate, Region, both, gated
from tf_sparse_opt.engine.row_set import RowSet
from tf_sparse_opt.engine.settings import Settings
from tf_sparse_opt.engine.slices import RawGradient, Slices
from tf_sparse_opt.engine.transform import Transform
from tf_sparse_opt.rules.base import Number, Tensor

#: Under XLA, the rows per pass over a set when this step has no gradient to take the size from.
_DEFAULT_CHUNK = 1024


class Update:
    """Accumulates on construction; then gives norms, and last of all writes.

    The gradient that reaches the rule comes in parts. There is one, except for an accumulated
    gradient under XLA, which is cut into chunks of a static size.
    """

    def __init__(
        self, settings: Settings, parameter: Parameter, gradient: Gradient | None, gate: Gate
    ) -> None:
        self.settings, self.parameter, self.gate = settings, parameter, gate
        self._sweeps = paths.sweeps(parameter, settings.options)
        self._axis = _sparse_axis(parameter, gradient)
        self._constrains_whole = self._constraint_mixes_slices()
        self._over_parts: Callable[[Callable[[Gradient], Number]], Number]
        if settings.due is not None:
            self._accumulate(gradient)
        else:
            assert gradient is not None
            self._nonempty = gradient.region.is_nonempty
            part = self._swept(gradient)
            self._over_parts = lambda visit: visit(part)

    def is_nonempty(self) -> Gate:
        return self._nonempty() if self.settings.options.idle_rows == "skip" else None

    def square_sum(self, transform: Transform) -> Tensor:
        with beside(self.parameter.variable):
            return self._over_parts(lambda part: part.square_sum(self.parameter, transform))

    def write(self, transform: Transform, norm: tuple[Tensor, Gate] | None) -> None:
        """`norm` is for rules that need it: its square, and whether the gradient has any entry."""
        settings, parameter, gate = self.settings, self.parameter, self.gate
        coefficients, decay = settings.coefficients(parameter.decays)
        transform = transform._replace(decay=decay)
        if norm is not None:
            slots = [parameter.state[name] for name in settings.rule.slot_names("variable")]
            old = [tf.cast(tf.reshape(read(slot), []), tf.float64) for slot in slots]
            coefficients, *new = settings.rule.begin_variable(coefficients, norm[0], *old)
            for slot, value, before in zip(slots, new, old, strict=True):
                value = tf.cast(gated(both(gate, norm[1]), value, before), slot.dtype)
                assign(slot, tf.reshape(value, slot.shape))
        key = precision.rounding_key(parameter, settings.calls)

        backlog = None
        if parameter.deferred:
            backlog = deferral.Backlog(parameter, settings.rule, settings.options.fused)
            backlog.sweep(gate)

        def write_part(part: Gradient) -> float:
            if backlog:
                backlog.before_write(part.region, gate)
            if not self._constrains_whole:
                self._before_write(part.region, gate)
            part.update(parameter, settings.rule, coefficients, transform, gate, key)
            if not self._constrains_whole:
                constraints.apply(parameter, part.region, gate)
            return 0.0

        if self._constrains_whole:
            self._before_write(WHOLE, gate)
        self._over_parts(write_part)
        if self._constrains_whole:
            constraints.apply(parameter, WHOLE, gate)
        if backlog:
            backlog.add_step(coefficients, transform, gate)
        if settings.due is not None:
            self._forget_accumulated()

    def _before_write(self, region: Region, gate: Gate) -> None:
        averaging.before_write(self.parameter, region, self.settings, gate)

    def _swept(self, gradient: Gradient) -> Gradient:
        return gradient.with_idle_rows(self.parameter) if self._sweeps else gradient

    def _constraint_mixes_slices(self) -> bool:
        p = self.parameter
        if p.constraint is None or self._axis is None or self._sweeps:
            return False
        key = ("constraint", id(p.constraint), self._axis)
        if key not in p.notes:
            p.notes[key] = not constraints.acts_on_slices(
                p.constraint, p.shape, p.dtype, self._axis
            )
            if p.notes[key]:
                kind = ("row", "column")[self._axis]
                warnings.warn(
                    f"The constraint of variable '{p.name}' does not act on each {kind} alone, so "
                    f"every step applies it to the whole variable. One that does, such as "
                    f"`MaxNorm(axis={1 - self._axis})`, costs only the {kind}s of the batch.",
                    stacklevel=2,
                )
        return p.notes[key]

    def _accumulate(self, gradient: Gradient | None) -> None:
        settings, parameter, rule = self.settings, self.parameter, self.settings.rule
        waiting = RowSet(parameter, accumulation.WAITING)
        if gradient is not None:
            accumulation.add(parameter, gradient, settings.unscale, self.gate)
            if parameter.constraint is not None:  # Keras constrains between updates as well.
                region = WHOLE if self._constrains_whole or self._sweeps else gradient.region
                between = both(self.gate, tf.logical_not(settings.due))
                self._before_write(region, between)
                constraints.apply(parameter, region, between)
        self.gate = both(self.gate, settings.due)
        nonempty = waiting.is_nonempty()
        self._nonempty = lambda: nonempty
        if gradient is None:  # What earlier calls left is still applied.
            self.gate = both(self.gate, nonempty)

        in_one_part = self._sweeps or (self._axis == 1 and rule.slot_names("row"))
        chunk = None if in_one_part else _chunk_size(gradient)
        self._over_regions = waiting.visitor(self._axis, self.gate, chunk)

        fused = paths.use_fused(parameter, rule, settings.options.fused)
        self._clears_itself = fused and self._axis == 0 and not self._sweeps

        def part_at(region: Region) -> Gradient:
            if self._clears_itself:
                return FusedGradient.waiting_in(accumulation.SUM, parameter, region)
            values = region.read(parameter.state[accumulation.SUM])
            if not fused:
                return self._swept(PortableGradient(region, values))
            raw = values if region.axis is None else Slices(values, region.ids, region.axis)
            return self._swept(paths.prepare(raw, parameter, rule, settings.options))

        if tf_private.in_xla():
            self._over_parts = lambda visit: self._over_regions(lambda r: visit(part_at(r)))
        else:
            part = self._over_regions(part_at)
            self._over_parts = lambda visit: visit(part)

    def _forget_accumulated(self) -> None:
        if not self._clears_itself:
            self._over_regions(lambda region: accumulation.clear(self.parameter, region, self.gate))
        RowSet(self.parameter, accumulation.WAITING).clear(self.gate)


def _sparse_axis(parameter: Parameter, gradient: Gradient | None) -> int | None:
    """The axis along which this step visits the variable; None for all of it at once."""
    if gradient is not None:
        return gradient.region.axis
    return 0 if parameter.shape else None


def _chunk_size(gradient: Gradient | None) -> int:
    return (gradient.length if gradient else None) or _DEFAULT_CHUNK


def overwrite_with_average(
    settings: Settings, parameter: Parameter, gradient: Gradient | None, gate: Gate
) -> None:
    """`ema_overwrite_frequency`: when it is due, rows that changed go back to their average."""
    if averaging.AVERAGE not in parameter.state:
        return
    options, changed = settings.options, RowSet(parameter, averaging.CHANGED)
    gate = both(gate, tf.equal((settings.updates + 1) % options.ema_overwrite_frequency, 0))

    def overwrite(region: Region) -> float:
        averaging.catch_up(parameter, region, settings, settings.calls + 1, gate, overwrite=True)
        return 0.0

    axis = _sparse_axis(parameter, gradient)
    changed.visitor(axis, gate, _chunk_size(gradient))(overwrite)
    changed.clear(gate)


def overwrite_with_gradient(
    settings: Settings, parameter: Parameter, raw: RawGradient, gate: Gate
) -> None:
    """Keras's `overwrite_with_gradient`: the value becomes the largest gradient accumulated."""
    value = (
        PortableGradient.of(raw, parameter, tf_private.in_xla()).with_idle_rows(parameter).values
    )
    if settings.due is not None:
        peak = parameter.state[accumulation.SUM]
        old = read(peak)
        value = tf.maximum(value, old)
        assign(peak, gated(gate, tf.where(settings.due, tf.zeros_like(value), value), old))
    value = tf.cast(value, parameter.dtype)
    assign(parameter.variable, gated(both(gate, settings.due), value, read(parameter.variable)))
