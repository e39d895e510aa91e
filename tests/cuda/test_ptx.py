"""NVRTC and ptxas compile every kernel, with no spill of registers and no atomics."""

import importlib.util
import re
import subprocess
from pathlib import Path

import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import cuda, harness
from tf_sparse_opt.backends.cuda import nvrtc

PTXAS = Path(
    importlib.util.find_spec("nvidia.cuda_nvcc").submodule_search_locations[0], "bin/ptxas"
)
#: The function itself, which the stand-in replaces during tests.
COMPILE = nvrtc.compile_to_ptx
_ASSEMBLED = set()


def ptx_of_a_step(name, arguments, width=128, dtype="float32"):
    """For each kernel of a step with a weighted bag, its name and its PTX. Nothing runs."""
    found = {}

    def record(source):
        found[re.search(r"tso_\w+(?=\()", source)[0]] = COMPILE(source)
        return ""

    layer = tso.layers.EmbeddingBag(50, width, dtype=dtype)
    layer.build()
    try:
        mode = "skip" if "16" in dtype else "defer"
        optimizer = getattr(tso, name)(fused=True, idle_rows=mode, **arguments)
    except ValueError:
        optimizer = getattr(tso, name)(fused=True, idle_rows="skip", **arguments)
    optimizer.build(layer.weights)

    def step(ids, weights):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            sums = layer(ids, weights)
        of_table, of_weights = tape.gradient(sums, [layer.weights[0], weights])
        optimizer.apply([of_table])
        return of_weights

    layer(tf.zeros([1, 1], tf.int64))  # The trial of the device must not be recorded.
    with cuda.on_host(record):
        specs = tf.TensorSpec([4, 16], tf.int64), tf.TensorSpec([4, 16])
        tf.function(step, jit_compile=True, autograph=False).get_concrete_function(*specs)
    return found


def check(found, tmp_path):
    assert {"Pool", "PoolDots", "SumSpans", "Update"} <= {name.split("_")[1] for name in found}
    for name in found.keys() - _ASSEMBLED:
        assert not re.search(r"\b(atom|red)\.", found[name])
        (tmp_path / "kernel.ptx").write_text(found[name])
        for architecture in ("sm_80", "sm_90"):
            command = [PTXAS, "-v", f"-arch={architecture}", "kernel.ptx"]
            done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
            assert " 0 bytes spill stores, 0 bytes spill loads" in done.stderr, (name, done.stderr)
        _ASSEMBLED.add(name)


@harness.each_case
def test_every_rule(tmp_path, name, arguments):
    check(ptx_of_a_step(name, arguments), tmp_path)


@pytest.mark.parametrize(
    "dtype, width, master_weights",
    [
        ("float32", 19, False),
        ("float32", 1000, False),
        ("float64", 64, False),
        ("bfloat16", 64, False),
        ("float16", 512, True),
    ],
)
def test_every_form_of_table_with_the_most_slots(tmp_path, dtype, width, master_weights):
    arguments = {"centered": True, "momentum": 0.5, "master_weights": master_weights}
    found = ptx_of_a_step("RMSprop", arguments | {"clipnorm": 1.0}, width, dtype)
    check(found, tmp_path)
    if width != 19:  # Rows are loaded and stored 16 bytes at a time.
        for name, ptx in found.items():
            assert re.search(r"ld\.global\S*\.(v4\.[fu]32|v2\.f64)", ptx), name
            assert not re.search(r"(ld|st)\.global\S*\.[ub](8|16)\b", ptx), name


def test_an_error_of_nvrtc_is_raised_with_its_log():
    with pytest.raises(RuntimeError, match=r"(?s)NVRTC could not.*unheard_of"):
        COMPILE("unheard_of kernel;")
