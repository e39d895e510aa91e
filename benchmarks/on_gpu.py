"""Passes and whole models on a GPU: both of our paths, stock Keras, and PyTorch with FBGEMM.

Contestants run one after another, each in a new process. A peer that fails gets the cause in its
cell. If one of ours fails, so does the run.

Usage: python benchmarks/on_gpu.py [--torch PYTHON] [--tiny] [PATTERN ...]
"""

from __future__ import annotations

import argparse
import fnmatch
import sys
from collections.abc import Sequence

from gpu import processes
from gpu.lineup import OURS, ROWS, TORCH, Job, jobs_of
from gpu.report import print_report


def outcomes_of(jobs: Sequence[Job], torch: str | None, tiny: bool) -> dict[Job, processes.Outcome]:
    groups = [[job] for job in jobs]
    if tiny:  # Importing a framework takes longer than a tiny job.
        groups = [[j for j in jobs if (j.contestant == TORCH) == side] for side in (False, True)]
    outcomes = {}
    for group in filter(None, groups):
        print(f"{len(outcomes)} of {len(jobs)} jobs are done.", file=sys.stderr)
        python = torch if group[0].contestant == TORCH else sys.executable
        results, log = processes.run(python, group, tiny)
        if any(result.failure for result in results):
            print(log, file=sys.stderr)
        outcomes.update(zip(group, results, strict=True))
    return outcomes


def main() -> str | None:
    """Returns what failed."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("patterns", nargs="*", help=f"such as 'small*', among: {', '.join(ROWS)}")
    parser.add_argument("--torch", help="a Python with PyTorch and FBGEMM, or they are left out")
    parser.add_argument("--tiny", action="store_true", help="only to try it, also on a CPU")
    options = parser.parse_args()
    patterns = options.patterns or ["*"]
    if unknown := [pattern for pattern in patterns if not fnmatch.filter(ROWS, pattern)]:
        parser.error(f"No workload matches {unknown}. There are: {', '.join(ROWS)}")
    rows = [row for row in ROWS if any(fnmatch.fnmatchcase(row, p) for p in patterns)]
    jobs = [job for row in rows for job in jobs_of(row) if options.torch or job.contestant != TORCH]
    outcomes = outcomes_of(list(dict.fromkeys(jobs)), options.torch, options.tiny)
    print_report(rows, outcomes, options.tiny)
    failures = (
        f"{'-'.join([job.workload, *job.variants])}, {job.contestant}: {outcome.failure}"
        for job, outcome in outcomes.items()
        if outcome.failure and job.contestant in OURS
    )
    return "\n".join(failures) or None


if __name__ == "__main__":
    sys.exit(main())
