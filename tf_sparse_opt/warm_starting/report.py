"""What `warm_start` returns."""

from __future__ import annotations

from collections.abc import Mapping

from tf_sparse_opt.core.text import as_table


class Report:
    """The names of the layers with weights, by what became of them. `str` gives the reasons."""

    def __init__(
        self, loaded: Mapping[str, str], fresh: Mapping[str, str], unused: Mapping[str, str]
    ) -> None:
        """Each argument maps the name of a layer to what there is to say about it."""
        self.loaded, self.fresh, self.unused = list(loaded), list(fresh), list(unused)
        self._remarks = {"loaded": loaded, "fresh": fresh, "unused": unused}

    def __repr__(self) -> str:
        return f"Report(loaded={self.loaded}, fresh={self.fresh}, unused={self.unused})"

    def __str__(self) -> str:
        lines = (
            (name, outcome, remark)
            for outcome, remarks in self._remarks.items()
            for name, remark in remarks.items()
        )
        return as_table(("layer", "outcome", "how, or why"), lines, width=68)
