"""One worker of a cluster with sharded tables: `sharded.py FOLDER DEVICES CASE...`."""

import contextlib
import functools
import sys
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.distribute import collective_all_reduce_strategy

import tf_sparse_opt as tso
from support import cuda, harness, increments, placed, shared_losses
from support.clusters import feeding, fits, multi_worker
from support.clusters.launch import own_folder, record
from support.options import OPTIONS
from support.placed import ROWS, WIDTH, Loop
from support.speed import speed_up


def loop(strategy, name, arguments, traced=False):
    """It compares each step with the float64 reference."""
    run = Loop(strategy, "sharded", name, arguments, traced)
    run.run()
    return [variable.numpy() for variable in (*run.variables, *run.optimizer.variables)]


RULES = {
    f"rule_{name}": functools.partial(loop, name=name, arguments=arguments)
    for name, arguments in dict(harness.CASES).items()
}
WITH_OPTIONS = {
    f"option_{option}": functools.partial(loop, name="NovoGrad", arguments=arguments)
    for option, arguments in OPTIONS.items()
}
TRACED = {
    f"traced_{case}": functools.partial(loop, name=name, arguments=arguments, traced=True)
    for case, (name, arguments) in {
        "together": ("NovoGrad", {**OPTIONS["together"], "fused": False}),
        "defer": ("SGD", {"idle_rows": "defer", "momentum": 0.5, **OPTIONS["accumulation"]}),
    }.items()
}


def faults(strategy):
    """Only the last replica has the overflow, which is in a row of the first, or the bad id."""
    run = Loop(strategy, "sharded", "Adam", {}, True, lambda o: tso.LossScaleOptimizer(o, 8))
    ids = [1, 2, 4, 5, 7]
    run.step([*ids, 3])
    run.step([*ids, 0], factor=np.inf)
    for bad in (ROWS, -1):
        with pytest.raises(tf.errors.InvalidArgumentError, match=rf"\[{bad}\].*has 13 rows"):
            run.step([*ids, bad])
        run.check()

    def apply():
        is_last = tf.distribute.get_replica_context().replica_id_in_sync_group > 0
        gradient = tf.IndexedSlices(tf.ones([1, WIDTH]), tf.cast([is_last], tf.int64) * ROWS)
        run.optimizer.apply([gradient, tf.ones(2)])

    with pytest.raises(tf.errors.InvalidArgumentError, match=r"\[13\].*has 13 rows"):
        tf.function(lambda: strategy.run(apply))()
    run.step([*ids, 0])
    assert int(run.optimizer.skipped_steps.numpy()) == 1
    return [variable.numpy() for variable in run.optimizer.variables]


def bad_id_in_fit(strategy):
    model = placed.model_on(strategy, "sharded", tso.Adam, layer=tso.layers.EmbeddingBag)
    before, (ids, targets) = model.get_weights(), harness.table_data(6, ROWS)
    ids[-1, -1] = ROWS
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"\[13\].*has 13 rows"):
        model.fit(ids, targets, verbose=0)
    harness.assert_identical(model.get_weights(), before)
    assert int(model.optimizer.iterations.numpy()) == 0
    return placed.fit(model).get_weights()


def dense_gradient(strategy):
    run = Loop(strategy, "sharded", "RowwiseAdam", {"clipnorm": 1.0})
    dense, count = np.arange(39.0).reshape(13, 3), strategy.num_replicas_in_sync
    strategy.run(lambda: run.optimizer.apply([tf.constant(dense, tf.float32), tf.ones(2)]))
    run.reference.step([count * dense, [count] * 2])
    run.check()
    return [run.variables[0].numpy()]


def out_of_step(strategy):
    """The workers look up tables of different shapes."""
    with strategy.scope():
        tables = [tso.layers.Embedding(rows, 2, "ones", placement="sharded") for rows in (8, 9)]
    with pytest.raises(tf.errors.InvalidArgumentError, match="out of step"), strategy.scope():
        tables[strategy.cluster_resolver.task_id > 0](tf.constant([1]))
    return []


def shares(strategy):
    """A worker stores its share alone, and no op of a step has a table's size."""
    rows, count = 36000, strategy.num_replicas_in_sync  # A small table takes a pass on purpose.

    def traced(fused):
        make, bag = functools.partial(tso.Adam, fused=fused), tso.layers.EmbeddingBag
        model = placed.model_on(strategy, "sharded", make, rows, 8, layer=bag)
        graph = harness.train_step_graph(model)
        assert harness.table_sized(graph, rows // count) == []
        return model, graph

    with harness.STATIC.scope():
        traced(fused=False)
    model, graph = traced(fused=None)
    table = model.layers[0].embeddings
    if harness.CUDA_DEVICES:
        assert {"Pool", "Update"} <= cuda.kernels_in(graph)
    else:
        assert {"TsoPool", "TsoApply"} <= {op.type for op in graph.get_operations()}
    assert list(tso.audit(model, *harness.table_data(6))) == []
    stored = placed.bytes_by_device([table, *(model.optimizer.get_slot(table, n) for n in "mv")])
    np.testing.assert_allclose(stored, 3 * rows * 32 / count, atol=140)
    return []


def by_hand(strategy, folder=None):
    """Writes, a resize, and files that hold the whole table. Each worker has its own."""
    model = placed.fit(placed.model_on(strategy, "sharded", lambda: tso.Adam(0.1), rows=2), among=2)
    table, path = model.layers[0], (folder or own_folder()) / "model"
    tso.resize(model, {table: ROWS})
    table.assign_rows([5, 12], [1.0, 2.0, 3.0])
    model.optimizer.reset_rows(table.embeddings, [0])
    placed.fit(model).save(path.with_suffix(".keras"))
    with strategy.scope():
        model = placed.fit(keras.saving.load_model(path.with_suffix(".keras")))
    model.export(str(path), verbose=False)
    loaded = tf.saved_model.load(path)
    served = loaded.serve(tf.constant([[5, 1]]))
    return {"all": [*model.get_weights(), *placed.state(model.optimizer), served.numpy()]}


def one_path(strategy):
    """All workers have `ModelCheckpoint` write to the same files."""
    model, folder = placed.model_on(strategy, "sharded", tso.Adam), own_folder().parent / "files"
    folder.mkdir(exist_ok=True)
    whole, weights = folder / "model.keras", folder / "model.weights.h5"
    callbacks = [
        keras.callbacks.ModelCheckpoint(whole),
        keras.callbacks.ModelCheckpoint(weights, save_weights_only=True),
    ]
    model.fit(*harness.table_data(6, ROWS), epochs=3, callbacks=callbacks, verbose=0)
    strategy.reduce("SUM", strategy.run(lambda: tf.ones([])), None)  # Waits for all saves.
    assert sorted(folder.iterdir()) == [whole, weights]
    loaded = keras.saving.load_model(whole)
    harness.assert_close(loaded.get_weights(), model.get_weights())
    loaded.load_weights(weights)
    harness.assert_close(loaded.get_weights(), model.get_weights())
    return loaded.get_weights()


def outside_the_scope(strategy):
    """Each worker would have its own logs, and `EarlyStopping` would end only some of them."""
    model, metric = placed.model_on(strategy, "sharded"), keras.metrics.MeanAbsoluteError()
    for scope, metrics in [(contextlib.nullcontext, None), (strategy.scope, [metric])]:
        with scope():
            model.compile(tso.SGD(), "mse", metrics=metrics)
        with pytest.raises(ValueError, match="call `compile`, inside"):
            placed.fit(model)
    with strategy.scope():
        traced = fits.WithTracedStep([model])
        traced.compile(tso.SGD(), "mse", metrics=[metric])
    with pytest.raises(ValueError, match="call `compile`, inside"):
        placed.fit(traced)
    return []


def outputs_of_any_dtype(strategy):
    """The last batch leaves a worker nothing."""
    words = np.array([b"", b"\xff\0a", "é".encode()], object)

    class Naming(keras.Model):
        def call(self, ids):
            return tf.gather(tf.constant(words), ids), ids > 0, tf.cast(ids, tf.uint8)

    with strategy.scope():
        model = Naming()
    ids = np.arange(8).reshape(4, 2) % 3
    outputs = model.predict(ids, batch_size=3, verbose=0)
    for output, expected in zip(outputs, (words[ids], ids > 0, ids.astype("u1")), strict=True):
        assert output.dtype == expected.dtype and output.tolist() == expected.tolist()
    return []


def publishing(strategy):
    model = placed.model_on(strategy, "sharded")
    with pytest.raises(ValueError, match="Publish from a process of its own"):
        tso.Publisher(model, own_folder()).publish()
    return []


def of_saves(strategy):
    """A keyed and a plain table, with steps and a sum of gradients pending."""
    keras.utils.set_random_seed(0)
    with strategy.scope():
        ids = keras.Input((), dtype="int64")
        kinds = {tso.layers.Embedding: 1201, tso.layers.KeyedEmbedding: 1400}
        rows = [kind(size, 4, placement="sharded")(ids) for kind, size in kinds.items()]
        model = keras.Model(ids, fits.head(*rows))
        model.compile(increments.deferring(gradient_accumulation_steps=2), "mse")
    return model


def day(model, number):
    """Unlike `fit`, it leaves steps pending."""
    model.make_train_function()
    batches = tf.data.Dataset.from_tensor_slices(increments.batches(number)).unbatch().batch(16)
    iterator = iter(model.distribute_strategy.experimental_distribute_dataset(batches))
    for _ in range(3):
        model.train_function(iterator)
    return model


def state(model):
    return [*model.get_weights(), *placed.state(model.optimizer)]


def saving(strategy, folder=None):
    """A full save and two increments."""
    model = of_saves(strategy)
    manager = tso.CheckpointManager(model, folder or own_folder().parent / "run")
    model.optimizer.build(model.trainable_variables)
    assert [day(model, number) and manager.save() for number in range(3)] == [1, 2, 3]
    return {"saved": state(model), "resumed": state(day(model, 3))}


def as_fixture(strategy):
    """On two workers, it writes beside their folders what `fixtures/v*/sharded_saves` hold."""
    for name, values in saving(strategy).items():
        if strategy.extended.should_checkpoint:
            np.savez_compressed(own_folder().parent / name, *values)


def resuming(strategy, folder=None):
    model = of_saves(strategy)
    manager = tso.CheckpointManager(model, folder or own_folder().parent / "earlier", 1)
    assert manager.restore() == 3
    result = {"saved": state(model), "resumed": state(day(model, 3))}
    assert manager.save() == 4
    return result


def warm_starts(strategy):
    """From a live model, its saves and its file, into a table of another size."""
    old = placed.steps(placed.model_on(strategy, "sharded", lambda: tso.Adam(0.1, use_ema=True)))
    folder, file = own_folder().parent / "warm", own_folder() / "warm.keras"
    tso.CheckpointManager(old, folder).save(), old.save(file)

    def rows(model):
        table = model.layers[0].embeddings
        slots = (model.optimizer.get_slot(table, name) for name in ("m", "v", "average"))
        return [each.numpy()[:ROWS] for each in (table, *slots)]

    for source in (old, folder, file):
        new = placed.model_on(strategy, "sharded", lambda: tso.Adam(use_ema=True), ROWS + 4, seed=1)
        assert tso.warm_start(new, source).fresh == []
        harness.assert_close(rows(new), rows(old))
    return state(new)


def damage(strategy):
    """One worker's file of the newest save is cut short, and then a worker cannot write."""
    model, index = placed.model_on(strategy, "sharded"), strategy.cluster_resolver.task_id
    folder, table = own_folder().parent / "damaged", model.layers[0]
    manager = tso.CheckpointManager(model, folder)
    for value in (1.0, 2.0):
        table.assign_rows(range(ROWS), [value] * WIDTH), manager.save()
    if index == 1:
        (file,) = folder.glob("save-00000002.*/worker-1.npz")
        file.write_bytes(file.read_bytes()[:-9])
    with pytest.warns(UserWarning, match=r"Restoring save 1.*worker-1.npz' is damaged"):
        assert manager.restore() == 1
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises((OSError, RuntimeError), match="full"),
    ):
        if index == 1:
            patch.setattr(tso.checkpointing.saves, "write", disk_is_full)
        manager.save()
    assert manager.save() == 3
    assert len(list(folder.iterdir())) == 3 * 2  # The shard files of the failed attempt are gone.
    own = tso.CheckpointManager(model, own_folder() / "own")
    with pytest.raises(RuntimeError, match="All workers need the same folder"):
        own.save()
    return [table.embeddings.numpy()]


def disk_is_full(*arguments):
    raise OSError("The disk is full.")


def keras_2(strategy):
    return {"weights": multi_worker.fit(strategy)["weights"]}


def another_strategy(strategy):
    """The chief makes it last, when the other worker has already asked it for a sum."""
    if strategy.cluster_resolver.task_id == 0:
        time.sleep(2)
    other = tso.distribute.MultiWorkerMirroredStrategy()
    assert other.reduce("SUM", other.run(lambda: tf.ones(()))) == 2
    models = [placed.model_on(each, "sharded", tso.SGD) for each in (strategy, other)]
    harness.assert_identical(*(placed.fit(model).get_weights() for model in models))
    return models[0].get_weights()


CHECKS = {
    case.__name__: case
    for case in (
        one_path,
        faults,
        bad_id_in_fit,
        dense_gradient,
        out_of_step,
        shares,
        outside_the_scope,
        outputs_of_any_dtype,
        feeding.shuffling,
        feeding.own_data,
        feeding.own_data_in_fit,
        feeding.in_functions,
        shared_losses.on_one_batch,
        publishing,
        damage,
        warm_starts,
    )
}
OTHERS = {
    case.__name__: case
    for case in (
        by_hand,
        saving,
        as_fixture,
        resuming,
        keras_2,
        another_strategy,
        multi_worker.in_a_branch,
        feeding.from_files,
        feeding.from_python,
    )
}
CASES = RULES | WITH_OPTIONS | TRACED | CHECKS | OTHERS | fits.CASES


def strategy_with(devices):
    """TensorFlow gives a worker several devices only if they are GPUs."""
    if devices > 1:
        cpu, each = (
            tf.config.list_physical_devices("CPU")[0],
            tf.config.LogicalDeviceConfiguration(),
        )
        tf.config.set_logical_device_configuration(cpu, [each] * devices)
        collective_all_reduce_strategy.CollectiveAllReduceExtended._initialize_local_devices = (
            lambda _, __, worker_device: (
                tuple(f"{worker_device}/device:CPU:{i}" for i in range(devices)),
                "CPU",
            )
        )
    return tso.distribute.MultiWorkerMirroredStrategy()


if __name__ == "__main__":
    speed_up()
    cluster = strategy_with(int(sys.argv[2]))
    with cuda.on_host() if "CPU" in harness.CUDA_DEVICES else contextlib.nullcontext():
        for case in sys.argv[3:]:
            record(case, CASES[case], cluster)
