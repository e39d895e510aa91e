"""Rows come to rest, and stay right while the rings of histories turn."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tf_sparse_opt as tso
from support import harness, reference
from support.deferred import CASES
from support.harness import KERAS_3, Run, random_sparse
from tf_sparse_opt.core import stamps
from tf_sparse_opt.rules.adam_idle import HORIZON
from tf_sparse_opt.tables.table import Table

pytestmark = pytest.mark.filterwarnings("error:.*defer")

EAGER = [harness.FUSED_EAGER, harness.PORTABLE_EAGER]
TRACED = [*harness.PATHS, harness.STATIC]
#: Their momentum dies out within three steps.
QUICK = {
    "Adam": {"beta_1": 2.0**-10, "beta_2": 0.96875, "weight_decay": 0.125},
    "SGD": {"momentum": 2.0**-10, "weight_decay": 0.125},
    "RowwiseAdagrad": {"weight_decay": 0.125},
}


@pytest.fixture(autouse=True)
def short_epochs(monkeypatch):
    monkeypatch.setattr(stamps, "EPOCH", 4)
    monkeypatch.setattr(stamps, "EPOCHS", 3)


def start(path, name, shape=(11, 3), dtype="float64", **arguments):
    weights = [np.random.default_rng(0).normal(size=shape).astype(dtype)]
    run = Run(KERAS_3, path, name, weights, dtype=dtype, idle_rows="defer", **arguments)
    with tf.device(path.device):
        tso.gather(run.variables[0], [0])
    return run, reference.Reference(name, weights, harness.RATE, idle_rows="update", **arguments)


def take_steps(run, expected, count, rng, among=None, ids=1):
    for _ in range(count):
        expected.step([gradient := random_sparse(rng, run.variables[0].shape, ids, among=among)])
        run.step(gradient)


def in_memory(run):
    """The bytes of each row's weights, slots and stamp."""
    (table,) = run.variables
    pending = Table.of(table.value).pending.backlogs[0].for_reading()
    arrays = map(harness.stored, (table.value, pending.stamps, *pending.slots.values()))
    return np.hstack([x.reshape(len(x), -1) for x in arrays if len(x) == table.shape[0]])


def test_a_moving_row_is_never_beyond_the_horizon(monkeypatch):
    monkeypatch.undo()
    assert 2 * stamps.EPOCH <= HORIZON


@pytest.mark.parametrize("name, arguments", CASES)
def test_both_paths_equal_the_reference_and_stamp_alike_as_the_rings_turn(name, arguments):
    runs = []
    for path in (harness.FUSED, harness.PORTABLE):
        (run, expected), rng = start(path, name, **arguments), np.random.default_rng(0)
        for _ in range(6):
            take_steps(run, expected, 7, rng)
            np.testing.assert_allclose(run.weights[0], expected.weights[0], atol=1e-7)
        runs.append(run)
    np.testing.assert_allclose(*map(in_memory, runs), rtol=1e-9, atol=1e-12)
    harness.assert_close(*(run.everything() for run in runs), "float64", slack=100)


@pytest.mark.parametrize("name", QUICK)
@pytest.mark.parametrize("path", TRACED, ids=str)
def test_a_row_at_rest_is_not_written_until_a_batch_touches_it(path, name, monkeypatch):
    monkeypatch.setattr(stamps, "EPOCHS", 20)
    (run, expected), rng = (
        start(path, name, dtype="float32", **QUICK[name]),
        np.random.default_rng(0),
    )
    take_steps(run, expected, 3, rng, ids=4)
    take_steps(run, expected, 13, rng, among=2, ids=4)
    before = in_memory(run)
    take_steps(run, expected, 21, rng, among=2, ids=4)
    np.testing.assert_array_equal(in_memory(run)[2:], before[2:])
    harness.assert_close(run.weights, expected.weights)
    take_steps(run, expected, 3, rng, ids=4)
    harness.assert_close(run.weights, expected.weights)
    assert (in_memory(run)[2:-2] != before[2:-2]).any()


@pytest.mark.parametrize("path", [*harness.EAGER_PATHS, *TRACED], ids=str)
def test_gated_steps_and_a_slow_ring_that_comes_round(path):
    arguments = QUICK["Adam"] | {"gradient_accumulation_steps": 2}
    (run, expected), rng = (
        start(path, "Adam", dtype="float32", **arguments),
        np.random.default_rng(0),
    )
    take_steps(run, expected, 41, rng, ids=2)
    harness.assert_close(run.weights, expected.weights)


@pytest.mark.slow
@given(
    path=st.sampled_from(EAGER),
    case=st.sampled_from(CASES),
    rows=st.integers(1, 13),
    spans=st.lists(st.tuples(st.integers(0, 9), st.sampled_from(["flush", "path"])), max_size=3),
)
def test_flushes_and_changes_of_path_at_any_point_of_an_epoch(path, case, rows, spans):
    (run, expected), rng = start(path, case[0], (rows, 2), **case[1]), np.random.default_rng(0)
    for count, action in spans:
        take_steps(run, expected, count, rng)
        if action == "path":
            run.optimizer.fused = not run.optimizer.fused
        elif run.optimizer.built:
            run.optimizer.flush()
    take_steps(run, expected, 5, rng)
    np.testing.assert_allclose(run.weights[0], expected.weights[0], atol=1e-7)


@pytest.mark.parametrize("write", ["rows", "traced rows", "whole", "whole, within the step"])
@pytest.mark.parametrize("fused", [True, False])
def test_a_row_at_rest_moves_again_once_it_is_given_momentum(fused, write):
    def run(mode):
        table = keras.Variable(np.ones((6, 2), np.float32))
        tso.gather(table, [0])
        optimizer = tso.SGD(0.5, momentum=0.5, idle_rows=mode, fused=fused)
        gradient = tf.IndexedSlices(tf.ones([1, 2]), tf.constant([0]))
        optimizer.apply([gradient], [table])
        m = optimizer.variables[-1].value

        def give():
            if write == "whole, within the step":
                optimizer.apply([gradient], [table])
            if write.startswith("whole"):
                m.assign(tf.ones([6, 2]))
            else:
                tso.storage.rows.write(m, tf.constant([3, 4], tf.int64), tf.ones([2, 2]))

        (give if write in ("rows", "whole") else tf.function(give))()
        optimizer.apply([gradient], [table])
        return tso.gather(table, range(6)).numpy()

    weights = run("defer")
    assert weights[3].tolist() == [1.5, 1.5]
    np.testing.assert_array_equal(weights, run("update"))
