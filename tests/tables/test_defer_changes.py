"""A deferred table stays right through a flush, other settings and another optimizer."""

from unittest import mock

import keras
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness
from support.deferred import compile_, expected, make, train
from support.harness import assert_close
from tf_sparse_opt.storage import rows
from tf_sparse_opt.tables.deferred import backlog
from tf_sparse_opt.tf_compat import tf_private

pytestmark = pytest.mark.filterwarnings("error:.*defer")


@pytest.mark.parametrize("fused", [None, False])
@pytest.mark.parametrize("done", [0, 1, 4])
def test_an_interrupted_flush_is_run_again(fused, done, monkeypatch):
    monkeypatch.setattr(rows, "CHUNK_ELEMENTS", 27)  # Four chunks.
    model, catch_up, calls = train(make(fused=fused)), backlog.Backlog.settle, []

    def interrupted(*arguments):
        if len(calls) < done:
            calls.append(catch_up(*arguments))
        if len(calls) == done:
            raise KeyboardInterrupt

    with mock.patch.object(backlog.Backlog, "settle", interrupted):  # noqa: SIM117
        with pytest.raises(KeyboardInterrupt):
            model.optimizer.flush()
    assert_close(model.get_weights(), expected())
    model.optimizer.flush()
    assert_close([harness.stored(model.weights[0])], expected())


@pytest.mark.parametrize("fused", [None, False])
@pytest.mark.parametrize("done", range(5))
def test_training_goes_on_after_a_flush_that_was_interrupted_as_it_started_over(fused, done):
    model, assign, calls = train(make(fused=fused)), backlog.assign, []

    def interrupted(*arguments):
        if len(calls) == done:
            raise KeyboardInterrupt
        calls.append(assign(*arguments))

    with mock.patch.object(backlog, "assign", interrupted), pytest.raises(KeyboardInterrupt):
        model.optimizer.flush()
    assert_close(train(model).get_weights(), train(train(make("update"))).get_weights())


@pytest.mark.parametrize("fused", [True, False])
def test_an_eager_catch_up_is_one_op_or_one_traced_function(fused):
    model, kinds = train(make(fused=fused)), []

    def watch(kind, inputs):
        kinds.extend([kind] * tf.executing_eagerly())

    with tf_private.watching_ops(watch):
        model.optimizer.flush()
    assert kinds.count("TsoSettle") == fused and "ResourceScatterUpdate" not in kinds
    assert_close([harness.stored(model.weights[0])], expected())


@pytest.mark.parametrize("name, value", [("epsilon", 0.1), ("beta_1", 0.5), ("idle_rows", "skip")])
def test_a_setting_that_changes_in_mid_run(name, value):
    models = [train(make(mode)) for mode in ("defer", "update")]
    for model in models:
        setattr(model.optimizer, name, value)
        model.make_train_function(force=True)
    assert_close(*(train(model).get_weights() for model in models))


@pytest.mark.parametrize(
    "name, value", [("l2", 0.1), ("beta_2", 0.5), ("use_ema", True), ("epsilon", lambda: 0.1)]
)
def test_a_setting_without_a_closed_form_is_refused_in_mid_run(name, value):
    model = train(make())
    setattr(model.optimizer, name, value)
    model.make_train_function(force=True)
    with pytest.raises(ValueError, match='`idle_rows="update"`'):
        train(model)
    assert_close(model.get_weights(), expected())


@pytest.mark.parametrize("other", ["defer", "skip"])
def test_two_models_take_turns_on_one_table(other):
    def run(mode):
        first = make(mode)
        second = keras.Sequential([keras.Input((), dtype="int64"), first.layers[0]])
        compile_(second, mode if other == "defer" else other, beta_1=0.5)
        for model in (first, second, first, second):
            train(model)
        return first.get_weights()

    with pytest.warns(UserWarning, match="another optimizer trains it"):
        assert_close(run("defer"), run("update"))


def traced_step(model, optimizer):
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(tf.constant([3, 5, 3], tf.int64)) ** 2)
        optimizer.apply(tape.gradient(loss, model.weights), model.weights)

    return tf.function(step)


@pytest.mark.parametrize("order", [1, -1], ids=["deferring_first", "plain_first"])
@pytest.mark.parametrize("traced_earlier", [False, True])
@pytest.mark.parametrize("in_loop", [False, True])
def test_a_deferring_and_a_plain_step_in_one_function(order, traced_earlier, in_loop):
    def run(mode):
        model = make(mode)
        other = tso.SGD(0.125, weight_decay=1.0, l2=0.5, idle_rows="skip")
        steps = [traced_step(model, each) for each in (model.optimizer, other)][::order]
        for step in 2 * steps if traced_earlier else ():
            step()
        model.optimizer.build(model.weights), other.build(model.weights)

        @tf.function
        def both():
            for _ in tf.range(2) if in_loop else range(1):
                steps[0](), steps[1]()

        both(), both()
        return model.get_weights()

    with pytest.warns(UserWarning, match="Train it (with one|in one way)"):
        if order < 0 and traced_earlier and in_loop:
            with pytest.raises(ValueError, match="Call this function before those"):
                run("defer")
        else:
            assert_close(run("defer"), run("update"))
