"""Losses, logs and steps on replicas that get uneven, padded and empty parts of a batch."""

import contextlib
import functools
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tf_sparse_opt as tso
from support import harness
from support.clusters.fits import ONE_DEVICE, assert_same
from support.shared_losses import (
    BATCH,
    LENGTH,
    ROWS,
    dense,
    fitted,
    flat,
    normal,
    padded,
    table,
    with_padding,
)

IDS, TARGETS, WEIGHTS = padded()
L2 = keras.regularizers.L2


@functools.cache
def ours(count=2):
    return tso.distribute.MirroredStrategy([f"CPU:{i}" for i in range(count)])


@contextlib.contextmanager
def eagerly():
    """A few steps take less time than tracing them. Keras then weighs each batch by its size."""
    tf.config.run_functions_eagerly(True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*does not apply to tf.data")
            yield
    finally:
        tf.config.run_functions_eagerly(False)


def assert_as_on_one_device(case, replicas=2):
    with eagerly():
        expected = case(ONE_DEVICE)
    assert_same(case(ours(replicas)), expected)


def ids_input():
    return keras.Input((LENGTH,), dtype="int64")


@pytest.mark.slow
def test_reductions_penalties_and_batch_statistics():
    assert_as_on_one_device(with_padding, replicas=3)


@functools.cache
def with_each_reduction():
    reductions = ["mean", "mean_with_sample_weight", "sum"]
    with ours(3).scope():
        ids = ids_input()
        rows = tso.layers.Embedding(ROWS, 1, weights=np.arange(ROWS)[:, None], mask_zero=True)(ids)
        model = keras.Model(ids, [keras.layers.Identity(name=name)(rows) for name in reductions])
        losses = [keras.losses.MeanAbsoluteError(reduction=name) for name in reductions]
        model.compile(loss=losses, loss_weights=[1.0, 2.0, 0.5], run_eagerly=True)
    return model


POSITIONS = st.tuples(st.sampled_from([0, 0, 1, 5]), st.sampled_from([0.0, 0.5, 3.0]))


@given(st.lists(st.lists(POSITIONS, min_size=LENGTH, max_size=LENGTH), min_size=1, max_size=7))
def test_the_logs_of_any_batch_are_those_of_the_formulas(examples):
    ids, weights = np.moveaxis(np.array(examples), 2, 0)
    total, kept = np.sum(ids * weights), ids > 0
    terms = [total / (np.sum(kept) or 1), total / (np.sum(kept * weights) or 1), total]
    model = with_each_reduction()
    model.reset_metrics()
    batch = ids.astype("i8"), [0 * ids[..., None]] * 3, [weights] * 3
    logs = model.test_on_batch(*batch, return_dict=True)
    harness.assert_close(flat(logs), [np.dot(terms, [1, 2, 0.5]), *terms])


def test_masked_keys_with_loss_scaling_and_several_steps_in_a_call():
    def case(strategy):
        with strategy.scope():
            keyed = tso.layers.KeyedEmbedding(ROWS, 3, mask_key=0, seed=0)
            model = keras.Sequential(
                [ids_input(), keyed, keras.layers.BatchNormalization(), dense(1)]
            )
            model.compile(tso.LossScaleOptimizer(tso.SGD(0.1)), "mse", steps_per_execution=2)
        return fitted(model, IDS, TARGETS)

    assert_as_on_one_device(case)


def test_class_weights_and_a_metric_that_is_no_mean():
    def case(strategy):
        with strategy.scope():
            bag = tso.layers.EmbeddingBag(ROWS, 3, normal(0))
            layers = [bag, keras.layers.BatchNormalization(), dense(1, activation="sigmoid")]
            model = keras.Sequential([ids_input(), *layers])
            loss = keras.losses.BinaryCrossentropy(reduction="mean_with_sample_weight")
            model.compile(tso.SGD(0.1), loss, metrics=[keras.metrics.AUC(name="auc")])
        return fitted(model, IDS, np.arange(len(IDS)) % 2, class_weight={0: 1.0, 1: 4.0})

    assert_as_on_one_device(case)


def own_mean(targets, predictions):
    return tf.reduce_mean(tf.square(targets - predictions))


def of_positive_targets(targets, predictions):
    return tf.square(targets - predictions)[targets > 0]


@pytest.mark.parametrize(
    "loss",
    [own_mean, of_positive_targets, keras.losses.MeanSquaredError(reduction=None)],
    ids=["own mean", "filtered", "unreduced"],
)
def test_a_loss_of_any_shape(loss):
    def case(strategy):
        with strategy.scope():
            model = keras.Sequential([ids_input(), tso.layers.Embedding(ROWS, 1, normal(0))])
            model.compile(tso.SGD(0.1), loss)
        return fitted(model, IDS, TARGETS + 0.5)

    assert_as_on_one_device(case)


def test_metrics_that_reduce_their_values_themselves():
    def case(strategy):
        with strategy.scope():
            model = keras.Sequential([ids_input(), tso.layers.Embedding(ROWS, 1, normal(0))])
            metrics = [own_mean, keras.losses.MeanAbsoluteError(), keras.losses.Huber(1.0, "sum")]
            model.compile(tso.SGD(0.1), "mse", metrics=metrics)
        return fitted(model, IDS, TARGETS)

    assert_as_on_one_device(case)


def test_ragged_targets():
    """Keras can sum ragged losses, but takes a mean only once a function has made them dense."""

    def of_each_example(targets, predictions):
        return tf.reduce_sum(tf.square(targets - predictions), 1)

    def case(strategy):
        with strategy.scope():
            ids = keras.Input((None,), dtype="int64", ragged=True)
            tables = [tso.layers.Embedding(ROWS, 1, normal(i), name=f"t{i}") for i in range(2)]
            model = keras.Model(ids, [each(ids) for each in tables])
            summed = keras.losses.MeanSquaredError(reduction="sum")
            model.compile(tso.SGD(0.1), [of_each_example, summed])
        kept = (IDS > 0) | (np.arange(LENGTH) == 0)
        ids, targets = (tf.ragged.boolean_mask(x, kept) for x in (IDS, WEIGHTS))
        return fitted(model, ids, [targets] * 2)

    assert_as_on_one_device(case)


def test_a_sampled_softmax_takes_the_mean_over_all_unmasked_positions():
    def case(strategy):
        with strategy.scope():
            ids, labels, items = ids_input(), ids_input(), table()
            head = tso.layers.SampledSoftmax(items, 4, seed=0)
            model = keras.Model([ids, labels], head(items(ids), labels))
            model.compile(tso.SGD(0.5))
        return fitted(model, [IDS, IDS // 2])

    assert_as_on_one_device(case)


class WithOwnLoss(keras.Sequential):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return 2 * super().compute_loss(x, y, y_pred, sample_weight, training)


class WithOwnStep(keras.Sequential):
    """As in Keras's guide to customizing `fit`."""

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            y_pred = self(x, training=True)
            loss = self.compute_loss(y=y, y_pred=y_pred)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        for metric in self.metrics:
            metric.update_state(*([loss] if metric.name == "loss" else [y, y_pred]))
        tracker, compiled = self.metrics
        return {"loss": tracker.result(), **compiled.result()}


class WithTracedStep(WithOwnStep):
    @tf.function
    def train_step(self, data):
        return super().train_step(data)


@pytest.mark.parametrize("kind", [WithOwnLoss, WithOwnStep, WithTracedStep])
def test_own_methods_that_call_those_of_keras(kind):
    def case(strategy):
        with strategy.scope():
            model = kind([ids_input(), table(), dense(1, kernel_regularizer=L2(0.1))])
            model.compile(tso.SGD(0.1), "mse", metrics=["mae"])
        results = fitted(model, IDS, TARGETS)
        assert not {"compute_loss", "_compute_loss"} & vars(model).keys()
        return results

    assert_as_on_one_device(case)


def test_a_loss_in_an_inner_function_is_the_mean_of_the_replicas():
    class Compiling(keras.Sequential):
        @tf.function
        def gradients(self, x, y):
            with tf.GradientTape() as tape:
                loss = self.compute_loss(y=y, y_pred=self(x))
            return tape.gradient(loss, self.trainable_weights)

        def train_step(self, data):
            self.optimizer.apply(self.gradients(*data), self.trainable_weights)
            return {"examples": tf.size(data[0])}

    with ours().scope():
        model = Compiling([keras.Input((), dtype="int64"), tso.layers.Embedding(5, 1, "zeros")])
        model.compile(tso.SGD(1.0), "mse")
    model.fit(np.arange(4), np.ones(4), verbose=0)
    assert model.get_weights()[0][:, 0].tolist() == [0.5] * 4 + [0]


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_calls_on_one_batch_share_it(run_eagerly):
    def case(strategy):
        with strategy.scope():
            keyed = tso.layers.KeyedEmbedding(ROWS, 1, min_count=2, seed=0)
            model = keras.Sequential([keras.Input((), dtype="int64"), keyed])
            loss = keras.losses.MeanSquaredError(reduction="sum")
            model.compile(tso.SGD(0.1), loss, metrics=["mae"], run_eagerly=run_eagerly)
        results = []
        for keys in (np.array([7, 8, 9, 7, 3]), np.array([8])):
            results.append(model.train_on_batch(keys, keys / 4))
            results.append(model.test_on_batch(keys, keys / 2))
            results.append(model.predict_on_batch(keys))
            assert results[-1].shape == (len(keys), 1)
        assert sorted(keyed.items()[0]) == [7, 8]
        return {"results": results, "weights": keyed.items()}

    assert_as_on_one_device(case)


def test_any_other_function_gets_its_argument_whole():
    sizes = ours().run(tf.size, (tf.ones(BATCH),))
    assert list(map(int, ours().experimental_local_results(sizes))) == [BATCH] * 2


class Penalized(keras.Model):
    """A keyed layer, which makes a merge call, comes between two lookups and two added losses."""

    def __init__(self):
        super().__init__()
        self.table = keras.layers.Embedding(ROWS, 1, "ones", L2(0.5))
        self.keyed = tso.layers.KeyedEmbedding(ROWS, 1, "zeros")

    def call(self, ids, training=None):
        self.add_loss(tf.reduce_mean(self.table(ids)))
        rows = self.keyed(ids, training=training)
        self.add_loss(2 * tf.reduce_mean(self.table(ids + 4)))
        return rows


@pytest.mark.parametrize("own_loop", [False, True])
def test_penalties_and_added_losses_outlast_a_merge_call(mirrored, own_loop):
    """The strategy is TensorFlow's own."""
    ids = np.array([0, 1, 1, 2])
    with mirrored.scope():
        model = Penalized()
        model(ids)
        model.compile(keras.optimizers.SGD(0.1))
    tso.convert(model, idle_rows="skip")
    variables = [model.table.embeddings]

    def step(part):
        with tf.GradientTape() as tape:
            model(part, training=True)
            loss = tf.nn.scale_regularization_loss(tf.add_n(model.losses))
        model.optimizer.apply(tape.gradient(loss, variables), variables)

    if own_loop:
        batches = tf.data.Dataset.from_tensors(ids)
        tf.function(mirrored.run)(step, (*mirrored.experimental_distribute_dataset(batches),))
    else:
        model.compile(model.optimizer, lambda _, rows: 0 * rows)
        model.fit(ids, ids, shuffle=False, verbose=0)
    gradient = np.zeros(ROWS)
    gradient[[*ids, *ids + 4]] = 1
    np.add.at(gradient, ids, 1 / 4)
    np.add.at(gradient, ids + 4, 2 / 4)
    harness.assert_close([model.table.get_weights()[0][:, 0]], [1 - 0.1 * gradient])


class WeighedPenalty(keras.layers.Layer):
    """Adds a mean times a trained weight, as a model does that learns how much each task counts."""

    def build(self, shape):
        self.factor = self.add_weight((), "ones")

    def call(self, rows):
        self.add_loss(tf.reduce_mean(tf.square(rows)) * self.factor)
        return rows


def test_the_mean_of_an_empty_part_reaches_no_weight():
    def case(strategy):
        with strategy.scope():
            rows = tso.layers.Embedding(ROWS, 3, normal(0))
            model = keras.Sequential([ids_input(), rows, WeighedPenalty(), dense(1)])
            model.compile(tso.SGD(0.1), "mse")
        return fitted(model, IDS, TARGETS)

    assert_as_on_one_device(case)
