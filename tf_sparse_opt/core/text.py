"""Laying out plain text in columns, for the reports of `audit`, `convert` and `warm_start`."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Iterable, Sequence


def as_table(headings: Sequence[str], rows: Iterable[Sequence[str]], width: int) -> str:
    """Returns the rows as aligned columns under the headings. Cells wrap at `width` characters."""

    def lines(cell: str) -> list[str]:
        return textwrap.wrap(cell, width, break_long_words=False, break_on_hyphens=False)

    cells = [list(map(lines, row)) for row in (headings, *rows)]
    widths = [max(map(len, itertools.chain(*column))) for column in zip(*cells, strict=True)]
    cells.insert(1, [["-" * each] for each in widths])
    return "\n".join(
        "  ".join(map(str.ljust, line, widths)).rstrip()
        for row in cells
        for line in itertools.zip_longest(*row, fillvalue="")
    )
