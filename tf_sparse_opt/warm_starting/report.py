"""The report that `warm_start` returns."""

from __future__ import annotations

from collections.abc import Mapping

from tf_sparse_opt.core.text import as_table


class Report:
    """What a warm start did with each layer that has weights. Print it to see the reasons.

    Attributes:
        loaded: The names of the model's layers that took weights from the source.
        fresh: The names of the model's layers that kept the weights that they had.
        unused: The names of the source's layers that were not loaded into any layer.
    """

    def __init__(
        self, loaded: Mapping[str, str], fresh: Mapping[str, str], unused: Mapping[str, str]
    ) -> None:
        """Each argument maps the names of layers to the remarks that `str` shows for them."""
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
