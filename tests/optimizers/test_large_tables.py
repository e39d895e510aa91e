"""Files do not depend on the placement, and large tables are built and saved in parts."""

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness, placed
from support.harness import assert_close, assert_identical
from support.options import OPTIONS
from support.placed import ROWS, model_on, strategy_of, train
from support.replicas import assert_replicas_identical
from tf_sparse_opt.storage import rows
from tf_sparse_opt.tf_compat import tf_private

MAKERS = {
    "options": lambda: tso.NovoGrad(0.1, **OPTIONS["together"]),
    "defer": lambda: tso.LossScaleOptimizer(
        tso.SplitOptimizer(tso.Adam(0.1, idle_rows="defer"), tso.SGD(0.1)), 8
    ),
}


@pytest.fixture(params=[False, True], ids=["whole", "in_parts"])
def in_chunks(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(rows, "CHUNK_ELEMENTS", 10)


def save(model, form, folder):
    if form == "checkpoint":
        return tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(folder / "run")
    (model.save if form == "keras" else model.save_weights)(folder / f"model.{form}")
    return folder / f"model.{form}"


def load(file, form, count, placement, make):
    model = model_on(count, placement, make, seed=5)
    with strategy_of(count).scope():
        if form == "keras":
            return keras.saving.load_model(file)
        if form == "checkpoint":
            tf.train.Checkpoint(model=model, optimizer=model.optimizer).read(file).expect_partial()
        else:
            model.load_weights(file)
    return model


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("form", ["weights.h5", "keras", "checkpoint"])
def test_train_on_two_and_resume_on_one_or_three(form, kind, tmp_path, monkeypatch):
    """Three steps end in the middle of an accumulation."""
    monkeypatch.setattr(rows, "CHUNK_ELEMENTS", 10)
    unbroken = train(model_on(2, "sharded", MAKERS[kind]))
    file = save(unbroken, form, tmp_path)
    train(unbroken, seed=1)
    for place in [(1, "replicated"), (3, "sharded")]:
        resumed = train(load(file, form, *place, MAKERS[kind]), seed=1)
        assert_close(resumed.get_weights(), unbroken.get_weights())
        assert_close(placed.state(resumed.optimizer), placed.state(unbroken.optimizer))
        assert len(placed.parts_of(resumed.layers[0].embeddings.value)) == place[0]


@pytest.mark.parametrize("count, placement", [(1, "replicated"), (2, "replicated"), (2, "host")])
def test_loading_into_a_run_that_is_under_way(count, placement, in_chunks, tmp_path):
    model = train(model_on(count, placement, MAKERS["defer"]))
    file = save(model, "weights.h5", tmp_path)
    expected = train(model, seed=1).get_weights()
    model.train_on_batch(*harness.table_data(6, ROWS, seed=2))  # Steps are pending.
    model.load_weights(file)
    assert_identical(train(model, seed=1).get_weights(), expected)


def contents(file):
    found = {}
    with h5py.File(file) as opened:
        opened.visititems(
            lambda name, x: (
                found.update({name: (x.dtype, x.shape, dict(x.attrs), x[()].tobytes())})
                if isinstance(x, h5py.Dataset)
                else None
            )
        )
    return found


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_file_is_the_same_in_parts_also_if_its_state_is_still_waiting(
    dtype, tmp_path, monkeypatch
):
    model = train(model_on(1, "replicated", MAKERS["options"], dtype=dtype))
    file = save(model, "weights.h5", tmp_path)
    whole = contents(file)
    monkeypatch.setattr(rows, "CHUNK_ELEMENTS", 10)
    assert contents(save(model, "weights.h5", tmp_path)) == whole
    waiting = model_on(1, "replicated", MAKERS["options"], dtype=dtype, seed=5)
    waiting.load_weights(file)
    assert contents(save(waiting, "weights.h5", tmp_path)) == whole  # It writes over the file.
    assert_identical(train(waiting).get_weights(), train(model).get_weights())


def test_no_tensor_has_the_size_of_the_table_while_saving_and_loading(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "CHUNK_ELEMENTS", 20_000)
    model = train(model_on(1, "replicated", lambda: tso.Adam(idle_rows="defer"), rows=50_001))
    sizes = [0]

    def note(kind, inputs):
        sizes.extend(x.shape.num_elements() for x in inputs if isinstance(x, tf.Tensor))

    with tf_private.watching_ops(note):
        model.load_weights(save(model, "weights.h5", tmp_path))
    assert 20_000 < max(sizes) < 100_000


def test_a_file_of_another_size_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "CHUNK_ELEMENTS", 10)
    file, model = save(model_on(1, "host"), "weights.h5", tmp_path), model_on(1, "host", rows=14)
    before = model.get_weights()[0]
    with pytest.raises(ValueError, match=r"has shape \(14, 3\), and \(13, 3\) in the file"):
        model.load_weights(file)
    assert_identical([model.get_weights()[0]], [before])


@pytest.mark.parametrize("name", ["RandomUniform", "TruncatedNormal", "HeNormal", "Orthogonal"])
@pytest.mark.parametrize("count, placement", [(1, "replicated"), (2, "replicated"), (3, "sharded")])
def test_a_table_starts_as_a_stock_one(count, placement, name, monkeypatch):
    monkeypatch.setattr(rows, "CHUNK_ELEMENTS", 10)
    initializer = getattr(keras.initializers, name)(seed=3)
    with strategy_of(count).scope():
        layer = tso.layers.Embedding(ROWS, 4, initializer, placement=placement)
        layer.build()
    assert_identical(layer.get_weights(), [initializer((ROWS, 4))])


@pytest.mark.parametrize("placement", ["sharded", "host"])
def test_an_export_is_one_table_of_stock_ops(placement, tmp_path):
    model = model_on(2, placement, MAKERS["defer"], rows=7001)
    ids, targets = harness.table_data(6, 7001)
    model.fit(ids, targets, batch_size=2, verbose=0)
    model.export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(tmp_path / "served")
    assert_close([served.serve(ids).numpy()], [model(ids).numpy()])
    shapes = [s for _, s in tf.train.list_variables(str(tmp_path / "served/variables/variables"))]
    assert [shape for shape in shapes if np.prod(shape) > 1000] == [[7001, 3]]
    graph = (tmp_path / "served/saved_model.pb").read_bytes()
    assert b"Tso" not in graph and b"CPU:1" not in graph and b"DynamicStitch" not in graph


@pytest.mark.parametrize("placement", ["replicated", "sharded"])
def test_a_checkpoint_is_read_before_the_layer_is_built(placement, tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "CHUNK_ELEMENTS", 10)
    with strategy_of(2).scope():
        saved, layer = (tso.layers.Embedding(ROWS, 4, placement=placement) for _ in range(2))
        saved.build()
        tf.train.Checkpoint(layer=layer).read(
            tf.train.Checkpoint(layer=saved).write(tmp_path / "c")
        )
        layer.build()
    assert_identical(layer.get_weights(), saved.get_weights())


@pytest.mark.parametrize("form", ["weights.h5", "checkpoint"])
def test_state_reaches_every_replica_when_an_eager_step_builds_the_optimizer(form, tmp_path):
    unbroken = train(model_on(1, "replicated", tso.Adam))
    resumed = train(load(save(unbroken, form, tmp_path), form, 2, "replicated", tso.Adam), seed=1)
    assert_replicas_identical(strategy_of(2), resumed.weights + resumed.optimizer.variables)
    assert_close(resumed.get_weights(), train(unbroken, seed=1).get_weights())
