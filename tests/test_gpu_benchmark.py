"""`make bench-gpu` runs, at tiny sizes on a CPU, and tells whose failure is whose."""

import math
import os
import re
import subprocess
import sys

import pytest
import tensorflow as tf

from support import ROOT, processes

#: Between them they have both kinds of pass, and every variant.
PASSES = ["lookup", "adam"]
MODELS = [
    "small-8_steps",
    "small-host",
    "criteo-stacked",
    "criteo-packed-prefetch",
    "criteo-packed-no_xla",
    "criteo-packed-keyed",
    "criteo-two_devices-sharded",
]
TORCH = "PyTorch with FBGEMM"


def benchmark(*arguments, first_on_path=""):
    variables = processes.environment()
    variables["PYTHONPATH"] = os.pathsep.join([str(first_on_path), variables["PYTHONPATH"]])
    command = [sys.executable, ROOT / "benchmarks" / "on_gpu.py", *arguments]
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)


def tables(report):
    """For each table, the cells by row and column."""
    for section in report.split("### ")[1:]:
        header, _, *rows = (line[2:-2].split(" | ") for line in section.strip().splitlines()[2:])
        yield {row[0].strip("`"): dict(zip(header, row, strict=True)) for row in rows}


def is_figure(cell):
    return 0 < float(cell.partition(" ±")[0]) < math.inf


@pytest.mark.slow
def test_every_variant_runs_and_a_peer_may_fail(tmp_path):
    (tmp_path / "fbgemm_gpu.py").write_text("raise ImportError('It is not installed.')")
    done = benchmark("--tiny", "--torch", sys.executable, *PASSES, *MODELS, first_on_path=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    assert f"CPU: TensorFlow {tf.__version__}" in done.stdout
    passes, fit, alone, first, memory = tables(done.stdout)
    assert (list(passes), list(fit)) == (PASSES, MODELS)
    assert list(first) == list(memory) == PASSES + MODELS
    for table in (passes, fit, alone, first, memory):
        for name, row in table.items():
            lacks_stock = name.endswith(("host", "keyed", "sharded"))
            for column in ["Portable"] if lacks_stock else ["Portable", "Stock Keras"]:
                assert is_figure(row["Default"]) and is_figure(row[column]), (name, row)
                assert row[f"{column} / default"]
    for row in (passes | fit).values():
        assert row[TORCH] == "Fails: exit status 1. ImportError: It is not installed."


def test_a_crash_of_ours_fails_the_run(tmp_path):
    (tmp_path / "keras.py").write_text("import os; os.write(2, b'Out of luck'); os._exit(9)")
    done = benchmark("sg?", first_on_path=tmp_path)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-2:] == [
        f"sgd, {name}: exit status 9. Out of luck" for name in ("Default", "Portable")
    ]


def test_an_unknown_workload_is_refused():
    done = benchmark("small", "smal")
    assert done.returncode == 2 and "No workload matches ['smal']" in done.stderr


@pytest.mark.parametrize("jit_compile", [False, True])
def test_the_cause_of_an_error_in_a_graph_is_its_message(jit_compile, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from gpu.processes import cause

    step = tf.function(lambda delta: tf.range(0, 4, delta), jit_compile=jit_compile)
    with pytest.raises(tf.errors.InvalidArgumentError) as caught:
        step(tf.constant(0))
    assert re.fullmatch(r"InvalidArgumentError: .*Requires delta != 0: 0", cause(caught.value))
