"""The findings that `audit` returns, and how they print."""

from __future__ import annotations

from dataclasses import dataclass

from tf_sparse_opt.core.text import as_table

_HEADINGS = ("variable", "cause", "bytes per step", "fix")
_WRAP_AT = 32


@dataclass(frozen=True)
class Finding:
    """One reason why training costs more than the rows of its batches."""

    #: The path of the table.
    variable: str
    cause: str
    fix: str
    #: A lower bound on the memory that this cause makes every step go through.
    bytes_per_step: int
    #: For a callback, the memory that it goes through each time that it acts. Otherwise 0.
    bytes_per_call: int = 0


class Findings(list[Finding]):
    """A list of findings that prints as a table."""

    def __repr__(self) -> str:
        return super().__repr__() if not self else str(self)

    def __str__(self) -> str:
        if not self:
            return "No findings."
        rows = ((f.variable, f.cause, _cost(f), f.fix) for f in self)
        return as_table(_HEADINGS, rows, _WRAP_AT)


def _cost(finding: Finding) -> str:
    per_call = finding.bytes_per_call
    return f"{_size(per_call)} a call" if per_call else _size(finding.bytes_per_step)


def _size(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"
