"""Ctrl-C leaves a keyed layer and its optimizer as they were before a call, or as after it."""

import itertools
import signal
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import keyed
from support.harness import assert_identical
from support.keyed import WIDTH, ints, layer_of
from tf_sparse_opt.core.interrupts import uninterrupted
from tf_sparse_opt.storage.regions import Region
from tf_sparse_opt.tables.keys import loading

pytestmark = pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="It needs signals.")


@pytest.fixture(autouse=True)
def default_handler():
    """A job that a shell runs in the background ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def press_ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def step(model, keys):
    with tf.GradientTape() as tape:
        loss = model(ints(keys), training=True)
    model.optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)


def full_model(first_key=1):
    model = keras.Sequential([keras.Input((), dtype="int64"), layer_of(3, min_count=2)])
    model.compile(tso.SGD(0.5, momentum=0.5, idle_rows="skip", fused=False))
    step(model, [first_key, 2, 3] * 2 + [4])
    return model


CALLS = {
    "assign": lambda model, _: model.layers[0].assign([2, 4, 5], np.ones(WIDTH)),
    "remove": lambda model, _: model.layers[0].remove([2, 3, 4]),
    "lookup": lambda model, _: model(ints([4, 5, 5, 6]), training=True),
    "set_weights": lambda model, other: model.layers[0].set_weights(other["weights"]),
    "load_weights": lambda model, other: model.load_weights(other["path"]),
    "resize": lambda model, _: tso.resize(model, {model.layers[0]: 2}),
}


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    model, path = full_model(7), tmp_path_factory.mktemp("other") / "m.weights.h5"
    keras.Sequential([keras.Input((), dtype="int64"), *model.layers]).save_weights(path)
    return {"weights": model.get_weights(), "path": path}


@pytest.mark.filterwarnings("ignore:.*holds none")
@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c_at_any_write(name, other, monkeypatch):
    def outcome(model):
        at_once = keyed.state(model)
        step(model, [4, 4, 8, 8])
        return [value.tobytes() for value in (*at_once, *keyed.state(model))]

    def interrupting(write, countdown):
        def interrupted(*arguments):
            if next(countdown) == 0:
                press_ctrl_c()
            return write(*arguments)

        return interrupted

    CALLS[name](whole := full_model(), other)
    allowed = outcome(full_model()), outcome(whole)
    assert allowed[0] != allowed[1]
    for place in itertools.count():
        model, countdown = full_model(), itertools.count(-place)
        with monkeypatch.context() as patch:
            patch.setattr(Region, "write", interrupting(Region.write, countdown))
            patch.setattr(loading, "assign", interrupting(loading.assign, countdown))
            try:
                CALLS[name](model, other)
                break
            except KeyboardInterrupt:
                pass
        assert outcome(model) in allowed
    assert place > 3


@pytest.mark.parametrize("traced", [False, True])
def test_a_models_set_weights_that_is_cut_short_must_be_repeated(traced, other):
    model, whole = full_model(), full_model()
    train = (tf.function if traced else lambda f: f)(lambda: step(model, [2]))
    train(), step(whole, [2])
    before = model.get_weights()
    for variable, value in zip(model.weights[:3], other["weights"], strict=False):
        variable.assign(value)
    for call in (train, lambda: model.layers[0].remove([2])):
        with pytest.raises(ValueError, match="only some of its weights"):
            call()
    assert_identical(model.get_weights()[1:], before[1:])
    model.set_weights(other["weights"]), train()
    whole.set_weights(other["weights"]), step(whole, [2])
    assert_identical(keyed.state(model), keyed.state(whole))


@pytest.mark.parametrize("restore", ["restore", "warm_start"])
def test_a_restore_mends_a_set_weights_that_was_cut_short(restore, other, tmp_path):
    model, whole = full_model(), full_model()
    (manager := tso.CheckpointManager(model, tmp_path)).save()
    for variable, value in zip(model.weights[:3], other["weights"], strict=False):
        variable.assign(value)
    manager.restore() if restore == "restore" else tso.warm_start(model, manager)
    step(model, [2]), step(whole, [2])
    assert_identical(keyed.state(model), keyed.state(whole))


def test_an_action_does_not_begin_after_its_caller_has_been_interrupted(monkeypatch):
    def interrupted_start(thread):
        late.append(thread)
        raise KeyboardInterrupt

    late, calls = [], []
    monkeypatch.setattr(threading.Thread, "start", interrupted_start)
    with pytest.raises(KeyboardInterrupt):
        uninterrupted(lambda: calls.append(1))
    late[0].run()
    assert not calls
