"""Reporting the ids that were out of range under XLA, for all tables of a step."""

from __future__ import annotations

from collections.abc import Iterable

import tensorflow as tf

from tf_sparse_opt.tables.table import Table


def share(trained: Iterable[tf.Variable]) -> None:
    """Lets `report` find the bad ids of a step's frozen tables through the variables it trains."""
    for variable in trained:
        Table.of(variable).bad_ids.share()


def report(variables: Iterable[tf.Variable]) -> None:
    """In an eager call, raises for a bad id that a compiled step with these variables has kept."""
    for variable in variables:
        Table.of(variable).bad_ids.report()
