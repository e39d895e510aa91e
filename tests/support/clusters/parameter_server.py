"""A task of a ParameterServerStrategy. Given the default strategy, the same work on one device."""

import json
import os

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness
from support.clusters.launch import error_of, own_folder, record
from support.speed import speed_up

ROWS = 5003
CASES = {name: (name, dict(harness.CASES)[name]) for name in harness.OPTIMIZERS}
CASES["clipnorm"] = "SGD", {"clipnorm": 0.125}
CASES["options"] = (
    "Adam",
    {"global_clipnorm": 0.25, "gradient_accumulation_steps": 2, "use_ema": True},
)
CASES["fused"] = "NovoGrad", {"fused": True, "clipnorm": 0.125, "amsgrad": True}


def batches():
    """The first reaches both shards, the second only the first shard, the third only the other."""
    for seed, (stride, offset) in enumerate([(1000, 0), (1, 0), (1, ROWS - 6), (1000, 0)]):
        ids, targets = harness.table_data(8, among=6, seed=seed)
        yield ids * stride + offset, targets


def make_model(front):
    model = harness.table_model(front, ROWS)
    # An initializer gives shards other numbers than it gives the whole table.
    values = np.random.default_rng(0).uniform(-1, 1, (ROWS, 4))
    model.layers[0].embeddings.assign(tf.constant(values, tf.float32))
    return model


def joined(variable):
    return harness.as_array(tf.convert_to_tensor(variable))


class Loop:
    def __init__(self, coordinator, case, front=harness.LEGACY):
        strategy = coordinator.strategy if coordinator else tf.distribute.get_strategy()
        name, arguments = CASES[case]
        with strategy.scope():
            self.model = model = make_model(front)
            self.optimizer = getattr(front.ours, name)(
                harness.RATE, **{"idle_rows": "skip"} | arguments
            )

        def on_replica(ids, targets):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(ids) - targets))
            gradients = tape.gradient(loss, model.trainable_variables)
            self.optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))

        self.coordinator = coordinator
        self.step = tf.function(lambda *data: strategy.run(on_replica, data))
        self.checkpoint = tf.train.Checkpoint(model=model, optimizer=self.optimizer)

    def train(self, part=slice(None)):
        for data in list(batches())[part]:
            data = tuple(map(tf.constant, data))
            if self.coordinator:
                self.coordinator.schedule(self.step, data)
                self.coordinator.join()
            else:
                self.step(*data)
        return outcome(self.model, self.step.get_concrete_function(*data).graph)


def outcome(model, graph):
    table, dense = model.layers[0].embeddings, model.layers[-1]
    operations = list(harness.all_operations(graph))
    return {
        "weights": [joined(variable) for variable in (table, dense.kernel, dense.bias)],
        "devices": [shard.handle.device for shard in getattr(table, "variables", [])],
        "table_sized": harness.table_sized(graph, ROWS // 2),
        "fused_on": {op.device for op in operations if op.type == "TsoApply"},
        "row_writes_on": {op.device for op in operations if op.type == "ResourceScatterUpdate"},
    }


def train(coordinator, case, front=harness.LEGACY):
    return Loop(coordinator, case, front).train()


def save_halfway(coordinator, case, prefix):
    loop = Loop(coordinator, case)
    loop.train(slice(2))
    return loop.checkpoint.write(str(prefix))


def resume(coordinator, case, prefix, built):
    loop = Loop(coordinator, case)
    if built:
        loop.train(slice(1))
    status = loop.checkpoint.read(str(prefix))
    result = loop.train(slice(2, None))
    status.assert_consumed()
    return result


def fit(strategy):
    with strategy.scope():
        model = make_model(harness.LEGACY)
        model.compile(tso.legacy.NovoGrad(harness.RATE, clipnorm=0.125), "mse")
    # The worker may start the data anew at any epoch, so every batch is the same.
    data = tf.data.Dataset.from_tensors(next(batches())).repeat()
    model.fit(data, epochs=2, steps_per_epoch=2, verbose=0)
    result = outcome(model, harness.train_step_graph(model))
    return {**result, "iterations": int(model.optimizer.iterations.numpy())}


def keras_3_fit(strategy, layer):
    with strategy.scope():
        model = harness.table_model(harness.KERAS_3, layer=layer)
        model.compile("sgd", "mse")
    model.fit(*harness.table_data(16), batch_size=8, verbose=0)


def loss_scale(strategy):
    with strategy.scope():
        tso.legacy.LossScaleOptimizer(tso.legacy.SGD())


def coordinate(resolver):
    partitioner = tf.distribute.experimental.partitioners.MinSizePartitioner(1024, max_shards=2)
    strategy = tf.distribute.ParameterServerStrategy(resolver, partitioner)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    for case in CASES:
        record(case, train, coordinator, case)
    record("fit", fit, strategy)
    for case in ("NovoGrad", "options"):
        prefix = own_folder() / f"checkpoint_{case}"
        record(f"saved_{case}", save_halfway, coordinator, case, prefix)
        for built in (False, True):
            record(f"resumed_{case}_{built}", resume, coordinator, case, prefix, built)
    whole = save_halfway(None, "NovoGrad", own_folder() / "checkpoint_whole")
    record("resumed_whole", resume, coordinator, "NovoGrad", whole, False)
    record("loss_scale", error_of, loss_scale, strategy)
    record("keras3_partitioned", error_of, train, coordinator, "NovoGrad", harness.KERAS_3)
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    record("keras3_whole", train, coordinator, "NovoGrad", harness.KERAS_3)
    for key, layer in {"ours": tso.layers.Embedding, "stock": keras.layers.Embedding}.items():
        record(f"keras3_fit_{key}", error_of, keras_3_fit, strategy, layer)


def main():
    config = json.loads(os.environ["TF_CONFIG"])
    job, index = config["task"]["type"], config["task"]["index"]
    if job == "chief":
        coordinate(tf.distribute.cluster_resolver.TFConfigClusterResolver())
    else:
        tso.fused_available()
        cluster = tf.train.ClusterSpec(config["cluster"])
        tf.distribute.Server(cluster, job, index, protocol="grpc").join()


if __name__ == "__main__":
    speed_up()
    main()
