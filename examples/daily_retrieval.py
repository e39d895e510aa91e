"""Train a retrieval model day after day, and keep a server up to date.

The run survives a kill, gains a feature, and undoes a bad day. This script runs
daily_training.py in a new process for each day, and daily_serving.py in one for all days.
"""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path


def start(script: str, *arguments: object) -> subprocess.Popen[str]:
    command = [sys.executable, Path(__file__).with_name(script), *map(str, arguments)]
    quiet = {"TF_CPP_MIN_LOG_LEVEL": "3", **os.environ}
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=quiet)


def train(folder: str, day: int, steps: int) -> Path:
    """Runs a day's job, and returns the path that it has published. On day 2 it first dies."""
    if day == 2:
        with start("daily_training.py", folder, day, steps, "kill") as trainer:
            trainer.communicate()
        if trainer.returncode != -signal.SIGKILL:
            raise SystemExit("The trainer failed.")
        print(f"  The trainer was killed on day {day}. Another resumes from its checkpoint.")
    with start("daily_training.py", folder, day, steps) as trainer:
        lines = trainer.stdout.readlines()
    if trainer.returncode:
        raise SystemExit("The trainer failed.")
    print(*lines[:-1], sep="", end="")
    return Path(lines[-1].rstrip("\n"))


def megabytes(path: Path) -> float:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file()) / 1e6


def plot(recalls: list[list[float]], path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print("For a plot, run `pip install matplotlib`.")
        return
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    days = range(1, len(recalls) + 1)
    axes.plot(days, recalls, marker="o", label=["With updates", "The first export alone"])
    axes.set(xlabel="Day", ylabel="Recall@40 on the next day", ylim=(0, 1))
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"Wrote {path}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--days", type=int, default=10, help="days of clicks (default: %(default)s)")
    add("--steps", type=int, default=100, help="batches of 512 clicks a day (default: %(default)s)")
    add("--plot", type=Path, default=Path("out/daily_retrieval.png"), help="where the plot goes")
    args = parser.parse_args(argv)
    if args.days < 2 or args.steps < 1:
        parser.error("--days must be at least 2, and --steps at least 1")

    recalls = []
    print(f"{'Day':>5}{'Published':>12}{'MB':>8}{'Recall@40':>12}{'Without updates':>18}")
    with (
        tempfile.TemporaryDirectory() as folder,
        start("daily_serving.py", Path(folder, "published")) as server,
    ):
        for day in range(1, args.days + 1):
            path = train(folder, day, args.steps)
            print(day, file=server.stdin, flush=True)
            if not (answer := server.stdout.readline()):
                raise SystemExit("The server failed.")
            recalls.append(list(map(float, answer.split())))
            kind, (fresh, stale) = "update" if path.suffix == ".npz" else "export", recalls[-1]
            print(f"{day:>5}{kind:>12}{megabytes(path):>8.1f}{fresh:>12.3f}{stale:>18.3f}")
    plot(recalls, args.plot)


if __name__ == "__main__":
    main()
