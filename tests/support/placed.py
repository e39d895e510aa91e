"""Models whose table has a placement, on one, two or three logical CPUs."""

import functools

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness, reference
from tf_sparse_opt.storage.shards import parts_of
from tf_sparse_opt.storage.variables import copies
from tf_sparse_opt.tables.table import Table

#: Neither 2 nor 3 divides it.
ROWS, WIDTH = 13, 3


@functools.cache
def strategy_of(count):
    """Without collectives, which are slow in eager steps. A strategy stands for itself."""
    if isinstance(count, tf.distribute.Strategy):
        return count
    if count == 1:
        return tf.distribute.get_strategy()
    devices = [f"CPU:{i}" for i in range(count)]
    return tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())


def model_on(count, placement, make=None, rows=ROWS, width=WIDTH, layer=None, **arguments):
    with strategy_of(count).scope():
        model = harness.table_model(
            harness.KERAS_3, rows, width, layer, placement=placement, **arguments
        )
        if make:
            model.compile(make(), "mse")
    return model


def fit(model, seed=0, among=ROWS - 2):
    data = harness.table_data(18, among, seed)
    model.fit(*data, batch_size=6, shuffle=False, verbose=0)
    return model


def steps(model, seed=0, among=ROWS - 2):
    """Those of `fit`, eagerly, and with no end of training: steps and a sum may be pending."""
    strategy = model.distribute_strategy
    ids, targets = (np.split(array, 3) for array in harness.table_data(18, among, seed))
    for batch in zip(ids, targets, strict=True):
        shares = [np.split(array, strategy.num_replicas_in_sync) for array in batch]
        by_replica = [tuple(map(tf.constant, share)) for share in zip(*shares, strict=True)]
        data = strategy.experimental_distribute_values_from_function(
            lambda context, own=by_replica: own[context.replica_id_in_sync_group]
        )
        strategy.run(model.train_step, (data,))
    return model


def train(model, seed=0, among=ROWS - 2):
    """What `fit` does, without tracing anything."""
    steps(model, seed, among).optimizer.finalize_variable_values(model.trainable_variables)
    return model


def state(optimizer):
    """The order in a set of rows depends on the shards, and its spare entries hold anything."""
    kept = (v for v in optimizer.variables if not v.name.endswith(("_places", "_members")))
    return list(map(harness.as_array, kept))


def bytes_by_device(variables):
    """What lies in memory, also where a deferring optimizer has moved it."""
    stores = [c for v in variables for part in parts_of(v.value) for c in copies(part)]
    tracked = {Table.of(store).pending for store in stores} - {None}
    stores += [s for each in tracked for b in each.backlogs for s in b.slots.values()]
    stores += [v.value for v in variables if len(parts_of(v.value)) > 1]
    total = {}
    for store in stores:
        device = tf.DeviceSpec.from_string(store.device).device_index
        total[device] = total.get(device, 0) + harness.stored(store).nbytes
    return [total[device] for device in sorted(total)]


class Loop:
    """A custom loop on a table and a dense weight, beside the float64 reference."""

    def __init__(self, count, placement, name, arguments, traced=False, wrap=lambda inner: inner):
        self.strategy, self.rng = strategy_of(count), np.random.default_rng(0)
        arguments = {"idle_rows": "skip"} | arguments
        weights = [self.rng.normal(size=(ROWS, WIDTH)), self.rng.normal(size=2)]
        with self.strategy.scope():
            self.layer = tso.layers.Embedding(ROWS, WIDTH, placement=placement, weights=weights[0])
            self.variables = [self.layer.embeddings, harness.KERAS_3.variable(weights[1])]
            self.optimizer = wrap(getattr(tso, name)(harness.RATE, **arguments))
            self.optimizer.build(self.variables)
        arguments = {key: value for key, value in arguments.items() if key != "fused"}
        if arguments.get("idle_rows") == "defer":
            arguments["idle_rows"] = "update"
        self.reference = reference.Reference(name, weights, harness.RATE, **arguments)
        share = tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, WIDTH]), tf.TensorSpec([2])
        signature = [[share] * self.strategy.num_replicas_in_sync]
        self.function = tf.function(self._run, input_signature=signature) if traced else self._run

    def _run(self, by_replica):
        def on_replica(ids, pull, dense):
            with tf.GradientTape() as tape:
                loss = self.optimizer.scale_loss(tf.reduce_sum(self.layer(ids) * pull))
            gradients = [tape.gradient(loss, self.variables[0]), self.optimizer.scale_loss(dense)]
            self.optimizer.apply(gradients, self.variables)

        values = self.strategy.experimental_distribute_values_from_function(
            lambda context: by_replica[context.replica_id_in_sync_group]
        )
        self.strategy.run(on_replica, values)

    def step(self, ids, factor=1.0):
        """The replicas share out the ids. A `factor` that is not finite makes a skipped step."""
        count = self.strategy.num_replicas_in_sync
        ids, pull = np.array(ids, np.int64), self.rng.normal(size=(len(ids), WIDTH))
        dense, pull[-1:] = self.rng.normal(size=(count, 2)), factor * pull[-1:]
        shares = zip(np.array_split(ids, count), np.array_split(pull, count), dense, strict=True)
        self.function(
            [(tf.constant(i), *(tf.constant(x, tf.float32) for x in r)) for i, *r in shares]
        )
        if np.isfinite(factor):
            self.reference.step([harness.sparse(pull, ids), dense.sum(axis=0)])
        self.check()

    def check(self, expected=None):
        weights = list(map(harness.as_array, self.variables))
        harness.assert_close(weights, expected or self.reference.weights, slack=2)

    def run(self):
        """In some steps all ids lie in one shard of two and of three, and in one there are none."""
        for ids in ([0, 1, 2, 1, 5, 12], [0, 6, 6], [1, 7], [], [3, 8, 3, 4], [2], [5, 1, 9]):
            self.step(ids)
        self.optimizer.finalize_variable_values(self.variables)
        self.check(self.reference.averages if self.reference.o.use_ema else None)


def classifier(count, placement, make, rows=ROWS, **arguments):
    with strategy_of(count).scope():
        inputs = keras.Input((WIDTH,)), keras.Input((), dtype="int64")
        initial = keras.initializers.RandomNormal(seed=0)
        head = tso.layers.PartialFC(
            rows, centers_initializer=initial, chunk_size=2, placement=placement, **arguments
        )
        model = keras.Model(inputs, head(*inputs))
        model.compile(make())
    return model, head
