"""What `convert` prints."""

from __future__ import annotations

from tf_sparse_opt.core.text import as_table

_MOST_NAMES = 3


class Report:
    """Things with the same outcome share a line."""

    def __init__(self) -> None:
        self._names: dict[tuple[bool, str], list[str]] = {}

    def changed(self, name: str, how: str) -> None:
        self._names.setdefault((False, how), []).append(name)

    def left(self, name: str, why: str) -> None:
        self._names.setdefault((True, why), []).append(name)

    def has_changes(self) -> bool:
        return not all(left for left, _ in self._names)

    def __str__(self) -> str:
        if not self._names:
            return "tso.convert found nothing to change."
        lines = sorted(self._names.items(), key=lambda line: line[0][0])
        rows = ((_listed(names), "no" if left else "yes", text) for (left, text), names in lines)
        return as_table(("what", "changed", "how, or why not"), rows, width=56)


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")
