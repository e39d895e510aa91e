"""Which layers a warm start loads, and what their weights then are."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support.harness import as_array, assert_close, assert_identical
from support.warm_starts import WIDTH, as_source, keyed, make, slots, state, table, train, weights
from tf_sparse_opt.checkpointing import saves
from tf_sparse_opt.tables.changes import Change

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
layers = keras.layers


def chain(*parts, seed=0, dtype="int64", name=None):
    keras.utils.set_random_seed(seed)
    return keras.Sequential([keras.Input((), dtype=dtype), *(make() for make in parts)], name=name)


def users(rows=20, **arguments):
    return lambda: tso.layers.Embedding(rows, WIDTH, name="users", **arguments)


def head():
    return layers.Dense(1, name="head")


def test_a_layer_is_loaded_whole_or_not_at_all():
    old = chain(users(), lambda: layers.Dense(2, name="out"))
    new = chain(users(), lambda: layers.Dense(2, use_bias=False, name="out"), seed=1)
    own, report = weights(new, "out"), tso.warm_start(new, old)
    assert (report.loaded, report.fresh, report.unused) == (["users"], ["out"], ["out"])
    assert "no variable for the saved" in str(report) and "['out']" in repr(report)
    assert_identical(new.get_weights(), [*weights(old, "users"), *own])


def test_rename():
    old, new = make(users=20, items=20), make(None, 1, people=20, items=20)
    report = tso.warm_start(new, old, rename={"people": "items", "items": "users"})
    assert_identical(weights(new, "people", "items"), weights(old, "items", "users"))
    assert (report.fresh, report.unused) == (["people_head"], ["users_head"])


def test_tables_that_are_in_doubt_stay_fresh_with_a_warning():
    def model(count):
        ids = keras.Input((), dtype="int64")
        rows = [tso.layers.Embedding(9, 2)(ids) for _ in range(count)]
        return keras.Model(ids, head()(layers.Add()(rows)))

    old, new = model(2), model(3)
    with pytest.warns(UserWarning, match="names of your own, or pass `rename=") as caught:
        assert tso.warm_start(new, old).loaded == ["head"]
    assert len(caught) == 3 and caught[0].filename == __file__


@pytest.mark.parametrize("size", [3, 9])
def test_the_classes_of_a_partial_fc(size):
    def model(classes):
        inputs = keras.Input((2,)), keras.Input((), dtype="int32")
        return keras.Model(inputs, tso.layers.PartialFC(classes, name="classes")(*inputs))

    old, new = model(5), model(size)
    own = weights(new, "classes")[0]
    tso.warm_start(new, old)
    expected = np.concatenate([weights(old, "classes")[0][:size], own[5:]])
    assert_identical(weights(new, "classes")[:1], [expected])


def test_a_kernel_of_another_height_is_no_table():
    def model(width):
        return chain(lambda: layers.Embedding(5, width), head, lambda: layers.Dense(1, name="last"))

    assert tso.warm_start(model(3), model(2)).loaded == ["last"]


def test_normalization_computes_with_the_loaded_statistics():
    old, new = (keras.Sequential([keras.Input((1,)), layers.Normalization()]) for _ in range(2))
    old.layers[0].adapt(x := np.array([[1.0], [5.0]]))
    tso.warm_start(new, old)
    assert_close([new(x).numpy()], [[[-1], [1]]])


def lookup(*words, **arguments):
    return lambda: layers.IntegerLookup(vocabulary=words, **arguments)


@pytest.mark.parametrize(
    "then, now, fits",
    [
        ([lookup(5, 7), users(3)], [lookup(5, 7, 6), users(4)], True),
        ([lookup(5, 7), users(9)], [lookup(5, 7, 6), users(9)], True),
        ([lookup(5, 7), users(3)], [lookup(5, 6, 7), users(4)], False),
        ([lookup(5, 7, 6), users(4)], [lookup(5, 7), users(3)], False),
        ([lookup(5, 7), users()], [lookup(5, 7, 6, num_oov_indices=2), users()], False),
        ([lambda: layers.Hashing(5), users(5)], [lambda: layers.Hashing(6), users(6)], False),
        ([users(5)], [users(6, mask_zero=True)], False),
        ([users(5)], [lambda: keyed(5)], False),
        ([lambda: keyed(5)], [lambda: keyed(6, mask_key=0)], False),
    ],
)
def test_rows_are_taken_only_if_they_mean_the_same(then, now, fits):
    old, new = chain(*then, head), chain(*now, head, seed=1)
    own = weights(new, "users")
    assert tso.warm_start(new, old, rename={"users": "users"}).fresh == ([] if fits else ["users"])
    if fits:
        assert_identical([new(np.array([5, 7, 1])).numpy()], [old(np.array([5, 7, 1])).numpy()])
    else:
        assert_identical(weights(new, "users"), own)


class Subclassed(keras.Model):
    def __init__(self, words, bins):
        super().__init__()
        self.lookup, self.hashing = layers.StringLookup(vocabulary=words), layers.Hashing(bins)
        self.users, self.head = users()(), head()
        self(tf.constant(["a"]))

    def call(self, words):
        return self.head(self.users(self.lookup(words))), self.hashing(words)


def test_in_a_subclassed_model_every_encoder_counts_unless_rename_names_the_table():
    old, new = Subclassed(["a", "b"], 4), Subclassed(["a", "b"], 5)
    assert tso.warm_start(Subclassed(["a", "b", "c"], 4), old).fresh == []
    assert tso.warm_start(new, old).fresh == ["users"]
    assert tso.warm_start(new, old, rename={"users": "users"}).fresh == []
    assert_identical(new.get_weights(), old.get_weights())


@pytest.mark.parametrize("kind", ["model", "folder", "file"])
def test_one_tower_alone(kind, tmp_path):
    def tower(name, seed):
        return chain(lambda: layers.Embedding(9, 2), lambda: layers.Dense(2), seed=seed, name=name)

    def whole(seed):
        ids = [keras.Input((), dtype="int64") for _ in range(2)]
        towers = tower("query", seed), tower("item", seed + 1)
        return keras.Model(ids, layers.Dot(1)([t(x) for t, x in zip(towers, ids, strict=True)]))

    old, alone, new = whole(0), tower("item", 2), whole(3)
    assert len(tso.warm_start(alone, as_source(old, kind, tmp_path)).unused) == 2
    assert len(tso.warm_start(new, alone).fresh) == 2
    assert_identical(weights(new, "item"), weights(old, "item"))


@pytest.mark.parametrize(
    "capacity, kind, options",
    [
        (5, "folder", {"use_ema": True, "gradient_accumulation_steps": 2}),
        (30, "model", {"weight_decay": 0.1, "idle_rows": "defer"}),
        (900, "file", {}),
    ],
)
def test_another_capacity_is_as_after_a_resize(capacity, kind, options, tmp_path):
    def model(size, seed):
        users = keyed(size, min_count=2, seed=seed)
        return train(make(tso.Adam(0.1, **options), users=users), 7, seed, among=12)

    old, new = model(300, 0), model(capacity, 1)
    new.get_layer("users").assign([77], np.ones(WIDTH))
    old.get_layer("users").remove([3])
    report = tso.warm_start(new, as_source(old, kind, tmp_path))
    keys = old.get_layer("users").stats()["keys"]
    assert keys > 5 and f"keeps {min(keys, capacity)} of {keys} keys" in str(report)
    tso.resize(old, {"users": capacity})
    assert_identical(weights(new, "users"), weights(old, "users"))
    assert_identical(*([slots(each, table(each))[role] for role in "mv"] for each in (new, old)))
    for each in (old, new):
        train(each, 3, 2, among=12).optimizer.finalize_variable_values(each.trainable_variables)
    assert_close(weights(new, "users"), weights(old, "users"))


@pytest.mark.parametrize("capacity", [20, 40])
def test_another_min_count_keeps_the_keys_and_clears_the_counts(capacity):
    old = train(make(tso.Adam(), users=keyed(20, min_count=2)))
    new = train(make(tso.Adam(), users=keyed(capacity, min_count=9)))
    assert weights(new, "users")[-1].any()
    tso.warm_start(new, old)
    assert_identical(*(each.get_layer("users").items() for each in (new, old)))
    assert not weights(new, "users")[-1].any()


def test_a_table_that_evicts_nothing_stays_fresh_if_the_keys_do_not_fit():
    old = train(make(tso.Adam(), users=keyed(20)))
    new = train(make(tso.Adam(), users=keyed(3, evict=None)), among=2)
    before, report = state(new, "users"), tso.warm_start(new, old)
    assert report.fresh == ["users"] and "`evict=None`" in str(report)
    assert_identical(state(new, "users"), before)
    assert as_array(table(new)).any()


def test_a_layer_with_lora_starts_from_one_without():
    old, new = chain(users(), head), chain(users(lora_rank=2), head, seed=1)
    new.layers[0].lora_embeddings_b.assign(np.ones((2, WIDTH)))
    assert tso.warm_start(new, old).fresh == []
    assert_identical([as_array(new(np.arange(20)))], [as_array(old(np.arange(20)))])


def test_the_report_suggests_a_rename():
    report = tso.warm_start(chain(users(), head), chain(lambda: layers.Embedding(20, WIDTH), head))
    assert report.fresh == ["users"] and "`rename`" in str(report)


def test_tables_that_only_their_position_tells_apart(tmp_path):
    """Format 1 has no names of inputs either, and so there they stay fresh."""

    def model():
        ids = [keras.Input((), dtype="int64") for _ in range(2)]
        return keras.Model(ids, head()(layers.Add()([layers.Embedding(9, 2)(x) for x in ids])))

    old = model()
    assert str(tso.warm_start(model(), old)).count("its position") == 2
    entries = [{"path": v.path, "shape": list(v.shape), "dtype": v.dtype} for v in old.variables]
    manifest = {"format": 1, "id": "0", "parents": [], "epoch": None}
    manifest["run"] = {"model": entries, "vocabularies": [], "optimizer": None}
    variables = [v.value for v in old.variables]
    saves.write(str(tmp_path / "save-00000001.npz"), manifest, variables, [Change()] * 4)
    with pytest.warns(UserWarning, match="pass `rename="):
        assert tso.warm_start(model(), tmp_path).loaded == ["head"]
    tso.CheckpointManager(same := model(), tmp_path).restore()
    assert_identical(same.get_weights(), old.get_weights())
