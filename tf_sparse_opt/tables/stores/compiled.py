"""The store that makes a lookup on a GPU one compiled call, in a step that XLA does not compile.

The call checks and masks the ids, reads and pools their rows, and lists what the table's gradient
needs. A sharded table has one call for each shard, which gets all the ids and masks those of the
other shards. So no shape depends on a value, and the host need not wait to learn one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeAlias

import tensorflow as tf

from tf_sparse_opt.backends import compact_gradients, fused
from tf_sparse_opt.backends.compact_gradients import Compact
from tf_sparse_opt.backends.pooled_gradients import slices_at
from tf_sparse_opt.checks import MASKED, after_checks, bad_id_or_zero, check_is_zero, without_zeros
from tf_sparse_opt.core.bags import Bags, Spread, bag_numbers
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import HOST, Tensor
from tf_sparse_opt.storage import variables
from tf_sparse_opt.storage.parameter import compute_dtype_of
from tf_sparse_opt.storage.shards import own_ids
from tf_sparse_opt.tables import combiners
from tf_sparse_opt.tables.stores.protocol import Preparation, Store
from tf_sparse_opt.tf_compat import compiled_calls, python_gradients, tf_private

#: Returns the rows that it is given, with a gradient for their table. The function that it is
#: given computes that gradient from the gradient of the rows.
Tie: TypeAlias = Callable[[Tensor, Callable[[Tensor], tf.IndexedSlices]], Tensor]


class Part(Protocol):
    """The store of one copy or one shard. Under XLA its reads give zeros for a masked id."""

    @property
    def variable(self) -> tf.Variable: ...

    def read(self, ids: Tensor, name: str) -> Tensor: ...

    def sums(self, bags: Bags, name: str) -> Tensor: ...


def may_compile(stored: Sequence[tf.Variable]) -> bool:
    """Whether lookups in these variables may be compiled calls, in the function being traced."""
    if not (compiled_calls.are_possible() and tf_private.in_step()):
        return False
    return all(
        variables.is_on_gpu(variable)
        and variable.dtype.is_floating
        and all(variable.shape or [0])
        and tf.DeviceSpec.from_string(variable.device).job != "ps"
        and not tf_private.has_tangent(variable)
        for variable in stored
    )


def prepare(stored: Sequence[tf.Variable], preparation: Preparation) -> None:
    """Calls `preparation.first`, if there is one, for each of the variables."""
    if preparation.first is not None:
        for variable in stored:
            with variables.on_device_of(variable), tf_private.unrecorded():
                preparation.first(variable)


class _Batch(NamedTuple):
    """The inputs of the compiled calls. An unpooled lookup has ids only."""

    bags: Bags
    is_pooled: bool
    #: The shape that the ids had before they were padded; None if they needed no padding.
    shape: Tensor | None


class _Result(NamedTuple):
    """The outputs of one part's call. Only one part computes more than its `rows`."""

    rows: Tensor
    #: An id that is out of range, or else 0.
    bad_id: Tensor | None = None
    #: As in `Compact`.
    ids: Tensor | None = None
    picks: Tensor | None = None
    scales: Tensor | None = None


@dataclass(frozen=True, eq=False)
class CompiledStore(Store):
    """Reads a table with one compiled call for each of its parts. Of n, part i % n has row i."""

    parts: Sequence[Part]
    shape: tuple[int, ...]
    preparation: Preparation
    #: The store for the few lookups that no call can serve.
    plain: Store
    #: None if the table needs no gradient from these lookups.
    tie: Tie | None

    def read(self, ids: Tensor, name: str) -> Tensor:
        if not _has_rank_and_ids(ids):
            return self._prepared().read(ids, name)
        if ids.shape[1:].is_fully_defined():
            return self._looked_up(Bags(ids, None, None, False), False, name)
        rows = self.read(tf.reshape(ids, [-1]), name)
        return self._reshaped(rows, tf.shape(ids, tf.int32), ids.shape)

    def sums(self, bags: Bags, name: str) -> Tensor:
        return self.pool(replace(bags, combiner="sum"), name)

    def pool(self, bags: Bags, name: str) -> Tensor:
        if not _can_pool(bags):
            return self._prepared().pool(bags, name)
        if bags.splits is not None or _only_first_axis_varies(bags.ids):
            return self._looked_up(bags, True, name)
        # Only a first axis can be padded, so these bags become ragged ones.
        shape = tf.shape(bags.ids, tf.int32)
        with tf.device(HOST):
            outer, length = tf.split(shape, [bags.ids.shape.rank - 1, 1])
            count, length = tf.cast(tf.reduce_prod(outer), tf.int64), tf.cast(length, tf.int64)
            splits = tf.range(count + 1) * length
        weights = None if bags.weights is None else tf.reshape(bags.weights, [-1])
        ragged = replace(bags, ids=tf.reshape(bags.ids, [-1]), splits=splits, weights=weights)
        return self._reshaped(self._looked_up(ragged, True, name), outer, bags.ids.shape[:-1])

    def _prepared(self) -> Store:
        prepare([part.variable for part in self.parts], self.preparation)
        return self.plain

    def _reshaped(self, rows: Tensor, outer: Tensor, static: tf.TensorShape) -> Tensor:
        rows = tf.reshape(rows, tf.concat([outer, tf.constant(self.shape[1:], tf.int32)], 0))
        rows.set_shape(static.concatenate(self.shape[1:]))
        return rows

    # Around the calls.

    def _looked_up(self, bags: Bags, is_pooled: bool, name: str) -> Tensor:
        """Carries out a lookup whose tensors vary at most in their first axes."""
        # The gradient of a branch may use only tensors of the branch's own graph.
        bags = replace(bags, **{field: tf.identity(x) for field, x in _tensors_of(bags).items()})
        with tf_private.unrecorded():
            batch = _padded(bags, is_pooled)
            # Each replica has the gradient's lists made on its own device.
            own = (tf_private.local_replica() or 0) % len(self.parts)
            results = self._on_each_part(
                lambda place: self._forward(batch, place, place == own, name), "tso_lookup"
            )
            # TensorFlow must not differentiate the calls, which would then output the whole table.
            lists, partial = results[own], [tf.stop_gradient(result.rows) for result in results]
            if lists.scales is not None:
                lists = lists._replace(scales=tf.stop_gradient(lists.scales))
            rows = _cut(tf.add_n(partial) if partial[1:] else partial[0], bags, batch.shape)
            checks = []
            if lists.bad_id is not None:
                # A gradient need not depend on the rows, so its ids wait for the check too.
                with after_checks(checks := check_is_zero(lists.bad_id, name, self.shape[0])):
                    rows = tf.identity(rows)
                    lists = lists._replace(ids=None if self.tie is None else tf.identity(lists.ids))
        if self.tie is None:
            return rows
        table = self.shape, self.parts[0].variable.dtype
        rows = self.tie(rows, functools.partial(_of_table, *table, bags, lists, checks))
        if bags.weights is None:
            return rows

        def of_weights(upstream: Tensor) -> Tensor:
            # A compiled call has no derivative, and no vectorised form for a Jacobian.
            if tf_private.under_tape() or python_gradients.is_vectorized(upstream):
                compute = functools.partial(self._of_weights_plainly, bags, rows, upstream, name)
            else:
                compute = functools.partial(self._of_weights, batch, partial, upstream, name)
            return python_gradients.with_variables_of(rows.graph, compute)

        return python_gradients.also_for(bags.weights, rows, of_weights)

    def _on_each_part(self, function: Callable[[int], Any], name: str) -> list[Any]:
        """Compiles `function` for the place of each part, and returns the results of the calls."""

        def traced(place: int) -> Any:
            fused.declare_step()
            return function(place)

        return [
            compiled_calls.call(functools.partial(traced, place), part.variable.device, name)
            for place, part in enumerate(self.parts)
        ]

    def _of_weights_plainly(
        self, bags: Bags, pooled: Tensor, upstream: Tensor, name: str
    ) -> Tensor:
        """Like `_of_weights`, but with no compiled call. `pooled` is the lookup's result."""
        with tf.device(pooled.device):
            weights = tf.identity(bags.weights)
            again = self.plain.pool(replace(bags, weights=weights), name)
            (gradient,) = tf.gradients(again, weights, upstream)
        return fused.if_unchanged(gradient, fused.differ(pooled, again), name)

    def _of_weights(
        self, batch: _Batch, partial: list[Tensor], upstream: Tensor, name: str
    ) -> Tensor:
        """Returns the gradient of the ids' weights, for which it pools the bags once more.

        `partial` has the rows that each part's call has given in the lookup.
        """

        def of_part(place: int) -> tuple[Tensor, Tensor]:
            weights = tf.identity(batch.bags.weights)
            again = self._rows(replace(_numbered(batch), weights=weights), batch, place, name)
            return tf.gradients(again, weights, full)[0], fused.differ(partial[place], again)

        full = upstream
        if not partial[0].shape.is_fully_defined():
            missing = tf.shape(partial[0], tf.int32) - tf.shape(upstream, tf.int32)
            full = tf.pad(upstream, tf.stack([tf.zeros_like(missing), missing], 1))
            full.set_shape(partial[0].shape)
        gradients, changes = zip(*self._on_each_part(of_part, "tso_lookup_weights"), strict=True)
        gradient = _first_rows(tf.add_n(gradients), batch.shape)
        return fused.if_unchanged(gradient, functools.reduce(tf.logical_or, changes), name)

    # Inside the calls.

    def _forward(self, batch: _Batch, place: int, makes_lists: bool, name: str) -> _Result:
        prepare([self.parts[place].variable], self.preparation)
        bags = _numbered(batch)
        result = _Result(self._rows(bags, batch, place, name))
        if makes_lists and not self.preparation.ids_are_valid:
            result = result._replace(bad_id=bad_id_or_zero(bags.ids, self.shape[0]))
        if not makes_lists or self.tie is None:
            return result
        ids = tf.reshape(_masked_ids(batch), [-1])
        if not batch.is_pooled:
            return result._replace(ids=ids)
        picks = bags.numbers
        if picks is None:
            picks = tf.range(tf.size(ids, tf.int32)) // bags.ids.shape[-1]
        scales = _scales(bags, picks, self.parts[0].variable.dtype)
        picks = tf.where(tf.equal(ids, integer(MASKED)), tf.zeros_like(picks), picks)
        return result._replace(ids=ids, picks=picks, scales=scales)

    def _rows(self, bags: Bags, batch: _Batch, place: int, name: str) -> Tensor:
        """Returns what the part at `place` adds to the lookup's result."""
        part, ids = self.parts[place], own_ids(_masked_ids(batch), len(self.parts), place)
        if not batch.is_pooled:
            return part.read(ids, name)
        return combiners.combined(
            lambda bags: part.sums(replace(bags, ids=ids, mask_zero=False), name), bags
        )


def _has_rank_and_ids(ids: Tensor) -> bool:
    """Whether the rank of the ids is known, and no static size is zero."""
    return ids.shape.rank is not None and 0 not in ids.shape.as_list()


def _only_first_axis_varies(ids: Tensor) -> bool:
    """Whether padding the first axis of dense bags gives a static shape, with bags as they were."""
    return ids.shape[-1] is not None and bool(ids.shape[1:].is_fully_defined())


def _can_pool(bags: Bags) -> bool:
    if not _has_rank_and_ids(bags.ids) or (bags.splits is not None and bags.splits.shape == [1]):
        return False
    return bags.weights is None or not tf_private.has_tangent(bags.weights)


def _tensors_of(bags: Bags) -> dict[str, Tensor]:
    fields = {"ids": bags.ids, "weights": bags.weights, "splits": bags.splits}
    return {field: tensor for field, tensor in fields.items() if tensor is not None}


def _padded(bags: Bags, is_pooled: bool) -> _Batch:
    """Pads the ids and weights with zeros, and the splits with more than any number of ids."""
    ids = bags.ids
    if ids.shape.is_fully_defined() and (bags.splits is None or bags.splits.shape[0]):
        return _Batch(bags, is_pooled, None)
    given = _tensors_of(bags)
    if bags.weights is not None and bags.weights.shape != ids.shape:  # Both must be padded.
        given["weights"] = tf.compat.v1.placeholder_with_default(bags.weights, ids.shape)
    fills = [tf.int32.max if field == "splits" else 0 for field in given]
    full = dict(zip(given, compiled_calls.padded(list(given.values()), fills), strict=True))
    shape = None if ids.shape.is_fully_defined() else tf.shape(ids, tf.int32)
    return _Batch(replace(bags, **full), is_pooled, shape)


def _cut(rows: Tensor, bags: Bags, shape: Tensor | None) -> Tensor:
    """Drops the rows of a result that come from padding. `shape` is as in `_Batch`."""
    if bags.splits is not None:
        is_padded = bags.splits.shape[0] is None
        shape = tf.shape(bags.splits, tf.int32) - 1 if is_padded else None
    return _first_rows(rows, shape)


def _first_rows(tensor: Tensor, shape: Tensor | None) -> Tensor:
    """Returns `tensor[:shape[0]]` in one op; for None, the tensor."""
    if shape is None:
        return tensor
    rank = shape.shape[0]
    rows = tf.strided_slice(tensor, [0] * rank, shape, [1] * rank, end_mask=(1 << rank) - 2)
    rows.set_shape([None, *tensor.shape[1:]])
    return rows


def _numbered(batch: _Batch) -> Bags:
    """Under XLA, returns the bags. Ragged ones get the number of each id's bag, and true splits."""
    bags = batch.bags
    if bags.splits is None:
        return bags
    count = tf.size(bags.ids, tf.int32)
    real = count if batch.shape is None else batch.shape[0]
    splits = tf.minimum(bags.splits, tf.cast(real, tf.int64))
    return replace(bags, splits=splits, numbers=bag_numbers(splits, count))


def _masked_ids(batch: _Batch) -> Tensor:
    """Under XLA, returns the ids with `MASKED` for all that are padding or masked."""
    ids = without_zeros(batch.bags.ids) if batch.bags.mask_zero else batch.bags.ids
    if batch.shape is None:
        return ids
    exists = tf.range(tf.shape(ids, tf.int32)[0]) < batch.shape[0]
    return tf.where(exists[(..., *[None] * (ids.shape.rank - 1))], ids, integer(MASKED))


def _scales(bags: Bags, picks: Tensor, dtype: tf.DType) -> Tensor | None:
    """Returns the factor with which each id's row enters its bag; None if all are 1."""
    bags, wide = combiners.without_masked_weights(bags), compute_dtype_of(dtype)
    scales = None if bags.weights is None else tf.reshape(bags.weights, [-1])
    if bags.combiner != "sum":
        divisors = combiners.divisors(bags, wide)
        if divisors.shape.rank:
            divisors = tf.gather(tf.reshape(divisors, [-1]), picks)
        scales = tf.ones_like(picks, wide) if scales is None else scales
        scales = tf.math.divide_no_nan(scales, divisors)
    return None if scales is None else tf.cast(scales, dtype)


def _of_table(
    shape: tuple[int, ...],
    dtype: tf.DType,
    bags: Bags,
    lists: _Result,
    checks: list[tf.Operation],
    upstream: Tensor,
) -> tf.IndexedSlices:
    """Returns the table's gradient without its masked ids, and notes its compact form."""
    if upstream.shape[1:] != shape[1:] or upstream.shape.rank != len(shape):
        upstream = tf.reshape(upstream, [-1, *shape[1:]])
    rows = tf.cast(upstream, dtype)
    ids, picks, scales = lists.ids, lists.picks, lists.scales
    compact = Compact(ids, rows, picks, scales, checks)
    if picks is not None and bags.weights is not None:
        # For a second derivative, the slices must depend on the weights.
        scales = _scales(bags, picks[: tf.size(bags.ids, tf.int32)], dtype)
    if bags.mask_zero or not bags.ids.shape.is_fully_defined():
        kept = tf.reshape(tf.where(tf.not_equal(ids, integer(MASKED))), [-1])
        ids, picks, scales = (x if x is None else tf.gather(x, kept) for x in (ids, picks, scales))
    values = rows if picks is None else Spread(rows, picks, scales).values
    return compact_gradients.note(slices_at(values, ids, shape), compact)
