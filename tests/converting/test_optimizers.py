"""`convert` carries the optimizer over, and training goes on as the dense one would have."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness
from support.harness import KERAS_3, assert_close
from support.namesakes import LARGE

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, Y = harness.table_data(24, among=30)
STOCK, L2 = keras.layers.Embedding, keras.regularizers.L2


def make(optimizer, **arguments):
    model = harness.table_model(KERAS_3, LARGE, layer=STOCK, **arguments)
    model.compile(optimizer, "mse")
    return model


def train(model, steps, summed=True):
    """Eagerly. A stock optimizer is right only when it is fed summed gradients."""
    for step in steps:
        batch, variables = slice(3 * step, 3 * step + 3), model.trainable_variables
        with tf.GradientTape() as tape:
            loss = model.compute_loss(y=Y[batch], y_pred=model(X[batch]))
            loss = model.optimizer.scale_loss(loss)
        gradients = tape.gradient(loss, variables)
        model.optimizer.apply(
            list(map(tf.convert_to_tensor, gradients)) if summed else gradients, variables
        )
    return model


def check(make_model, mode, before=3):
    model, twin = train(make_model(), range(before)), train(make_model(), range(7))
    assert tso.convert(model) is model
    inner = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    assert type(inner) is getattr(tso, type(inner).__name__) and inner.idle_rows == "auto"
    assert inner._choice_for(model.weights[0]).mode == mode
    with pytest.warns(match="cannot defer") if mode == "update" else contextlib.nullcontext():
        train(model, range(before, 7), summed=False)
    assert_close(model.get_weights(), twin.get_weights())
    for each in (model, twin):
        each.optimizer.finalize_variable_values(each.trainable_variables)
    assert_close(model.get_weights(), twin.get_weights())
    return model


RULES = [
    ("SGD", {}, "skip"),
    ("SGD", {"momentum": 0.9, "nesterov": True}, "defer"),
    ("Adagrad", {}, "skip"),
    ("Adadelta", {"epsilon": 0.01}, "defer"),
    ("RMSprop", {"momentum": 0.5, "centered": True}, "defer"),
    ("Adam", {"amsgrad": True}, "defer"),
    ("AdamW", {"weight_decay": 0.5}, "defer"),
    ("Adamax", {}, "defer"),
    ("Nadam", {}, "update"),
    ("Lion", {}, "update"),
    ("Ftrl", {}, "defer"),
]


@pytest.mark.parametrize("name, arguments, mode", RULES)
def test_every_counterpart_trains_on(name, arguments, mode):
    model = check(lambda: make(getattr(keras.optimizers, name)(0.05, **arguments)), mode)
    if mode == "update":
        (finding,) = tso.audit(model, X, Y)
        assert 'idle_rows="skip"' in finding.fix
        tso.convert(model, idle_rows="skip")
    assert tso.audit(model, X, Y) == []


def test_every_stock_namesake_is_among_them():
    namesakes = {name for name in harness.OPTIMIZERS if hasattr(keras.optimizers, name)}
    assert namesakes == {name for name, *_ in RULES}


@pytest.mark.parametrize(
    "arguments, mode",
    [
        ({"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 2}, "skip"),
        ({"use_ema": True, "ema_momentum": 0.5, "weight_decay": 0.5}, "update"),
        ({"gradient_accumulation_steps": 2, "global_clipnorm": 0.1}, "skip"),
        ({"learning_rate": keras.optimizers.schedules.CosineDecay(0.5, 6)}, "skip"),
    ],
)
def test_options_in_mid_run(arguments, mode):
    check(lambda: make(keras.optimizers.Adagrad(**{"learning_rate": 0.5} | arguments)), mode)


def test_an_optimizer_that_is_not_built_with_exclusions():
    def make_model():
        optimizer = keras.optimizers.AdamW(0.05, weight_decay=1.0)
        optimizer.exclude_from_weight_decay(var_names=["kernel"])
        return make(optimizer)

    check(make_model, "defer", before=0)


def test_the_loss_scaler_keeps_its_scale():
    def make_model():
        return make(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.05), 8.0, 2))

    optimizer = check(make_model, "defer").optimizer
    assert type(optimizer) is tso.LossScaleOptimizer
    assert (float(optimizer.dynamic_scale), int(optimizer.step_counter)) == (64, 1)


@pytest.mark.parametrize(
    "name, arguments, mode",
    [("SGD", {"gradient_accumulation_steps": 2}, "defer"), ("Adam", {}, "update")],
)
def test_an_l2_regularizer_moves_into_the_optimizer(name, arguments, mode, capsys, tmp_path):
    def make_model():
        optimizer = getattr(keras.optimizers, name)(0.05, **arguments)
        return make(optimizer, embeddings_regularizer=L2(0.25))

    model, printed = check(make_model, mode), " ".join(capsys.readouterr().out.split())
    assert model.losses == [] and "reported loss" in printed
    assert ('idle_rows="skip"' in printed) == (mode == "update")
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.losses == []
    with pytest.warns(match="cannot defer") if mode == "update" else contextlib.nullcontext():
        assert_close(*(train(each, range(3), False).get_weights() for each in (loaded, model)))


def test_a_later_optimizer_is_told_of_the_l2_and_can_have_it():
    model = tso.convert(make("sgd", embeddings_regularizer=L2(0.25)))
    model.compile(tso.SGD(0.5, idle_rows="update"), "mse")
    with pytest.warns(UserWarning, match="convert.model.` again"):
        model.optimizer.build(model.trainable_variables)
    twin = make(keras.optimizers.SGD(0.5), embeddings_regularizer=L2(0.25))
    assert_close(*(train(each, [0]).get_weights() for each in (tso.convert(model), twin)))


@pytest.mark.parametrize(
    "later",
    [
        lambda: tso.SplitOptimizer(tso.SGD(0.5), tso.SGD(0.25)),
        lambda: keras.optimizers.SGD(0.5, clipnorm=4.0),
        lambda: keras.optimizers.Lamb(0.5),
    ],
    ids=["split", "clipping", "no_counterpart"],
)
def test_an_l2_that_a_later_optimizer_cannot_have_is_a_regularizer_again(later, capsys, tmp_path):
    model = tso.convert(make("sgd", embeddings_regularizer=L2(0.25)))
    model.compile(later(), "mse")
    train(tso.convert(model), [0]).save(tmp_path / "model.keras")
    assert "back in the loss" in " ".join(capsys.readouterr().out.split())
    twin = tso.convert(make(later(), embeddings_regularizer=L2(0.25)))
    expected = train(twin, range(2)).get_weights()
    with pytest.warns(UserWarning, match="`embeddings_regularizer` makes every step"):
        loaded = keras.saving.load_model(tmp_path / "model.keras")
    for each in (model, loaded):
        assert_close(train(each, [1]).get_weights(), expected)


def test_an_l2_of_a_shared_table_acts_once_in_each_model():
    def run(convert):
        first = convert(make(keras.optimizers.SGD(0.5), embeddings_regularizer=L2(0.25)))
        train(first, [0], summed=False)
        second = convert(keras.Model(first.inputs[0], first.outputs[0]))
        assert bool(first.losses) == (convert is not tso.convert)  # `second` trains nothing yet.
        second.compile(keras.optimizers.Lamb(0.1), "mse")
        train(convert(second), [1])
        return train(first, [2, 3]).get_weights()

    assert_close(run(tso.convert), run(lambda model: model))


@pytest.mark.parametrize(
    "optimizer, regularizer, why",
    [
        (lambda: keras.optimizers.SGD(clipnorm=0.1), L2(0.25), "clipped"),
        (keras.optimizers.SGD, keras.regularizers.L1(0.25), "only an L2"),
        (keras.optimizers.Lamb, L2(0.25), "Lamb has no counterpart"),
    ],
)
def test_a_regularizer_that_cannot_move_stays(optimizer, regularizer, why, capsys):
    model, twin = (make(optimizer(), embeddings_regularizer=regularizer) for _ in range(2))
    assert len(tso.convert(model).losses) == 1 and why in capsys.readouterr().out
    assert_close(*(train(each, range(2)).get_weights() for each in (model, twin)))


def test_a_regularizer_of_zero_is_dropped():
    model = check(lambda: make("adam", embeddings_regularizer=L2(0.0)), "defer")
    assert model.losses == [] and tso.audit(model, X, Y) == []


def test_a_second_call_changes_nothing(capsys):
    model = tso.convert(make("adam", embeddings_regularizer=L2(0.25)), "skip")
    optimizer, config = model.optimizer, model.optimizer.get_config()
    capsys.readouterr()
    assert tso.convert(model).optimizer is optimizer and optimizer.get_config() == config
    assert "nothing to change" in capsys.readouterr().out


@pytest.mark.parametrize("mode, message", [("defer", "closed form"), ("lazy", "must be one of")])
def test_a_mode_that_cannot_be_had_changes_nothing(mode, message):
    model = make("lion")
    with pytest.raises(ValueError, match=message):
        tso.convert(model, mode)
    assert (type(model.layers[0]), type(model.optimizer)) == (STOCK, keras.optimizers.Lion)


def test_fit_and_predict_before_and_after_on_two_replicas(mirrored):
    ids, results = np.arange(48).reshape(24, 2), []  # No repeats, which stock Keras mishandles.
    for converts in (False, True):
        with mirrored.scope():
            model = make(keras.optimizers.SGD(0.1, momentum=0.9))
        model.fit(ids, Y, batch_size=8, shuffle=False, verbose=0)
        model = tso.convert(model) if converts else model
        model.fit(ids, Y, batch_size=8, shuffle=False, verbose=0)
        results.append(model.get_weights())
    assert_close(*results)


def test_the_l2_outlasts_loading_without_the_optimizer(tmp_path):
    tso.convert(make("sgd", embeddings_regularizer=L2(0.25))).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras", compile=False)
    model.compile(keras.optimizers.SGD(0.5), "mse")
    twin = make(keras.optimizers.SGD(0.5), embeddings_regularizer=L2(0.25))
    assert_close(
        *(train(each, [0], each is twin).get_weights() for each in (tso.convert(model), twin))
    )


def test_a_layer_can_be_unfrozen_until_the_first_step():
    model, twin = tso.convert(make("adam", trainable=False)), make("adam")
    model.layers[0].trainable = True
    assert_close(*(train(each, range(3), each is twin).get_weights() for each in (model, twin)))
