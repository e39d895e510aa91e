"""What `IncrementalCheckpoint` does at the start of a `fit`, and when it saves."""

import contextlib
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support.increments import (
    ROWS,
    WIDTH,
    assert_same,
    batches,
    fit,
    make,
    manifest,
    numbers,
    state,
    train,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
Checkpoint, Lambda = tso.callbacks.IncrementalCheckpoint, keras.callbacks.LambdaCallback


def lazy(optimizer=None, **arguments):
    """It runs eagerly, which for a few steps is faster than tracing."""
    model = make(**arguments)
    model.compile(optimizer or tso.LazyAdam(0.05), "mse", run_eagerly=True)
    return model


def saves(folder):
    return tso.CheckpointManager(make(), folder).saves()


def restored(folder, model=None):
    tso.CheckpointManager(model := model or lazy(seed=1), folder).restore()
    return model


class Crash(keras.callbacks.Callback):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def on_train_batch_begin(self, batch, logs=None):
        if int(self.model.optimizer.iterations) == self.step:
            raise KeyboardInterrupt


def crash(model, step, *callbacks, **arguments):
    with pytest.raises(KeyboardInterrupt):
        fit(model, 0, callbacks=[*callbacks, Crash(step)], **arguments)
    return model


# The start of a fit.


def test_a_fresh_model_is_restored_and_that_is_said_in_one_line(tmp_path, capsys):
    unbroken = train(train(lazy(), 0), 1)
    fit(lazy(), 0, callbacks=[Checkpoint(tmp_path)])
    assert not capsys.readouterr().out
    fit(model := lazy(seed=1), 1, callbacks=[Checkpoint(tmp_path)])
    assert_same(state(model), state(unbroken))
    fit(model, 2, callbacks=[Checkpoint(tmp_path)])
    assert capsys.readouterr().out == f"Restored save 1 of '{tmp_path}'.\n"


def compiled_anew(model):
    model.compile(tso.LazyAdam(0.05), "mse")
    return model


def resized(model):
    tso.resize(model, {model.layers[0]: ROWS + 1})
    return model


def from_elsewhere(folder):
    tso.CheckpointManager(lazy(), folder).save()
    return restored(folder)


def with_a_warm_tower(_):
    tso.warm_start(tower := make(), make(seed=1))
    model = keras.Sequential([keras.Input((), dtype="int64"), tower])
    return compiled_anew(model)


def keyed_with_a_stock_optimizer():
    return lazy(keras.optimizers.SGD(), table=tso.layers.KeyedEmbedding, evict=None)


NOT_FRESH = {
    "trained": lambda _: train(lazy(), 1, 1),
    "compiled anew": lambda _: compiled_anew(train(lazy(), 1, 1)),
    "resized and compiled anew": lambda _: compiled_anew(resized(train(lazy(), 1, 1))),
    "stock, compiled anew": lambda _: compiled_anew(train(keyed_with_a_stock_optimizer(), 1, 1)),
    "restored": from_elsewhere,
    "a tower is warm": with_a_warm_tower,
}


@pytest.mark.parametrize("kind", NOT_FRESH)
def test_any_other_model_is_refused_by_another_run_s_folder(tmp_path, kind):
    tso.CheckpointManager(lazy(), tmp_path / "run").save()
    before = (model := NOT_FRESH[kind](tmp_path / "other")).get_weights()
    with pytest.raises(RuntimeError, match=r"another run.*`restore\(\)`.*folder of its own"):
        fit(model, 0, callbacks=[Checkpoint(tmp_path / "run")])
    assert_same(model.get_weights(), before)
    assert numbers(tmp_path / "run") == [1]


def test_a_model_is_refused_once_another_process_has_gone_on(tmp_path):
    fit(model := lazy(), 0, callbacks=[Checkpoint(tmp_path)])
    fit(lazy(), 1, callbacks=[Checkpoint(tmp_path)])
    with pytest.raises(RuntimeError, match="holds save 2"):
        fit(model, 2, callbacks=[Checkpoint(tmp_path)])


def test_a_model_that_starts_from_a_live_one_goes_on_in_its_folder(tmp_path):
    fit(old := lazy(), 0, callbacks=[Checkpoint(tmp_path)])
    tso.warm_start(new := lazy(rows=ROWS + 1), old)
    fit(new, 1, callbacks=[Checkpoint(tmp_path)])
    assert [save.step for save in saves(tmp_path)] == [3, 6]


def test_a_manager_of_another_model_is_refused(tmp_path):
    with pytest.raises(ValueError, match="trains another"):
        fit(lazy(), 0, callbacks=[Checkpoint(tso.CheckpointManager(make(), tmp_path))])


def test_each_day_s_fit_goes_on_with_the_changes_made_in_between(tmp_path):
    unbroken, model = lazy(), lazy()
    for day in range(4):
        model = lazy(seed=1) if day == 2 else model  # Another process.
        for each, callbacks in ((unbroken, []), (model, [Checkpoint(tmp_path / "run")])):
            if day % 2:
                each.layers[0].assign_rows([500 + day], np.ones(WIDTH))
                tso.CheckpointManager(each, tmp_path / f"backup {day} {len(callbacks)}").save()
            assert fit(each, day, callbacks=callbacks).epoch == [0]
    assert_same(state(model), state(unbroken))
    assert [
        n for n in numbers(tmp_path / "run") if not manifest(tmp_path / "run", n)["parents"]
    ] == [1]


def test_a_failed_fit_costs_no_earlier_work(tmp_path):
    fit(model := lazy(), 0, callbacks=[checkpoint := Checkpoint(tmp_path)])
    crash(train(model, 1), 6, checkpoint)
    fit(model, 2, callbacks=[checkpoint])
    assert_same(state(restored(tmp_path)), state(train(train(train(lazy(), 0), 1), 2)))


def test_the_callback_and_a_manager_share_a_model_s_folder(tmp_path):
    manager = tso.CheckpointManager(model := lazy(), tmp_path)
    manager.restore()
    fit(model, 0, callbacks=[Checkpoint(tmp_path)])
    assert manager.save() == 2
    manager.restore(1)
    fit(resized(model), 1, callbacks=[Checkpoint(tmp_path)])
    model.save(tmp_path / "model.keras")
    assert_same(state(keras.saving.load_model(tmp_path / "model.keras"))[:1], state(model)[:1])


# Resuming.


@pytest.mark.parametrize("save_freq", ["epoch", 3])
@pytest.mark.parametrize("how", ["callback", "manager", "same model"])
def test_fit_resumes_at_the_epoch_that_it_had_reached(tmp_path, save_freq, how):
    fit(unbroken := lazy(), 0, epochs=4)
    step = 6 if how == "same model" else 7  # That model keeps all of its steps.
    model = crash(lazy(), step, Checkpoint(tmp_path, save_freq), epochs=4)
    model = {"callback": lazy(seed=1), "manager": restored(tmp_path), "same model": model}[how]
    assert fit(model, 0, epochs=4, callbacks=[Checkpoint(tmp_path, save_freq)]).epoch == [2, 3]
    assert_same(state(model), state(unbroken))
    assert fit(model, 0, epochs=1).epoch == [0]


def test_a_save_after_ctrl_c_is_resumed_too(tmp_path):
    tso.CheckpointManager(crash(lazy(), 4, Checkpoint(tmp_path), epochs=2), tmp_path).save()
    assert (saves(tmp_path)[-1].epoch, saves(tmp_path)[-1].batch) == (1, 1)
    assert fit(lazy(), 0, epochs=2, callbacks=[Checkpoint(tmp_path)]).epoch == [1]


@pytest.mark.parametrize("change", ["label", "rollback", "other training"])
def test_another_fit_runs_all_of_its_epochs(tmp_path, change):
    crash(lazy(), 2, Checkpoint(tmp_path, label="monday"), steps=1, epochs=3)
    manager = tso.CheckpointManager(model := lazy(), tmp_path)
    manager.restore(1 if change == "rollback" else None)
    if change == "other training":
        train(model, 1, 1)
    manager.save()
    checkpoint = Checkpoint(tmp_path, label="tuesday" if change == "label" else "monday")
    assert fit(lazy(), 0, 1, epochs=3, callbacks=[checkpoint]).epoch == [0, 1, 2]


def test_a_program_that_counts_days_by_initial_epoch_keeps_its_own(tmp_path):
    crash(lazy(), 1, Checkpoint(tmp_path), steps=1, initial_epoch=1, epochs=3)
    crash(lazy(), 1, Checkpoint(tmp_path), steps=1, initial_epoch=1, epochs=3)
    assert saves(tmp_path)[-1].epoch == 2
    result = fit(lazy(), 0, 1, initial_epoch=5, epochs=6, callbacks=[Checkpoint(tmp_path)])
    assert result.epoch == [5]


def test_a_program_with_a_warm_start_resumes_when_it_is_restarted(tmp_path):
    fit(lazy(), 0, 1, callbacks=[Checkpoint(tmp_path)])
    tso.warm_start(model := lazy(rows=ROWS + 1), tmp_path)
    crash(model, 2, Checkpoint(tmp_path), steps=1, epochs=3)
    tso.warm_start(model := lazy(rows=ROWS + 1), tmp_path)
    assert fit(model, 0, 1, epochs=3, callbacks=[Checkpoint(tmp_path)]).epoch == [1, 2]


@pytest.mark.parametrize("load", [restored, lambda folder, model: tso.warm_start(model, folder)])
def test_an_optimizer_that_was_compiled_too_late_for_its_state_warns(tmp_path, load):
    fit(lazy(), 0, 1, callbacks=[Checkpoint(tmp_path)])
    load(tmp_path, model := make())
    model.compile(tso.LazyAdam(), "mse", run_eagerly=True)
    with pytest.warns(UserWarning, match="call `compile` before"):
        fit(model, 0, 1, callbacks=[Checkpoint(tmp_path)])


def test_skipping_the_saved_batches_gives_the_unbroken_run(tmp_path):
    data = tf.data.Dataset.from_tensor_slices(batches(0, 9))
    for step in (3, 7, None):
        manager = tso.CheckpointManager(model := lazy(), tmp_path)
        done = manager.saves()[-1].batch if manager.restore() else 0
        callbacks = [Checkpoint(manager, 2, initial_batch=done), Crash(step)]
        with contextlib.suppress(KeyboardInterrupt):
            model.fit(data.skip(done), shuffle=False, verbose=0, callbacks=callbacks)
    assert [save.batch for save in manager.saves()] == [2, 4, 6, 8, None]
    assert_same(state(model), state(train(lazy(), 0, 9)))


# When it saves.


def test_saves_count_batches_across_epochs_and_executions(tmp_path):
    model = make()
    model.compile(tso.LazyAdam(), "mse", steps_per_execution=2)
    fit(model, 0, 6, epochs=2, callbacks=[Checkpoint(tmp_path, 4, label="x")])
    found = [(save.label, save.step, save.epoch, save.batch) for save in saves(tmp_path)]
    assert found == [("x", 4, 0, 4), ("x", 8, 1, 2), ("x", 12, None, None)]


@pytest.mark.parametrize("order", list(itertools.permutations("CHL")), ids="".join)
def test_an_epoch_is_saved_after_every_end_hook_and_before_any_begin_hook(tmp_path, order):
    def begin(epoch, logs):
        if epoch:
            raise KeyboardInterrupt

    other = Lambda(begin, lambda *_: model.weights[-1].assign([100.0]))
    callbacks = {"C": Checkpoint(tmp_path), "H": keras.callbacks.History(), "L": other}
    with pytest.raises(KeyboardInterrupt):
        fit(model := lazy(), 0, 1, epochs=2, callbacks=[callbacks[each] for each in order])
    assert (restored(tmp_path).get_weights()[-1], saves(tmp_path)[-1].epoch) == ([100], 1)


def test_a_save_has_what_later_callbacks_change(tmp_path):
    def change(*_):
        model.test_on_batch(np.arange(2), np.ones(2)), model.reset_metrics()
        model.weights[-1].assign_add([100.0])

    later = Lambda(on_epoch_end=change, on_train_end=change)
    result = fit(model := lazy(), 0, epochs=2, callbacks=[Checkpoint(tmp_path), later])
    manager, biases = tso.CheckpointManager(model, tmp_path), []
    for number in numbers(tmp_path):
        manager.restore(number), biases.append(round(model.get_weights()[-1][0] / 100))
    assert (result.epoch, biases) == ([0, 1], [1, 3])


@pytest.mark.parametrize("order", [*itertools.permutations("CEH"), "CE", "EC"], ids="".join)
def test_the_last_save_has_the_weights_that_early_stopping_restored(tmp_path, order):
    stop = keras.callbacks.EarlyStopping("loss", mode="max", restore_best_weights=True)
    callbacks = {"C": Checkpoint(tmp_path), "E": stop, "H": keras.callbacks.History()}
    result = fit(model := lazy(), 0, epochs=5, callbacks=[callbacks[each] for each in order])
    assert len(result.epoch) < 5
    assert_same(restored(tmp_path).get_weights(), stop.best_weights)
    before = numbers(tmp_path)
    model.set_weights(stop.best_weights)
    assert numbers(tmp_path) == before
    assert not {"get_weights", "set_weights", "reset_metrics"} & vars(model).keys()


def test_weights_that_are_set_after_the_fit_are_not_saved_unasked(tmp_path):
    taken = []
    model, watch = lazy(), Lambda(on_epoch_begin=lambda *_: taken.append(model.get_weights()))
    fit(model, 0, callbacks=[Checkpoint(tmp_path), watch])
    model.set_weights(model.get_weights())
    assert numbers(tmp_path) == [1]


class Halving(keras.callbacks.Callback):
    """As `ReduceLROnPlateau`, but without state of its own, which no save holds."""

    def on_epoch_end(self, epoch, logs=None):
        self.model.optimizer.learning_rate = float(self.model.optimizer.learning_rate) / 2


OTHER_CALLBACKS = {
    "swapped averages": lambda: keras.callbacks.SwapEMAWeights(swap_on_epoch=True),
    "scheduler": lambda: keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2),
    "plateau": Halving,
}


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize(
    "other, use_ema",
    [*((other, True) for other in OTHER_CALLBACKS), ("scheduler", False), ("plateau", False)],
)
def test_a_resumed_fit_ends_as_an_unbroken_one_in_any_order(tmp_path, other, use_ema, is_first):
    def run(folder, *more):
        model = lazy(tso.SGD(0.5, use_ema=use_ema, ema_momentum=0.9))
        callbacks = [Checkpoint(tmp_path / folder), OTHER_CALLBACKS[other]()]
        with contextlib.suppress(KeyboardInterrupt):
            fit(model, 0, 1, epochs=3, callbacks=[*callbacks[:: 1 if is_first else -1], *more])
        return model

    run("broken", Crash(2))
    assert saves(tmp_path / "broken")[-1].epoch == 2
    assert_same(state(run("broken")), state(run("unbroken")), exact=False)


def test_a_nan_day_raises_and_the_next_goes_on_from_the_day_before(tmp_path):
    fit(lazy(), 0, callbacks=[Checkpoint(tmp_path, max_to_keep=1)])
    callbacks = [keras.callbacks.TerminateOnNaN(), Checkpoint(tmp_path)]
    with pytest.raises(ValueError, match="embeddings' holds a NaN"):
        lazy().fit(np.arange(4), np.full(4, np.nan), callbacks=callbacks, verbose=0)
    fit(model := lazy(), 1, callbacks=callbacks)
    assert_same(state(model), state(train(train(lazy(), 0), 1)))


# Which saves stay. A table this small is always saved in full.


@pytest.mark.parametrize("is_cut_short", [False, True])
def test_the_save_that_a_fit_started_from_outlives_it(tmp_path, is_cut_short):
    fit(lazy(rows=40), 0, 1, callbacks=[Checkpoint(tmp_path, max_to_keep=1, label="good")])
    bad = Checkpoint(tmp_path, max_to_keep=1, label="bad")
    if is_cut_short:
        crash(lazy(rows=40), 3, bad, steps=1, epochs=4)
    fit(model := lazy(rows=40), 0, 1, epochs=4, callbacks=[bad])
    manager = tso.CheckpointManager(model, tmp_path, max_to_keep=1)
    manager.save()
    assert numbers(tmp_path) == ([1, 3, 6] if is_cut_short else [1, 6])
    fit(model, 0, 1, callbacks=[bad])
    assert numbers(tmp_path) == [6, 7]


def test_a_day_of_several_fits_can_be_undone(tmp_path):
    for label in ("good", "bad", "bad", "bad"):
        fit(lazy(rows=40), 0, 1, callbacks=[Checkpoint(tmp_path, max_to_keep=1, label=label)])
    assert [save.label for save in saves(tmp_path)] == ["good", "bad", "bad"]


@pytest.mark.parametrize("is_same_process", [False, True])
def test_the_callback_keeps_as_many_saves_as_the_run_does(tmp_path, is_same_process):
    manager = tso.CheckpointManager(model := lazy(rows=40), tmp_path, max_to_keep=None)
    if not is_same_process:
        manager.save()
        model = lazy(rows=40)
    fit(model, 0, 1, epochs=4, callbacks=[Checkpoint(tmp_path)])
    assert numbers(tmp_path)[:4] == [1, 2, 3, 4]
