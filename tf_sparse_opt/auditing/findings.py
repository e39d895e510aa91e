"""What `audit` returns, and how it prints."""

from __future__ import annotations

import itertools
import textwrap
from dataclasses import dataclass

_HEADINGS = ("variable", "cause", "bytes per step", "fix")
_WRAP_AT = 32


@dataclass(frozen=True)
class Finding:
    """One reason why a step costs more than the rows of its batch."""

    #: The path of the table.
    variable: str
    cause: str
    fix: str
    #: A lower bound on the memory that this cause makes every step go through.
    bytes_per_step: int


class Findings(list[Finding]):
    """A list that prints as a table."""

    def __repr__(self) -> str:
        return super().__repr__() if not self else str(self)

    def __str__(self) -> str:
        if not self:
            return "No findings."
        rows = [[[heading] for heading in _HEADINGS]]
        rows += [
            [[f.variable], _wrap(f.cause), [_size(f.bytes_per_step)], _wrap(f.fix)] for f in self
        ]
        widths = [max(map(len, itertools.chain(*column))) for column in zip(*rows, strict=True)]
        rows.insert(1, [["-" * width] for width in widths])
        return "\n".join(
            "  ".join(map(str.ljust, line, widths)).rstrip()
            for row in rows
            for line in itertools.zip_longest(*row, fillvalue="")
        )


def _wrap(text: str) -> list[str]:
    return textwrap.wrap(text, _WRAP_AT, break_long_words=False, break_on_hyphens=False)


def _size(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"
