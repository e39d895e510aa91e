"""A table of many parts is saved and loaded with no second copy of it on its device.

Without a GPU, the second CPU stands in for the device, and the parts are small.
"""

import contextlib
import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import full_device, harness, processes
from support.full_device import Run, no_large_tensors
from support.harness import assert_close, assert_identical
from tf_sparse_opt.storage import rows

SHAPE = 4001, 64
SIZE = SHAPE[0] * SHAPE[1]


@pytest.fixture
def away(device, monkeypatch):
    """A device that is not the host, on which ops run by default; and its parts are small."""
    monkeypatch.setattr(rows, "CHUNK_ELEMENTS", 2**15)
    with tf.device("CPU:1") if device == "CPU" else contextlib.nullcontext():
        yield "CPU:1" if device == "CPU" else "GPU:0"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One run for each device serves every way, since XLA takes seconds to compile its step."""
    return functools.cache(lambda *arguments: Run(*arguments, tmp_path_factory.mktemp("run")))


@pytest.mark.parametrize("way", full_device.WAYS, ids=lambda way: way.__name__)
def test_a_table_of_many_parts_is_never_whole_on_its_device(way, device, runs, request):
    if device == "GPU":
        way(runs("GPU:0", (1_000_000, 64)))
    else:
        way(runs(request.getfixturevalue("away"), SHAPE))


if "GPU" in harness.DEVICES:

    @pytest.mark.gpu
    @pytest.mark.slow
    def test_a_table_that_fills_the_device(tmp_path):
        processes.python("-m", "support.full_device", tmp_path, TF_FORCE_GPU_ALLOW_GROWTH="false")


def trained(optimizer, seed=0, **arguments):
    model = harness.table_model(harness.KERAS_3, *SHAPE, seed=seed, **arguments)
    model.compile(optimizer, "mse", run_eagerly=True, jit_compile=False)
    return train(model, seed)


def train(model, seed):
    for step in range(2):
        model.train_on_batch(*harness.table_data(8, SHAPE[0], seed + step))
    return model


def converted():
    with contextlib.redirect_stdout(None):
        return tso.convert(trained(keras.optimizers.Adam(), layer=keras.layers.Embedding), "skip")


MODELS = {
    "lazy": lambda: trained(tso.Adagrad(idle_rows="skip", use_ema=True)),
    "bfloat16": lambda: trained(tso.Adam(idle_rows="defer"), dtype="bfloat16"),
    "converted": converted,
}


def state(model):
    return [*model.weights, *model.optimizer.variables]


def round_trip(model, devices, folder):
    checkpoint = tf.train.Checkpoint(model=model)
    expected = [tf.convert_to_tensor(variable).numpy() for variable in state(model)]
    with no_large_tensors(devices, SIZE):
        path = checkpoint.write(str(folder / "checkpoint"))
    train(model, 5)
    with no_large_tensors(devices, SIZE):
        checkpoint.read(path).assert_consumed()
        found = [variable.numpy() for variable in state(model)]
    assert_close(*([np.asarray(x, np.float64) for x in each] for each in (found, expected)))


@pytest.mark.parametrize("kind", MODELS)
def test_other_tables_and_slots_go_in_parts_too(kind, away, tmp_path):
    round_trip(MODELS[kind](), [away], tmp_path)


def test_mirrored_tables_go_in_parts_too(device, tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "CHUNK_ELEMENTS", 2**15)
    devices = ["CPU:1", "CPU:2"] if device == "CPU" else ["GPU:0", "GPU:1"]
    with tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice()).scope():
        model = trained(tso.Adam(idle_rows="defer"))
    with no_large_tensors(devices, SIZE):
        model.export(tmp_path / "export", verbose=False)
    served, ids = tf.saved_model.load(tmp_path / "export"), harness.table_data(8, SHAPE[0])[0]
    assert_close([served.serve(ids).numpy()], [model(ids).numpy()])
    round_trip(model, devices, tmp_path)
    for variable in state(model):
        assert_identical(*([tf.convert_to_tensor(copy).numpy()] for copy in variable.value.values))


def test_a_stock_optimizers_slots_are_taken_over_in_parts(away, tmp_path):
    stock = trained(keras.optimizers.Adam(), layer=keras.layers.Embedding)
    stock.save_weights(path := tmp_path / "stock.weights.h5")
    model = trained(tso.Adam(idle_rows="defer"), seed=3)
    with no_large_tensors([away], SIZE):
        model.load_weights(path)
    assert_identical(*([v.numpy() for v in m.optimizer.variables] for m in (model, stock)))


def test_a_traced_checkpoint_goes_in_parts(away, tmp_path):
    model = trained(tso.Adam(idle_rows="defer"))
    checkpoint, path = tf.train.Checkpoint(model=model), str(tmp_path / "traced")
    write = tf.function(lambda: checkpoint.write(path), autograph=False).get_concrete_function()
    large = [
        op
        for op in harness.all_operations(write.graph)
        if any(x.dtype != tf.resource and x.shape == SHAPE for x in op.outputs)
    ]
    assert large and all(op.device.endswith("CPU:0") for op in large)
    write()
    expected = [v.numpy() for v in state(model)]
    train(model, 5)
    checkpoint.read(path)
    assert_close([v.numpy() for v in state(model)], expected)


def test_other_assignments_work_as_before(away, tmp_path):
    table = trained(tso.Adam(idle_rows="defer")).weights[0].value

    @tf.function
    def double():
        table.assign(2 * table)

    assert table.assign(np.ones(SHAPE, np.float32)) is table
    double()
    with pytest.raises(ValueError, match="hape"):
        table.assign(np.zeros((SHAPE[0] - 1, SHAPE[1]), np.float32))
    other = tf.train.Checkpoint(table=tf.Variable(tf.zeros([3, SHAPE[1]])))
    with pytest.raises(ValueError, match=r"\(3, 64\) in the checkpoint"):
        tf.train.Checkpoint(table=table).read(other.write(str(tmp_path / "other")))
    assert_identical([table.numpy()], [np.full(SHAPE, 2, np.float32)])
