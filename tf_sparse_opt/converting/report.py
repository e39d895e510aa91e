"""The table of changes that `convert` prints."""

from __future__ import annotations

from tf_sparse_opt.core.text import as_table

_MOST_NAMES = 3


class Report:
    """What `convert` changed and what it left, and why. Items with the same text go in one row."""

    def __init__(self) -> None:
        #: The names of the items, by whether they were left unchanged and by the explanation.
        self._names: dict[tuple[bool, str], list[str]] = {}

    def changed(self, name: str, how: str) -> None:
        self._names.setdefault((False, how), []).append(name)

    def left(self, name: str, why: str) -> None:
        self._names.setdefault((True, why), []).append(name)

    def __str__(self) -> str:
        if not self._names:
            return "tso.convert found nothing to change."
        lines = sorted(self._names.items(), key=lambda line: line[0][0])
        rows = ((_listed(names), "no" if left else "yes", text) for (left, text), names in lines)
        return as_table(("what", "changed", "how, or why not"), rows, width=56)


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")
