"""Reporting ids out of range under XLA, which cannot raise."""

from __future__ import annotations

import itertools

import tensorflow as tf

from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.storage.checks import MASKED
from tf_sparse_opt.storage.variables import assign, read
from tf_sparse_opt.tf_compat import tf_private
from tf_sparse_opt.tf_compat.private_variables import Private

#: The host waits for the device before one call in so many.
LOOK_EVERY = 16


class BadIdRecord:
    """Keeps the first bad id on a device, and raises for it before a later call of a function."""

    def __init__(self, device: str) -> None:
        self.device = device
        with tf.init_scope(), tf.device(device):
            #: The id and the place of its message. Both are `MASKED` while there is none.
            self.variable = Private(integer([MASKED, MASKED]), "bad_id")
        self._messages: list[tuple[str, str]] = []
        self._calls = itertools.count()

    def note(self, bad_id: Tensor, subject: str, complaint: str) -> None:
        """Keeps an id of `checks.first_bad`, unless an earlier one has yet to be reported."""
        if (subject, complaint) not in self._messages:
            self._messages.append((subject, complaint))
        new = tf.stack([bad_id, integer(self._messages.index((subject, complaint)))])
        new = tf.where(tf.equal(bad_id, integer(MASKED)), bad_id, new)
        self.variable.declare_use()
        with tf_private.unrecorded():
            old = tf.ensure_shape(read(self.variable), [2])
            assign(self.variable, tf.where(tf.equal(old, integer(MASKED)), new, old))
        self.nest()

    def nest(self) -> None:
        tf_private.before_each_call(self, self)

    def run(self) -> None:
        if next(self._calls) % LOOK_EVERY == 0:
            self.report()

    def report(self) -> None:
        """Raises the error that a step without XLA gives, once for each id that was kept."""
        bad_id, place = read(self.variable).numpy()
        if bad_id != MASKED:
            assign(self.variable, self.variable.blank)
            subject, complaint = self._messages[place]
            raise tf.errors.InvalidArgumentError(
                None,
                None,
                f"{subject} {bad_id} {complaint} It came in one of the last {LOOK_EVERY} calls "
                "that XLA compiled, which cannot raise at once. There it gave NaN, and the "
                "optimizers of tf_sparse_opt skipped that step.",
            )
