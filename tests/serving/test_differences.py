"""An update holds the rows that differ from those that servers have, also after a restart."""

import errno
import os
import tempfile

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from daily_serving import follow
from support.increments import ROWS, WIDTH, deferring, make
from support.serving import IDS, assert_serves, names_in, sent_rows, step, tower
from tf_sparse_opt.serving import mirror
from tf_sparse_opt.serving.weights import Decaying
from tf_sparse_opt.storage import rows
from tf_sparse_opt.tables.changes import Changes

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def steps(model, ids, count=3):
    """They leave the dense layer alone."""
    for seed in range(count):
        step(model.optimizer, model.layers[0], ids, seed)


def built(optimizer, **arguments):
    model = make(optimizer, **arguments)
    model.optimizer.build(model.trainable_variables)
    return model


def decaying():
    return tso.Adagrad(0.1, weight_decay=0.3, idle_rows="defer")


@pytest.mark.parametrize("weight_decay", [None, 0.1])
def test_rows_whose_momentum_no_longer_moves_them_are_not_sent(tmp_path, weight_decay):
    model = built(tso.Adam(0.01, beta_1=0.1, weight_decay=weight_decay, idle_rows="defer"))
    steps(model, range(100), 1), steps(model, [3], 14)
    (publisher := tso.Publisher(items := tower(model), tmp_path)).publish()
    steps(model, [5, 700, 5])
    assert sent_rows(publisher.publish()) == [3, 5, 700]
    assert_serves(follow(tmp_path), items, atol=1e-8 if weight_decay else 0)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_write_that_changes_no_served_value_sends_no_row(tmp_path, quantize):
    table = (model := make()).layers[0]
    table.assign_rows([1, 2, 3], np.tile([1.0, 0, 0, 0], (3, 1)))
    (publisher := tso.Publisher(model, tmp_path, quantize)).publish()
    table.assign_rows([1, 2, 3], [[1, 0, 0, 0], [1, 1e-30, 0, 0], [1, 0.5, 0, 0]])
    assert sent_rows(publisher.publish()) == ([3] if quantize else [2, 3])


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_weight_decay_stays_one_factor_across_restarts(tmp_path, monkeypatch, quantize):
    monkeypatch.setattr(rows, "CHUNK_ELEMENTS", 1000)
    for day in range(4):
        manager = tso.CheckpointManager(model := built(decaying(), seed=day), tmp_path / "run")
        manager.restore(), steps(model, own := [day, 1000 + day]), manager.save()
        path = tso.Publisher(items := tower(model), tmp_path / "served", quantize).publish()
        # With int8, a rounding of the weight may tip one of its codes.
        assert day == 0 or len(set(sent_rows(path)) ^ set(own)) <= (1 if quantize else 0)
    assert 0.7 < np.load(path)["factor_0"] < 0.8
    half_a_code = np.abs(items(IDS)).max() / 253
    assert_serves(follow(tmp_path / "served"), items, atol=half_a_code if quantize else 0)


def test_the_decay_of_a_small_table_is_one_factor_while_its_roundings_allow(tmp_path):
    publisher = tso.Publisher(items := tower(model := built(tso.AdamW())), tmp_path)
    publisher.publish(), steps(model, [4, 9])
    assert sent_rows(publisher.publish()) == [4, 9]
    assert_serves(follow(tmp_path), items, atol=0)


def test_the_factors_of_a_table_that_is_read_whole_leave_no_growing_error():
    source = tf.Variable(np.random.default_rng(0).uniform(1, 2, (ROWS, WIDTH)).astype("f4"))
    (weight := Decaying(source)).fill()
    apply = tf.function(lambda entries: weight.update(entries) and None, autograph=False)
    no_rows = {"ids": tf.zeros([0], tf.int64), "values": tf.zeros([0, WIDTH])}
    for count in range(1, 301):
        apply(no_rows | {"factor": tf.constant(factor := (1 - 4.03e-4) ** count, tf.float64)})
    assert np.mean(weight.stand_in.numpy() / source.numpy()) == pytest.approx(factor, rel=2e-7)


def test_a_small_element_beside_a_large_one_is_sent_under_weight_decay(tmp_path):
    table = (model := built(decaying())).layers[0]
    table.assign_rows([7], [[1e6, 1e-3, 0, 0]]), tso.Publisher(tower(model), tmp_path).publish()
    steps(model, [1]), table.assign_rows([7], table(np.array([7])) * [1, 1.001, 1, 1])
    assert sent_rows(tso.Publisher(tower(model), tmp_path).publish()) == [1, 7]


def test_a_factor_is_found_for_few_keys_of_which_most_have_changed(tmp_path):
    table, optimizer = tso.layers.KeyedEmbedding(50_000, WIDTH), decaying()
    model, keys = keras.Sequential([keras.Input((), dtype="int64"), table]), np.arange(40)
    model(keys, training=True), tso.Publisher(model, tmp_path).publish()
    used = np.flatnonzero(table.embeddings.numpy().any(1))
    step(optimizer, table, used[:30])
    assert sent_rows(tso.Publisher(model, tmp_path).publish()) == used[:30].tolist()
    assert_serves(follow(tmp_path), model, keys, atol=0)


def test_a_rollback_sends_only_the_rows_that_it_takes_back(tmp_path):
    manager = tso.CheckpointManager(model := built(decaying()), tmp_path / "run")
    publisher = tso.Publisher(items := tower(model), tmp_path / "served")
    steps(model, [1, 2]), manager.save(), steps(model, [8, 9]), publisher.publish()
    manager.restore()
    assert sent_rows(publisher.publish()) == [8, 9]
    steps(model, [4, 5]), manager.restore()
    assert sent_rows(publisher.publish()) == []
    assert_serves(follow(tmp_path / "served"), items, atol=0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_a_change_of_one_bit_is_sent_after_a_restart(tmp_path, dtype):
    items = tower(make(dtype=dtype))
    tso.Publisher(items, tmp_path).publish()
    (values,) = items.get_weights()
    values.view(f"u{values.itemsize}")[7, 1] += 1
    items.set_weights([values])
    assert sent_rows(tso.Publisher(items, tmp_path).publish()) == [7]
    served = follow(tmp_path)
    np.testing.assert_array_equal(served.serve(IDS), values)


def test_two_publishers_may_take_turns_with_other_weights(tmp_path):
    models = [built(deferring(), seed=seed) for seed in range(2)]
    models[1].set_weights(models[0].get_weights())
    publishers, served = [tso.Publisher(model, tmp_path) for model in models], None
    for turn in range(5):
        steps(models[turn % 2], [turn], 1), publishers[turn % 2].publish()
        assert_serves(served := follow(tmp_path, served), models[turn % 2])
    assert len([name for name in names_in(tmp_path) if name.endswith(".npz")]) == 4


@pytest.mark.parametrize(
    "owner, name",
    [(Changes, "forget"), (mirror._ServedRows, "apply"), (mirror._ServedRows, "change_of")],
)
def test_an_interrupted_publish_loses_no_row_and_applies_no_factor_twice(
    tmp_path, monkeypatch, owner, name
):
    def interrupted(*arguments):
        real(*arguments) if name != "forget" else None
        raise KeyboardInterrupt

    publisher = tso.Publisher(items := tower(model := built(decaying())), tmp_path)
    publisher.publish(), steps(model, [1]), publisher.publish(), steps(model, [2])
    real = getattr(owner, name)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, interrupted)
        publisher.publish()
    steps(model, [3])
    assert sent_rows(publisher.publish()) == ([3] if name == "forget" else [2, 3])
    assert_serves(follow(tmp_path), items, atol=0)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="It stands in for a full disk.")
def test_a_full_temporary_folder_is_named_and_loses_nothing(tmp_path, monkeypatch):
    (publisher := tso.Publisher(model := make(), tmp_path)).publish()
    model.layers[0].assign_rows([ROWS - 1], np.ones((1, WIDTH)))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="set TMPDIR") as error:
        patch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "r+b"))  # noqa: SIM115
        publisher.publish()
    assert (error.value.errno, names_in(tmp_path)) == (errno.ENOSPC, ["00000001"])
    assert sent_rows(publisher.publish()) == [ROWS - 1]
