"""The form in which a compiled call takes a gradient of rows.

A lookup's gradient is an ordinary `tf.IndexedSlices`. To make one on a GPU can take a wait for the
host, which must learn how many ids are not masked. So the lookup also notes the tensors that the
slices come from. A step that finds the note uses those, and TensorFlow prunes the slices.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_sparse_opt.backends.pooled_gradients import spread_of
from tf_sparse_opt.core.slices import PooledSlices, Slices
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.tf_compat import tf_private


class Compact(NamedTuple):
    """A sparse gradient in which entry `i` adds `rows[picks[i]] * scales[i]` to row `ids[i]`."""

    #: An int64 vector.
    ids: Tensor
    rows: Tensor
    #: An int32 vector. With None, entry `i` has row `i`, and entries past the last row are masked.
    picks: Tensor | None = None
    scales: Tensor | None = None
    #: The ops, if any are needed, after which each id is in range or `MASKED`. It is None unless a
    #: lookup has made the gradient, and has padded `ids`, `picks` and `scales`, but not `rows`.
    checks: Sequence[tf.Operation] | None = None

    @property
    def is_checked(self) -> bool:
        return self.checks is not None


def note(slices: tf.IndexedSlices, compact: Compact) -> tf.IndexedSlices:
    """Records that traced slices are the same gradient as `compact`, and returns the slices."""
    if tf.is_symbolic_tensor(slices.values):
        _notes(slices.values)[slices.values.ref(), slices.indices.ref()] = compact
    return slices


def parts_of(slices: Slices) -> list[Compact]:
    """Returns traced slices of rows as compact gradients, whose sum they are."""
    if not isinstance(slices, PooledSlices):
        values, ids = slices.values, slices.indices
        if tf.is_symbolic_tensor(values):
            if noted := _notes(values).get((values.ref(), ids.ref())):
                return [noted]
            # The gradients of several lookups of one table are put end to end.
            pairs = list(zip(_pieces(values), _pieces(ids), strict=False))
            parts = [part for pair in pairs for part in parts_of(Slices(*pair, 0))]
            if len(_pieces(values)) == len(_pieces(ids)) and parts and _are_aligned(parts):
                return parts
    ids = tf.cast(slices.indices, tf.int64)
    if (spread := spread_of(slices)) is None:
        return [Compact(ids, slices.values)]
    return [Compact(ids, spread.rows, spread.picks, spread.scales)]


def _are_aligned(parts: list[Compact]) -> bool:
    """Whether each piece of joined ids is sure to belong to the same piece of the joined values."""
    return sum(not part.is_checked and part.picks is None for part in parts) <= 1


def _pieces(tensor: Tensor) -> list[Tensor]:
    """Returns the tensors that were joined along their first axis to make this one, if any were."""
    if not tf.is_symbolic_tensor(tensor) or tensor.op.type != "ConcatV2":
        return []
    *pieces, axis = tensor.op.inputs
    return pieces if tf.get_static_value(axis) == 0 else []


def _notes(values: Tensor) -> dict[object, Compact]:
    return tf_private.once_per_graph(__name__, dict, values.graph)
