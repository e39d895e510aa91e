"""One worker of a MultiWorkerMirroredStrategy, or with the default strategy one device."""

import contextlib

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_opt as tso
from support import cuda, harness
from support.clusters.launch import own_folder, record
from support.speed import speed_up

ROWS = 5003
#: For each step, the sizes of the two workers' batches.
SPLITS = [(4, 4), (5, 0), (0, 3), (0, 0), (2, 6)]
#: For each step, what the two workers add to the table's gradient, once scaled, at one index.
OVERFLOWS = [(0, 0), (0, np.inf), (0, 0), (np.nan, 0), (2e38, 2e38), (0, 0), (0, 0)]
SIGNATURE = [tf.TensorSpec([None, 2], tf.int32), tf.TensorSpec([None, 1]), tf.TensorSpec([None])]


def own(strategy, parts):
    """This worker's part, or on one device all of them."""
    if strategy.num_replicas_in_sync == 1:
        return parts
    return [parts[strategy.cluster_resolver.task_id]]


def batch(strategy, split, seed):
    arrays = harness.table_data(sum(split), among=6, seed=seed)
    return [np.concatenate(own(strategy, np.split(array, split[:1]))) for array in arrays]


def outcome(front, model, optimizer, graph):
    return {
        "weights": [harness.as_array(variable) for variable in model.weights],
        "state": [harness.as_array(variable) for variable in front.state(optimizer)],
        "table_sized": harness.table_sized(graph, ROWS),
        "ops": {op.type for op in harness.all_operations(graph)},
    }


def custom_loop(strategy, front, make_optimizer, steps, build_in_trace=True):
    with strategy.scope():
        model, optimizer = harness.table_model(front, ROWS), make_optimizer()
        if not build_in_trace:
            front.build(optimizer, model.trainable_variables)

    def on_replica(ids, targets, injected):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(tf.reduce_sum(tf.square(model(ids) - targets)) / 8)
        table, *others = tape.gradient(loss, model.trainable_variables)
        table = tf.IndexedSlices(
            tf.concat([table.values, tf.tile(injected[:, None], [1, 4])], 0),
            tf.concat([table.indices, tf.zeros_like(injected, table.indices.dtype)], 0),
        )
        optimizer.apply_gradients(zip([table, *others], model.trainable_variables, strict=True))

    step = tf.function(lambda *data: strategy.run(on_replica, data), input_signature=SIGNATURE)
    for seed, (split, injected) in enumerate(steps):
        step(*batch(strategy, split, seed), np.float32(injected))
    return optimizer, outcome(front, model, optimizer, step.get_concrete_function().graph)


def plain(strategy, front, name, **options):
    def make():
        return getattr(front.ours, name)(
            harness.RATE, **{"idle_rows": "skip"} | dict(harness.CASES)[name] | options
        )

    steps = [(split, []) for split in SPLITS]
    return custom_loop(strategy, front, make, steps, build_in_trace=bool(options))[1]


def with_options(strategy, front):
    options = {"global_clipnorm": 0.25, "gradient_accumulation_steps": 2, "use_ema": True}
    return plain(strategy, front, "Adam", fused=False, **options)


def overflows(strategy, front):
    def make():
        inner = front.ours.NovoGrad(harness.RATE)
        return front.ours.LossScaleOptimizer(inner, initial_scale=512.0, dynamic_growth_steps=2)

    steps = [((4, 4), own(strategy, injected)) for injected in OVERFLOWS]
    optimizer, result = custom_loop(strategy, front, make, steps)
    scale = optimizer.loss_scale if front.is_legacy else optimizer.dynamic_scale
    return {**result, "scale": float(scale.numpy()), "skips": int(optimizer.skipped_steps.numpy())}


class Hooked(tso.legacy.Adagrad):
    def _resource_apply_sparse(self, grad, var, indices, apply_state=None):
        return super()._resource_apply_sparse(tf.tanh(grad), var, indices, apply_state)


def in_a_branch(strategy):
    """The weights from two optimizers of Keras 2 that the loss scaler calls in a branch."""

    def weights(inner):
        def make():
            return tso.legacy.LossScaleOptimizer(inner(harness.RATE), initial_scale=8.0)

        steps = [(split, []) for split in SPLITS]
        return custom_loop(strategy, harness.LEGACY, make, steps, False)[1]["weights"]

    return {"hooked": weights(Hooked), "stock": weights(harness.LEGACY.stock.Adagrad)}


def fit(strategy):
    with strategy.scope():
        model = harness.table_model(harness.LEGACY, ROWS)
        inner = tso.legacy.NovoGrad(harness.RATE, weight_decay=0.125, clipnorm=0.5)
        model.compile(tso.legacy.LossScaleOptimizer(inner), "mse")
    data = tf.data.Dataset.from_tensor_slices(harness.table_data(32)).batch(8)
    model.fit(data, epochs=2, verbose=0)
    return outcome(harness.LEGACY, model, model.optimizer, harness.train_step_graph(model))


def keyed(strategy):
    """The workers draw different seeds, and the first one's holds."""
    keras.utils.set_random_seed(own(strategy, [0, 1])[0])
    with strategy.scope():
        layer, optimizer = tso.layers.KeyedEmbeddingBag(3, 4, min_count=2), tso.Adam(harness.RATE)
        layer.build()

    def on_replica(keys):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(layer(keys, training=True) - 1))
        optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)

    step = tf.function(
        lambda keys: strategy.run(on_replica, (keys,)), input_signature=SIGNATURE[:1]
    )
    for seed, split in enumerate(SPLITS):
        step(batch(strategy, split, seed)[0] % 3 + seed)
    return layer.get_weights()


def checkpoints(strategy):
    """Both workers save to one folder, and restore from it."""
    with strategy.scope():
        model = keras.Sequential([keras.Input((), dtype="int64"), tso.layers.Embedding(ROWS, 2)])
    manager, numbers = tso.CheckpointManager(model, own_folder().parent / "run"), []
    for value in (1.0, 2.0):
        model.layers[0].assign_rows([7], [value, value])
        numbers.append(manager.save())
    model.layers[0].assign_rows([7], [3.0, 3.0])
    return [*numbers, manager.restore()], model.get_weights()[0][7].tolist()


def main():
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    for front in harness.FRONTS:
        for name in harness.OPTIMIZERS:
            record(f"{front}_{name}", plain, strategy, front, name)
        record(f"{front}_options", with_options, strategy, front)
        record(f"{front}_overflows", overflows, strategy, front)
    record("fit", fit, strategy)
    record("keyed", keyed, strategy)
    record("checkpoints", checkpoints, strategy)


if __name__ == "__main__":
    speed_up()
    with cuda.on_host() if "CPU" in harness.CUDA_DEVICES else contextlib.nullcontext():
        main()
