"""The tests on the host notice faults that are put into the kernels on purpose."""

import functools
import shutil

import pytest
import tensorflow as tf

from support import cuda, harness
from support.cuda import checks
from tf_sparse_opt.backends.cuda import nvrtc

_RUNS = functools.partial(checks.sums_of_runs, width=64)
FAULTS = {
    "lane_left_out": ("team.h", "distance > 0;", "distance > 1;", _RUNS),
    "repeat_not_summed": ("runs.h", "if (end - begin == 1)", "if (end - begin <= 2)", _RUNS),
    "gate_ignored": (
        "step.h",
        "return numbers[0] != 0;",
        "return true;",
        checks.overflow_changes_nothing,
    ),
    "block_does_not_wait": ("runs.h", "__syncthreads();", "", _RUNS),
    "lanes_do_not_wait": ("table.h", "Team::Wait();", "", checks.overflow_changes_nothing),
    "lane_misses_a_barrier": (
        "table.h",
        "Team::Wait();",
        "if (Team::Leads()) Team::Wait();",
        _RUNS,
    ),
}


@pytest.mark.parametrize("fault", [*FAULTS, None])
def test_a_fault_is_found(tmp_path, fault):
    file, right, wrong, check = FAULTS.get(fault, ("team.h", "kWarp", "kWarp", _RUNS))
    folder = tmp_path / "tf_sparse_opt/kernels"
    for layer in ("math", "cuda"):
        shutil.copytree(nvrtc.SOURCES / layer, folder / layer)
    source = (folder / "cuda" / file).read_text()
    assert right in source
    (folder / "cuda" / file).write_text(source.replace(right, wrong))
    path = harness.Path("xla", cuda=True)  # Its kernels are compiled anew for each trace.
    with cuda.on_host(functools.partial(cuda.compile_for_host, package=tmp_path)):
        if fault is None:
            check(path)
        else:
            with pytest.raises(
                (AssertionError, tf.errors.InternalError), match=r"Not equal|barrier"
            ):
                check(path)
