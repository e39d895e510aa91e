"""Noticing that a keyed table is trained through lookups that admit no keys."""

from __future__ import annotations

import tensorflow as tf

from tf_sparse_opt.core.keys import KeyWeights
from tf_sparse_opt.tables.table import Table


class TapedLookups:
    def __init__(self, name: str, weights: KeyWeights) -> None:
        self.name, self.weights = name, weights
        #: Whether the last lookup under a gradient tape was not told if it is in training.
        self.was_unsure = False
        #: Whether that lookup was eager.
        self.was_eager = False

    def check_trained(self, table: Table) -> None:
        if not self.was_unsure:
            return
        message = (
            f"Layer '{self.name}' is being trained, but admits no keys, since it was called "
            "without `training=True`. Pass that to the model; the `call` of a subclassed one needs "
            "a `training` argument. To train only the keys that it has, pass `training=False`."
        )
        with tf.init_scope():
            if not self.weights.read_header().admitted:
                raise ValueError(message)
        table.warn_once("training", message)
