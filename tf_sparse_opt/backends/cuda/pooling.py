"""A pooled lookup in the CUDA kernels, and its gradients. See kernels/cuda/pooling.h.

With a weight for each id, there are two products: the sum of each bag's weighted rows, and the
dot product of each id's row with a vector of its bag. Each gives the gradient of the other.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import tensorflow as tf

from tf_sparse_opt.backends import fused
from tf_sparse_opt.backends.cuda import arguments, launch
from tf_sparse_opt.backends.cuda.arguments import WEIGHTS, Layout, length, sizes
from tf_sparse_opt.backends.cuda.compiling import padded, under_xla
from tf_sparse_opt.backends.pending import Pending
from tf_sparse_opt.backends.pooled_gradients import as_slices
from tf_sparse_opt.checks import MASKED, after_checks, check_range, without_zeros
from tf_sparse_opt.core.bags import Bags, Spread, bag_numbers
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.storage.parameter import Parameter, compute_dtype_of
from tf_sparse_opt.storage.variables import read as read_variable
from tf_sparse_opt.tf_compat import ordering, tf_private

#: The variables of a table's pending steps, in the order of `lengths` in kernels/cuda/pooling.h.
_STATE = {
    "stamps": arguments.STAMPS,
    "m": arguments.slot_field(0),
    "v": arguments.slot_field(1),
    "row_v": arguments.ROW_SLOT,
}
_GRADIENT = "TsoCudaPool"


@dataclass(frozen=True)
class _Read:
    """The facts about a lookup that are known at trace time. The gradient gets them as JSON."""

    name: str
    rows: int
    width: int
    dtype: str
    mask_zero: bool
    #: The ids in each bag, if known.
    length: int | None
    is_deferred: bool

    @property
    def layout(self) -> Layout:
        dtype = tf.as_dtype(self.dtype)
        compute_dtype = compute_dtype_of(dtype)
        slots = ("m", "v") if self.is_deferred else ()
        return Layout((self.rows, self.width), dtype, compute_dtype, slots, self.is_deferred)


def gather(table: Parameter, ids: Tensor, pending: Pending | None) -> Tensor:
    """Looks up rows as bags of one id each."""
    bags = Bags(tf.expand_dims(ids, -1), None, None, mask_zero=False)
    return tf.cast(pool(table, bags, pending), table.dtype)


def pool(table: Parameter, bags: Bags, pending: Pending | None) -> Tensor:
    """Returns the weighted sum of each bag's rows, caught up. See `Backend.pool`."""
    table.note_access()
    variables, ids = {WEIGHTS: table.variable}, tf.reshape(bags.ids, [-1])
    with after_checks(check_range(ids, table.name, table.rows, 0)):
        tensors = {"ids": tf.identity(ids)}
    if pending is not None:
        state = {"stamps": pending.stamps, **pending.slots}
        variables |= {field: state[role] for role, field in _STATE.items()}
        # A blank backlog's factors have one row.
        tensors[arguments.FACTORS] = read_variable(pending.factors)
    tensors |= {field: variable.handle for field, variable in variables.items()}
    if bags.weights is not None:
        tensors["weights"] = tf.reshape(bags.weights, [-1])
    shape = tf.shape(bags.ids, tf.int32)  # XLA takes sizes that depend on values only as int32.
    if bags.splits is None:
        count = bags.ids.shape[:-1].num_elements()
        tensors["bags"] = tf.reduce_prod(shape[:-1]) if count is None else tf.constant(count)
        tensors["length"] = tf.cast(shape[-1], tf.int64)
    else:
        tensors["splits"] = bags.splits

    size = bags.ids.shape[-1] if bags.splits is None else None
    rows, width = table.shape
    read = _Read(table.name, rows, width, table.dtype.name, bags.mask_zero, size, bool(pending))
    # A gradient that is taken later in this function sees the table as it is now.
    if tf_private.in_xla():
        _tables_at_lookup()[tensors["ids"].ref()] = read.layout.read(tensors, all_in_use=False)
    sums = _sums(read, tensors)
    for variable in variables.values():
        sums = ordering.finish_read(variable, sums)
    if bags.splits is None:
        sums = tf.reshape(sums, tf.concat([shape[:-1], [read.width]], 0))
        sums.set_shape(bags.ids.shape[:-1].concatenate([read.width]))
    return sums


def _sums(read: _Read, tensors: dict[str, Tensor]) -> Tensor:
    """Runs the pooling kernel on its input `tensors`, and returns a row for each bag."""

    def run() -> Tensor:
        inputs = _padded(tensors)
        if "splits" in tensors:
            bags = length(tensors["splits"]) - 1
        else:
            bags = tensors["bags"]
            if not tf_private.in_xla():
                inputs["splits"] = tf.range(tf.cast(bags + 1, tf.int64)) * inputs.pop("length")
        if "splits" in inputs:
            inputs["splits"] = padded(inputs["splits"], 0)
        else:  # The kernel uses only the length of `bags`.
            inputs["bags"] = padded(tf.zeros([bags]))
        return under_xla(_launch_pool, read, inputs)[:bags]

    return _differentiable(run, read, tensors)


def _dots(read: _Read, tensors: dict[str, Tensor]) -> Tensor:
    """For each id, the product of its row with its bag's row of `tensors["gradient"]`."""

    def run() -> Tensor:
        inputs = _padded(tensors) | {"picks": padded(_bag_of(read, tensors), 0)}
        for name in ("splits", "length"):
            inputs.pop(name, None)
        dots = under_xla(_launch_dots, read, inputs)[: length(tensors["ids"])]
        ordering.write_only_after([dots])
        return dots

    return _differentiable(run, read, tensors)


def _tables_at_lookup() -> dict[Hashable, dict[str, Tensor]]:
    """Returns the values that a table's variables had at each lookup of this graph under XLA.

    The key is the `ref()` of the lookup's tensor of ids.
    """
    return tf_private.once_per_graph(__name__, dict)


def _padded(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    tensors = tensors | _tables_at_lookup().get(tensors["ids"].ref(), {})
    fills = {"ids": -1, "weights": None, "gradient": None}
    if tf_private.in_xla():  # What a branch keeps for its gradient has a length that varies.
        fills[arguments.FACTORS] = None
    kept = {name: x for name, x in tensors.items() if name != "bags"}
    return {name: padded(x, fills[name]) if name in fills else x for name, x in kept.items()}


def _launch_pool(read: _Read, tensors: dict[str, Tensor]) -> Tensor:
    layout = read.layout
    bags = length(tensors["splits"]) - 1 if "splits" in tensors else length(tensors.pop("bags"))
    sums = tf.zeros([bags, read.width], layout.compute_dtype)
    # Each row in flight takes registers, and with pending steps its slots do too.
    at_once = min(read.length or 8, 4 if read.is_deferred else 8)
    kernel, blocks = f"Pool<{layout.table}, {at_once}>", layout.blocks(sums.shape[0])
    return launch.compute(kernel, blocks, _inputs(read, tensors, bags), "sums", sums)


def _launch_dots(read: _Read, tensors: dict[str, Tensor]) -> Tensor:
    layout, bags = read.layout, length(tensors["gradient"])
    dots = tf.zeros([length(tensors["ids"])], layout.compute_dtype)
    kernel, blocks = f"PoolDots<{layout.table}>", layout.blocks(dots.shape[0])
    return launch.compute(kernel, blocks, _inputs(read, tensors, bags), "dots", dots)


def _inputs(read: _Read, tensors: dict[str, Tensor], bags: int | Tensor) -> dict[str, Tensor]:
    """Returns the inputs of a kernel, named as its fields in kernels/cuda/pooling.h."""
    inputs = tensors | read.layout.read(tensors, all_in_use=False)
    counts = length(inputs["ids"]), bags, inputs.pop("length", 0), int(read.mask_zero), read.rows
    inputs["sizes"] = sizes(*counts, MASKED)
    if read.is_deferred:
        inputs["lengths"] = sizes(*(length(inputs[field]) for field in _STATE.values()))
    return inputs


def _bag_of(read: _Read, tensors: dict[str, Tensor]) -> Tensor:
    """The bag of each id, as int32."""
    count = tf.cast(length(tensors["ids"]), tf.int32)
    if "splits" not in tensors:
        size = read.length or tf.maximum(tf.cast(tensors["length"], tf.int32), 1)
        return tf.range(count) // size
    if tf_private.in_xla():
        return bag_numbers(tensors["splits"], count)
    return tf.searchsorted(tensors["splits"][1:-1], tf.range(count, dtype=tf.int64), side="right")


def _differentiable(run: Callable[[], Tensor], read: _Read, tensors: dict[str, Tensor]) -> Tensor:
    with tf_private.unrecorded():
        result = run()
    about = json.dumps([vars(read), list(tensors)])
    return tf_private.with_gradient(_GRADIENT, about, result, list(tensors.values()))


def _gradient(
    about: str, inputs: Sequence[Tensor], wanted: Sequence[bool], result: Tensor, upstream: Tensor
) -> list[Tensor | tf.IndexedSlices | None]:
    fields, names = json.loads(about)
    read, tensors = _Read(**fields), dict(zip(names, inputs, strict=True))
    results = dict.fromkeys(names)
    needed = {name for name, is_wanted in zip(names, wanted, strict=True) if is_wanted}
    upstream = tf.convert_to_tensor(upstream)
    if "gradient" in tensors:
        by_bag, by_id = tensors.pop("gradient"), tf.reshape(upstream, [-1])
        if "gradient" in needed:
            results["gradient"] = _sums(read, tensors | {"weights": by_id})
    else:
        by_bag, by_id = tf.ensure_shape(upstream, [None, read.width]), tensors.pop("weights", None)
        if "weights" in needed:
            dots = _dots(read, tensors | {"gradient": by_bag})
            results["weights"] = _if_unchanged(read, tensors | {"weights": by_id}, result, dots)
    results[WEIGHTS] = _of_table(read, tensors, by_bag, by_id)
    return list(results.values())


def _if_unchanged(read: _Read, tensors: dict[str, Tensor], sums: Tensor, dots: Tensor) -> Tensor:
    """Returns the gradient `dots` of the ids' weights, if the table is as it was at the lookup.

    `sums` is the lookup's result. If pooling again gives other sums, this raises or, under XLA,
    returns NaN.
    """
    if tensors["ids"].ref() in _tables_at_lookup():
        return dots
    with tf_private.unrecorded():
        again = _sums(read, tensors)
    return fused.if_unchanged(dots, fused.differ(sums, again), read.name)


def _of_table(
    read: _Read, tensors: dict[str, Tensor], by_bag: Tensor, by_id: Tensor | None
) -> tf.IndexedSlices:
    """Returns the table's gradient, from the bags' gradient `by_bag` and the weights `by_id`."""
    ids, picks, dtype = tensors["ids"], _bag_of(read, tensors), read.layout.dtype
    scales = None if by_id is None else tf.cast(by_id, dtype)
    if read.mask_zero and tf_private.in_xla():
        ids = without_zeros(ids)
    elif read.mask_zero:
        kept = tf.where(tf.not_equal(ids, 0))[:, 0]
        ids, picks = tf.gather(ids, kept), tf.gather(picks, kept)
        scales = None if scales is None else tf.gather(scales, kept)
    return as_slices(Spread(tf.cast(by_bag, dtype), picks, scales), ids, read.layout.shape)


tf_private.register_gradient(_GRADIENT, _gradient)
