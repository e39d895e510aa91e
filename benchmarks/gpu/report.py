"""The Markdown tables of one run."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence

import numpy as np

from gpu import figures
from gpu.lineup import CONTESTANTS, DEFAULT, VARIANTS, Job, jobs_of
from gpu.processes import Outcome
from gpu.workloads import WORKLOADS, Pass
from measuring import digits, print_table, ratio, spread


def print_report(rows: Sequence[str], outcomes: Mapping[Job, Outcome], tiny: bool) -> None:
    print(*dict.fromkeys(f"- {o.setting}" for o in outcomes.values() if o.setting), sep="\n")
    if tiny:
        print("- The sizes are tiny and contestants share a process, so the figures mean nothing.")
    print("- PyTorch has no variants: its figures are those of the plain workload, on one device.")
    for word in dict.fromkeys(word for job in outcomes for word in job.variants):
        print(f"- `{word}`: {VARIANTS[word]}")
    ratios = [f"{name} / {DEFAULT.lower()}" for name in CONTESTANTS[1:]]
    for title in figures.TITLES:
        table = {row: cells for row in rows if (cells := _cells(title, row, outcomes))}
        columns = [c for c in (*CONTESTANTS, *ratios) if any(c in row for row in table.values())]
        lines = [[f"`{row}`", *(cells.get(c, "") for c in columns)] for row, cells in table.items()]
        if lines:
            print_table(title, ["", *columns], lines)


def _cells(title: str, row: str, outcomes: Mapping[Job, Outcome]) -> dict[str, str]:
    """By column. A failure is shown in the first table that has the row."""
    cells, values = {}, {}
    for job in filter(outcomes.__contains__, jobs_of(row)):
        outcome = outcomes[job]
        first = figures.PASS if isinstance(WORKLOADS[job.workload], Pass) else figures.FIT
        if outcome.failure and title == first:
            cause = textwrap.shorten(outcome.failure.replace("|", r"\|"), 200)
            cells[job.contestant] = f"Fails: {cause}"
        elif title in outcome.figures:
            own = values[job.contestant] = np.array(outcome.figures[title])
            cells[job.contestant] = spread(own) if len(own) > 1 else digits(own[0])
    if (default := values.pop(DEFAULT, None)) is not None:
        cells |= {f"{name} / {DEFAULT.lower()}": ratio(x, default) for name, x in values.items()}
    return cells
