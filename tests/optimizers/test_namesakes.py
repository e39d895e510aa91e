"""With default arguments, `fit` equals that of the class whose name an optimizer bears."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import tf_sparse_opt as tso
from support import harness, reference
from support.harness import KERAS_3, LEGACY, Run
from support.namesakes import LARGE, assert_moved_alike, fit, summing

LAZY = ["LazyAdam", "NovoGrad", "RowwiseAdagrad", "RowwiseAdam"]
CASES = [(name, {}) for name in harness.OPTIMIZERS if name not in LAZY]
CASES += [("SGD", {"momentum": 0.9}), ("RMSprop", {"momentum": 0.9})]
each_case = pytest.mark.parametrize("name, arguments", CASES, ids=str)


def stock_class(front, name):
    return getattr(front.stock, name, None) or getattr(tf_keras.optimizers, name)


@each_case
@pytest.mark.parametrize("rows", [50, LARGE])
def test_fit_with_repeated_ids(front, rows, name, arguments, recwarn):
    ours = harness.table_model(front, rows)
    stock = harness.table_model(front, rows, layer=front.keras.layers.Embedding)
    start, kind = ours.get_weights(), stock_class(front, name)
    ours.compile(getattr(front.ours, name)(**arguments), "mse")
    # Keras 2's legacy classes sum repeated ids themselves.
    sums = front.is_legacy and hasattr(front.stock, name)
    stock.compile((kind if sums else summing(kind))(**arguments), "mse")
    assert_moved_alike(start, fit(ours), fit(stock))

    visits_all = name in ("Lion", "Nadam")
    if front.is_legacy:
        visits_all |= name in ("Adam", "AdamW") or (name == "RMSprop" and not arguments)
    told = [w for w in recwarn if "idle_rows" in str(w.message)]
    assert len(told) == (visits_all and rows == LARGE)
    if not front.is_legacy:
        assert len(tso.audit(ours, *harness.table_data())) == len(told)


@pytest.mark.parametrize("name", LAZY)
def test_the_lazy_classes_stay_lazy(front, name):
    rng = np.random.default_rng(0)
    weights, steps = (
        [rng.normal(size=(9, 3))],
        [harness.random_sparse(rng, (9, 3), 3) for _ in "abcd"],
    )
    run = Run(front, harness.FUSED_EAGER, name, weights, idle_rows=None, weight_decay=0.5)
    expected = reference.Reference(name, weights, harness.RATE, front.is_legacy, weight_decay=0.5)
    for gradient in steps:
        expected.step([gradient])
        harness.assert_close(run.step(gradient).weights, expected.weights)
    assert run.optimizer.get_config()["idle_rows"] == "auto"


@pytest.mark.parametrize("beta_1", [0.0, 0.75])
def test_keras_2s_nadam_fades_idle_slots_and_leaves_their_weights(path, beta_1):
    rng = np.random.default_rng(0)
    weights = [rng.normal(size=(9, 3))]
    run = Run(LEGACY, path, "Nadam", weights, idle_rows="auto", beta_1=beta_1, beta_2=0.5)
    variable = LEGACY.variable(weights[0])
    stock = tf_keras.optimizers.legacy.Nadam(harness.RATE, beta_1, 0.5)
    for _ in range(6):
        gradient = harness.random_sparse(rng, (9, 3), 3)
        stock.apply_gradients([(harness.to_tensorflow(gradient, "float32"), variable)])
        harness.assert_close(run.step(gradient).weights, [variable.numpy()])


@pytest.mark.parametrize("mode", ["auto", "skip", "defer", "update"])
def test_a_saved_model_keeps_its_mode(mode, tmp_path):
    model = harness.table_model(KERAS_3, LARGE)
    model.compile(tso.Adam(idle_rows=mode), "mse")
    fit(model)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.optimizer.idle_rows == mode
    harness.assert_identical(fit(loaded), fit(model))


def test_variables_that_are_no_tables_keep_their_class():
    model = harness.table_model(KERAS_3, LARGE)
    model.compile(tso.Adam(idle_rows="defer"), "mse")
    fit(model)
    others = [*model.weights[1:], *(model.optimizer.get_slot(w, "m") for w in model.weights[1:])]
    assert {type(variable.value) for variable in others} == {type(tf.Variable(0.0))}
