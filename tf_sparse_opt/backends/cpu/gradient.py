"""Grouping, measuring and applying gradients with C++ ops that each serve many variables."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_opt import kernels
from tf_sparse_opt.backends.cpu import attributes
from tf_sparse_opt.backends.fused import UnsummedGradient
from tf_sparse_opt.backends.pooled_gradients import spread_of
from tf_sparse_opt.backends.protocol import Job, Ungrouped
from tf_sparse_opt.core import stamps
from tf_sparse_opt.core.scalars import identities
from tf_sparse_opt.core.slices import Slices
from tf_sparse_opt.core.transform import Transform
from tf_sparse_opt.core.types import Number, Tensor
from tf_sparse_opt.rules.base import Rule
from tf_sparse_opt.rules.idle import ROLES
from tf_sparse_opt.storage import precision
from tf_sparse_opt.storage.gradient_shapes import check_shape
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.regions import WHOLE, Region
from tf_sparse_opt.tf_compat import tf_private

#: How kernels/tf/pending.h names the roles of rules/idle.py.
_ROLE_LETTERS = dict(zip(ROLES, "mvrun", strict=True))


class FusedGradient(UnsummedGradient):
    """One variable's gradient, in the form that the C++ ops take.

    A new instance is dense. `group` and `waiting_in` set the attributes of a sparse one.
    """

    #: The layout is "dense", "rows" or "columns", or with idle ones "all_rows" or "all_columns".
    layout, region = "dense", WHOLE
    #: The outputs of `TsoGroup`: the distinct ids, where the entries of each start, and their
    #: order.
    groups: Sequence[Tensor] = ()
    #: The name of the state variable that holds the gradient in place of `values`, if there is one.
    source: tuple[str, ...] = ()
    #: Whether the gradient is pooled, so that `values` has a row for each bag and not for each id.
    is_bagged = False
    #: Empty, or for weighted bags one tensor that has a factor for each id.
    scales: Sequence[Tensor] = ()
    #: Returns the squared norm before any transform. One op measures all that were grouped
    #: together.
    measure_with_others: Callable[[], Tensor] | None = None

    def __init__(self, values: Tensor) -> None:
        self.values, self.checks = values, []

    @classmethod
    def waiting_in(cls, name: str, parameter: Parameter, region: Region) -> FusedGradient:
        """Returns the gradient that lies in distinct rows of the state variable `name`.

        The kernel reads those rows in place, and `update` zeroes them.
        """
        gradient, count = cls(tf.zeros([0], parameter.compute_dtype)), tf.size(region.ids)
        gradient.source, gradient.layout, gradient.region = (name,), "rows", region
        gradient.groups = [region.ids, tf.range(count + 1), tf.range(count)]
        gradient.clears_itself = True
        return gradient

    def with_idle_rows(self, parameter: Parameter) -> FusedGradient:
        if self.region is WHOLE:
            return self
        whole = copy.copy(self)
        whole.layout, whole.region = f"all_{self.layout}", WHOLE
        return whole

    def update(self, rule: Rule, job: Job) -> None:
        update(rule, [(self, job)])

    def is_gathered(self, parameter: Parameter) -> bool:
        """Whether the op must put the variables into TensorFlow's mode for sparse access."""
        return parameter.sparse_access or self.layout != "dense"

    def _measure(self, parameter: Parameter, transform: Transform) -> Tensor:
        handles = _handles(parameter, self.source) if transform.l2 or self.source else []
        return _square_sums([self], [parameter], transform, handles)[0]

    def _measure_plainly(self, parameter: Parameter) -> Tensor:
        if self.measure_with_others is None:
            return super()._measure_plainly(parameter)
        return self.measure_with_others()


def group(given: Sequence[Ungrouped]) -> list[FusedGradient]:
    """Checks the gradients of some variables, and finds the duplicates of all in one op."""
    gradients, sparse = [], []
    for each in given:
        is_sparse = isinstance(each.raw, Slices)
        gradients.append(FusedGradient(None if is_sparse else each.raw))
        if is_sparse:
            sparse.append((gradients[-1], each))
        else:
            gradients[-1].checks = check_shape(each.raw, each.parameter)
    if sparse:
        _group_sparse(sparse)

    # The closure gets copies. With the gradients themselves it would form a reference cycle, and
    # their memory would be held until the garbage collector runs.
    measured = list(map(copy.copy, gradients)), [each.parameter for each in given]
    sums = functools.cache(lambda: _square_sums(*measured, Transform(), []))
    for place, gradient in enumerate(gradients):
        gradient.measure_with_others = functools.partial(lambda place: sums()[place], place)
    return gradients


def _group_sparse(pairs: Sequence[tuple[FusedGradient, Ungrouped]]) -> None:
    """Calls `TsoGroup` on the raw slices, and fills in each `FusedGradient` with the results."""
    indices, bags, axes, in_order = [], [], [], []
    for gradient, (raw, parameter, includes_idle_rows) in pairs:
        spread = spread_of(raw)
        # Casting the bags' rows here converts each once, and not once for each of its ids.
        rows = None if spread is None else tf.cast(spread.rows, parameter.compute_dtype)
        gradient.values = raw.values if rows is None else rows
        indices.append(raw.indices if spread is None else tf.cast(raw.indices, tf.int64))
        axes.append(raw.axis)
        in_order.append(int(includes_idle_rows or raw.axis == 1))
        if spread is not None:
            gradient.is_bagged = True
            bags.append(spread.picks)
            if spread.scales is not None:
                gradient.scales = [tf.cast(spread.scales, parameter.compute_dtype)]
    gradients = [gradient for gradient, _ in pairs]
    *groups, scales = kernels.ops().tso_group(
        indices,
        [gradient.values for gradient in gradients],
        bags,
        [scales for gradient in gradients for scales in gradient.scales],
        N=len(pairs),
        axes=axes,
        sorted=in_order,
        **_about_bags(gradients),
        **attributes.of_many([each.parameter for _, each in pairs]),
    )
    ordered = iter(scales)
    for gradient, axis, ids, *rest in zip(gradients, axes, *groups, strict=True):
        ids.set_shape([None])
        gradient.layout, gradient.region = ("rows", "columns")[axis], Region(axis, ids)
        gradient.groups, gradient.checks = [ids, *rest], [ids]
        gradient.scales = [next(ordered) for _ in gradient.scales]


def update(rule: Rule, jobs: Iterable[tuple[FusedGradient, Job]]) -> None:
    """Applies the rule, with one op for all jobs that share a gate, step count and access mode."""
    batches: dict[Hashable, list[tuple[FusedGradient, Job]]] = {}
    for gradient, job in jobs:
        key = id(job.gate), id(job.calls), gradient.is_gathered(job.parameter)
        batches.setdefault(key, []).append((gradient, job))
    for batch in batches.values():
        _apply(rule, [gradient for gradient, _ in batch], [job for _, job in batch])


def _apply(rule: Rule, gradients: Sequence[FusedGradient], jobs: Sequence[Job]) -> None:
    """Calls `TsoApply`. kernels/tf/step_inputs.h gives the order of its inputs."""
    slots = [*rule.slot_names("element"), *rule.slot_names("row")]
    handles, packed, numbers = [], {}, []
    deferral: dict[str, Any] = {}
    for gradient, job in zip(gradients, jobs, strict=True):
        if (p := job.pending) is not None:
            assert p.idle is not None
            backlog = p.header, p.stamps, p.factors, p.histories, p.epoch_factors
            handles += [variable.handle for variable in backlog]
            letters = {name: _ROLE_LETTERS[role] for role, name in p.idle.roles.items()}
            deferral = {
                "roles": "".join(letters.get(name, "-") for name in slots),
                "history": p.idle.kernel,
                "epoch": stamps.EPOCH,
                "sweep_seed": precision.rounding_seed(p.table),
            }
        handles += _handles(job.parameter, [*gradient.source, *slots])
        if (key := identities([*job.transform, *job.coefficients])) not in packed:
            packed[key] = _pack(job.transform, job.coefficients)
        numbers.append(packed[key])
    parameters, gate, calls = [job.parameter for job in jobs], jobs[0].gate, jobs[0].calls
    kernels.ops().tso_apply(
        handles,
        *_inputs(gradients, numbers),
        True if gate is None else gate,
        0 if calls is None else calls,
        rule=rule.kernel,
        seeds=list(map(precision.rounding_seed, parameters)),
        deferred=[int(job.pending is not None) for job in jobs],
        **deferral,
        **_attributes(gradients, parameters),
    )


def _square_sums(
    gradients: Sequence[FusedGradient],
    parameters: Sequence[Parameter],
    transform: Transform,
    handles: Sequence[Tensor],
) -> Sequence[Tensor]:
    """Calls `TsoMeasure`, and returns each gradient's squared norm after `transform`.

    `handles` is empty unless the op must read variables, for `l2` or an accumulated gradient.
    """
    inputs = _inputs(gradients, [_pack(transform)] * len(gradients))
    totals: Sequence[Tensor] = kernels.ops().tso_measure(
        handles, *inputs, **_attributes(gradients, parameters)
    )
    for total in totals:
        total.set_shape([])
    return totals


def _inputs(gradients: Sequence[FusedGradient], numbers: list[Tensor]) -> list[list[Tensor]]:
    """Returns the inputs of `TsoApply` and `TsoMeasure` that follow the handles."""
    groups = ([g.groups[place] for g in gradients if g.groups] for place in range(3))
    scales = [scales for gradient in gradients for scales in gradient.scales]
    return [[gradient.values for gradient in gradients], numbers, *groups, scales]


def _attributes(
    gradients: Sequence[FusedGradient], parameters: Sequence[Parameter]
) -> dict[str, Any]:
    """Returns the attributes that `TsoApply` and `TsoMeasure` have in common."""
    return {
        **attributes.of_many(parameters),
        **_about_bags(gradients),
        "layouts": [gradient.layout for gradient in gradients],
        "accumulated": [len(gradient.source) for gradient in gradients],
        "master": [int(precision.MASTER in parameter.state) for parameter in parameters],
        "gathered": gradients[0].is_gathered(parameters[0]),
    }


def _about_bags(gradients: Sequence[FusedGradient]) -> dict[str, list[int]]:
    return {
        "bagged": [int(gradient.is_bagged) for gradient in gradients],
        "scaled": [len(gradient.scales) for gradient in gradients],
    }


def _handles(parameter: Parameter, slots: Sequence[str]) -> list[Tensor]:
    """Returns the handles of the named state, of the master weights if any, and of the variable."""
    names = [*slots, *[precision.MASTER] * (precision.MASTER in parameter.state)]
    return [parameter.state[name].handle for name in names] + [parameter.variable.handle]


def _pack(transform: Transform, coefficients: Iterable[Number] = ()) -> Tensor:
    """Returns the transform's fields and then the coefficients, as one float64 vector."""
    # `enable_check_numerics` would raise on an infinity. The kernels read this as no limit.
    finite = transform._replace(limit=min(transform.limit, sys.float_info.max))
    numbers = [*finite, *coefficients]
    key = identities(numbers)
    return tf_private.once_per_graph(key, lambda: tf.convert_to_tensor(numbers, tf.float64))
