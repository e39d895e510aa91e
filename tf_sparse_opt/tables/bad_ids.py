"""Reporting the ids that were out of range under XLA, for all tables of a step."""

from __future__ import annotations

from collections.abc import Iterable

import tensorflow as tf

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.tables.table import Table


def note_lookup(variable: object, ids: Tensor, size: int, complaint: str, subject: str) -> None:
    if isinstance(variable, tf.Variable):
        Table.of(variable).watch_ids(ids, size, complaint, subject)


def keep(variable: tf.Variable, bad_id: Tensor, complaint: str) -> None:
    Table.of(variable).keep_bad_id(bad_id, complaint)


def share(trained: Iterable[tf.Variable]) -> None:
    """Lets `report` find the bad ids of a step's frozen tables through the variables it trains."""
    for variable in trained:
        Table.of(variable).bad_ids.share()


def report(variables: Iterable[tf.Variable]) -> None:
    """In an eager call, raises for a bad id that a compiled step with these variables has kept."""
    for variable in variables:
        Table.of(variable).bad_ids.report()
