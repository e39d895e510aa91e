"""Choosing one softmax step's classes, in static shapes, at a cost that follows their number."""

from __future__ import annotations

import math

import tensorflow as tf

from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import Tensor


def sample_classes(labels: Tensor, num_classes: int, size: int, seed: Tensor) -> Tensor:
    """Returns distinct classes: first every class in `labels`, then others at random.

    There are `size` of them, or one more than there are labels if that is more, and never more than
    `num_classes`. `labels` is an int64 vector, in range; `seed` is an int64 pair.
    """
    count = tf.minimum(tf.maximum(tf.size(labels) + 1, size), num_classes)
    places = tf.cast(tf.range(count), tf.int64)
    true, found = _distinct(labels, num_classes)
    ranks = _spread(places - found, tf.cast(count, tf.int64) - found, num_classes - found, seed)

    # Among the classes that are no label, number r is r plus the count of labels that precede it.
    others_before = true - tf.cast(tf.range(tf.size(true)), tf.int64)
    others_before = tf.where(true < num_classes, others_before, true)
    others = ranks + tf.cast(tf.searchsorted(others_before, ranks, side="right"), tf.int64)
    return tf.where(places < found, tf.gather(true, tf.minimum(places, found)), others)


def draw(sampler: str, num_classes: int, size: int, seed: Tensor) -> Tensor:
    """Draws `size` classes with replacement.

    `sampler` is `"uniform"`, or `"log_uniform"`, which prefers the low classes as Zipf's law does.
    """
    if sampler == "uniform":
        return tf.random.stateless_uniform([size], seed, integer(0), integer(num_classes), tf.int64)
    shares = tf.random.stateless_uniform([size], seed, dtype=tf.float64)
    classes = tf.cast(tf.exp(shares * _float64(math.log1p(num_classes))), tf.int64) - 1
    return tf.minimum(classes, integer(num_classes - 1))


def log_expected_count(sampler: str, classes: Tensor, num_classes: int, size: int) -> Tensor:
    """For each class, the log of how often `draw` gives it on average."""
    ranks = tf.cast(classes, tf.float64) + 1
    if sampler == "uniform":
        return tf.zeros_like(ranks) + _float64(math.log(size / num_classes))
    return tf.math.log(tf.math.log1p(1 / ranks) * _float64(size / math.log1p(num_classes)))


def _float64(number: float) -> Tensor:
    return tf.constant(number, tf.float64)


def _distinct(labels: Tensor, padding: int) -> tuple[Tensor, Tensor]:
    """The distinct labels, sorted and followed by at least one `padding`; and their count."""
    labels = tf.sort(tf.concat([labels, integer([padding])], 0))
    first = tf.not_equal(labels, tf.concat([integer([-1]), labels[:-1]], 0))
    return tf.sort(tf.where(first, labels, padding)), tf.reduce_sum(tf.cast(first, tf.int64)) - 1


def _spread(parts: Tensor, count: Tensor, total: Tensor, seed: Tensor) -> Tensor:
    """Cuts a circle of `total` numbers into `count` arcs, and draws one number from each arc.

    `parts` says which arc each result is from. Where it is negative, the result means nothing. The
    arcs do not overlap, so the numbers are distinct. The arcs differ in length by up to one, which
    a random turn of the circle evens out: every number has the chance `count / total`.
    """
    count, total = tf.maximum(count, 1), tf.maximum(total, 1)
    bounds = integer(0), integer(2**62)
    draws = tf.random.stateless_uniform([tf.size(parts) + 1], seed, *bounds, tf.int64)
    start, end = parts * total // count, (parts + 1) * total // count
    return (draws[0] + start + draws[1:] % (end - start)) % total
