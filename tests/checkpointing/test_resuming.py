"""A resumed run equals an unbroken one, and an increment holds what changed and little else."""

import tempfile
import warnings

import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

import tf_sparse_opt as tso
from support import deferred, harness, increments, reference
from support.increments import (
    ROWS,
    TOUCHED,
    WIDTH,
    assert_same,
    deferring,
    fit,
    make,
    manifest,
    saved_rows,
    state,
    train,
)
from support.options import OPTIONS
from tf_sparse_opt.core import stamps
from tf_sparse_opt.storage import rows

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def _small_parts_and_epochs(monkeypatch):
    monkeypatch.setattr(rows, "CHUNK_ELEMENTS", 2000)
    monkeypatch.setattr(stamps, "EPOCH", 32)


def check_resumes(folder, make_model, exact, days=3):
    model = make_model(0)
    manager = tso.CheckpointManager(model, folder)
    for day in range(days):
        train(model, day), manager.save()
    resumed = make_model(1)
    assert tso.CheckpointManager(resumed, folder).restore() == days
    assert_same(state(resumed), state(model), exact)
    assert_same(state(train(resumed, 1)), state(train(model, 1)), exact)


@pytest.mark.parametrize("mode", ["skip", "update"])
@pytest.mark.parametrize("name", harness.OPTIMIZERS)
def test_every_rule_resumes_bit_for_bit(tmp_path, name, mode):
    def make_model(seed):
        return make(getattr(tso, name)(0.05, weight_decay=0.125, idle_rows=mode), seed=seed)

    check_resumes(tmp_path, make_model, exact=True)
    assert saved_rows(tmp_path, 3) == (
        sorted(set(increments.batches(2)[0].flat)) if mode == "skip" or name == "Ftrl" else None
    )


@pytest.mark.parametrize("name, arguments", deferred.CASES, ids=str)
def test_every_deferred_rule_is_restored_as_the_reference_has_it(tmp_path, name, arguments):
    def make_run():
        model = keras.Sequential(
            [keras.Input((), dtype="int64"), tso.layers.Embedding(ROWS, WIDTH)]
        )
        optimizer = getattr(tso, name)(harness.RATE, idle_rows="defer", **arguments)
        return model, optimizer, tso.CheckpointManager(model, tmp_path, optimizer=optimizer)

    (model, optimizer, manager), rng = make_run(), np.random.default_rng(0)
    run = reference.Reference(
        name, model.get_weights(), harness.RATE, idle_rows="update", **arguments
    )
    apply = tf.function(lambda x, ids: optimizer.apply([tf.IndexedSlices(x, ids)], model.weights))
    manager.save()
    for day in range(4):
        for ids in increments.batches(day, 20)[0]:
            values = rng.normal(size=(len(ids), WIDTH)).astype("f4")
            apply(values, ids), run.step([(values, ids, 0)])
        if day == 1:
            optimizer.flush()
        manager.save()
    resumed, its_optimizer, its_manager = make_run()
    its_manager.restore()
    np.testing.assert_allclose(resumed.get_weights()[0], run.weights[0], 1e-3, 1e-4)
    slots = ([v.numpy() for v in each.variables] for each in (its_optimizer, optimizer))
    assert_same(*slots, exact=False)
    decay_feeds_momentum = name == "NovoGrad" or (arguments.get("l2") and arguments.get("momentum"))
    if not decay_feeds_momentum:  # Otherwise every row's slot changes.
        assert all(max(saved_rows(tmp_path, n)) < 4 * TOUCHED for n in range(2, 6))


@pytest.mark.parametrize("option", OPTIONS)
def test_every_option_resumes(tmp_path, option):
    arguments = {"idle_rows": "skip"} | OPTIONS[option]
    check_resumes(tmp_path, lambda seed: make(tso.Adam(0.05, **arguments), seed=seed), True, 4)


KINDS = {
    "scaled": lambda: tso.LossScaleOptimizer(tso.Adagrad(0.1), dynamic_growth_steps=2),
    "split": lambda: tso.SplitOptimizer(tso.RowwiseAdagrad(0.1), keras.optimizers.Adam()),
    "stock": lambda: keras.optimizers.Adagrad(0.1),
    "schedule": lambda: tso.SGD(keras.optimizers.schedules.CosineDecay(0.1, 20)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_optimizer_resumes(tmp_path, kind):
    check_resumes(tmp_path, lambda seed: make(KINDS[kind](), seed=seed), exact=True)
    assert len(saved_rows(tmp_path, 3)) <= TOUCHED


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_every_dtype_resumes(tmp_path, dtype):
    check_resumes(tmp_path, lambda seed: make(tso.Adagrad(0.1), seed=seed, dtype=dtype), True)


@pytest.mark.parametrize("mode", ["skip", "defer"])
def test_a_keyed_table_that_evicts_resumes(tmp_path, mode):
    def make_model(seed):
        optimizer = tso.AdamW(0.01, 0.1, idle_rows=mode)
        model = make(optimizer, seed=seed, table=tso.layers.KeyedEmbedding, min_count=2)
        model.layers[0].assign(-1 - np.arange(ROWS), np.ones(WIDTH))
        return model

    check_resumes(tmp_path, make_model, exact=mode == "skip", days=4)
    assert 0 < len(saved_rows(tmp_path, 4)) <= 4 * TOUCHED + 1


@pytest.mark.slow
@pytest.mark.parametrize("placement", ["replicated", "sharded", "host"])
def test_a_save_does_not_depend_on_placement_or_devices(tmp_path, mirrored, placement):
    with mirrored.scope():
        spread = make(deferring(), placement=placement)
    single = make(deferring(), seed=1)
    for day, (source, target) in enumerate([(spread, single), (single, spread), (spread, single)]):
        manager = tso.CheckpointManager(source, tmp_path)
        manager.restore()
        for _ in range(2):
            fit(source, day), (number := manager.save())
        assert max(saved_rows(tmp_path, number)) < (day + 1) * TOUCHED
        tso.CheckpointManager(target, tmp_path).restore()
        assert_same(state(target), state(source), exact=False)


@pytest.mark.parametrize("step", [train, fit])
def test_rows_at_rest_stay_out_of_increments_under_weight_decay(tmp_path, step):
    manager = tso.CheckpointManager(model := make(deferring()), tmp_path)
    manager.save()
    for day in range(4):
        step(model, day, 120)
        own = range(max(day - 1, 0) * TOUCHED, (day + 1) * TOUCHED)
        assert saved_rows(tmp_path, number := manager.save()) == list(own)
        assert manifest(tmp_path, number)["changes"][0]["factor"] == pytest.approx(0.999**120)
    tso.CheckpointManager(resumed := make(deferring()), tmp_path).restore()
    assert_same(state(resumed), state(model), exact=False)


def test_a_16_bit_table_does_not_drift_from_its_saves(tmp_path):
    manager = tso.CheckpointManager(model := make(deferring(), dtype="bfloat16"), tmp_path)
    for day in range(8):
        fit(model, day), manager.save()
    tso.CheckpointManager(resumed := make(deferring(), dtype="bfloat16"), tmp_path).restore()
    assert_same(state(resumed)[:1], state(model)[:1])


def nudge(model, row):
    weights = model.get_weights()
    weights[0][row, 0] += 2.0**-10
    model.set_weights(weights)


def other_optimizer(model, row):
    gradient = tf.IndexedSlices(tf.ones([1, WIDTH]), tf.constant([row]))

    tso.SGD(0.5, weight_decay=0.25, idle_rows="defer").apply([gradient], model.weights[:1])


ACTIONS = {
    "train": lambda model, n: train(model, n % 20, 1 + n % 40),
    "fit": lambda model, n: fit(model, n % 20, 1 + n % 5),
    "assign_rows": lambda model, n: model.layers[0].assign_rows([n], np.full(WIDTH, n / ROWS)),
    "reset_rows": lambda model, n: model.optimizer.reset_rows(model.weights[0], [n % 100]),
    "set_weights": nudge,
    "another optimizer": other_optimizer,
    "flush": lambda model, n: model.optimizer.flush(),
    "traced flush": lambda model, n: tf.function(model.optimizer.flush)(),
    "rate": lambda model, n: setattr(model.optimizer, "learning_rate", 0.01 * (n % 3)),
}


@pytest.mark.slow
@hypothesis.given(
    st.lists(
        st.tuples(st.sampled_from(sorted(ACTIONS)), st.integers(0, ROWS - 1), st.booleans()),
        min_size=3,
        max_size=8,
    )
)
def test_an_increment_holds_every_change_whoever_made_it(actions):
    model, copy = make(deferring()), make(deferring(), seed=1)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Steps cannot defer")  # Two optimizers take turns.
        manager = tso.CheckpointManager(model, folder)
        manager.save(), train(model, 0)
        for action, argument, saves in [*actions, ("train", 1, True)]:
            ACTIONS[action](model, argument)
            if saves:
                manager.save(), tso.CheckpointManager(copy, folder).restore()
                assert_same(state(copy), state(model), exact=False)


def test_a_change_of_one_bit_is_saved(tmp_path):
    manager = tso.CheckpointManager(model := make(deferring()), tmp_path)
    fit(model, 0), manager.save()
    weights = model.get_weights()
    weights[0].view(np.int32)[777, 2] ^= 1
    model.set_weights(weights)
    assert saved_rows(tmp_path, manager.save()) == [777]
