"""Reporting ids out of range under XLA, which cannot raise."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

import tensorflow as tf

from tf_sparse_opt.checks import MASKED
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.storage.variables import assign, read
from tf_sparse_opt.tf_compat import call_hooks, tf_private
from tf_sparse_opt.tf_compat.private_variables import PrivateVariable

#: The host reads a record, and so waits for the device, before one call in this many.
LOOK_EVERY = 16


class BadIdRecord:
    """A small variable that keeps the first id that was out of range on one device.

    The host raises for that id before a later call of the function that wrote it.
    """

    def __init__(self, device: str) -> None:
        self.device = device
        with tf.init_scope(), tf.device(device):
            #: The bad id, and its place in `_messages`. Both are `MASKED` while no id is kept.
            self.variable = PrivateVariable(integer([MASKED, MASKED]), "bad_id")
        self._messages: list[tuple[str, str]] = []
        self._calls, self._was_training = itertools.count(), True

    def note(self, bad_id: Tensor, subject: str, complaint: str, trains: bool) -> None:
        """Keeps a result of `checks.first_bad`, unless an earlier id has yet to be reported."""
        if (subject, complaint) not in self._messages:
            self._messages.append((subject, complaint))
        new = tf.stack([bad_id, integer(self._messages.index((subject, complaint)))])
        new = tf.where(tf.equal(bad_id, integer(MASKED)), bad_id, new)
        self.variable.declare_use()
        with tf_private.unrecorded():
            old = tf.ensure_shape(read(self.variable), [2])
            assign(self.variable, tf.where(tf.equal(old, integer(MASKED)), new, old))
        _Hook(self, trains).nest()

    def before_call(self, trains: bool) -> None:
        """Reports a kept id now and then, and always when training follows inference."""
        is_due = next(self._calls) % LOOK_EVERY == 0 or (trains and not self._was_training)
        self._was_training = trains
        if is_due:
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
                f"{subject} {bad_id} {complaint} XLA cannot raise at once: the id came in one of "
                f"the last {LOOK_EVERY} calls of a compiled step, which may have been that of "
                "`evaluate` or `predict`, and gave NaN there. An optimizer of tf_sparse_opt skips "
                "such a step, but a stock one writes the NaN into the weights.",
            )


@dataclass
class _Hook:
    """The call hook of a function that writes the record."""

    record: BadIdRecord
    trains: bool

    def nest(self) -> None:
        hook = call_hooks.hook_of(self.record) or replace(self)
        hook.trains |= self.trains
        call_hooks.before_each_call(self.record, hook)

    def run(self) -> None:
        self.record.before_call(self.trains)


class BadIdRecords:
    """The records that may hold a table's bad ids.

    Tables that are used in one function share a record. So the host reads one variable for all of
    them, and finds the id that came first.
    """

    def __init__(self) -> None:
        self.records: list[BadIdRecord] = []

    def on_device(self, device: str) -> BadIdRecord:
        """Returns the record for the function being traced to write. It is created if need be."""
        known = *self.records, *_in_function()
        record = next((each for each in known if each.device == device), None) or BadIdRecord(
            device
        )
        self._add([record])
        for graph in tf_private.traced_graphs():
            _in_graph(graph).append(record)
        return record

    def share(self) -> None:
        """Adds the records of the function being traced, so that `report` covers frozen tables."""
        self._add(_in_function())

    def report(self) -> None:
        """In an eager call, raises for a bad id that a compiled step has kept."""
        for record in self.records if tf.executing_eagerly() else ():
            record.report()

    def _add(self, records: list[BadIdRecord]) -> None:
        self.records = list(dict.fromkeys([*self.records, *records]))


def _in_function() -> list[BadIdRecord]:
    """The records that the functions being traced have written so far."""
    return [record for graph in tf_private.traced_graphs() for record in _in_graph(graph)]


def _in_graph(graph: tf.Graph) -> list[BadIdRecord]:
    return tf_private.once_per_graph(__name__, list, graph)
