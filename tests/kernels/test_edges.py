"""The C++ core at its edges: in a forked child, and on tables without elements."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from tf_sparse_opt import kernels

ROOT = Path(__file__).parents[2]

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, affinities and /proc")

STEPS_IN_A_CHILD = """
import os, signal, sys, traceback
import tensorflow as tf
import tf_sparse_opt as tso
from tf_sparse_opt import kernels

kernels.threads = lambda: 3
table, optimizer = tf.Variable(tf.zeros([20_000, 64])), tso.SGD(1.0, fused=True)
gradient = tf.IndexedSlices(tf.ones([20_000, 64]), tf.range(20_000))
optimizer.apply([gradient], [table])
cores = os.sched_getaffinity(0)

def child():
    signal.alarm(60)
    visited = sorted(cores)[:4] * 2
    for core in visited:
        os.sched_setaffinity(0, {core})  # Moves the thread, as the scheduler might.
        os.sched_setaffinity(0, cores)
        optimizer.apply([gradient], [table])
        assert os.sched_getaffinity(0) == cores, "The affinity changed."
    assert len(os.listdir("/proc/self/task")) >= 3, "The child has no helpers."
    assert (table.numpy() == -1 - len(visited)).all()

if not (pid := os.fork()):
    try:
        child()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
assert os.waitpid(pid, 0)[1] == 0
optimizer.apply([gradient], [table])
assert (table.numpy() == -2).all()
"""

# Without TensorFlow, whose own locks would make a fork in mid-step hang now and then.
FORKS_IN_MID_STEP = """
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cassert>
#include <thread>

#include "tf_sparse_opt/kernels/cpu/huge_pages.h"
#include "tf_sparse_opt/kernels/cpu/thread_pool.h"

// Returns only if three threads run at the same time.
void Meet() {
  std::atomic<int> arrived{0};
  tso::ParallelFor(3, 3, [&](int64_t, int) {
    for (++arrived; arrived < 3;) usleep(100);
  });
}

template <class Body>
void InAChild(const Body& body) {
  const pid_t pid = fork();
  if (pid == 0) {
    alarm(20);
    body();
    _exit(0);
  }
  int status = -1;
  waitpid(pid, &status, 0);
  assert(status == 0);
}

int main() {
  static tso::HugePages pages;
  constexpr size_t kBytes = 16 << 20;
  static char buffer[kBytes + 1];
  static std::atomic<int> busy{0};
  std::thread([] {
    tso::ParallelFor(2, 2, [](int64_t, int) {
      ++busy;
      for (unsigned i = 0;; ++i) pages.Notice(0, buffer + i % 2, kBytes);
    });
  }).detach();
  while (busy < 2) usleep(100);

  for (int i = 0; i < 20; ++i) {
    InAChild([] {
      pages.Notice(0, buffer, kBytes);
      Meet();
      InAChild(Meet);
    });
  }
  InAChild([] {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    sched_setaffinity(0, sizeof one, &one);
    assert(tso::Workers(100, 0) == 1);
  });
  _exit(0);
}
"""


@pytest.mark.slow
@on_linux
def test_a_forked_child_keeps_its_cores_and_gets_its_own_helpers():
    subprocess.run([sys.executable, "-c", STEPS_IN_A_CHILD], check=True, timeout=300)


@on_linux
def test_a_child_forked_in_mid_step_inherits_no_lock(tmp_path):
    subprocess.run([compiled(FORKS_IN_MID_STEP, tmp_path)], check=True, timeout=300)


ALLOWS_HUGE_PAGES = """
#include "tf_sparse_opt/kernels/cpu/huge_pages.h"
int main(int, char** arguments) { return tso::AllowsHugePages(arguments[1]); }
"""


@on_linux
def test_huge_pages_follow_the_systems_setting(tmp_path):
    program, file = compiled(ALLOWS_HUGE_PAGES, tmp_path), tmp_path / "enabled"
    assert subprocess.call([program, file]) == 0
    for setting in ("always", "madvise", "never"):
        file.write_text("always madvise never\n".replace(setting, f"[{setting}]"))
        assert subprocess.call([program, file]) == (setting != "never")


def compiled(text, tmp_path):
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    if shutil.which(compiler[0]) is None:
        pytest.skip("needs a C++ compiler")
    source, program = tmp_path / "program.cc", tmp_path / "program"
    source.write_text(text)
    pool = ROOT / "tf_sparse_opt/kernels/cpu/thread_pool.cc"
    flags = ["-std=c++17", "-pthread", f"-I{ROOT}"]
    subprocess.run([*compiler, *flags, source, pool, "-o", program], check=True)
    return program


EMPTY_SHAPES = [(0,), (0, 4), (5, 0), (0, 0), (5, 3, 0)]
OPTIONS = {
    "plain": {},
    "swept": {"idle_rows": "update", "l2": 0.1, "clipnorm": 1.0},
    "averaged": {"use_ema": True, "ema_overwrite_frequency": 1},
    "accumulated": {"gradient_accumulation_steps": 2, "global_clipnorm": 1.0},
}


def gradients_of(shape, dtype):
    """One of each kind. Where an axis has an index, that index is given twice."""
    yield tf.zeros(shape, dtype)
    for axis, kind in enumerate([tf.IndexedSlices, tso.ColumnSlices][: 1 + (len(shape) == 2)]):
        count = 2 if shape[axis] else 0
        values = tf.zeros((*shape[:axis], count, *shape[axis + 1 :]), dtype)
        yield kind(values, tf.zeros([count], tf.int64))


def state_after_steps(name, shape, dtype, **options):
    table = keras.Variable(tf.zeros(shape, dtype), dtype=dtype)
    optimizer = getattr(tso, name)(**options)
    for gradient in gradients_of(shape, dtype):
        for _ in range(2):
            optimizer.apply([gradient], [table])
    return [np.asarray(v.numpy(), np.float64) for v in (table, *optimizer.variables)]


@pytest.mark.parametrize("shape", EMPTY_SHAPES, ids=str)
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(
    "name, dtype",
    [("RowwiseAdagrad", "float32"), ("RowwiseAdagrad", "bfloat16"), ("NovoGrad", "float64")],
)
def test_an_empty_table_steps_as_on_the_portable_path(name, dtype, options, shape):
    fused, portable = (
        state_after_steps(name, shape, dtype, fused=fused, **OPTIONS[options])
        for fused in (True, False)
    )
    for ours, expected in zip(fused, portable, strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-6, equal_nan=False)


@pytest.mark.parametrize("shape", EMPTY_SHAPES, ids=str)
def test_an_empty_table_is_caught_up(shape):
    table, slot = tf.Variable(tf.zeros(shape)), tf.Variable(tf.zeros(shape))
    stamps, unused = tf.Variable(tf.zeros(shape[:1])), tf.Variable(tf.zeros([1, *shape[1:]]))
    header, factors = tf.Variable(np.array([1, 0])), tf.Variable(tf.ones([8, 12]))
    pending = [header, stamps, factors, slot, unused, tf.Variable([0.0]), unused, unused, table]
    handles, ids = [v.handle for v in pending], tf.range(shape[0], dtype=tf.int64)
    attributes = {"variable_name": "w", "variable_shape": shape, "threads": 0}
    ops = kernels.ops()
    assert ops.tso_gather(handles[:6] + handles[8:], ids, tf.float32, **attributes).shape == shape
    ops.tso_settle(handles, ids, epoch=1, seed=0, **attributes)
    assert stamps.numpy().tolist() == [2.5] * shape[0]
    with pytest.raises(tf.errors.InvalidArgumentError, match="out of range"):
        ops.tso_settle(handles, [shape[0]], epoch=1, seed=0, **attributes)
