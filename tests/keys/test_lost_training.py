"""A lookup that is trained admits its keys, or the step raises and writes nothing."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import placed
from support.harness import as_array, assert_close, assert_identical
from support.keyed import ints, keys_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
REFUSED = "is being trained, but admits no keys"
KNOWN, MIXED = ints([[1, 1]]), ints([[1, 2]])
each_mode = pytest.mark.parametrize(
    "wrap", [lambda f: f, tf.function(autograph=False)], ids=["eager", "traced"]
)
each_optimizer = pytest.mark.parametrize(
    "kind", [tso.SGD, keras.optimizers.SGD], ids=["ours", "stock"]
)


def with_one_key(kind=tso.layers.KeyedEmbedding, **arguments):
    layer = kind(9, 1, "zeros", **{"evict": None} | arguments)
    layer.assign([1], [[4.0]])
    return layer


def gradients_of(layer, loss):
    with tf.GradientTape() as tape:
        value = tf.reduce_sum(loss())
    return tape.gradient(value, layer.trainable_weights)


def train(layer, optimizer, loss):
    optimizer.apply(gradients_of(layer, loss), layer.trainable_weights)


class Block(keras.layers.Layer):
    def __init__(self, table):
        super().__init__()
        self.table = table

    def call(self, keys, training=False):
        return self.table(keys, training=training)


class Forgetful(keras.Model):
    def __init__(self, table):
        super().__init__()
        self.dense, self.block = keras.layers.Dense(1), Block(table)

    def call(self, keys):
        return self.dense(self.block(keys))


@each_optimizer
@pytest.mark.parametrize("count, run_eagerly", [(1, False), (1, True), (2, False)])
def test_fit_is_refused_behind_a_blocks_default(kind, count, run_eagerly):
    with placed.strategy_of(count).scope():
        model = Forgetful(with_one_key(tso.layers.KeyedEmbeddingBag))
        model.compile(kind(momentum=0.5), "mse", run_eagerly=run_eagerly)
        model(MIXED)
        model.optimizer.build(model.trainable_weights)
    variables = model.weights + model.optimizer.variables
    before = list(map(as_array, variables))
    with pytest.raises(ValueError, match=REFUSED):
        model.fit(np.arange(4).reshape(2, 2), np.ones(2), verbose=0)
    assert_identical(list(map(as_array, variables)), before)


@each_mode
@each_optimizer
@pytest.mark.parametrize("modes", [(None, True), (True, False)])
def test_one_of_two_calls_is_enough(modes, kind, wrap):
    layer, optimizer = with_one_key(), kind(1.0)

    def step(first, second):
        train(
            layer, optimizer, lambda: layer(KNOWN, training=first) + layer(KNOWN, training=second)
        )

    for _ in range(2):
        with pytest.raises(ValueError, match=REFUSED):
            wrap(step)(*modes)
    assert layer.items()[1].tolist() == [[4]]
    wrap(step)(True, True)
    assert layer.items()[1].tolist() == [[0]]


@each_mode
@pytest.mark.parametrize("inner", ["function", "compiled", "branch", "ragged"])
def test_the_gradient_is_followed_into_a_function_that_was_traced_before(inner, wrap):
    layer, optimizer = with_one_key(), tso.SGD(1.0)
    look_up = {
        "function": tf.function(layer),
        "compiled": tf.function(layer, jit_compile=True),
        "branch": tf.function(lambda x: tf.cond(x[0, 0] > 0, lambda: layer(x), lambda: -layer(x))),
        "ragged": tf.function(lambda x: layer(tf.RaggedTensor.from_tensor(x)).flat_values),
    }[inner]
    look_up(MIXED)
    for _ in range(2):
        with pytest.raises(ValueError, match=REFUSED):
            wrap(lambda: train(layer, optimizer, lambda: look_up(MIXED)))()
        wrap(lambda: train(layer, optimizer, lambda: layer(KNOWN, training=True)))()
    assert layer.items()[1].tolist() == [[0]]


@each_mode
@each_optimizer
def test_gradients_and_updates_in_functions_of_their_own(kind, wrap):
    layer, optimizer = with_one_key(), kind(1.0)
    optimizer.build(layer.trainable_weights)
    gradients = tf.function(lambda mode: gradients_of(layer, lambda: layer(KNOWN, training=mode)))
    apply = wrap(lambda given: optimizer.apply(given, layer.trainable_weights))
    for _ in range(2):
        apply(gradients(True))
        with pytest.raises(ValueError, match=REFUSED):
            apply(gradients(False))
    assert layer.items()[1].tolist() == [[0]]


@each_mode
@each_optimizer
def test_a_saliency_and_a_teacher_do_not_stand_in_the_way(kind, wrap):
    layer, optimizer = with_one_key(), kind(0.25)
    teacher = tf.function(layer)
    saliency = wrap(lambda: tf.convert_to_tensor(gradients_of(layer, lambda: layer(MIXED) ** 2)[0]))

    def loss():
        with tf.GradientTape() as tape:
            square = (rows := layer(KNOWN)) ** 2
        pull = tf.stop_gradient(tape.gradient(square, rows) - teacher(KNOWN))
        return layer(KNOWN, training=True) * pull

    step = wrap(lambda: train(layer, optimizer, loss))
    for value in (4, 2, 1):
        assert saliency().numpy().sum() == 2 * value
        step()
    assert layer.items()[1].tolist() == [[0.5]] and keys_of(layer) == {1}


@each_optimizer
def test_a_traced_step_may_take_gradients_of_the_table_that_it_does_not_apply(kind):
    layer, optimizer = with_one_key(), kind(1.0)

    @tf.function(autograph=False)
    def step(summed):
        (other,) = gradients_of(layer, lambda: layer(MIXED))
        (own,) = gradients_of(layer, lambda: layer(KNOWN, training=True))
        optimizer.apply([tf.add(own, other) if summed else own], layer.trainable_weights)
        return other

    with pytest.raises(ValueError, match=REFUSED):
        step(True)
    step(False), step(False)
    assert layer.items()[1].tolist() == [[0]]


def test_other_derivatives_pass_through_an_inference():
    layer, weights = with_one_key(tso.layers.KeyedEmbeddingBag, combiner="sum"), tf.ones([1, 2])
    for look_up in (layer, tf.function(layer)):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            sums = look_up(MIXED, weights)
        assert_close([tape.jacobian(sums, weights).numpy().ravel()], [[4, 0]])
    with tf.autodiff.ForwardAccumulator(weights, tf.ones([1, 2])) as accumulator:
        sums = layer(MIXED, weights)
    assert accumulator.jvp(sums).numpy().tolist() == [[4]]


@pytest.mark.parametrize("count", [1, 2])
def test_without_admission_the_known_keys_train_and_do_not_expire(count, tmp_path):
    with placed.strategy_of(count).scope():
        layer = with_one_key(admit=False, max_idle_steps=1)
        model = keras.Sequential([keras.Input((), dtype="int64"), layer])
        model.compile(tso.SGD(0.5), "mse")
    model.fit(np.array([1, 2] * 3), np.array([0, 8] * 3), 2, shuffle=False, verbose=0)
    assert keys_of(layer) == {1}
    assert_close([layer(ints([1, 2, 3])).numpy()], [[[0.5], [7], [7]]])
    model.save(tmp_path / "model.keras")
    assert keras.saving.load_model(tmp_path / "model.keras").layers[0].admit is False
    layer.admit = True
    layer(ints([2]), training=True)
    assert keys_of(layer) == {1, 2}


def test_a_frozen_table_needs_no_training_argument():
    model = Forgetful(with_one_key(tso.layers.KeyedEmbeddingBag))
    model.block.trainable = False
    model.compile(tso.SGD(), "mse")
    model.fit(KNOWN, np.ones(1), verbose=0)
    assert model.dense.bias.numpy().any() and model.block.table.items()[1].tolist() == [[4]]


@each_optimizer
def test_a_function_that_was_refused_in_its_first_call_trains_in_the_next(kind):
    layer, optimizer = with_one_key(), kind(1.0, momentum=0.5)
    step = tf.function(lambda mode: train(layer, optimizer, lambda: layer(KNOWN, training=mode)))
    with pytest.raises(ValueError, match=REFUSED):
        step(False)
    step(True)
    assert layer.items()[1].tolist() == [[2]]


def test_a_saliency_does_not_stop_fit_from_building_a_stock_optimizer_for_replicas():
    with placed.strategy_of(2).scope():
        layer = with_one_key()
        model = keras.Sequential([keras.Input((), dtype="int64"), layer])
        model.compile("adam", "mse")
    gradients_of(layer, lambda: layer(KNOWN))
    model.fit(np.array([1, 2]), np.ones(2), verbose=0)
    assert keys_of(layer) == {1, 2}
