import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tf_sparse_opt as tso
from support import harness, placed
from support.harness import assert_close, assert_identical
from support.options import OPTIONS
from support.placed import ROWS, WIDTH, fit, model_on, steps
from tf_sparse_opt.storage import rows

MAKERS = {
    "options": lambda: tso.NovoGrad(0.1, gradient_accumulation_steps=2, **OPTIONS["ema_overwrite"]),
    "defer": lambda: tso.LossScaleOptimizer(
        tso.SplitOptimizer(
            tso.RowwiseAdam(0.1, idle_rows="defer", weight_decay=0.1), keras.optimizers.Adam()
        ),
        8,
    ),
}


def built(*args, **kwargs):
    model = model_on(*args, **kwargs)
    with model.distribute_strategy.scope():
        model.optimizer.build(model.trainable_variables)
    return model


def first(arrays, count):
    return [array[:count] if array.ndim else array for array in arrays]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("size", [9, 20])
@pytest.mark.parametrize("count, placement", [(1, "replicated"), (2, "replicated"), (3, "sharded")])
def test_a_resized_run_equals_an_unbroken_one_on_its_old_rows(
    count, placement, size, kind, monkeypatch
):
    monkeypatch.setattr(rows, "CHUNK_ELEMENTS", 10)
    unbroken, model = (steps(built(count, placement, MAKERS[kind]), 0, 9) for _ in range(2))
    tso.resize(model, {model.layers[0]: size})
    assert model.layers[0].embeddings.shape == (size, WIDTH)
    for each in (unbroken, model):
        placed.train(each, 1, 9)
    for part in (lambda m: m.get_weights(), lambda m: placed.state(m.optimizer)):
        assert_close(first(part(model), 9), first(part(unbroken), 9))


@pytest.mark.parametrize("placement", ["replicated", "host"])
def test_new_rows_start_as_in_a_fresh_table_and_fit_goes_on(placement, tmp_path):
    def make():
        return tso.Adagrad(0.1, use_ema=True, ema_momentum=0.5)

    grown, large = (fit(model_on(1, placement, make, rows=n)) for n in (ROWS, 20))
    grown.predict(np.array([[0, 1]]), verbose=0)
    tso.resize(grown, {grown.layers[0].name: 20})
    for model in (grown, large):
        fit(model, 1, among=20)
    assert_close(grown.get_weights(), large.get_weights())
    ids = np.array([[19, 0]])
    assert_close([grown.predict(ids, verbose=0)], [large(ids).numpy()])
    grown.save(tmp_path / "grown.keras")
    loaded = keras.saving.load_model(tmp_path / "grown.keras")
    assert_identical(fit(loaded, 2, 20).get_weights(), fit(grown, 2, 20).get_weights())


@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(1, 9), st.lists(st.integers(0, 8), max_size=4)), max_size=5))
def test_drawn_sizes_against_the_reference(plan):
    """A row that is cut off and comes back is a new one, and no gradient waits for it."""
    layer = tso.layers.Embedding(5, 2, "ones")
    model = keras.Sequential([keras.Input((), dtype="int64"), layer])
    options = {"weight_decay": 0.5, "gradient_accumulation_steps": 2}
    optimizer = tso.Adagrad(0.5, idle_rows="skip", **options)
    expected = harness.reference.Reference("Adagrad", [np.ones((5, 2))], 0.5, **options)

    def resized(array, size, fill):
        return np.concatenate([array, np.full((9, 2), fill)])[:size]

    for size, ids in plan:
        tso.resize(model, {layer: size}, optimizer)
        expected.weights = [resized(expected.weights[0], size, 1.0)]
        expected.state = [{key: resized(h, size, 0.1) for key, h in expected.state[0].items()}]
        for key, (total, touched) in expected.waiting.items():
            expected.waiting[key] = resized(total, size, 0.0), resized(touched, size, False)
        gradient = harness.sparse(np.ones((len(ids), 2)), np.array(ids, int) % size)
        optimizer.apply([harness.to_tensorflow(gradient, "float32")], model.weights)
        expected.step([gradient])
        assert_close(model.get_weights(), expected.weights)


def test_state_that_is_loaded_and_still_waits(tmp_path):
    unbroken, model = fit(model_on(1, "replicated", tso.Adam)), model_on(1, "replicated", tso.Adam)
    unbroken.save_weights(tmp_path / "run.weights.h5")
    model.load_weights(tmp_path / "run.weights.h5")
    tso.resize(model, {model.layers[0]: 20})
    assert_close(first(fit(model).get_weights(), ROWS), fit(unbroken).get_weights())


def test_softmax_layers_follow():
    ids, labels = keras.Input((), dtype="int64"), keras.Input((), dtype="int64")
    table, own = tso.layers.Embedding(5, 2), tso.layers.PartialFC(5, 1.0)
    tied = tso.layers.SampledSoftmax(table, 3)
    model = keras.Model([ids, labels], [head(table(ids), labels) for head in (own, tied)])
    tso.resize(model, {table: 8, own: 8})
    features = table.get_weights()[0][[7]].astype(float)
    for losses, classes in zip(
        model([np.array([7])] * 2), (own.centers, table.embeddings), strict=True
    ):
        logits = features @ classes.numpy().T
        assert_close([losses.numpy()], [np.log(np.exp(logits).sum()) - logits[:, 7]])


def test_a_model_that_builds_its_table_resumes_when_made_at_the_new_size(tmp_path):
    class Own(keras.Model):
        def __init__(self, size):
            super().__init__()
            self.items = tso.layers.Embedding(size, 1)
            self(np.arange(2))
            self.compile(tso.Adam(0.1), "mse")

        def call(self, ids):
            return self.items(ids)

        def get_config(self):
            return {"size": 5}

    model, resumed = Own(5), Own(8)
    model.train_on_batch(np.array([1, 1, 3]), np.ones(3))
    tso.resize(model, {model.items: 8})
    model.save(tmp_path / "model.keras")
    resumed.load_weights(tmp_path / "model.keras")
    for each in (model, resumed):
        each.train_on_batch(np.array([1, 7, 7]), np.ones(3))
    assert_identical(resumed.get_weights(), model.get_weights())


def test_a_converted_model_keeps_its_l2(tmp_path):
    models = []
    for size in (ROWS, 20):
        model = harness.table_model(
            harness.KERAS_3, ROWS, layer=keras.layers.Embedding, embeddings_regularizer="l2"
        )
        model.compile(keras.optimizers.SGD(0.1), "mse")
        tso.resize(fit(tso.convert(model)), {model.layers[0]: size})
        model.save(tmp_path / "model.keras")
        models.append(fit(keras.saving.load_model(tmp_path / "model.keras")))
    assert_close(*(first(model.get_weights(), ROWS) for model in models))


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("idle_rows", ["skip", "defer"])
def test_an_earlier_trace_raises(jit_compile, idle_rows):
    model = built(1, "replicated", lambda: tso.Adam(idle_rows=idle_rows))
    batch = tuple(map(tf.constant, harness.table_data(4, ROWS)))
    calls = [
        tf.function(f, jit_compile=jit_compile)
        for f in (lambda: model(batch[0]), lambda: model.train_step(batch))
    ]
    for call in calls:
        call()
    tso.resize(model, {model.layers[0]: 20})
    before = model.get_weights()
    for call in calls:
        with pytest.raises((tf.errors.InvalidArgumentError, ValueError)):
            call()
    assert_identical(model.get_weights(), before)


@pytest.mark.parametrize("kind", MAKERS)
def test_an_optimizer_of_another_model_follows(kind):
    unbroken, model = (steps(built(1, "replicated", MAKERS[kind]), 0, 9) for _ in range(2))
    tower = keras.Sequential([keras.Input((2,), dtype="int32"), model.layers[0]])
    tso.resize(tower, {model.layers[0]: 20})
    assert_close(first(steps(model, 1, 9).get_weights(), ROWS), steps(unbroken, 1, 9).get_weights())


def test_from_a_callback():
    unbroken, model = (model_on(1, "replicated", tso.Adam) for _ in range(2))
    grow = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, _: tso.resize(model, {model.layers[0]: 20 + epoch})
    )
    data = harness.table_data(6, ROWS)
    for each, callbacks in ((unbroken, []), (model, [grow])):
        each.fit(*data, epochs=2, validation_data=data, callbacks=callbacks, verbose=0)
    assert model.layers[0].input_dim == 21
    assert_close(first(model.get_weights(), ROWS), unbroken.get_weights())


def test_a_table_from_a_matrix_shrinks_and_grows_with_another_initializer():
    layer = tso.layers.Embedding(3, 1, keras.initializers.Constant(np.c_[[5.0, 6.0, 7.0]]))
    model = keras.Sequential([keras.Input((), dtype="int64"), layer])
    tso.resize(model, {layer: 2})
    layer.embeddings_initializer = "ones"
    tso.resize(model, {layer: 4})
    assert layer.get_weights()[0].ravel().tolist() == [5, 6, 1, 1]


def test_on_any_error_the_model_is_as_it_was():
    def make():
        fixed = keras.initializers.Constant(np.ones((9, 2)))
        ids, ours = keras.Input((2,), dtype="int32"), tso.layers.Embedding
        tables = [ours(9, 2, "ones", name="good"), ours(9, 2, fixed, name="fixed")]
        tables += [keras.layers.Embedding(9, 2, "ones", name="stock")]
        model = keras.Model(ids, keras.ops.sum(sum(table(ids) for table in tables), axis=1))
        model.compile(tso.Adam(0.1), "mse")
        return fit(model, among=9)

    model = make()
    for error, message, other in [
        (ValueError, "initializer of layer 'fixed' cannot make 20 rows", {"fixed": 20}),
        (TypeError, r"tso.convert\(model\)", {"stock": 20}),
        (ValueError, r"No layers .* \['good', 'fixed'\]", {"typo": 20}),
        (ValueError, "given twice", {model.get_layer("good"): 21}),
        (ValueError, "must be an integer from 1", {"fixed": 0}),
        (ValueError, "must be an integer from 1", {"fixed": 2.5}),
    ]:
        with pytest.raises(error, match=message):
            tso.resize(model, {"good": 20, **other})
    stock = keras.optimizers.Adam()
    stock.build(model.trainable_variables)
    with pytest.raises(ValueError, match="trained by a stock Adam"):
        tso.resize(model, {"good": 20}, stock)
    assert_identical(fit(model, among=9).get_weights(), fit(make(), among=9).get_weights())


def test_a_shrunk_table_with_constant_values_loads(tmp_path):
    initializer = keras.initializers.Constant(np.arange(20.0).reshape(10, 2))
    table = tso.layers.Embedding(10, 2, embeddings_initializer=initializer)
    model = keras.Sequential([keras.Input((), dtype="int64"), table])
    tso.resize(model, {table: 4})
    model.save(tmp_path / "model.keras")
    (loaded,) = keras.saving.load_model(tmp_path / "model.keras").get_weights()
    np.testing.assert_array_equal(loaded, np.arange(8).reshape(4, 2))


@pytest.mark.parametrize("rows", [30, 70])
def test_weights_from_before_can_be_restored(rows):
    model = harness.table_model(harness.KERAS_3)
    before = model.get_weights()
    tso.resize(model, {model.layers[0]: rows})
    model.set_weights([w + 1 for w in model.get_weights()])
    expected = np.concatenate([before[0][:rows], model.get_weights()[0][50:]])
    model.set_weights(before)
    harness.assert_identical(model.get_weights(), [expected, *before[1:]])
