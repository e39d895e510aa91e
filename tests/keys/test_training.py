"""Keyed tables train as the reference does, while keys come and go."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    rule,
    run_state_machine_as_test,
)

import tf_sparse_opt as tso
from support import harness, keyed, placed
from support.harness import assert_close, assert_identical
from support.keyed import KEYS, WIDTH, Loop, ints, keys_of, layer_of
from support.options import EMA, OPTIONS

SKIP = {"idle_rows": "skip"}
DEFER = {"idle_rows": "defer", "weight_decay": 0.25}
each_path = pytest.mark.parametrize("fused", [True, False], ids=["fused", "portable"])


@harness.each_case
def test_with_room_for_all_keys_it_trains_as_a_plain_table(name, arguments):
    ours, plain = layer_of(len(KEYS)), tso.layers.Embedding(len(KEYS), WIDTH)
    plain.build()
    plain.set_weights([keyed.first_rows()])
    optimizers = [getattr(tso, name)(harness.RATE, **arguments) for _ in range(2)]
    rng = np.random.default_rng(0)
    for ids in (np.arange(len(KEYS)), [1, 1, 4], [0, 3, 3, 13], [4]):
        pull = rng.normal(size=(len(ids), WIDTH)).astype("f4")
        inputs = ints(np.array(KEYS)[ids]), ints(ids)
        for layer, optimizer, own in zip((ours, plain), optimizers, inputs, strict=True):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(layer(own, training=True) * pull)
            optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)
    assert_close([ours(ints(KEYS)).numpy()], plain.get_weights())


@harness.each_optimizer
def test_every_rule_forgets_an_evicted_key(name, arguments):
    Loop(4, name, arguments | SKIP).run()


@pytest.mark.parametrize("option", OPTIONS)
def test_every_option(option):
    Loop(4, "Adam", SKIP | OPTIONS[option]).run()


@each_path
@pytest.mark.parametrize(
    "name, arguments",
    [("SGD", {"momentum": 0.75, **DEFER}), ("Adam", SKIP | OPTIONS["together"])],
    ids=["defer", "options"],
)
def test_in_a_traced_step(name, arguments, fused):
    loop = Loop(4, name, arguments | {"fused": fused}, traced=True, min_count=2, evict="lfu")
    loop.function = tf.function(
        loop._run,
        input_signature=[[((tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, WIDTH])),) * 2]],
    )
    loop.run()
    graph = loop.function.get_concrete_function().graph
    assert any(op.type == "TsoAdmit" for op in harness.all_operations(graph)) == fused
    assert fused or not any(op.type.startswith("Tso") for op in harness.all_operations(graph))


@pytest.mark.parametrize("count, placement", [(2, None), (3, "sharded"), (2, "host")])
@pytest.mark.parametrize("arguments", [DEFER, SKIP | OPTIONS["together"]], ids=["defer", "options"])
def test_replicas_are_one_device_on_the_joined_batch(count, placement, arguments):
    loop = Loop(4, "SGD", {"momentum": 0.75} | arguments, count, placement=placement, min_count=2)
    loop.run()
    loop.resize(3)
    loop.assign([KEYS[9]])
    loop.remove([KEYS[1]])


@pytest.mark.slow
@pytest.mark.parametrize("placement", ["replicated", "sharded"])
@pytest.mark.cuda
def test_fit_on_replicas(placement):
    def trained(count):
        with placed.strategy_of(count).scope():
            layer = tso.layers.KeyedEmbeddingBag(30, 2, min_count=2, seed=0, placement=placement)
            model = keras.Sequential([keras.Input((3,), dtype="int64"), layer])
            model.compile(tso.Adam(0.1), "mse")
        rng = np.random.default_rng(0)
        model.fit(
            rng.integers(0, 60, (64, 3)), rng.normal(size=(64, 2)), 8, shuffle=False, verbose=0
        )
        return model

    one, two = trained(1), trained(2)
    assert one.layers[0].stats()["evicted"]
    assert_identical(two.get_weights()[1:], one.get_weights()[1:])
    keys = np.arange(60).reshape(20, 3)
    assert_close([two.predict(keys, verbose=0)], [one.predict(keys, verbose=0)])


def test_in_a_split_optimizer_with_loss_scaling():
    def wrap(inner):
        return tso.LossScaleOptimizer(tso.SplitOptimizer(inner, keras.optimizers.Adam()), 8)

    Loop(4, "Adam", SKIP, wrap=wrap).run()


@pytest.mark.parametrize("scaler", [tso.LossScaleOptimizer, keras.optimizers.LossScaleOptimizer])
def test_a_key_admitted_in_a_skipped_step_inherits_nothing(scaler, tmp_path):
    def make():
        model = keras.Sequential([keras.Input((), dtype="int64"), layer_of(1)])
        model.compile(scaler(tso.SGD(1.0, momentum=0.5), 4.0))
        model.optimizer.build(model.trainable_variables)
        return model

    def step(model, key, pull):
        with tf.GradientTape() as tape:
            loss = model.optimizer.scale_loss(model(ints([key]), training=True) * pull)
        variables = model.trainable_variables  # Without them, Keras 3.10's scaler takes no step.
        model.optimizer.apply(tape.gradient(loss, variables), variables)

    model, resumed = make(), make()
    step(model, KEYS[0], 1.0)
    step(model, KEYS[1], np.inf)
    model.save_weights(tmp_path / "m.weights.h5")
    resumed.load_weights(tmp_path / "m.weights.h5")
    for each in (model, resumed):
        step(each, KEYS[1], 2.0)
        assert_close([each(ints(KEYS[1:2])).numpy()], [keyed.first_rows()[1:2] - 2])


def test_a_master_weight_does_not_outlive_its_key():
    layer = tso.layers.KeyedEmbedding(1, 1, "ones", dtype="bfloat16")
    optimizer = tso.SGD(2.0**-10, master_weights=True)
    for key in range(8):  # Together, the steps would be enough to change a bfloat16.
        with tf.GradientTape() as tape:
            loss = layer(ints([key]), training=True)
        optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)
    assert layer.items()[1].tolist() == [[1.0]]


CASES = [
    ("SGD", {"momentum": 0.75, **DEFER}),
    ("Adagrad", {"idle_rows": "update", **EMA}),
    ("RowwiseAdam", SKIP | OPTIONS["accumulation"] | OPTIONS["ema_overwrite"]),
]
some_keys = st.lists(st.sampled_from(KEYS[:9]), max_size=6)


@pytest.mark.slow
@each_path
@pytest.mark.filterwarnings("ignore:Layer .* has no room")
def test_drawn_histories(fused, tmp_path):
    class Machine(RuleBasedStateMachine):
        @initialize(
            capacity=st.integers(2, 6),
            case=st.sampled_from(CASES),
            min_count=st.integers(1, 3),
            evict=st.sampled_from(["lru", "lfu", None]),
            max_idle_steps=st.sampled_from([None, 1, 3]),
        )
        def start(self, capacity, case, **policy):
            self.loop = Loop(capacity, case[0], case[1] | {"fused": fused}, **policy)
            self.expected = self.loop.expected
            self.loop.step(KEYS[:capacity] * policy["min_count"])

        @rule(batches=st.lists(some_keys, min_size=1, max_size=3))
        def train(self, batches):
            for keys in batches:
                self.loop.step(keys)

        @rule(lookups=st.lists(some_keys, min_size=2, max_size=3))
        def train_with_several_lookups(self, lookups):
            fitting = list(dict.fromkeys(k for keys in lookups for k in keys))
            fitting = fitting[: self.expected.capacity]
            self.loop.step(*([key for key in keys if key in fitting] for keys in lookups))

        @rule(keys=st.lists(st.sampled_from(KEYS), max_size=4, unique=True))
        def assign(self, keys):
            held = self.expected.held.keys() if self.expected.evict is None else set()
            if len(held | set(keys)) <= self.expected.capacity:
                self.loop.assign(keys)
                return
            with pytest.raises(ValueError, match="has room for"):
                self.loop.assign(keys)
            self.loop.check()

        @rule(keys=some_keys)
        def remove(self, keys):
            self.loop.remove(keys)

        @rule(capacity=st.integers(1, 8))
        def resize(self, capacity):
            if self.expected.evict or capacity >= len(self.expected.held):
                self.loop.resize(capacity)
                return
            with pytest.raises(ValueError, match="Take keys out"):
                self.loop.resize(capacity)
            self.loop.check()

        @rule()
        def save_and_resume(self):
            self.loop.model.save_weights(tmp_path / "m.weights.h5")
            self.loop.use(self.loop.fresh_model(seed=None))
            self.loop.model.load_weights(tmp_path / "m.weights.h5")
            self.loop.check()

        def teardown(self):
            if hasattr(self, "loop"):
                self.loop.finish()

    run_state_machine_as_test(Machine, settings=settings(stateful_step_count=8))


def test_a_model_that_does_not_pass_training_on_is_told():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = layer_of(9)

        def call(self, keys):
            return self.table(keys)

    model, data = Model(), (np.arange(4), np.ones((4, WIDTH)))
    model.compile(tso.SGD(), "mse")
    with pytest.raises(ValueError, match="needs a `training` argument"):
        model.fit(*data, verbose=0)
    model.table.assign([1], np.zeros(WIDTH))
    model.compile(tso.SGD(), "mse")
    with pytest.raises(ValueError, match="admits no keys"):
        model.fit(*data, verbose=0)
    assert keys_of(model.table) == {1}


def step_of(layer, optimizer, keys):
    with tf.GradientTape() as tape:
        loss = layer(ints(keys), training=True)
    optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)


@pytest.mark.parametrize("policy", [{}, {"evict": None, "max_idle_steps": 5}])
@pytest.mark.parametrize("stock", ["SGD", "Adam", "Ftrl"])
def test_a_stock_optimizer_is_refused_where_rows_change_hands(stock, policy):
    layer = layer_of(9, **policy)
    with pytest.raises(ValueError, match=r"evicts keys.*tso\.convert"):
        step_of(layer, getattr(keras.optimizers, stock)(), KEYS[:2])
    assert_identical([layer(ints(KEYS[:2]))], [keyed.first_rows()[:2]])


def test_a_stock_optimizer_is_refused_after_one_of_ours_and_can_be_converted():
    model = keras.Sequential([keras.Input((), dtype="int64"), layer_of(9)])
    data, ours = (np.arange(4), np.ones((4, WIDTH))), tso.SGD()
    step_of(model.layers[0], ours, [1])
    model.compile("adam", "mse")
    with pytest.raises(ValueError, match="evicts keys"):
        model.fit(*data, verbose=0)
    assert "tso.convert" in str(tso.audit(model, *data))
    tso.convert(model).fit(*data, verbose=0)
    assert keys_of(model.layers[0]) == {0, 1, 2, 3} and tso.audit(model, *data) == []


@pytest.mark.parametrize("stock", ["adam", "rmsprop"])
def test_a_model_that_a_stock_optimizer_cannot_train_loads_and_converts(stock, tmp_path):
    model = keras.Sequential([keras.Input((), dtype="int64"), layer_of(9)])
    model.compile(stock, "mse")
    data = np.arange(4), np.ones((4, WIDTH))
    with pytest.raises(ValueError, match="evicts keys"):
        model.fit(*data, verbose=0)
    model.save(tmp_path / "model.keras")
    for each in (model, keras.saving.load_model(tmp_path / "model.keras")):
        tso.convert(each).fit(*data, verbose=0)
        assert keys_of(each.layers[0]) == {0, 1, 2, 3}


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, key_dtype, mask_key, **kwargs):
        super().__init__(**kwargs)
        self.table = tso.layers.KeyedEmbedding(9, WIDTH, key_dtype=key_dtype, mask_key=mask_key)
        self.dense = keras.layers.Dense(1)

    def call(self, keys, training=False):
        return self.dense(self.table(keys))

    def get_config(self):
        return {"key_dtype": self.table.key_dtype, "mask_key": self.table.mask_key}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("key_dtype, keys", [("int64", [2**60, 0]), ("string", ["a", ""])])
def test_a_subclassed_model_is_loaded_whole(key_dtype, keys, tmp_path):
    model, data = Subclassed(key_dtype, keys[1]), (tf.constant(keys, key_dtype), np.ones((2, 1)))
    model.compile(tso.Adam(0.1), "mse")
    model.fit(*data, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for each in (model, loaded):
        each.train_on_batch(*data)
    assert_identical(keyed.state(loaded), keyed.state(model))
    with pytest.raises(TypeError, match="A float cannot hold every key"):
        loaded.predict(np.ones(2), verbose=0)


def test_a_stock_optimizer_trains_a_table_that_evicts_nothing_and_hands_its_state_over():
    def trained(optimizer):
        model = keras.Sequential([keras.Input((), dtype="int64"), layer_of(9, evict=None)])
        model.compile(optimizer, "mse")
        model.fit(np.arange(8), np.ones((8, WIDTH)), 2, shuffle=False, verbose=0)
        return model

    stock, ours = trained(keras.optimizers.Adam(0.1)), trained(tso.Adam(0.1))
    with pytest.raises(ValueError, match="stock optimizer"):
        stock.layers[0].remove([1])
    for model in (tso.convert(stock), ours):
        model.layers[0].remove([1])
        model.train_on_batch(np.array([2, 9]), np.ones((2, WIDTH)))
    assert_close(stock.layers[0].items(), ours.layers[0].items(), slack=5)
    assert stock.layers[0].stats() == ours.layers[0].stats()


def test_an_optimizer_cannot_come_back_to_rows_that_may_have_changed_hands():
    layer, first = layer_of(2), tso.Adagrad()
    traced = tf.function(lambda: step_of(layer, first, [1]))
    traced()
    step_of(layer, tso.Adagrad(), [2, 3])
    with pytest.raises(ValueError, match="one optimizer at a time"):
        traced()
    assert keys_of(layer) == {2, 3}


def test_xla_is_refused_in_training():
    layer = layer_of(9)
    layer.build()
    with pytest.raises(ValueError, match="XLA cannot train"):
        tf.function(lambda: layer(ints([1]), training=True), jit_compile=True)()
