"""The interface through which a warm start reads the earlier model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Protocol

from tf_sparse_opt.checkpointing.chains import Chain
from tf_sparse_opt.checkpointing.lineage import Lineage
from tf_sparse_opt.core.types import Array, Tensor
from tf_sparse_opt.state.description import Description, Entry


class Source(Protocol):
    """The earlier model of a warm start: a save of a run, a `.keras` file or a live model.

    Any files have been checked by the time that a source is open, so no read fails on damage.
    """

    description: Description
    #: Only for a save of a run: its open files, and the version of their format.
    chain: Chain | None = None
    save_format: int | None = None
    #: Only for a live model: its lineage, and the entry of each `tf.Variable` by its Python `id`.
    lineage: Lineage | None = None
    live_entries: Mapping[int, Entry] = {}

    def read(self, entry: Entry) -> Array:
        """Returns the whole value of a variable. For a table or its slots, use `rows` instead."""

    def rows(self, entry: Entry) -> Iterator[tuple[Array, Tensor]]:
        """Yields all rows of a variable in chunks: an int64 array of distinct ids, and their rows.

        The ids come in any order. If a later chunk repeats an id, its row replaces the earlier one.
        """
