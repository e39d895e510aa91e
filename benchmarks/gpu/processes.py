"""Runs jobs in a new process, so that no contestant's memory or crash reaches another.

The new process runs this module too, and answers with a line of JSON for each job.
"""

from __future__ import annotations

import gc
import importlib
import json
import os
import subprocess
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gpu.figures import Figures
from gpu.lineup import TORCH, Job
from gpu.workloads import WORKLOADS

_NO_GPU = 86  # An exit status.


class Outcome(NamedTuple):
    figures: Figures
    #: The device and the versions, if the process came so far.
    setting: str = ""
    #: Why there are no figures, in one line.
    failure: str = ""


def run(python: str, jobs: Sequence[Job], tiny: bool) -> tuple[list[Outcome], str]:
    """The outcome of each job, and the process's log. All jobs are of one framework."""
    folders = str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")
    done = subprocess.run(
        [python, "-m", __name__, json.dumps([jobs, tiny])],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, folders))},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode == _NO_GPU:
        raise SystemExit(f"{python} finds no GPU. `--tiny` runs without one.")
    outcomes = [Outcome(*json.loads(line)) for line in done.stdout.splitlines()]
    last_words = done.stderr.strip().rpartition("\n")[2]
    lost = Outcome({}, failure=f"exit status {done.returncode}. {last_words}")
    return outcomes + [lost] * (len(jobs) - len(outcomes)), done.stderr


def cause(error: Exception) -> str:
    """For an error in a graph, TensorFlow gives a stack first, and then the message."""
    lines = [line for line in str(error).splitlines() if line.strip()]
    stack_ends = max((i + 1 for i, x in enumerate(lines) if x.startswith('  File "')), default=0)
    return f"{type(error).__name__}: {''.join(lines[stack_ends:][:1]).strip()}"


def _serve(jobs: Sequence[Job], tiny: bool) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What the libraries print must not get among the answers.
    side = importlib.import_module(
        "gpu.in_torch" if jobs[0].contestant == TORCH else "gpu.in_keras"
    )
    if not (side.ON_GPU or tiny):
        sys.exit(_NO_GPU)
    setting = f"{side.set_up(jobs)}: {side.VERSIONS}"
    gc.freeze()  # A full collection would walk the whole framework in the middle of a timing.
    for job in jobs:
        workload = WORKLOADS[job.workload]
        try:
            outcome = Outcome(side.measure(job, workload.tiny() if tiny else workload), setting)
        except Exception as error:
            traceback.print_exc()
            outcome = Outcome({}, setting, cause(error))
        print(json.dumps(outcome), file=answers, flush=True)


if __name__ == "__main__":
    _jobs, _tiny = json.loads(sys.argv[1])
    _serve([Job(name, workload, tuple(variants)) for name, workload, variants in _jobs], _tiny)
