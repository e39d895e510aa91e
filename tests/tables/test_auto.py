"""`idle_rows="auto"`: for each table, the cheapest way to the dense optimizer's results."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness, reference
from support.harness import KERAS_3, assert_close, assert_identical
from support.namesakes import LARGE, fit, has_pending_steps, steps, summing


def make(optimizer, rows=LARGE, compiled=(), **arguments):
    model = harness.table_model(KERAS_3, rows, **arguments)
    model.compile(optimizer, "mse", **dict(compiled))
    return model


def told(recwarn):
    return [str(w.message) for w in recwarn if "idle_rows" in str(w.message)]


def test_each_table_gets_its_own_mode(recwarn):
    def run(mode):
        keras.utils.set_random_seed(0)
        ids = keras.Input((2,), dtype="int32")
        tables = [tso.layers.Embedding(rows, 4) for rows in (LARGE, LARGE - 1, LARGE)]
        model = keras.Model(ids, keras.ops.sum(sum(table(ids) for table in tables), axis=(1, 2)))
        model.compile(tso.Adagrad(0.1, weight_decay=0.5, idle_rows=mode), "mse")
        model.optimizer.exclude_from_weight_decay([tables[2].embeddings])
        start = [harness.stored(table.embeddings) for table in tables]
        steps(model)
        stored = (harness.stored(table.embeddings) for table in tables)
        written = [(a != b).any(axis=1).sum() for a, b in zip(start, stored, strict=True)]
        return [table.get_weights()[0] for table in tables], written

    (weights, (deferred, small, still)), (expected, _) = run("auto"), run("update")
    assert_close(weights, expected)
    assert still == deferred <= 40 and small == LARGE - 1
    assert not told(recwarn)


def test_predict_then_compile_then_fit_is_flat(recwarn):
    model, ids = harness.table_model(KERAS_3, LARGE), harness.table_data(among=LARGE)[0]
    serve = tf.function(model)
    model.predict(ids, verbose=0), serve(ids)
    model.compile(tso.AdamW(0.1, weight_decay=0.5), "mse")
    expected = steps(make(tso.AdamW(0.1, weight_decay=0.5, idle_rows="update")))(ids)
    assert has_pending_steps(steps(model))
    assert_close([model.predict(ids, verbose=0), serve(ids)], [expected] * 2)
    assert tso.audit(model, *harness.table_data()) == [] and not told(recwarn)


@pytest.mark.parametrize("rows, mode", [(LARGE, "auto"), (50, "defer")])
@pytest.mark.parametrize("first", ["fit", "predict", "function"])
def test_a_table_that_its_first_use_builds(first, rows, mode, recwarn):
    layers = [tso.layers.Embedding(rows, 4), keras.layers.Flatten(), keras.layers.Dense(1)]
    model, ids = keras.Sequential(layers), harness.table_data()[0]
    if first != "fit":
        model.predict(ids, verbose=0) if first == "predict" else tf.function(model)(ids)
    model.compile(tso.AdamW(idle_rows=mode), "mse")
    fit(model)
    assert has_pending_steps(steps(model)) and not told(recwarn)


@pytest.mark.parametrize("first", [None, False])
def test_lookups_follow_the_fused_of_their_own_optimizer(first):
    tso.Adam(fused=first)  # Another one, which is never built.
    for fused in (False, None):
        model = make(tso.Adam(fused=fused), layer=tso.layers.Embedding)
        graph = harness.train_step_graph(model, build_in_trace=True)
        kernels = {op.type for op in harness.all_operations(graph) if op.type.startswith("Tso")}
        assert "TsoGather" in kernels if fused is None else not kernels


@pytest.mark.parametrize(
    "name, arguments, layer, cause",
    [
        ("Adam", {"beta_2": 0.9}, {}, "closed form is off"),
        ("Adam", {"beta_1": lambda: 0.9}, {}, "plain numbers"),
        ("Adam", {"use_ema": True}, {}, "use_ema"),
        ("Adagrad", {"l2": 0.1}, {}, "with `l2`"),
        ("Adam", {"master_weights": True}, {"dtype": "bfloat16"}, "master_weights"),
        ("Adam", {}, {"embeddings_constraint": "non_neg"}, "constraint"),
        ("SGD", {}, {"embeddings_constraint": lambda w: 0.99 * w}, "constraint"),
        ("SGD", {}, {"embeddings_constraint": keras.constraints.MaxNorm(axis=0)}, "constraint"),
        ("Adam", {}, {"layer": keras.layers.Embedding}, "tso.convert"),
        ("Adam", {}, {"embeddings_regularizer": "l1"}, "dense"),
    ],
)
def test_what_cannot_be_deferred_is_updated_with_one_warning(
    name, arguments, layer, cause, recwarn
):
    def run(rows, mode):
        return make(getattr(tso, name)(idle_rows=mode, **arguments), rows, **layer)

    fit(run(50, "auto"))
    assert not told(recwarn)
    model = run(LARGE, "auto")
    assert_identical(fit(model), fit(run(LARGE, "update")))
    model.make_train_function(force=True)
    fit(model)
    (message,) = told(recwarn)
    assert cause in message and 'idle_rows="skip"' in message
    assert tso.audit(model, *harness.table_data())


@pytest.mark.parametrize("kind", [keras.Variable, tf.Variable])
def test_a_bare_variable_is_updated(kind, recwarn):
    w, optimizer = kind(np.ones((LARGE, 4), np.float32)), tso.SGD(0.5, weight_decay=1.0)
    for _ in range(2):
        with tf.GradientTape() as tape:
            rows = tso.gather(w, [0])
        optimizer.apply(tape.gradient(rows, [w]), [w])
    assert harness.stored(w)[-1].tolist() == [0.25] * 4
    (message,) = told(recwarn)
    assert '"defer"' in message and '"skip"' in message


def test_going_back_to_an_earlier_optimizer_is_no_cause_for_a_warning(recwarn):
    model = make(first := tso.Adam())
    for optimizer in (first, tso.SGD(), first):
        model.compile(optimizer, "mse")
        fit(model)
    assert has_pending_steps(steps(model)) and not told(recwarn)


def test_a_deferred_table_is_freed_with_its_model():
    model = steps(make(tso.Adam()))
    variables = [model.weights[0].value, model.optimizer.variables[2].value]
    references = list(map(weakref.ref, variables))
    del model, variables
    keras.utils.clear_session()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


PROJECTIONS = {
    "max": keras.constraints.MaxNorm(0.75, axis=1),
    "unit": keras.constraints.UnitNorm(axis=-1),
    "min_max": keras.constraints.MinMaxNorm(0.75, 1.0, axis=1),
    "non_neg": keras.constraints.NonNeg(),
}


@pytest.mark.parametrize(
    "constraint, compiled, arguments",
    [
        *((name, {}, {}) for name in PROJECTIONS),
        ("max", {"jit_compile": True}, {}),
        ("max", {"run_eagerly": True}, {"gradient_accumulation_steps": 3}),
    ],
    ids=str,
)
def test_a_projection_under_a_still_rule(constraint, compiled, arguments, recwarn):
    layer = {"embeddings_constraint": PROJECTIONS[constraint]}
    ours = make(tso.Adagrad(0.1, **arguments), compiled=compiled, **layer)
    stock = summing(keras.optimizers.Adagrad)(0.1, **arguments)
    models = ours, make(stock, layer=keras.layers.Embedding, **layer)
    start = ours.get_weights()
    for _ in range(2):  # The second time, after an assignment that breaks the constraint.
        for model in models:
            model.set_weights(start)
        assert_close(*map(fit, models))
    # A write that no view sees shows that later steps leave idle rows alone.
    handle, broken = ours.weights[0].handle, tf.constant([[-9.0] * 4])
    tf.raw_ops.ResourceScatterUpdate(resource=handle, indices=[99], updates=broken)
    assert fit(ours)[0][99].tolist() == [-9] * 4
    assert tso.audit(ours, *harness.table_data()) == [] and not told(recwarn)


def test_a_projected_table_resumes_bit_for_bit(tmp_path):
    model = make(tso.Adagrad(0.1), embeddings_constraint=PROJECTIONS["max"])
    fit(model)
    model.save(tmp_path / "model.keras")
    assert_identical(fit(keras.saving.load_model(tmp_path / "model.keras")), fit(model))


@pytest.mark.parametrize("dtype, gap", [("bfloat16", 2**-8), ("float16", 2**-11)])
@pytest.mark.parametrize("layer", [tso.layers.Embedding, tso.layers.EmbeddingBag])
def test_a_16_bit_table_is_deferred_without_bias(path, layer, dtype, gap, recwarn):
    """Each idle step is a tenth of the gap between neighbours, which plain rounding would lose."""
    shape, ids, count = (1000, 300), np.array([[1], [2], [1]]), 60
    arguments = {"momentum": 0.5, "weight_decay": gap / 10 / harness.RATE}
    with tf.device(path.device):
        table = layer(*shape, keras.initializers.Constant(0.75), dtype=dtype)
        table.build()
        optimizer = tso.SGD(harness.RATE, fused=path.fused, **arguments)
        optimizer.build(table.weights)

    def step(ids):
        with tf.GradientTape() as tape:
            rows = table(ids)
        optimizer.apply(tape.gradient(rows, table.weights), table.weights)
        return tf.reshape(tf.cast(rows, tf.float32), [3, -1])

    step, start = path.compile(step), np.full(shape, 0.75)
    expected = reference.Reference("SGD", [start], harness.RATE, idle_rows="update", **arguments)
    for batch in [ids, *[0 * ids + 3] * count, ids]:
        seen, before = step(tf.constant(batch)), expected.weights[0][batch[:, 0]]
        expected.step([harness.sparse(np.ones((3, 300)), batch[:, 0])])
    np.testing.assert_allclose(seen, before, atol=4 * gap)
    idle = expected.weights[0][-1, 0]
    assert np.all(harness.stored(table.weights[0])[100:] == 0.75)
    assert np.abs(harness.as_array(table.weights[0])[100:] - idle).max() <= gap / 2
    optimizer.flush()
    flushed = harness.stored(table.weights[0]).astype(np.float64)
    assert (
        abs(flushed[100:].mean() - idle) < gap / 100
        and abs(flushed[4:100].mean() - idle) < gap / 50
    )
    np.testing.assert_allclose(flushed[:3], expected.weights[0][:3], atol=4 * gap)
    assert not told(recwarn)


@pytest.mark.parametrize("fused", [None, False])
def test_a_deferred_16_bit_table_resumes_bit_for_bit(fused, tmp_path):
    model, loaded = (make(tso.AdamW(0.01, 0.5, fused=fused), dtype="bfloat16") for _ in range(2))
    fit(model)
    model.save_weights(tmp_path / "model.weights.h5")
    loaded.load_weights(tmp_path / "model.weights.h5")
    assert_identical(fit(loaded), fit(model))
