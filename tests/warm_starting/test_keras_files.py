import json
import random
import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from tf_sparse_opt.keras3.variables import variables_of
from tf_sparse_opt.optimizers import describing
from tf_sparse_opt.state import fitting, models
from tf_sparse_opt.storage import rows
from tf_sparse_opt.warm_starting import keras_files

L = keras.layers
FIXTURES = Path(__file__).parents[1] / "fixtures" / "v1"


def scrambled(model, optimizer=None):
    """Gives each float variable values of its own, which is cheaper than training."""
    if optimizer is not None:
        model.compile(optimizer, "mse")
        model.optimizer.build(model.trainable_variables)
    generator = np.random.default_rng(0)
    for variable in [*model.weights, *(model.optimizer.variables if optimizer else ())]:
        if "float" in variable.dtype:
            variable.assign(generator.uniform(1, 2, variable.shape).astype("float32"))
    return model


def saved(model, folder):
    model.save(path := str(folder / "model.keras"))
    return path


def described(model):
    """The description of a live model, and its variables by their places."""
    optimizer = getattr(model, "optimizer", None)
    state = optimizer.variables if optimizer and optimizer.built else []
    variables = list({id(v): v for v in [*variables_of(model), *state]}.values())
    places = {id(variable): place for place, variable in enumerate(variables)}
    own = models.describe(model)
    optimizers = describing.describe(optimizer, places) if state else ()
    return type(own)(own.name, own.layers, optimizers), variables


def assert_reads_as(path, model, target=None):
    own, variables = described(model)
    with keras_files.opened(path, target or model) as source:
        description = source.description
        assert fitting.misfit(description, own) == ""
        assert [x.rule for x in description.optimizers] == [x.rule for x in own.optimizers]
        assert facts(description) == facts(own)
        places = fitting.places(description, own)
        assert {e.place for e in own.entries() if e.if_absent != "keep"} <= set(places.values())
        for entry in description.entries():
            expected, got = np.asarray(variables[places[entry.place]].numpy()), source.read(entry)
            assert got.dtype == expected.dtype
            np.testing.assert_array_equal(got, expected, entry.path)
            for ids, values in source.rows(entry) if entry.shape else ():
                np.testing.assert_array_equal(values.numpy(), expected[ids])


def facts(description):
    return [
        (
            [x.stem or x.text for x in each.path],
            each.meaning,
            each.is_table,
            each.inputs,
            each.encodings,
        )
        for each in description.layers
        if each.has_weights or not each.variables
    ]


def values_by_name(path, target):
    """The first array of each layer that fits the target's layer of the same name."""
    own = models.describe(target)
    ours = {own.name_of(layer): layer for layer in own.layers}
    with keras_files.opened(path, target) as source:
        theirs = {source.description.name_of(x): x for x in source.description.layers}
        return set(theirs), {
            name: source.read(layer.variables[0])
            for name, layer in theirs.items()
            if name in ours and not fitting.misfit(layer, ours[name])
        }


def small(table=None):
    table = table or tso.layers.Embedding(9, 4, name="items")
    return keras.Sequential([keras.Input((), dtype="int64"), table, L.Dense(4), L.Dense(4)])


def many_kinds():
    shapes = {"city": ((), "string"), "user": ((), "string"), "seen": ((3,), "int64")}
    x = {key: keras.Input(shape, dtype=dtype, name=key) for key, (shape, dtype) in shapes.items()}
    lookup, normal = L.StringLookup(), L.Normalization()
    lookup.adapt(["a", "b", "b"])
    history = L.Embedding(9, 4, mask_zero=True)(L.Hashing(9)(x["seen"]))
    tower = keras.Sequential([L.Dense(4), L.BatchNormalization(), L.Dropout(0.5)], name="tower")
    parts = [
        tso.layers.Embedding(4, 4, dtype="bfloat16", placement="host")(lookup(x["city"])),
        tso.layers.KeyedEmbedding(8, 4, key_dtype="string", min_count=2, mask_key="")(x["user"]),
        tso.layers.EmbeddingBag(9, 4)(L.IntegerLookup(vocabulary=[5, 7])(x["seen"])),
        L.GRU(4)(L.MultiHeadAttention(2, 2)(history, history)),
    ]
    joined = normal(keras.ops.concatenate([keras.ops.cast(x, "float32") for x in parts], -1))
    return keras.Model(x, L.Dense(1)(L.Dense(4, trainable=False)(tower(joined))))


class Features(keras.Model):
    """Its class attributes stand for edits to its code."""

    features, size = ("user", "city"), 5

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.tables = [tso.layers.KeyedEmbedding(self.size, 2, name=x) for x in self.features]
        self.top = [L.Dense(2) for _ in self.features]

    def call(self, keys):
        return sum(top(table(keys)) for table, top in zip(self.tables, self.top, strict=True))


def features(optimizer=None):
    model = Features()
    model(np.arange(3))
    return scrambled(model, optimizer)


class Scale(keras.Layer):
    def build(self, shape):
        self.factor, self.inner = keras.Variable(np.ones(shape[-1], "float32")), L.Dense(3)
        self.inner.build(shape)

    def call(self, x):
        return self.inner(x * self.factor)


def test_reads_many_kinds_of_layers(tmp_path):
    model = scrambled(many_kinds(), tso.Adam(master_weights=True))
    assert_reads_as(saved(model, tmp_path), model, small())


class Halving(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.5

    def get_config(self):
        return {}


OPTIMIZERS = {
    "options": lambda: tso.Adam(use_ema=True, gradient_accumulation_steps=2),
    "schedule": lambda: tso.RowwiseAdagrad(Halving()),
    "scaled": lambda: tso.LossScaleOptimizer(tso.Nadam()),
    "split": lambda: tso.LossScaleOptimizer(tso.SplitOptimizer(tso.Adagrad(), tso.Adam())),
    "split stock": lambda: tso.SplitOptimizer(tso.Ftrl(), keras.optimizers.Adam()),
    "stock": lambda: keras.optimizers.Adam(use_ema=True, gradient_accumulation_steps=2),
    "stock scaled": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Nadam()),
    "by name": lambda: "rmsprop",
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_reads_the_optimizer(name, tmp_path):
    model = scrambled(small(), OPTIMIZERS[name]())
    assert_reads_as(saved(model, tmp_path), model, small())


@pytest.mark.parametrize("name", ["options", "split", "stock scaled"])
def test_has_no_optimizer_if_that_was_never_built(name, tmp_path):
    model = small()
    model.compile(OPTIMIZERS[name](), "mse")
    with keras_files.opened(saved(model, tmp_path), model) as source:
        assert source.description.optimizers == ()


def test_reads_a_converted_model(tmp_path):
    model = scrambled(small(L.Embedding(9, 4)), keras.optimizers.Adam())
    tso.convert(model)
    assert_reads_as(saved(model, tmp_path), model)


@pytest.mark.parametrize(
    "path",
    [x for x in sorted(FIXTURES.glob("*/model.keras")) if x.parent.name != "legacy"],
    ids=lambda path: path.parent.name,
)
@pytest.mark.filterwarnings("ignore:.*(converted|idle_rows)")
def test_reads_the_files_of_a_release(path):
    with zipfile.ZipFile(path) as archive:
        versions = json.loads(archive.read("metadata.json"))["keras_version"], keras.__version__
    if int(versions[0].split(".")[1]) > int(versions[1].split(".")[1]):
        pytest.skip("Keras cannot load the file of a later Keras, with which to compare.")
    if path.parent.name in ("converted", "row_penalty"):
        pytest.importorskip("support.converted_runs")  # It registers a class, and needs KerasRS.
    assert_reads_as(str(path), keras.saving.load_model(path), small())


def test_refuses_a_file_of_keras_2():
    with pytest.raises(ValueError, match="only files of Keras 3"):
        assert_reads_as(str(FIXTURES / "legacy" / "model.keras"), small())


def test_reads_a_subclassed_model_that_needs_keys_to_be_built(tmp_path):
    model = features(tso.Adam())
    assert_reads_as(saved(model, tmp_path), model, features())


def test_takes_sizes_from_the_file_when_the_code_has_others(tmp_path, monkeypatch):
    model = features(tso.Adam())
    path = saved(model, tmp_path)
    monkeypatch.setattr(Features, "size", 7)
    assert_reads_as(path, model, features())


def test_follows_names_when_the_code_has_gained_a_feature(tmp_path, monkeypatch):
    model = features()
    path = saved(model, tmp_path)
    monkeypatch.setattr(Features, "features", ("age", "city", "user"))
    names, values = values_by_name(path, features())
    assert names == {"user", "city", *(layer.name for layer in model.top)}
    assert values.keys() == {"user", "city"}
    for name, value in values.items():
        np.testing.assert_array_equal(value, model.get_layer(name).embeddings.numpy())


def test_names_the_remedy_if_the_class_of_the_model_is_unknown(tmp_path, monkeypatch):
    monkeypatch.setattr(Features, "__module__", "gone")  # So that Keras cannot import it.
    path = saved(features(), tmp_path)
    with pytest.raises(ValueError, match=r"a Features, cannot be made.*custom_object_scope"):
        values_by_name(path, small())
    with keras.saving.custom_object_scope({"Features": Features}):
        assert "user" in values_by_name(path, small())[0]


@pytest.mark.parametrize("is_sequential", [False, True])
def test_takes_the_other_layers_around_an_unknown_class_and_a_lambda(
    is_sequential, tmp_path, monkeypatch
):
    monkeypatch.setattr(Scale, "__module__", "gone")

    def build(*middle):
        x = inputs = keras.Input((), dtype="int64")
        layers = [tso.layers.Embedding(9, 4, name="items"), *middle, L.Dense(2, name="top")]
        if is_sequential:
            return keras.Sequential([inputs, *layers])
        for layer in layers:
            x = layer(x)
        return keras.Model(inputs, x)

    model = scrambled(build(L.Lambda(lambda x: 2 * x), Scale(name="odd")))
    path = saved(model, tmp_path)
    names, values = values_by_name(path, build(L.Dense(3)))
    assert names == {"items", "odd", "top"}
    np.testing.assert_array_equal(values["top"], model.get_layer("top").kernel.numpy())
    np.testing.assert_array_equal(values["items"], model.get_layer("items").embeddings.numpy())
    assert_reads_as(path, model)


def test_warns_and_gives_the_weights_if_the_optimizer_cannot_be_made(tmp_path):
    class Own(keras.optimizers.Adam):
        pass

    path = saved(scrambled(small(), Own()), tmp_path)
    with pytest.warns(UserWarning, match="only weights are taken"):
        assert "items" in values_by_name(path, small())[1]


def rezipped(path, change=lambda name, data: data):
    with zipfile.ZipFile(path) as archive:
        members = {name: change(name, archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)


@pytest.mark.parametrize("is_compressed", [False, True])
def test_reads_in_parts_through_gfile(is_compressed, tmp_path, monkeypatch):
    model = scrambled(small(), tso.Adam())
    path, remote = saved(model, tmp_path), f"ram://{tmp_path.name}.keras"
    if is_compressed:
        rezipped(path)
    tf.io.gfile.copy(path, remote)
    monkeypatch.setattr(rows, "CHUNK_ELEMENTS", 8)
    assert_reads_as(remote, model)
    tf.io.gfile.remove(remote)


@pytest.mark.parametrize("is_compressed", [False, True])
def test_refuses_a_damaged_file(is_compressed, tmp_path):
    model = small()
    path = Path(saved(model, tmp_path))
    if is_compressed:
        rezipped(path)
    whole, flipped = path.read_bytes(), bytearray(path.read_bytes())
    flipped[-500] ^= 1
    for data in (flipped, whole[: len(whole) // 2], whole[:-5], b""):
        path.write_bytes(data)
        with pytest.raises(ValueError, match="is damaged"):
            values_by_name(str(path), model)
    with pytest.raises(FileNotFoundError, match="There is no file"):
        values_by_name(str(tmp_path / "absent.keras"), model)


@pytest.mark.parametrize("key", ["layers/embedding/vars/", "optimizer/vars/tables_"])
def test_refuses_a_save_that_was_cut_short(key, tmp_path):
    def mark(name, data):
        if name.endswith(".h5"):
            (copy := tmp_path / name).write_bytes(data)
            with h5py.File(copy, "a") as weights:
                weights[f"{key}unfinished"] = 0
            return copy.read_bytes()
        return data

    model = scrambled(small(), OPTIMIZERS["split stock"]())
    rezipped(path := saved(model, tmp_path), mark)
    with pytest.raises(ValueError, match="its save was cut short"):
        values_by_name(path, model)


def test_leaves_names_and_seeds_as_they_were(tmp_path):
    model = features(tso.Adam())
    path = saved(model, tmp_path)
    number, state = models.name_given_to(L.Dense(1)).number, random.getstate()
    values_by_name(path, model)
    assert random.getstate() == state
    assert models.name_given_to(L.Dense(1)).number == number + 1


def resident_peak():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="It needs Linux.")
@pytest.mark.parametrize(
    "table",
    [
        lambda: L.Embedding(2**19, 64, "zeros"),
        lambda: tso.layers.KeyedEmbedding(2**19, 64, placement="host"),
    ],
    ids=["stock", "keyed"],
)
def test_holds_no_copy_of_a_table_or_a_slot(table, tmp_path, monkeypatch):
    model = small(table())
    model.compile(tso.Adagrad(), "mse")
    model.optimizer.build(model.trainable_variables)
    path, count = saved(model, tmp_path), 0
    monkeypatch.setattr(
        rows, "CHUNK_ELEMENTS", 2**17
    )  # The allocator keeps a few parts after their use.
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts anew.
    before = resident_peak()
    with keras_files.opened(path, model) as source:
        for entry in source.description.entries():
            if entry.shape[1:] == (64,):
                count += sum(len(ids) for ids, _ in source.rows(entry))
    assert count >= 2 * 2**19
    assert resident_peak() - before < 2**19 * 64 * 4 / 3
    Path(path).unlink()
