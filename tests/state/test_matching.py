"""`restore` gives each layer its own state, or refuses."""

import json

import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

import tf_sparse_opt as tso
from tf_sparse_opt.state import fitting, matching, models
from tf_sparse_opt.state.description import Description

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:When providing `inputs`")
L = keras.layers
FEATURES = ["age", "city", "item", "user"]


def table(**arguments):
    return tso.layers.Embedding(6, 2, **arguments)


def build(features, named, dropped=(), optimizer=tso.Adagrad):
    """`named` says what bears the features' names. All towers have the same shapes."""
    inputs, towers = {}, {}
    for feature in sorted(features):
        inputs[feature] = keras.Input(
            (), dtype="int64", name=feature if named == "inputs" else None
        )
        name = feature if named == "tables" else None
        towers[feature] = table(name=name), L.Dense(2, name=name and f"{name}_dense")
    rows = {f: dense(first(inputs[f])) for f, (first, dense) in towers.items()}
    total = L.Add()([L.Dropout(0.5)(rows[f]) if f in dropped else rows[f] for f in features])
    model = keras.Model(inputs if named == "keys" else list(inputs.values()), L.Dense(1)(total))
    model.compile(optimizer(), "mse")
    return model, towers


def step(model):
    rng, weights = np.random.default_rng(0), model.trainable_weights
    model.optimizer.apply(
        [tf.constant(rng.normal(size=w.shape), "float32") for w in weights], weights
    )


def state_of(model, layer):
    """Its weights, and the optimizer's variables that bear their names."""
    prefixes = tuple(weight.path.replace("/", "_") for weight in layer.weights)
    slots = [v.numpy() for v in model.optimizer.variables if v.name.startswith(prefixes)]
    return [*layer.get_weights(), *slots]


some_features = st.lists(st.sampled_from(FEATURES), min_size=2, max_size=3, unique=True)


@hypothesis.given(
    some_features,
    st.data(),
    st.sampled_from(["tables", "inputs", "keys", "nothing"]),
    st.sets(st.sampled_from(FEATURES)),
    st.sampled_from([tso.Adagrad, keras.optimizers.RMSprop]),
)
def test_each_tower_gets_its_own_state(tmp_path_factory, before, data, named, dropped, optimizer):
    others = [some_features] * (named != "nothing")
    after = data.draw(st.one_of(st.permutations(before), *others))
    (old, old_towers), folder = build(before, named, (), optimizer), tmp_path_factory.mktemp("run")
    step(old), tso.CheckpointManager(old, folder).save()
    new, towers = build(after, named, dropped, optimizer)
    if set(after) != set(before):
        with pytest.raises(ValueError, match="warm_start"):
            tso.CheckpointManager(new, folder).restore()
        return
    tso.CheckpointManager(new, folder).restore()
    for feature in before:
        for ours, theirs in zip(towers[feature], old_towers[feature], strict=True):
            expected = state_of(old, theirs)
            assert len(expected) == 2 * len(theirs.weights)
            np.testing.assert_equal(state_of(new, ours), expected)


class Ranker(keras.Model):
    def __init__(self, features, in_dict):
        super().__init__()
        tables = {feature: table() for feature in features}
        for name, value in ({"tables": tables} if in_dict else tables).items():
            setattr(self, name, value)
        for each in tables.values():
            each.build()
        vars(self)["by_feature"] = lambda: tables
        self.built = True


@pytest.mark.parametrize("in_dict", [False, True])
def test_a_subclassed_model_s_tables_are_known_by_their_attributes(tmp_path, in_dict):
    tso.CheckpointManager(old := Ranker(["item", "user"], in_dict), tmp_path).save()
    tso.CheckpointManager(new := Ranker(["user", "item"], in_dict), tmp_path).restore()
    np.testing.assert_equal(
        *({f: t.get_weights() for f, t in each.by_feature().items()} for each in (new, old))
    )
    with pytest.raises(ValueError, match=r"no saved layer .* for \[.*city"):
        tso.CheckpointManager(Ranker(["item", "city"], in_dict), tmp_path).restore()


def stack(*layers, dtype="int64", name=None):
    return keras.Sequential([keras.Input((2,), dtype=dtype), *layers], name=name)


def misfit(old, new):
    return fitting.misfit(models.describe(old), models.describe(new))


def test_numbered_names_in_another_order_are_refused():
    def chain(*numbers):
        return stack(*(L.Dense(2, name=f"dense_{n}") for n in numbers), dtype="float32")

    assert not misfit(chain(1, 2), chain(7, 8))
    assert "Keras chose the name of layer 'dense_2'" in misfit(chain(1, 2), chain(2, 1))


def keyed(**arguments):
    return stack(
        tso.layers.KeyedEmbedding(8, 2, **arguments), dtype=arguments.get("key_dtype", "int64")
    )


def encoded(encoder, dtype="int64"):
    return stack(encoder, table(), dtype=dtype)


OTHER_MEANINGS = {
    "key_dtype": lambda n: keyed(key_dtype=["int64", "string"][n]),
    "mask_key": lambda n: keyed(mask_key=[0, -1][n]),
    "mask_zero": lambda n: stack(L.Embedding(6, 2, mask_zero=bool(n))),
    "vocabulary": lambda n: encoded(L.IntegerLookup(vocabulary=[[3, 4], [4, 3]][n])),
    "binning": lambda n: encoded(L.Discretization([0.0, 1.0 + n]), "float32"),
    "hashing": lambda n: encoded(L.Hashing(6, salt=n + 1)),
    "no encoder": lambda n: encoded(L.Hashing(6) if n else L.Identity()),
}


@pytest.mark.parametrize("cause", OTHER_MEANINGS)
def test_rows_of_another_meaning_are_refused(tmp_path, cause):
    make = OTHER_MEANINGS[cause]
    tso.CheckpointManager(make(0), tmp_path).save()
    assert tso.CheckpointManager(make(0), tmp_path).restore() == 1
    with pytest.raises(ValueError, match=f"{cause}.*warm_start"):
        tso.CheckpointManager(make(1), tmp_path).restore()


@pytest.mark.parametrize("before, after, is_admitted", [(3, 4, True), (2, 5, False), (1, 3, False)])
def test_another_min_count_keeps_the_keys(tmp_path, before, after, is_admitted):
    """Sightings so far are kept where both layers store them alike, and never misread."""
    old, new, rare = keyed(min_count=before), keyed(min_count=after), np.arange(100, 106)
    old.layers[0].assign([7], [1.0, 2.0])
    for _ in range(before - 1):
        old(rare.reshape(-1, 2), training=True)
    tso.CheckpointManager(old, tmp_path).save()
    new(rare.reshape(-1, 2), training=True)
    tso.CheckpointManager(new, tmp_path).restore()
    for _ in range(after - before + 1 if is_admitted else after - 1):
        new(rare.reshape(-1, 2), training=True)
    keys, rows = new.layers[0].items()
    assert (keys.tolist(), rows[0].tolist()) == ([7, *rare] if is_admitted else [7], [1, 2])


def test_a_layer_that_is_no_longer_frozen_does_not_fit_and_a_frozen_one_does(tmp_path):
    def make(is_trained):
        model = stack(table(trainable=is_trained), L.Dense(1))
        model.compile(tso.Adam(), "mse")
        return model

    for is_trained in (False, True):
        tso.CheckpointManager(make(is_trained), tmp_path / str(is_trained)).save()
    assert tso.CheckpointManager(make(False), tmp_path / "True").restore() == 1
    with pytest.raises(ValueError, match=r"trains the variables.*warm_start"):
        tso.CheckpointManager(make(True), tmp_path / "False").restore()


def test_state_that_is_kept_by_position_needs_the_same_order(tmp_path):
    def make(dropped):
        return build(["age", "user"], "tables", dropped, keras.optimizers.Adafactor)[0]

    tso.CheckpointManager(make(()), tmp_path).save()
    assert tso.CheckpointManager(make(()), tmp_path).restore() == 1
    with pytest.raises(ValueError, match="keeps state by position"):
        tso.CheckpointManager(make(["user"]), tmp_path).restore()


def two_towers(first="users", second="items"):
    ids = [keras.Input((2,), dtype="int64") for _ in range(2)]
    towers = [stack(table(name="table"), L.GRU(2), name=name) for name in (first, second)]
    return keras.Model(ids, L.Dot(1)([tower(x) for tower, x in zip(towers, ids, strict=True)]))


def matched(old, new, rename=None):
    saved, own = models.describe(old), models.describe(new)
    pairs = matching.match(saved, own, rename).items()
    return {ours.path[-1].stem or own.name_of(ours): theirs.path[0].text for ours, theirs in pairs}


def test_towers_are_known_by_their_names():
    whole, tower = two_towers(), stack(table(name="table"), L.GRU(2), name="items")
    assert matched(whole, tower) == {"table": "items", "gru": "items"}
    assert matched(whole, stack(table(name="table"), L.GRU(2))) == {}
    assert matched(whole, two_towers("cities")) == {"items/table": "items", "gru": "items"}
    assert matched(whole, two_towers("people"), {"people": "users"})["people/table"] == "users"
    with pytest.raises(ValueError, match=r"2 layers .* 'table' in `rename`.*users/table"):
        matched(whole, tower, {"table": "table"})


def test_tables_that_share_a_name_are_known_by_their_inputs():
    def make(*features):
        ids = [keras.Input((2,), dtype="int64", name=name) for name in features]
        return keras.Model(ids, L.Add()([stack(table(name="table"))(x) for x in ids]))

    assert not misfit(make("user", "item"), make("item", "user"))
    assert "may be another layer's" in misfit(make("user", "item"), make("city", "item"))


def test_a_description_survives_json():
    description = models.describe(two_towers())
    copy = Description.from_json(json.loads(json.dumps(description.to_json())))
    assert repr(copy) == repr(description)
