"""`convert` keeps what each layer gives, and the model still saves, loads and exports."""

import contextlib
import functools
import pickle

import keras
import keras_rs
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import FIXTURES, converted_runs, harness
from support.converted_runs import Scaled
from support.harness import assert_close, assert_identical
from support.released_runs import AFTER, state
from support.saved_runs import arrays

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

IDS = np.array([[1, 0, 1], [-1, 4, 0]])
WEIGHTS = np.array([[0.5, 2.0, 1.0], [1.0, -1.0, 0.0]], np.float32)


class Holder(keras.Model):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.built = layer, True


def converted(layer):
    layer.built or layer.build()
    return tso.convert(Holder(layer)).layer


def dense(tensor):
    return tensor.to_tensor() if isinstance(tensor, tf.RaggedTensor) else tensor


def assert_unchanged(layer, calls):
    def results():
        outputs = [layer(*arguments) for arguments in calls]
        masks = [getattr(output, "_keras_mask", None) for output in outputs]
        return outputs, [None if mask is None else mask.numpy().tolist() for mask in masks]

    before, masks = results()
    table = layer.weights[0].value
    assert isinstance(converted(layer), tso.layers.Embedding) and layer.weights[0].value is table
    after, new_masks = results()
    assert new_masks == masks and [x.dtype for x in after] == [x.dtype for x in before]
    assert [x.shape for x in after] == [x.shape for x in before]
    assert_close(map(dense, after), map(dense, before))


@pytest.mark.parametrize("kind", [keras.layers.Embedding, Scaled])
def test_outputs_and_masks_with_ids_below_zero(kind):
    assert_unchanged(kind(9, 4, mask_zero=True), [[IDS], [IDS + 0.5], [IDS[0]]])
    assert_unchanged(kind(9, 4, lora_rank=2), [[tf.ragged.constant([[1, -2], []])]])


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_embed_reduce_and_its_quirks(combiner):
    ids, weights = (tf.RaggedTensor.from_tensor(x, lengths=[3, 0]) for x in (IDS, WEIGHTS))
    calls = [[IDS], [IDS, WEIGHTS], [IDS, WEIGHTS[:, 0]], [IDS[0]], [IDS[0], WEIGHTS[0]]]
    assert_unchanged(keras_rs.layers.EmbedReduce(9, 4, mask_zero=True, combiner=combiner), calls)
    sparse = list(map(tf.sparse.from_dense, (IDS, WEIGHTS)))
    calls = [[ids], [ids, weights], sparse[:1], sparse, [sparse[0], WEIGHTS]]
    assert_unchanged(keras_rs.layers.EmbedReduce(9, 4, combiner=combiner), calls)


class Normalised(keras.layers.Embedding):
    @property
    def embeddings(self):
        return tf.math.l2_normalize(self._embeddings, 1)


class OwnLookup(keras.layers.Embedding):
    def call(self, ids):
        return keras.ops.take(self.embeddings, ids, axis=0)


@pytest.mark.parametrize("kind, why", [(Normalised, "own `embeddings`"), (OwnLookup, "own lookup")])
def test_a_layer_with_its_own_lookup_is_left_alone(kind, why, capsys):
    assert type(converted(kind(9, 4))) is kind and why in capsys.readouterr().out


def test_a_converted_layer_can_be_quantized():
    layer = converted(keras.layers.Embedding(9, 4))
    before = layer(IDS)
    layer.quantize("int8")
    np.testing.assert_allclose(layer(IDS), before, atol=1e-3)


@pytest.mark.parametrize("model, error", [("model", TypeError), (keras.Sequential(), ValueError)])
def test_only_a_built_model_is_converted(model, error):
    with pytest.raises(error, match="convert"):
        tso.convert(model)


def test_a_nested_model_is_fused_and_flat_and_exports(tmp_path):
    model = converted_runs.build(rows=7001)
    inputs = converted_runs.batch(0)[0]
    before = model.predict_on_batch(inputs)
    assert_close([tso.convert(model, "skip").predict_on_batch(inputs)], [before])
    step = tf.function(model.train_step, autograph=False)
    graph = step.get_concrete_function(tuple(map(tf.constant, converted_runs.batch(0)))).graph
    assert harness.table_sized(graph, 7001) == []
    assert "TsoPool" in {op.type for op in harness.all_operations(graph)}
    converted_runs.train(model, [0]).export(tmp_path, verbose=False)
    assert b"Tso" not in (tmp_path / "saved_model.pb").read_bytes()
    served = tf.saved_model.load(tmp_path)
    assert_close([served.serve(inputs)], [model(inputs)])


@pytest.mark.parametrize(
    "name, findings", [("converted", {"regularizer on the whole table"}), ("row_penalty", set())]
)
def test_the_first_files_of_converted_models_open_whole_and_resume(name, findings):
    folder = FIXTURES / name
    model = keras.saving.load_model(folder / "model.keras")
    assert_identical(state(model), arrays(folder / "state.npz"))
    causes = {finding.cause for finding in tso.audit(model, *converted_runs.batch(0))}
    assert {cause for cause in causes if "Square" not in cause} == findings
    with pytest.warns(match="gradient is dense") if findings else contextlib.nullcontext():
        converted_runs.train(model, AFTER)
    assert_close(state(model), arrays(folder / "resumed.npz"))


def test_a_converted_subclass_can_be_pickled():
    model = converted_runs.train(tso.convert(converted_runs.build(), "skip"), [0])
    copy = pickle.loads(pickle.dumps(model))
    assert_close(*(state(converted_runs.train(each, [4])) for each in (copy, model)))
    layer = converted(Scaled(5, 3))
    assert_identical([pickle.loads(pickle.dumps(layer))(IDS)], [layer(IDS)])


@pytest.mark.parametrize("tied", [True, False])
def test_a_reversible_embedding_is_flat_where_it_looks_rows_up(tied):
    kind = functools.partial(keras.layers.ReversibleEmbedding, tie_weights=tied)
    model, data = harness.table_model(harness.KERAS_3, 7001, layer=kind), harness.table_data(4)
    model.compile("adagrad", "mse")
    layer, features = model.layers[0], np.ones((2, 4), np.float32)
    expected = [model(data[0]), layer(features, reverse=True)]
    assert tso.audit(tso.convert(model), *data) == []
    assert_close([model(data[0]), layer(features, reverse=True)], expected)


@keras.saving.register_keras_serializable("tests")
class BuildsItsLayers(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        table = keras_rs.layers.TableConfig("items", 50, 4, placement="default_device")
        feature = keras_rs.layers.FeatureConfig("ids", table, (4, 2), (4, 4))
        self.pooled = keras_rs.layers.DistributedEmbedding({"ids": feature})
        self.plain = keras.layers.Embedding(50, 4)

    def call(self, ids):
        rows = self.pooled({"ids": ids})["ids"] + self.plain(ids[:, 0])
        return keras.ops.sum(rows, axis=1, keepdims=True)


def test_a_model_that_builds_its_layers_loads_with_one_warning_and_converts_again(tmp_path):
    model, data = BuildsItsLayers(), harness.table_data(4)
    model(data[0])
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse")
    tso.convert(model).train_on_batch(*data)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    with pytest.warns(UserWarning, match="convert` after loading") as caught:
        loaded.train_on_batch(*data)
    assert len([each for each in caught if each.category is UserWarning]) == 1
    assert tso.audit(tso.convert(loaded), *data) == []
    for each in (loaded, model, model):
        each.train_on_batch(*data)
    assert_close(loaded.get_weights(), model.get_weights())
