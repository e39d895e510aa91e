"""What a warm start reads from."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Protocol

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.state.description import Description, Entry


class Source(Protocol):
    """A saved or live model. Its files have been checked, so a read does not fail on damage."""

    description: Description

    def read(self, entry: Entry) -> Any:
        """All of a variable, as an array. It is for those that are no table and no slot of one."""

    def rows(self, entry: Entry) -> Iterator[tuple[Any, Tensor]]:
        """All rows of a variable, a few at a time: an int64 array of distinct ids, and their rows.

        The ids come in any order. If one comes again, the later row holds.
        """
