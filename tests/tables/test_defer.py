"""`idle_rows="defer"`: the results of `"update"` at the cost of `"skip"`."""

import copy as copying
import functools
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness, reference
from support.deferred import CASES
from support.harness import KERAS_3, Run, assert_close, random_sparse
from support.replicas import assert_replicas_identical
from tf_sparse_opt.rules.adam_idle import HORIZON, TOLERANCE, AdamIdle


def flushes(recwarn):
    return [str(w.message) for w in recwarn if "defer" in str(w.message)]


@pytest.mark.parametrize("name, arguments", CASES)
@pytest.mark.parametrize("path", [harness.FUSED_EAGER, harness.PORTABLE_EAGER], ids=str)
def test_reads_and_results_are_those_of_the_dense_optimizer(path, name, arguments, recwarn):
    rng = np.random.default_rng(0)
    weights = [rng.normal(size=(30, 2, 5))]
    run = Run(KERAS_3, path, name, weights, dtype="float64", idle_rows="defer", **arguments)
    expected = reference.Reference(name, weights, harness.RATE, idle_rows="update", **arguments)
    (table,) = run.variables
    for step in range(12):
        before = harness.stored(table)
        np.testing.assert_allclose(tso.gather(table, range(30)), expected.weights[0], atol=1e-7)
        np.testing.assert_array_equal(harness.stored(table), before)
        run.optimizer.learning_rate = expected.rate = harness.RATE / 2 ** (step % 3)
        expected.step([gradient := random_sparse(rng, (30, 2, 5), step % 4 * 2)])
        run.step(gradient)
    np.testing.assert_array_equal(
        harness.stored(table)[-1], weights[0][-1]
    )  # It really was put off.
    np.testing.assert_allclose(run.weights[0], expected.weights[0], atol=1e-7)
    assert not flushes(recwarn)


def make(mode, name="AdamW", rate=0.02, rows=50, wrap=lambda o: o, compiled=(), **arguments):
    model = harness.table_model(KERAS_3, rows, layer=arguments.pop("layer", None))
    optimizer = getattr(tso, name)(rate, idle_rows=mode, **{"weight_decay": 0.5} | arguments)
    model.compile(wrap(optimizer), "mse", **dict(compiled))
    return model


def train(model, **arguments):
    arguments = {"batch_size": 4, "shuffle": False, "verbose": 0} | arguments
    return model.fit(*harness.table_data(), **arguments)


def long_run(mode, name, arguments):
    """2,000 steps on Zipf ids. Row 1500 is idle for longer than the ring, and 1600 on forever."""
    rng = np.random.default_rng(0)
    odds = np.arange(1, 1501) ** -1.05
    ids = rng.choice(1500, (2000 * 4, 2), p=odds / odds.sum()).astype(np.int32)
    ids[[40, 4 * (HORIZON + 500)], 0] = 1500
    peak = 0.01 if "Adagrad" in name or name == "SGD" else 0.002
    first = peak / 100 if name == "Ftrl" else 0.0  # It divides by the rate.
    rate = keras.optimizers.schedules.CosineDecay(first, 1800, warmup_target=peak, warmup_steps=200)
    model = make(mode, name, rate, 2100, compiled={"steps_per_execution": 500}, **arguments)
    targets = np.sin(ids.sum(axis=1, keepdims=True)).astype(np.float32)
    model.fit(ids, targets, batch_size=4, shuffle=False, verbose=0)
    assert int(model.optimizer.iterations) == 2000
    return model.get_weights()


def gap(actual, expected):
    return max(np.max(abs(a - e)) / np.max(abs(e)) for a, e in zip(actual, expected, strict=True))


@pytest.mark.parametrize(
    "name, arguments",
    [
        ("SGD", {"momentum": 0.9, "nesterov": True, "l2": 0.01}),
        ("NovoGrad", {"grad_averaging": True}),
        ("Adagrad", {}),
        ("RowwiseAdagrad", {}),
        ("RMSprop", {"momentum": 0.5, "centered": True}),
        ("Adam", {"weight_decay": None}),
        ("AdamW", {}),
        ("Adamax", {}),
        ("Ftrl", {"l1_regularization_strength": 0.01}),
        ("AdamW", {"fused": False}),
    ],
)
def test_2000_steps_of_fit(name, arguments, recwarn):
    arguments = {"weight_decay": 0.05} | arguments
    expected = long_run("update", name, arguments)
    assert gap(long_run("defer", name, arguments), expected) < 1e-4
    assert not flushes(recwarn)
    if "Adam" in name:
        assert gap(long_run("skip", name, arguments), expected) > 1e-2


def in_multi(optimizer):
    return keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(optimizer))


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        {"compiled": {"jit_compile": True}, "gradient_accumulation_steps": 2},
        {"compiled": {"run_eagerly": True}},
        {"gradient_accumulation_steps": 3, "clipnorm": 0.1, "name": "NovoGrad"},
        {"wrap": in_multi},
    ],
    ids=["xla", "eager", "accumulation", "multi"],
)
def test_fit_equals_update_and_is_flat(arguments, recwarn):
    models = [make(mode, rows=7001, **arguments) for mode in ("defer", "update")]
    for model in models:
        train(model)
    assert_close(*(model.get_weights() for model in models))
    assert (
        harness.table_sized(harness.train_step_graph(models[0], models[0].jit_compile), 7001) == []
    )
    assert not flushes(recwarn)


@pytest.mark.parametrize("fused", [None, False])
def test_skipped_steps_on_two_replicas(mirrored, fused, recwarn):
    x, y = harness.table_data()
    y[[9, 30]] = np.inf
    models = []
    for mode, strategy in (("defer", mirrored), ("update", tf.distribute.get_strategy())):
        with strategy.scope():
            models.append(make(mode, wrap=tso.LossScaleOptimizer, fused=fused))
        models[-1].fit(x, y, batch_size=4, shuffle=False, verbose=0)
        assert int(models[-1].optimizer.skipped_steps.numpy()) == 2
    assert_close(*(model.get_weights() for model in models))
    assert_replicas_identical(mirrored, models[0].weights + models[0].optimizer.variables)
    assert not flushes(recwarn)


def midway(mode):
    """A model whose `fit` has not ended, so that nothing has flushed it."""
    model = make(mode)
    for start in range(0, 24, 4):
        model.train_on_batch(*(part[start : start + 4] for part in harness.table_data()))
    return model


@functools.cache
def updated_midway():
    """The yardstick of the tests that only read it."""
    return midway("update")


def test_training_and_predicting_leave_idle_rows_unwritten():
    model = midway("defer")
    model.predict(np.array([[49, 48]]), verbose=0)
    initial = harness.table_model(KERAS_3).get_weights()[0]
    table = model.weights[0]
    np.testing.assert_array_equal(harness.stored(table)[40:], initial[40:])
    model.optimizer.flush()
    np.testing.assert_allclose(harness.stored(table)[40:], initial[40:] * 0.99**6, rtol=1e-6)


def through_keras_file(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def through_weights_file(model, folder):
    model.save_weights(folder / "model.weights.h5")
    copy = midway("defer")  # Whose own backlog must not be applied to what is loaded.
    copy.load_weights(folder / "model.weights.h5")
    return copy


def through_checkpoint(model, folder):
    path, copy = tf.train.Checkpoint(model=model).save(folder / "checkpoint"), midway("defer")
    tf.train.Checkpoint(model=copy).restore(path).assert_consumed()
    return copy


@pytest.mark.parametrize("through", [through_keras_file, through_weights_file, through_checkpoint])
@pytest.mark.parametrize("flushed", [True, False])
def test_saving_midway_and_resuming(through, flushed, tmp_path):
    model, expected = midway("defer"), midway("update")
    if flushed:
        model.optimizer.flush()
    copy = through(model, tmp_path)
    assert_close(copy.get_weights(), expected.get_weights())
    for each in (model, copy, expected):
        train(each)
    (harness.assert_identical if flushed else assert_close)(copy.get_weights(), model.get_weights())
    assert_close(copy.get_weights(), expected.get_weights())


@pytest.mark.parametrize("export", ["export", "saved_model"])
def test_export_midway(export, tmp_path):
    ids, model = tf.constant([[49, 3], [20, 21]]), midway("defer")
    if export == "export":
        model.export(tmp_path, verbose=False)
        serve = (loaded := tf.saved_model.load(tmp_path)).serve
        assert len(tf.train.list_variables(str(tmp_path / "variables/variables"))) <= 7
    else:
        module = tf.Module()
        module.model, module.serve = model, tf.function(lambda x: model(x))
        module.serve(ids)
        tf.saved_model.save(module, tmp_path)
        serve = (loaded := tf.saved_model.load(tmp_path)).serve
    assert loaded is not None
    assert_close([serve(ids)], [updated_midway()(ids)])


def test_functions_traced_before_the_first_step_see_no_stale_rows():
    results = []
    for mode in ("defer", "update"):
        model = make(mode)
        serve = tf.function(lambda ids, model=model: model(ids))
        x, y = harness.table_data(seed=1, among=50)
        results.append([serve(x), model.evaluate(x, y, verbose=0)])
        for _ in range(2):
            for _ in range(3):
                model.train_on_batch(*harness.table_data(4))
            results[-1] += [serve(x)]
        results[-1] += train(model, epochs=2, validation_data=(x, y)).history["val_loss"]
    assert_close(*results)


@pytest.mark.parametrize("kind", [tso.SGD, keras.optimizers.SGD])
@pytest.mark.filterwarnings("error:.*defer")
def test_another_optimizer_takes_over(kind):
    models = [midway(mode) for mode in ("defer", "update")]
    for model in models:
        model.compile(kind(0.1), "mse")
        train(model)
    assert_close(*(model.get_weights() for model in models))


def test_a_whole_read_traced_before_the_first_step_sees_no_stale_rows():
    model = make("defer")
    read = tf.function(lambda: model.layers[0].embeddings * 1)
    read()
    for start in range(0, 24, 4):
        model.train_on_batch(*(part[start : start + 4] for part in harness.table_data()))
    assert_close([read()], updated_midway().get_weights()[:1])


@pytest.mark.parametrize("clone", [copying.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_of_variables_are_not_stale(clone):
    table = clone(midway("defer").weights[0])
    assert type(table) is keras.Variable
    assert_close([table.numpy()], updated_midway().get_weights()[:1])


class Tied(tso.layers.Embedding):
    def call(self, ids):
        return super().call(ids) + 0.1 * keras.ops.mean(self.embeddings)


class Peeking(tso.layers.Embedding):
    def call(self, ids):
        return super().call(ids) + 0.1 * tf.stop_gradient(tf.reduce_mean(self.embeddings))


@pytest.mark.parametrize(
    "layer",
    [
        keras.layers.Embedding,
        Tied,
        Peeking,
        lambda *a, **k: tso.layers.Embedding(*a, embeddings_constraint="non_neg", **k),
    ],
    ids=["stock", "tied", "peeking", "constraint"],
)
def test_a_table_that_cannot_be_deferred_is_right_with_one_warning(layer, recwarn):
    models = [
        make(m, layer=layer, compiled={"steps_per_execution": 4}) for m in ("defer", "update")
    ]
    for model in models:
        train(model)
    assert_close(*(model.get_weights() for model in models))
    assert len(flushes(recwarn)) == 1


def test_a_plain_tensorflow_variable_is_updated_in_full():
    w, optimizer = tf.Variable([1.0, 1.0]), tso.SGD(0.5, weight_decay=1.0, idle_rows="defer")
    with pytest.warns(UserWarning, match="use a `keras.Variable`"):
        optimizer.apply([tf.IndexedSlices(tf.ones(1), tf.constant([0]))], [w])
    assert w.numpy().tolist() == [0, 0.5]


@pytest.mark.parametrize(
    "refused",
    [
        lambda **k: tso.Adam(l2=0.1, **k),
        lambda **k: tso.NovoGrad(l2=0.1, **k),
        lambda **k: tso.Adam(beta_2=0.9, **k),
        lambda **k: tso.Adam(beta_2=lambda: 0.999, **k),
        lambda **k: tso.SGD(use_ema=True, **k),
        lambda **k: tso.Ftrl(l2_shrinkage_regularization_strength=0.1, **k),
        lambda **k: tso.Ftrl(learning_rate_power=-0.25, **k),
        lambda **k: tso.Ftrl(initial_accumulator_value=0, **k),
        tso.Lion,
        tso.Nadam,
        tso.legacy.SGD,
    ],
)
def test_what_has_no_closed_form_is_refused(refused):
    with pytest.raises(ValueError, match='`idle_rows="update"`'):
        refused(idle_rows="defer")


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.9, 0.99), (0.99, 0.999), (0.5, 0.9)])
def test_adams_closed_form_where_it_is_hardest(betas):
    """Against the plain recurrence, with sqrt(v) all around epsilon."""
    gradient = harness.sparse([np.logspace(-9, -3, 13)], [1])
    arguments = {"beta_1": betas[0], "beta_2": betas[1]}
    runs = [
        Run(
            KERAS_3,
            harness.FUSED,
            "Adam",
            [np.zeros((2, 13))],
            1.0,
            "float64",
            idle_rows=mode,
            **arguments,
        )
        for mode in ("defer", "update")
    ]
    for run in runs:
        tso.gather(run.variables[0], [0])
        run.step(gradient)
        other = run.tensors([harness.sparse(np.zeros((1, 13)), [0])])
        for _ in range(300):
            run.function(other)
    np.testing.assert_allclose(runs[0].weights, runs[1].weights, rtol=TOLERANCE)
    assert AdamIdle(False).worst_error(*betas) <= TOLERANCE


def test_a_loss_scaler_flushes_the_optimizers_within_a_multi_optimizer():
    layer = tso.layers.Embedding(3, 1, "ones")
    optimizer = tso.LossScaleOptimizer(in_multi(tso.SGD(0.5, weight_decay=1.0, idle_rows="defer")))
    with tf.GradientTape() as tape:
        loss = optimizer.scale_loss(tf.reduce_sum(layer(tf.constant([0]))))
    optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)
    assert harness.stored(layer.embeddings.value).ravel().tolist() == [0, 1, 1]
    optimizer.flush()
    assert harness.stored(layer.embeddings.value).ravel().tolist() == [0, 0.5, 0.5]
