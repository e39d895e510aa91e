"""Which `BadIdRecord` gets a table's bad ids, and reporting them when training ends.

Tables that are used in one function share a record. So the host reads one variable for all of
them, and finds the id that came first.
"""

from __future__ import annotations

from collections.abc import Iterable

import tensorflow as tf

from tf_sparse_opt.checks import first_bad
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.storage.bad_ids import BadIdRecord
from tf_sparse_opt.tables.table import Table
from tf_sparse_opt.tf_compat import private_variables, tf_private


def note_lookup(
    variable: object, ids: Tensor, size: int, complaint: str, subject: str = "Index"
) -> None:
    """Under XLA, keeps the first bad one among int64 ids, if a step is looking them up.

    A function that may be exported is no step, and gets no state.
    """
    is_step = tf_private.in_xla() and tf_private.in_step()
    if is_step and isinstance(variable, tf.Variable) and not tf_private.in_vectorized_map():
        keep(variable, first_bad(ids, size), complaint, subject, tf_private.under_tape())


def keep(
    variable: tf.Variable,
    bad_id: Tensor,
    complaint: str,
    subject: str = "Index",
    trains: bool = True,
) -> None:
    """Under XLA, has an id of `first_bad` reported, in an error with these words around it."""
    if not tf_private.in_lasting_function():
        return
    table, device = Table.of(variable), tf_private.local_copy(variable).device
    known = *table.bad_id_records, *_in_function()
    record = next((r for r in known if r.device == device), None) or BadIdRecord(device)
    _add(table, [record])
    private_variables.export_with(table.variable, table.private_variables)
    for graph in tf_private.traced_graphs():
        tf_private.once_per_graph(__name__, list, graph).append(record)
    record.note(bad_id, subject, complaint, trains)


def share(trained: Iterable[tf.Variable]) -> None:
    """Lets `report` find, through the variables of a step, the bad ids of its frozen tables."""
    if records := _in_function():
        for variable in trained:
            _add(Table.of(variable), records)


def report(variables: Iterable[tf.Variable]) -> None:
    """Eagerly raises for a bad id that a compiled step with these variables has kept."""
    tables = map(Table.of, variables) if tf.executing_eagerly() else ()
    for record in dict.fromkeys(record for table in tables for record in table.bad_id_records):
        record.report()


def _in_function() -> list[BadIdRecord]:
    """The records that the functions being traced have written so far."""
    graphs = tf_private.traced_graphs()
    return [each for graph in graphs for each in tf_private.once_per_graph(__name__, list, graph)]


def _add(table: Table, records: Iterable[BadIdRecord]) -> None:
    table.bad_id_records = list(dict.fromkeys([*table.bad_id_records, *records]))
