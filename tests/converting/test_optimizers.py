"""`convert` carries the optimizer over, and training goes on as the dense one would have."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness
from support.harness import assert_close
from support.stock_runs import L2, STOCK, X, Y, make, train

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def check(make_model, mode, before=3):
    model, twin = train(make_model(), range(before)), train(make_model(), range(7))
    optimizer = model.optimizer
    assert tso.convert(model) is model and model.optimizer is optimizer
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


@pytest.mark.parametrize("built", [True, False])
@pytest.mark.parametrize("scaled", [False, True])
def test_checkpoints_from_before_go_on_working(built, scaled, tmp_path):
    def with_checkpoint():
        inner = keras.optimizers.Adam(0.05)
        model = make(keras.optimizers.LossScaleOptimizer(inner, 8.0, 2) if scaled else inner)
        return model, tf.train.Checkpoint(model=model, optimizer=model.optimizer)

    twin, checkpoint = with_checkpoint()
    train(twin, range(3))
    path = checkpoint.write(str(tmp_path / "stock"))
    model, checkpoint = with_checkpoint()
    if built:
        model.optimizer.build(model.trainable_variables)
    checkpoint.read(path)
    train(tso.convert(model), range(3, 5), summed=False)
    path = checkpoint.write(str(tmp_path / "converted"))
    model, checkpoint = with_checkpoint()
    tso.convert(model)
    checkpoint.read(path)
    train(model, range(5, 7), summed=False)
    assert_close(model.get_weights(), train(twin, range(3, 7)).get_weights())


def test_a_constraint_that_mixes_rows_is_reported_as_by_audit(capsys):
    model = tso.convert(make("adagrad", embeddings_constraint="max_norm"), "skip")
    assert "constraint of" in capsys.readouterr().out
    assert any("constraint" in finding.cause for finding in tso.audit(model, X, Y))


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


@pytest.mark.slow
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


def test_a_layer_can_be_unfrozen_until_the_first_step():
    model, twin = tso.convert(make("adam", trainable=False)), make("adam")
    model.layers[0].trainable = True
    assert_close(*(train(each, range(3), each is twin).get_weights() for each in (model, twin)))


def test_a_step_that_was_traced_before_raises_and_does_not_count():
    model = make("adam")
    step = tf.function(lambda: train(model, [0]) and None, autograph=False)
    model.optimizer.build(model.trainable_variables)
    step()
    before = tso.convert(model).get_weights()
    with pytest.raises(tf.errors.OpError):
        step()
    assert int(model.optimizer.iterations) == 1
    harness.assert_identical(model.get_weights(), before)


def test_a_pending_restore_of_another_rule_is_not_used(tmp_path):
    path = tf.train.Checkpoint(model=train(make("adam"), [0])).write(str(tmp_path / "adam"))
    tf.train.Checkpoint(model=(model := make("adamax"))).read(path).expect_partial()
    with pytest.warns(UserWarning, match="another rule"):
        tso.convert(model)
    assert int(model.optimizer.iterations) == 0
