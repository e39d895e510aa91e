"""After an update, a server answers as a fresh export would."""

import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import keyed, processes
from support.increments import ROWS, TOUCHED, WIDTH, deferring, fit, make, state, train
from support.serving import IDS, assert_serves, tower
from tf_sparse_opt.core import stamps

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def start(model, folder, **arguments):
    publisher = tso.Publisher(model, folder, **arguments)
    return publisher, tf.saved_model.load(publisher.publish())


def update(publisher, served):
    entries = dict(np.load(publisher.publish()))
    assert int(served.update(**entries)) == entries["number"]
    return entries


@pytest.mark.parametrize("mode", ["skip", "update"])
@pytest.mark.parametrize("table", [tso.layers.Embedding, keras.layers.Embedding])
def test_an_updated_server_equals_a_fresh_export(tmp_path, table, mode):
    model = make(tso.Adam(0.05, idle_rows=mode, weight_decay=0.1), table=table)
    publisher, served = start(model, tmp_path / "served")
    for day in range(3):
        train(model, day)
        entries = update(publisher, served)
    assert len(entries["ids_0"]) == (TOUCHED if mode == "skip" else ROWS)
    model.export(tmp_path / "fresh", verbose=False)
    fresh = tf.saved_model.load(tmp_path / "fresh")
    np.testing.assert_array_equal(served.serve(IDS), fresh.serve(IDS))
    assert set(served.signatures) == set(fresh.signatures)
    ours, theirs = (each.signatures["serving_default"] for each in (served, fresh))
    assert ours.structured_input_signature == theirs.structured_input_signature
    assert ours.structured_outputs == theirs.structured_outputs


@pytest.mark.parametrize("step", [train, fit])
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_weight_decay_is_one_factor(tmp_path, monkeypatch, step, quantize):
    monkeypatch.setattr(stamps, "EPOCH", 32)
    items = tower(model := make(deferring()))
    publisher, served = start(items, tmp_path, quantize=quantize)
    for day in range(3):
        step(model, day, 120)
        before, entries = state(model), update(publisher, served)
        assert len(entries["ids_0"]) <= 2 * TOUCHED
        assert entries["values_0"].dtype == (quantize or "float32")
        half_a_code = np.abs(items(IDS)).max(1, keepdims=True) / 253 if quantize else 0
        assert (np.abs(served.serve(IDS) - items(IDS)) <= half_a_code + 1e-7).all()
        np.testing.assert_equal(state(model), before)


def test_a_table_that_has_shrunk_to_nothing_is_sent_again(tmp_path):
    items = tower(model := make(tso.SGD(0.5, weight_decay=1.5, idle_rows="defer")))
    publisher, served = start(items, tmp_path)
    sizes = []
    for _ in range(5):
        train(model, 0, 15), sizes.append(len(update(publisher, served)["ids_0"]))
        assert_serves(served, items, atol=1e-37)
    assert sizes == [TOUCHED, ROWS, TOUCHED, ROWS, TOUCHED]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64", "mixed_float16"])
def test_every_dtype_is_served(tmp_path, dtype):
    items = tower(model := make(tso.Adagrad(0.1), dtype=dtype))
    publisher, served = start(items, tmp_path)
    train(model, 0), update(publisher, served)
    assert_serves(served, items, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("placement", ["replicated", "sharded", "host"])
def test_every_placement_is_served(tmp_path, mirrored, placement):
    with mirrored.scope():
        publisher, served = start(model := make(deferring(), placement=placement), tmp_path)
    fit(model, 0)
    assert len(update(publisher, served)["ids_0"]) == TOUCHED
    np.testing.assert_allclose(served.serve(IDS), model.predict(IDS, verbose=0), 1e-5, 1e-7)


@pytest.mark.parametrize("quantize, atol", [(None, 1e-6), ("int8", 0.05)])
def test_keys_that_come_and_go_are_served(tmp_path, quantize, atol):
    publisher, served = start(model := keyed.recommender(), tmp_path, quantize=quantize)
    for seed in range(3):
        keyed.fit(model, seed), update(publisher, served)
        for inputs, _ in keyed.clicks(8, 0).concatenate(keyed.clicks(8, seed)):
            assert_serves(served, model, inputs, atol)


class Tied(keras.layers.Layer):
    def __init__(self, table):
        super().__init__()
        self.table = table

    def call(self, rows):
        return keras.ops.matmul(rows, keras.ops.transpose(self.table.embeddings))


@pytest.mark.parametrize("quantize, atol", [(None, 1e-6), ("int8", 0.01)])
def test_models_that_score_every_row_are_served(tmp_path, quantize, atol):
    ids, labels = keras.Input((), dtype="int64"), keras.Input((), dtype="int64")
    table = tso.layers.Embedding(ROWS, WIDTH)
    model = keras.Model([ids, labels], tso.layers.SampledSoftmax(table, 4)(table(ids), labels))
    model.compile(deferring())
    inputs = [tf.constant(IDS[:8]), tf.constant(IDS[8:16])]
    cases = (model, inputs), (keras.Model(ids, Tied(table)(table(ids))), inputs[0])
    servers = [start(each, tmp_path / each.name, quantize=quantize) for each, _ in cases]
    for _ in range(2):
        model.train_on_batch(inputs)
        for (publisher, served), case in zip(servers, cases, strict=True):
            assert len(update(publisher, served)["ids_0"]) < 30
            assert_serves(served, *case, atol if case[0] is model else atol / 100)


def test_more_than_new_weights_leads_to_an_export(tmp_path):
    lookup, table = keras.layers.StringLookup(vocabulary=["a", "b"]), tso.layers.Embedding(3, 2)
    scale = keras.layers.Normalization(axis=None)
    model = keras.Sequential([keras.Input((), dtype="string"), lookup, table, scale])
    publisher, words = tso.Publisher(model, tmp_path), tf.constant(["a", "b", "?"])
    for change in (
        lambda: None,
        lambda: lookup.set_vocabulary(["b", "a"]),
        lambda: scale.adapt(np.arange(6.0).reshape(3, 2)),
        lambda: tso.resize(model, {table: 5}),
    ):
        change()
        assert_serves(served := tf.saved_model.load(publisher.publish()), model, words)
        table.assign_rows([1]), update(publisher, served)
        assert_serves(served, model, words)


def test_a_wrong_update_raises_and_changes_nothing(tmp_path):
    publisher, served = start(model := make(tso.Adagrad(0.1)), tmp_path / "ours")
    other, _ = start(model, tmp_path / "other")
    train(model, 0)
    applied, foreign = update(publisher, served), dict(np.load(other.publish()))
    before = served.serve(IDS)
    due, early = (dict(np.load(publisher.publish())) for day in (1, 2) if train(model, day))
    for entries, message in (
        (applied, "the model is at"),
        (early, "the model is at"),
        (foreign, "another export"),
        (due | {"ids_0": due["ids_0"] + ROWS}, "do not fit"),
        (due | {"ids_0": due["ids_0"][1:]}, "do not fit"),
    ):
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            served.update(**entries)
        np.testing.assert_array_equal(served.serve(IDS), before)
    served.update(**due), served.update(**early)
    assert served.update.experimental_get_tracing_count() == 1
    assert_serves(served, model)


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_requests_during_updates_see_one_version(tmp_path, quantize):
    """Each version gives all rows to other keys. A key's row names it, and the bias the version."""
    table, dense = tso.layers.KeyedEmbedding(4000, 16, "zeros"), keras.layers.Dense(2)
    inputs = keras.Input((), dtype="int64")
    ballast = tso.layers.Embedding(1_500_000, 2, "zeros")  # The updates never outweigh this.
    model = keras.Model(inputs, dense(table(inputs)) + ballast(inputs))
    keys, publisher = np.arange(1, 8001), tso.Publisher(model, tmp_path, quantize)

    def publish(version):
        own = keys[version % 2 :: 2]
        table.remove(keys), table.assign(own, np.repeat(own[:, None], 16, 1))
        dense.set_weights([np.eye(16, 2) * [1, 0], np.array([0, version])])
        return publisher.publish()

    served, done = tf.saved_model.load(publish(0)), threading.Event()
    updates = [dict(np.load(publish(version))) for version in range(1, 25)]
    answered = threading.Semaphore(0)

    def ask():
        seen = set()
        while not done.is_set():
            try:
                rows, versions = served.serve(keys).numpy().T
            finally:
                answered.release()
            expected = keys * (keys % 2 != versions[0] % 2)
            seen.add(versions[0] if np.allclose(rows, expected, 1e-5) else "torn")
        return seen

    with ThreadPoolExecutor(3) as threads:
        askers = [threads.submit(ask) for _ in range(3)]
        try:
            for entries in updates:
                assert answered.acquire(timeout=60)
                served.update(**entries)
        finally:
            done.set()
    seen = set().union(*(asker.result() for asker in askers))
    assert "torn" not in seen and len(seen) > 1


SERVER = """
import sys
sys.modules["tf_sparse_opt"] = None
import numpy as np, tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
model.signatures["update"](**np.load(sys.argv[2]))
print(model.serve(np.arange(3)).numpy().tolist())
"""


@pytest.mark.slow
def test_a_server_without_this_package_updates_by_signature(tmp_path):
    publisher = tso.Publisher(model := make(deferring()), tmp_path, update_signature=True)
    paths = publisher.publish(), train(model, 0) and publisher.publish()
    np.testing.assert_allclose(eval(processes.python("-c", SERVER, *paths)), model(IDS[:3]), 1e-5)


def test_int8_shrinks_the_export(tmp_path):
    model = keras.Sequential([keras.Input((), dtype="int64"), tso.layers.Embedding(5000, 64)])
    paths = (tso.Publisher(model, tmp_path, q).publish() for q in (None, "int8"))
    whole, small = (os.path.getsize(f"{p}/variables/variables.data-00000-of-00001") for p in paths)
    assert small < 0.27 * whole


def test_numbers_go_on_after_a_restart_and_after_a_full_export(tmp_path):
    first, second = (tso.Publisher(make(), tmp_path) for _ in range(2))
    paths = first.publish(), first.publish(), second.publish(), second.publish(full=True)
    names = ["00000001", "00000002.npz", "00000003.npz", "00000004", "00000005.npz"]
    assert list(map(os.path.basename, (*paths, second.publish()))) == names
    assert sorted(os.listdir(tmp_path)) == names


def assert_refused(publisher, folder, variable):
    """Neither an update nor an export is written."""
    before = sorted(os.listdir(folder))
    for full in (False, True, False):
        with pytest.raises(ValueError, match=re.escape(f"'{variable.path}' holds a NaN")):
            publisher.publish(full)
    assert sorted(os.listdir(folder)) == before


@pytest.mark.parametrize(
    "arguments, quantize, place, bad",
    [
        ({}, None, 0, np.nan),
        ({}, None, -1, np.inf),
        ({}, "int8", 0, -np.inf),
        ({"dtype": "float16"}, None, 0, np.inf),
        ({"dtype": "bfloat16"}, None, 0, np.nan),
    ],
)
def test_a_weight_that_is_not_finite_is_not_published(tmp_path, arguments, quantize, place, bad):
    model = make(**arguments)
    publisher, served = start(model, tmp_path, quantize=quantize)
    model.layers[0].assign_rows([3], np.ones((1, WIDTH)))
    values = np.array((variable := model.weights[place]).numpy())
    values.flat[-1] = bad
    variable.assign(values)
    assert_refused(publisher, tmp_path, variable)
    values.flat[-1] = 0.5
    variable.assign(values)
    assert update(publisher, served)["ids_0"].tolist() == [3, ROWS - 1][: 2 + place]
    assert_serves(served, model, atol=0.01 if quantize else 1e-7)


def test_a_first_export_that_is_not_finite_leaves_no_folder(tmp_path):
    (model := make()).layers[0].assign_rows([3], np.full((1, WIDTH), np.nan))
    with pytest.raises(ValueError, match="nothing was published"):
        tso.Publisher(model, tmp_path / "served").publish()
    assert not os.listdir(tmp_path)


def test_a_keyed_row_that_is_not_finite_is_not_published(tmp_path):
    table = tso.layers.KeyedEmbedding(ROWS, WIDTH)
    model = keras.Sequential([keras.Input((), dtype="int64"), table])
    publisher, served = start(model, tmp_path)
    table.assign([5, 7], [[1.0] * WIDTH, [np.nan] * WIDTH])
    assert_refused(publisher, tmp_path, table.embeddings)
    table.assign([7], np.full((1, WIDTH), 2.0)), update(publisher, served)
    assert_serves(served, model)


def test_pending_steps_that_are_not_finite_are_not_published(tmp_path):
    items, optimizer = tower(make()), deferring()
    (table,) = items.weights

    def step(ids):
        gradient = tf.IndexedSlices(tf.ones([len(ids), WIDTH]), np.int64(ids), table.shape)
        optimizer.apply([gradient], [table])

    step([1, 2])
    publisher, served = start(items, tmp_path)
    good, optimizer.learning_rate = table.numpy(), np.nan
    step([])  # It writes no row.
    assert_refused(publisher, tmp_path, table)
    table.assign(good + 1), update(publisher, served)
    assert_serves(served, items)
    optimizer.learning_rate = 0.01
    step([4])
    assert update(publisher, served)["ids_0"].tolist() == [1, 2, 4]
    assert_serves(served, items)


def test_publishing_steps_over_strays(tmp_path):
    (tmp_path / "00000001").write_text("notes"), (tmp_path / "00000003.npz").mkdir()
    (tmp_path / "7").mkdir(), (tmp_path / os.fsdecode(b"\xff")).touch()
    strays = set(os.listdir(tmp_path))
    publisher, served = start(model := make(), tmp_path)
    model.layers[0].assign_rows([3], np.ones((1, WIDTH))), update(publisher, served)
    assert_serves(served, model)
    assert set(os.listdir(tmp_path)) == strays | {"00000002", "00000004.npz"}


def test_a_subclassed_model_takes_an_input_signature(tmp_path):
    class Bags(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = tso.layers.KeyedEmbeddingBag(ROWS, WIDTH, "zeros")

        def call(self, keys):
            return {"rows": 2 * self.table(keys)}

    model, keys = Bags(), tf.ragged.constant([[2**60, 1], []], tf.int64)
    model(keys)
    spec = tf.RaggedTensorSpec([None, None], tf.int64)
    publisher, served = start(model, tmp_path, input_signature=[spec])
    model.table.assign([2**60], np.ones(WIDTH)), update(publisher, served)
    np.testing.assert_allclose(served.serve(keys)["rows"], [[1] * WIDTH, [0] * WIDTH])


@pytest.mark.parametrize(
    "action, message",
    [
        (lambda f: tso.Publisher(make().layers[0], f), "must be a Keras 3 model"),
        (lambda f: tso.Publisher(make(), f, "int4"), "quantize"),
        (lambda f: tso.Publisher(make(), f, update_signature="no"), "must be a bool"),
        (lambda f: tso.Publisher(make(), f, max_to_keep=0), "max_to_keep"),
        (lambda f: tso.Publisher(keras.Sequential(), f).publish(), "not built"),
        (
            lambda f: tso.Publisher(make(table=keras.layers.Embedding), f, "int8").publish(),
            "convert",
        ),
    ],
)
def test_bad_input_is_named(tmp_path, action, message):
    with pytest.raises((TypeError, ValueError), match=message):
        action(tmp_path)
    assert not os.listdir(tmp_path)
