"""A gradient in the hands of the C++ ops."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_opt import kernels
from tf_sparse_opt.backends.fused import UnsummedGradient
from tf_sparse_opt.backends.pooled_gradients import spread_of
from tf_sparse_opt.backends.protocol import CatchUp
from tf_sparse_opt.core.scalars import identities
from tf_sparse_opt.core.slices import RawGradient, Slices
from tf_sparse_opt.core.transform import Transform
from tf_sparse_opt.core.types import Gate, Number, Tensor
from tf_sparse_opt.rules.base import Rule
from tf_sparse_opt.rules.idle import ROLES
from tf_sparse_opt.storage import precision
from tf_sparse_opt.storage.checks import check_shape
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.regions import WHOLE, Region
from tf_sparse_opt.tf_compat import tf_private

#: How kernels/tf/pending.h names the roles of rules/idle.py.
_ROLE_LETTERS = dict(zip(ROLES, "mvrun", strict=True))


class FusedGradient(UnsummedGradient):
    #: The state that holds the gradient in place of `values`, if any.
    _source: tuple[str, ...] = ()
    #: Whether `values` has a row for each bag, and then perhaps a list of one factor for each id.
    _bagged = False
    _scales: Sequence[Tensor] = ()

    def __init__(self, raw: RawGradient, parameter: Parameter, sweeps: bool) -> None:
        if not isinstance(raw, Slices):
            self.values, self.layout, self.region = raw, "dense", WHOLE
            self.groups = [_constant([], dtype) for dtype in (tf.int64, tf.int32, tf.int32)]
            self.checks = check_shape(raw, parameter)
            return
        self.layout, ops = ("rows", "columns")[raw.axis], kernels.ops()
        about = {
            "variable_name": parameter.name,
            "variable_shape": parameter.shape,
            "axis": raw.axis,
        }
        if spread := spread_of(raw):
            self.values, self._bagged = spread.rows, True
            scales = (
                [] if spread.scales is None else [tf.cast(spread.scales, parameter.compute_dtype)]
            )
            *self.groups, self._scales = ops.tso_group_bags(
                tf.cast(raw.indices, tf.int64),
                spread.rows,
                spread.picks,
                scales,
                threads=kernels.threads(),
                **about,
            )
        else:
            self.values = raw.values
            in_order = sweeps or raw.axis == 1
            self.groups = list(ops.tso_group(raw.indices, raw.values, sorted=in_order, **about))
        self.groups[0].set_shape([None])
        self.region, self.checks = Region(raw.axis, self.groups[0]), self.groups[:1]

    @classmethod
    def waiting_in(cls, name: str, parameter: Parameter, region: Region) -> FusedGradient:
        """Distinct rows of a state variable, read where they lie. `update` zeroes them."""
        gradient, count = cls.__new__(cls), tf.size(region.ids)
        gradient._source, gradient.layout, gradient.region = (name,), "rows", region
        gradient.values, gradient.checks = tf.zeros([0], parameter.compute_dtype), []
        gradient.groups = [region.ids, tf.range(count + 1), tf.range(count)]
        gradient.clears_itself = True
        return gradient

    def with_idle_rows(self, parameter: Parameter) -> FusedGradient:
        if self.region is WHOLE:
            return self
        swept = copy.copy(self)
        swept.layout, swept.region = f"all_{self.layout}", WHOLE
        return swept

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
        slots = [*self._source, *rule.slot_names("element"), *rule.slot_names("row")]
        handles, extras, pending = _handles(parameter, slots), list(self._scales), ""
        if catch_up is not None:
            letters = {name: _ROLE_LETTERS[role] for role, name in catch_up.idle.roles.items()}
            pending = "".join(letters.get(name, "-") for name in [*slots, "weights"])
            handles.insert(0, catch_up.pending.stamps.handle)
            extras += [catch_up.pending.factors, catch_up.stamp]
        kernels.ops().tso_apply(
            handles,
            self.values,
            *self.groups,
            _pack(transform, coefficients),
            _constant(True, tf.bool) if gate is None else gate,
            _constant(0, tf.uint32) if rounding_key is None else rounding_key,
            extras,
            rule=rule.kernel,
            pending=pending,
            **self._attributes(parameter),
        )

    def _measure(self, parameter: Parameter, transform: Transform) -> Tensor:
        total = kernels.ops().tso_measure(
            _handles(parameter, [*self._source]) if transform.l2 or self._source else [],
            self.values,
            *self.groups,
            _pack(transform),
            list(self._scales),
            **self._attributes(parameter),
        )
        total.set_shape([])
        return total

    def _attributes(self, parameter: Parameter) -> dict[str, Any]:
        return {
            **attributes(parameter),
            "layout": self.layout,
            "bagged": self._bagged,
            "scaled": bool(self._scales),
            "accumulated": bool(self._source),
            "master": precision.MASTER in parameter.state,
            "gathered": parameter.sparse_access,
        }


def attributes(parameter: Parameter) -> dict[str, Any]:
    """What every op that updates a variable is told about it."""
    return {
        "variable_name": parameter.name,
        "variable_shape": parameter.shape,
        "threads": kernels.threads(),
    }


def _handles(parameter: Parameter, slots: list[str]) -> list[Tensor]:
    names = slots + [precision.MASTER] * (precision.MASTER in parameter.state)
    return [parameter.state[name].handle for name in names] + [parameter.variable.handle]


def _pack(transform: Transform, coefficients: Iterable[Number] = ()) -> Tensor:
    # `enable_check_numerics` would raise on an infinity. The kernels read this as no limit.
    finite = transform._replace(limit=min(transform.limit, sys.float_info.max))
    numbers = [*finite, *coefficients]
    key = identities(numbers)
    return tf_private.once_per_graph(key, lambda: tf.convert_to_tensor(numbers, tf.float64))


def _constant(value: Any, dtype: tf.DType) -> Tensor:
    return tf_private.once_per_graph((repr(value), dtype), lambda: tf.constant(value, dtype))
