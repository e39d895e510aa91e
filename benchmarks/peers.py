"""One sparse update, here and in every peer. `make bench` sets up the environments and runs it."""

from __future__ import annotations

import argparse
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from arena import (
    OURS,
    PEERS,
    RULES,
    TENSORFLOW_PEERS,
    Arena,
    ContestantError,
    Result,
    bytes_touched,
)
from measuring import IDS, WIDTH, copy_bandwidth, digits, print_table, spread

ROWS, DISTRIBUTIONS = 1_000_000, ["uniform", "zipf"]
TABLE_SIZES = [10_000, 100_000, ROWS, 10_000_000]
BATCH_SIZES = [256, 2_621, 26_214, 262_144]
#: (rows, width, ids in a batch): each axis in turn, and the corners that favour dense updates.
SWEEP = {
    (10_000, 8): [256],
    (10_000, WIDTH): [IDS, 262_144],
    (100_000, WIDTH): [IDS],
    (ROWS, WIDTH): sorted([IDS, *BATCH_SIZES]),
    (10_000_000, WIDTH): [IDS],
    (ROWS, 8): [IDS],
    (ROWS, 100): [IDS],
    (ROWS, 512): [IDS],
}


def agreement(arena: Arena) -> dict[str, list[str]]:
    """Prints who computes what the fused path does. Returns, for each rule, those who run."""
    runners: dict[str, list[str]] = {rule: [] for rule in RULES}

    def verdict(name: str, rule: str) -> str:
        if name not in OURS + RULES[rule][1]:
            return ""
        try:
            result = np.array(arena.call("check", name, rule))
            if not np.isfinite(result).all():
                return "not finite"
        except ContestantError as error:
            return f"raises {error}"
        runners[rule].append(name)
        gap = np.abs(result - np.array(arena.call("check", "fused", rule))).max()
        return "same" if gap < 1e-5 else f"off by {digits(gap, 2)}"

    names = OURS + PEERS
    rows = ([rule, *(verdict(name, rule) for name in names)] for rule in RULES)
    print_table("Weights after three steps, against the fused path", ["", *names], rows)
    return runners


def fastest(results: dict[str, Result], among: list[str]) -> float:
    return min((results[name].median for name in among if name in results), default=np.nan)


def headline(arena: Arena, runners: dict[str, list[str]]) -> None:
    loads, bandwidth = [(d, IDS) for d in DISTRIBUTIONS], copy_bandwidth()
    results = {
        rule: arena.race(rule, [*names, "empty call"], ROWS, WIDTH, loads, rounds=10)
        for rule, names in runners.items()
    }

    def table(title: str, load: Any, cell: Any) -> None:
        names = OURS + PEERS
        rows = (
            [rule, *(cell(r[load][n]) if n in r[load] else "" for n in names)]
            for rule, r in results.items()
        )
        print_table(title, ["", *names], rows)

    for load in loads:
        table(f"One update, {load[0]} ids, ms", load, lambda result: spread(result.times))
    table("Peak extra memory, uniform ids, MB", loads[0], lambda r: f"{r.extra_bytes / 1e6:.1f}")

    def ratios(rule: str) -> Iterator[str]:
        by_load = [results[rule][load] for load in loads]
        yield from (f"{fastest(r, PEERS) / r['fused'].median:.2f}" for r in by_load)
        floor = 1e3 * bytes_touched(rule, ROWS, WIDTH, loads[0]) / bandwidth
        uniform = by_load[0]
        yield from (
            digits(floor, 2),
            f"{(uniform['fused'].median - uniform['empty call'].median) / floor:.2f}",
        )
        for r in by_load:
            yield f"{r['portable'].median / fastest(r, TENSORFLOW_PEERS):.2f}".replace("nan", "")

    header = ["Fastest peer / fused, uniform", "Zipf", "Floor, ms", "(Fused - empty call) / floor"]
    header += ["Portable / fastest TensorFlow peer, uniform", "Zipf"]
    print_table("Ratios", ["", *header], ([rule, *ratios(rule)] for rule in results))
    empty = np.median([r[loads[0]]["empty call"].median for r in results.values()])
    print(f"\nCopying runs at {bandwidth / 1e9:.0f} GB/s; an empty call takes {empty:.2f} ms.")


def sweep(arena: Arena, names: list[str], figure: Path) -> None:
    points: dict[tuple[int, int, int, str], dict[str, Result]] = {}

    def rows() -> Iterator[list[str]]:
        for (size, width), counts in SWEEP.items():
            loads = [(d, count) for count in counts for d in DISTRIBUTIONS]
            for (d, count), results in arena.race("Adagrad", names, size, width, loads, 3).items():
                points[size, width, count, d] = results
                cells = [digits(results[name].median) for name in names]
                lead = fastest(results, PEERS) / results["fused"].median
                yield [f"{size:,}", str(width), f"{count:,}", d, *cells, f"{lead:.2f}"]

    header = ["Rows", "Width", "Ids", "", *names, "Fastest peer / fused"]
    print_table("One update of Adagrad, median ms", header, rows())

    def growth(few: int, many: int, distribution: str) -> list[str]:
        small, large = (points[ROWS, WIDTH, count, distribution]["fused"] for count in (few, many))
        memory = [f"{result.extra_bytes / 1e6:.2f}" for result in (small, large)]
        return [
            f"{few:,} to {many:,}",
            distribution,
            f"{large.median / small.median:.1f}",
            " to ".join(memory),
        ]

    steps = (growth(*pair, d) for pair in itertools.pairwise(BATCH_SIZES) for d in DISTRIBUTIONS)
    print_table(
        "Ten times the ids, fused", ["Ids", "", "Times the time", "Extra memory, MB"], steps
    )
    plot(
        {n: [points[size, WIDTH, IDS, "uniform"][n].median for size in TABLE_SIZES] for n in names},
        figure,
    )


def plot(medians: dict[str, list[float]], figure: Path) -> None:
    from matplotlib.figure import Figure

    axes = Figure((7, 3.8), layout="constrained").subplots()
    for name, times in medians.items():
        label, style = (f"tf_sparse_opt, {name}", "-") if name in OURS else (name, "--")
        axes.loglog(
            TABLE_SIZES, times, style, marker="o", lw=3 if name == "fused" else 1.3, label=label
        )
    axes.set(xlabel="Rows in the table", ylabel="Milliseconds")
    axes.set_title(f"One Adagrad update by {IDS:,} uniform ids, width {WIDTH}")
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    axes.figure.savefig(figure, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--addons", required=True, help="a Python with tensorflow-addons")
    parser.add_argument("--torch", required=True, help="a Python with torch and fbgemm-gpu-cpu")
    parser.add_argument("--only", choices=["headline", "sweep"])
    parser.add_argument("--out", type=Path, default=Path("out"), help="for the plot and the log")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    with open(arguments.out / "peers.log", "w") as log:
        arena = Arena(sys.executable, arguments.addons, arguments.torch, log)
        runners = agreement(arena)
        if arguments.only != "sweep":
            headline(arena, runners)
        if arguments.only != "headline":
            sweep(arena, runners["Adagrad"], arguments.out / "step_time.png")
        arena.close()


if __name__ == "__main__":
    main()
