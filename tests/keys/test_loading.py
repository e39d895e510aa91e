"""When a keyed layer is given other weights, no key gets the optimizer state of another."""

import contextlib
import copy
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tf_sparse_opt as tso
from daily_serving import follow
from support import keyed, serving
from support.clusters.launch import Cluster
from support.harness import assert_identical
from support.keyed import KEYS, WIDTH, Loop, ints, keys_of, layer_of
from support.options import EMA, OPTIONS
from tf_sparse_opt.storage import rows

SKIP = {"idle_rows": "skip"}
DEFER = {"momentum": 0.75, "idle_rows": "defer", "weight_decay": 0.25}
A, B, C, D, E, F = KEYS[:6]


@pytest.mark.parametrize(
    "name, arguments",
    [
        ("Adam", SKIP),
        ("RowwiseAdagrad", SKIP | EMA),
        ("SGD", DEFER),
        ("Adam", {"idle_rows": "update"}),
        ("Adam", SKIP | OPTIONS["accumulation"] | {"gradient_accumulation_steps": 4}),
        ("Adam", SKIP | OPTIONS["together"]),
    ],
    ids=["skip", "ema", "defer", "update", "accumulation", "together"],
)
def test_a_key_keeps_its_state_only_with_its_row(name, arguments):
    Loop(4, name, arguments).run_there_and_back()


@pytest.mark.parametrize("count, placement", [(2, None), (3, "sharded"), (2, "host")])
def test_in_each_placement_and_in_parts(count, placement, monkeypatch):
    loop = Loop(4, "SGD", DEFER, count, placement=placement)
    loop.run_there_and_back(lambda: monkeypatch.setattr(rows, "CHUNK_ELEMENTS", 2))


@pytest.mark.slow
def test_on_two_workers_that_share_out_the_table(tmp_path):
    with contextlib.closing(Cluster("keyed_edits.py", tmp_path, "worker", worker=2)) as cluster:
        assert_identical(*cluster.results("edits"))
        assert_identical(*cluster.results("coming_back"))
        first, second = cluster.results("unknown")
    assert first[0].all() and len({row.tobytes() for row in (*first, *second)}) == 1


def test_in_a_split_optimizer_with_loss_scaling():
    Loop(4, "Adam", SKIP, wrap=wrapped).run_there_and_back()


def wrapped(inner):
    return tso.LossScaleOptimizer(tso.SplitOptimizer(inner, keras.optimizers.Adam()), 8)


def not_compiled(layer):
    return keras.Sequential([keras.Input((), dtype="int64"), layer])


@pytest.mark.filterwarnings("ignore:.*(holds none|holds no optimizer)")
@pytest.mark.parametrize("way", ["layer", "weights", "checkpoint", "manager"])
def test_each_way_to_restore_the_layer_alone(way, tmp_path):
    loop, path = Loop(4, "SGD", DEFER), str(tmp_path / "m.weights.h5")

    def save():
        weights, alone = loop.layer.get_weights(), not_compiled(loop.layer)
        if way == "weights":
            alone.save_weights(path)
            return lambda: loop.model.load_weights(path)
        if way == "checkpoint":
            tf.train.Checkpoint(alone).write(path)
            return lambda: tf.train.Checkpoint(alone).read(path).assert_consumed()
        if way == "manager":
            tso.CheckpointManager(alone, path).save()
            return tso.CheckpointManager(loop.model, path).restore
        return lambda: loop.layer.set_weights(weights)

    loop.run_there_and_back(save)


some_keys = st.lists(st.sampled_from(KEYS[:7]), max_size=3)


@settings(max_examples=min(settings().max_examples, 10))
@given(
    st.lists(st.tuples(some_keys, some_keys, st.integers(0, 4)), min_size=2, max_size=4),
    st.integers(1, 2),
)
def test_drawn_ways_back_and_forth(rounds, min_count):
    loop, remembered = Loop(3, "Adam", SKIP, min_count=min_count), []
    for keys, removed, choice in rounds:
        remembered.append(loop.remember())
        loop.step(keys * 2), loop.remove(removed[:1]), loop.step(removed)
        remembered.append(loop.remember())
        loop.go_back(remembered[choice % len(remembered)])
    loop.step(KEYS[:3] * 2)


def test_its_own_weights_change_nothing_even_within_a_step():
    """The second lookup brings back a key that the first has evicted, which keeps its state."""
    states = []
    for sets in (False, True):
        model = trained(compiled(tso.Adam(0.1, **EMA)), [A, B], [C, B])
        with tf.GradientTape() as tape:
            loss = model(ints([D, B]), training=True) + model(ints([A, B]), training=True)
        if sets:
            model.set_weights(model.get_weights())
        model.optimizer.apply(tape.gradient(loss, model.trainable_variables))
        if sets:
            model.set_weights(model.get_weights())
        states.append(keyed.state(model))
    assert_identical(*states)


class OptimizerFirst(keras.Model):
    """Keras loads attributes in the order of their names."""

    def __init__(self, layer, optimizer):
        super().__init__()
        self.an_optimizer, self.table = optimizer, layer

    def call(self, keys, training=False):
        return self.table(keys, training=training)


def compiled(optimizer=None, is_optimizer_first=False, **arguments):
    layer, optimizer = layer_of(3, **arguments), optimizer or tso.SGD(0.1, **DEFER)
    model = OptimizerFirst(layer, optimizer) if is_optimizer_first else not_compiled(layer)
    model(ints([0]))
    model.compile(optimizer, "mse")
    return model


def trained(model, *batches):
    for keys in batches:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((model(ints(keys), training=True) - 2) ** 2)
            loss = model.optimizer.scale_loss(loss)
        model.optimizer.apply(
            tape.gradient(loss, model.trainable_variables), model.trainable_variables
        )
    model.optimizer.flush()
    return model


BEFORE, BETWEEN, AFTER = ([A, B], [C, B]), ([D, B], [E, B]), ([A, B, C], [F, C])


def saver(way, folder):
    """A function that saves a model with its optimizer, and gives one that restores any model."""

    def to_file(model):
        path = folder / ("m.keras" if way == "keras" else "m.weights.h5")
        model.save(path) if way == "keras" else model.save_weights(path)
        return lambda model: model.load_weights(path)

    def to_checkpoint(model):
        path = tf.train.Checkpoint(model).write(str(folder / "checkpoint"))
        return lambda model: tf.train.Checkpoint(model).read(path)

    def by_hand(model):
        weights, count = keyed.state(model), len(model.weights)

        def restore(model):
            calls = [(model, weights[:count]), (model.optimizer, weights[count:])]
            for owner, own in calls[:: -1 if way == "optimizer, then model" else 1]:
                owner.set_weights(own)

        return restore

    return by_hand if "then" in way else to_checkpoint if way == "checkpoint" else to_file


BY_HAND = ["model, then optimizer", "optimizer, then model"]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "way, wrap",
    [
        *((way, None) for way in ["weights", "optimizer first", "keras", "checkpoint", *BY_HAND]),
        *((way, wrapped) for way in ["optimizer first", "checkpoint", BY_HAND[1]]),
    ],
)
def test_with_its_optimizers_state_a_trained_model_resumes_bit_for_bit(way, wrap, tmp_path):
    optimizer = wrap and wrap(tso.Adam(0.1))
    model = trained(compiled(optimizer, way == "optimizer first"), *BEFORE)
    restore = saver(way, tmp_path)(model)
    expected = keyed.state(trained(model, *AFTER))
    earlier = trained(model, *BETWEEN).get_weights()
    for times in (1, 2):
        for _ in range(times):
            restore(model)
        assert_identical(keyed.state(trained(model, *AFTER)), expected)
    if way not in BY_HAND:
        model.set_weights(earlier), restore(model)
        assert_identical(keyed.state(trained(model, *AFTER)), expected)


@pytest.mark.parametrize(
    "way, is_built",
    [("weights", False), ("checkpoint", False)]
    + [(way, True) for way in ["weights", "checkpoint", *BY_HAND]],
)
def test_weights_that_are_set_after_a_restore_do_not_get_its_state(way, is_built, tmp_path):
    source = compiled()
    earlier = trained(source, *BEFORE).get_weights()
    restore, model = saver(way, tmp_path)(trained(source, *BETWEEN)), compiled(seed=6)
    if is_built:
        model.optimizer.build(model.trainable_variables)
    restore(model)
    for each in (source, model):
        each.set_weights(earlier), trained(each, *AFTER)
    assert_identical(keyed.state(model), keyed.state(source))


def test_a_second_file_keeps_its_state_for_an_optimizer_that_is_not_built(tmp_path):
    source, model = compiled(), compiled()
    for batches in (BEFORE, BETWEEN):
        saver("weights", tmp_path)(trained(source, *batches))(model)
    assert_identical(*(keyed.state(trained(each, *AFTER)) for each in (model, source)))


def test_a_new_model_keeps_state_that_was_assigned_before_its_weights():
    source, model = trained(compiled(), *BEFORE), compiled()
    model.optimizer.build(model.trainable_variables)
    for own, other in zip(model.optimizer.variables, source.optimizer.variables, strict=True):
        own.assign(other)
    model.set_weights(source.get_weights())
    assert_identical(*(keyed.state(trained(each, *AFTER)) for each in (model, source)))


def epochs_of(*targets):
    """Each epoch has one batch, of keys that evict those of the epoch before."""
    data = np.arange(3 * len(targets)), np.repeat(targets, 3)[:, None] * np.ones(WIDTH)
    dataset = tf.data.Dataset.from_tensor_slices(data).batch(3)
    return {"x": dataset, "epochs": len(targets), "steps_per_epoch": 1, "shuffle": False}


def test_after_early_stopping_the_dropped_epochs_leave_no_trace_in_the_keys(tmp_path):
    found = []
    for number, target in enumerate((50.0, -50.0)):
        model = compiled(tso.Adam(0.1, **EMA))
        manager = tso.CheckpointManager(model, tmp_path / f"run{number}")
        publisher = tso.Publisher(model, tmp_path / f"served{number}")
        stop = keras.callbacks.EarlyStopping("loss", restore_best_weights=True)
        saves = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_, m=manager, p=publisher: (m.save(), p.publish())
        )
        model.fit(**epochs_of(1.0, target), callbacks=[stop, saves], verbose=0)
        assert keys_of(model.layers[0]) == {0, 1, 2}
        manager.save(), publisher.publish()
        serving.assert_serves(follow(tmp_path / f"served{number}"), model, np.arange(6))
        resumed = compiled(tso.Adam(0.1, **EMA))
        tso.CheckpointManager(resumed, manager.directory).restore()
        assert_identical(keyed.state(resumed), keyed.state(model))
        swap = keras.callbacks.SwapEMAWeights()
        loss = model.evaluate(np.arange(3), np.ones((3, WIDTH)), callbacks=[swap], verbose=0)
        found.append([np.array(loss), trained(model, [0, 1, 2]).layers[0].items()[1]])
    assert_identical(*found)


def test_backup_and_restore_takes_a_live_model_back_with_its_state(tmp_path):
    def fail(epoch, _):
        if epoch == 1:
            raise RuntimeError("The job was stopped.")

    model, backup = compiled(tso.Adam(0.1)), keras.callbacks.BackupAndRestore(str(tmp_path / "b"))
    states, failing = [], keras.callbacks.LambdaCallback(on_epoch_end=fail)
    note = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: states.append(keyed.state(model))
    )
    with pytest.raises(RuntimeError, match="was stopped"):
        model.fit(**epochs_of(1.0, 2.0), callbacks=[failing, backup, note], verbose=0)
    model.fit(**epochs_of(1.0, 2.0), callbacks=[backup, note], verbose=0)
    assert_identical(states[2], states[1])


def test_a_master_weight_stays_only_with_its_key():
    """Each step is a quarter of the gap below 1, so three of them change a bfloat16."""
    layer = tso.layers.KeyedEmbedding(2, 1, "ones", dtype="bfloat16")
    optimizer = tso.SGD(2.0**-10, master_weights=True)

    def step(*keys):
        with tf.GradientTape() as tape:
            loss = layer(ints(keys), training=True)
        optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)

    step(1, 2)
    weights = layer.get_weights()
    step(1, 3), layer.set_weights(weights), step(1, 2), step(2)
    assert layer.items()[1].tolist() == [[1 - 2.0**-8], [1]]


def test_a_key_that_has_had_no_step_does_not_get_the_average_of_another():
    model = trained(compiled(tso.SGD(0.1, **EMA)), [A, B, C], [A, B, C])
    rows = model(ints([D, E]), training=True)
    model.optimizer.finalize_variable_values(model.trainable_variables)
    assert_identical([model(ints([D, E]))], [rows])


def test_under_a_stock_optimizer_the_loss_of_keys_is_warned_of():
    model = compiled(keras.optimizers.Adam(), evict=None)
    earlier = model.get_weights()
    model.train_on_batch(np.arange(2), np.ones((2, WIDTH)))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model.set_weights(model.get_weights())
    with pytest.warns(UserWarning, match="stock optimizer would hand on"):
        model.set_weights(earlier)


def test_weights_of_other_shapes_change_nothing():
    layer = trained(compiled(), *BEFORE).layers[0]
    before = layer.get_weights()
    with pytest.raises(ValueError, match="has weights of shapes"):
        layer.set_weights(compiled(min_count=2).get_weights())
    assert_identical(layer.get_weights(), before)


def test_a_copy_of_a_weight_is_a_variable_of_its_own():
    header = trained(compiled(), *BEFORE).weights[1]
    (other := copy.deepcopy(header)).assign(np.zeros(header.shape, np.int64))
    assert header.numpy().any() and not other.numpy().any()
