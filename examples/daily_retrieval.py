"""Train a retrieval model day after day, and keep a server up to date.

The run survives a kill, gains a feature, and undoes a bad day. This script runs
daily_training.py and daily_serving.py in processes of their own.
"""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path


def start(script: str, *arguments: object) -> subprocess.Popen[str]:
    command = [sys.executable, Path(__file__).with_name(script), *map(str, arguments)]
    quiet = {"TF_CPP_MIN_LOG_LEVEL": "3", **os.environ}
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=quiet)


def published(folder: str, days: int, steps: int) -> Iterator[str]:
    """A line for each day. The first trainer is killed on day 2, and a second takes over."""
    for first, kill, expected in ((1, 2, -signal.SIGKILL), (2, 0, 0)):
        with start("daily_training.py", folder, first, days, steps, kill) as trainer:
            for line in trainer.stdout:
                if line.startswith(" "):
                    print(line, end="")
                else:
                    yield line
        if trainer.returncode != expected:
            raise SystemExit("The trainer failed.")
        if kill:
            print(f"  The trainer was killed on day {kill}. Another resumes from its checkpoint.")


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
    with tempfile.TemporaryDirectory() as folder, start("daily_serving.py") as server:
        for line in published(folder, args.days, args.steps):
            print(line, end="", file=server.stdin, flush=True)
            if not (answer := server.stdout.readline()):
                raise SystemExit("The server failed.")
            recalls.append(list(map(float, answer.split())))
            day, path = line.rstrip("\n").split(" ", 1)
            kind, (fresh, stale) = "update" if path.endswith(".npz") else "export", recalls[-1]
            print(f"{day:>5}{kind:>12}{megabytes(Path(path)):>8.1f}{fresh:>12.3f}{stale:>18.3f}")
    plot(recalls, args.plot)


if __name__ == "__main__":
    main()
