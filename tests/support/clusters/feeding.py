"""Data from files and from Python, of which a strategy must give each example once, in order."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support.clusters import fits
from support.clusters.launch import own_folder

POLICY = tf.data.experimental.AutoShardPolicy
ROWS, BATCH = 60, 4


def model_on(strategy, **arguments):
    """Its weights depend on the order of the batches, and `fit` builds it."""
    with strategy.scope():
        model = keras.Sequential([tso.layers.Embedding(ROWS, 1, fits.normal(0))])
        model.compile(tso.SGD(0.3, momentum=0.5), "mse", **arguments)
    return model


def outcome(model, train, held_out, **arguments):
    """The functions make the data."""
    history = model.fit(train(), validation_data=held_out(), verbose=0, **arguments).history
    return [
        *model.get_weights(),
        history["loss"],
        history["val_loss"],
        model.optimizer.iterations.numpy(),
        model.evaluate(held_out(), verbose=0),
        model.predict(held_out(), verbose=0),
    ]


def write_files(folder, lengths):
    names = [str(folder / f"{len(lengths)}-{i}.txt") for i in range(len(lengths))]
    for name, ids in zip(
        names, np.split(np.arange(sum(lengths)), np.cumsum(lengths)), strict=False
    ):
        np.savetxt(name, ids, "%d")
    return names


def from_files(strategy, folder=None):
    """One file, and then more files than workers, of uneven lengths."""

    def example(line):
        number = tf.strings.to_number(line)
        return tf.cast(number, tf.int64), tf.sin(number)[None]

    model, results = model_on(strategy), {}
    for lengths in ([9], [7, 1, 0, 3]):
        lines = tf.data.TextLineDataset(write_files(folder or own_folder(), lengths)).map(example)
        results[str(lengths)] = outcome(
            model,
            lambda lines=lines: lines.shuffle(8, seed=1).batch(BATCH),
            lambda lines=lines: lines.batch(BATCH),
            epochs=2,
            shuffle=False,
        )
    return results


class Batches(keras.utils.PyDataset):
    """It has more batches than its queue holds. With a seed, each epoch mixes them anew."""

    def __init__(self, seed=None, count=23, **arguments):
        super().__init__(max_queue_size=2, **arguments)
        self.ids, self.seed = np.arange(count), seed

    def __len__(self):
        return -(-len(self.ids) // BATCH)

    def __getitem__(self, index):
        ids = self.ids[BATCH * index :][:BATCH]
        return ids, np.sin(ids, dtype="f4")[:, None]

    def on_epoch_end(self):
        if self.seed is not None:
            self.ids = self.ids[np.random.default_rng(self.seed).permutation(len(self.ids))]


def generator(count=ROWS):
    data = Batches(count=count)
    return (data[index] for index in range(len(data)))


def stream():
    """A dataset that cannot start over."""
    batches, specs = generator(), (tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, 1]))
    return tf.data.Dataset.from_generator(lambda: batches, output_signature=specs)


def from_python(strategy, folder=None):
    model, threaded = model_on(strategy), lambda: Batches(workers=2)
    keras.utils.set_random_seed(0)
    return {
        "threads": outcome(model, lambda: Batches(1, workers=2), threaded, epochs=2),
        "plain": outcome(model, lambda: Batches(1), Batches, epochs=2),
        "generator": outcome(model, generator, lambda: generator(11), shuffle=False),
        "stream": outcome(model, stream, Batches, shuffle=False),
        "distributed": outcome(
            model,
            lambda: strategy.experimental_distribute_dataset(stream()),
            Batches,
            shuffle=False,
        ),
    }


def epoch(strategy, dataset):
    batches = strategy.experimental_distribute_dataset(dataset)
    return sorted(int(x) for batch in batches for x in strategy.gather(batch, 0))


def shuffling(strategy):
    """Workers raise at the first batch in which they differ, and take no step on it."""
    index, numbers = strategy.cluster_resolver.task_id, tf.data.Dataset.range(64)
    tf.random.set_seed(None)
    assert epoch(strategy, numbers.shuffle(64, seed=0).batch(32)) == list(range(64))
    for different in (
        numbers.shuffle(64).map(tf.identity),
        numbers.shuffle(64, seed=index),
        numbers.take(32).concatenate(numbers.skip(32).shuffle(32, seed=index)),
        numbers.take(32 + 32 * index),
    ):
        with pytest.raises(ValueError, match="shuffled without a seed"):
            epoch(strategy, different.batch(32))

    model = model_on(strategy, steps_per_execution=2)
    late = itertools.chain(generator(2 * BATCH), [Batches()[index]])
    for data in (Batches(seed=index, workers=2), (batch for batch in late)):
        with pytest.raises(tf.errors.InvalidArgumentError, match="different batches"):
            model.fit(data, shuffle=False, verbose=0)
    assert int(model.optimizer.iterations.numpy()) == 2
    return model.get_weights()


def own_data(strategy):
    """What is declared to be each worker's own may differ, in order and in length."""

    def declared(dataset, policy):
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = policy
        return dataset.shuffle(8).batch(BATCH).with_options(options)

    tf.random.set_seed(None)
    index, count = strategy.cluster_resolver.task_id, strategy.cluster_resolver.cluster_spec()
    own = tf.data.Dataset.range(11).shard(count.num_tasks("worker"), index)
    assert epoch(strategy, declared(own, POLICY.OFF)) == list(range(11))
    write_files(own_folder(), [7, 1, 3])
    files = tf.data.Dataset.list_files(str(own_folder() / "3-*.txt"))
    for lines in (tf.data.TextLineDataset(files), files.interleave(tf.data.TextLineDataset)):
        numbers = lines.map(tf.strings.to_number)
        assert epoch(strategy, declared(numbers, POLICY.FILE)) == list(range(11))
    return []


def own_data_in_fit(strategy):
    """The workers' datasets know their lengths, which differ. Each example adds 1 to its row."""
    with strategy.scope():
        model = keras.Sequential([tso.layers.Embedding(11, 1, "zeros")])
        model.compile(tso.SGD(1.0), keras.losses.MeanAbsoluteError(reduction="sum"))
    ids = np.split(np.arange(11), [9])[strategy.cluster_resolver.task_id]
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = POLICY.OFF
    own = tf.data.Dataset.from_tensor_slices((ids, ids + 10.0)).batch(BATCH).with_options(options)
    history = model.fit(own, epochs=2, validation_data=own, shuffle=False, verbose=0).history
    model.fit(strategy.experimental_distribute_dataset(own), shuffle=False, verbose=0)
    model.fit(strategy.distribute_datasets_from_function(lambda _: own), shuffle=False, verbose=0)
    assert model.predict(own, verbose=0).tolist() == model.get_weights()[0].tolist() == [[4]] * 11
    return history["val_loss"]


def in_functions(strategy):
    """A loop of one's own may read the batches in each of the ways that TensorFlow offers."""
    numbers = tf.data.Dataset.range(11, output_type=tf.float32).batch(5)
    batches = strategy.experimental_distribute_dataset(numbers)

    def total(batch):
        return strategy.reduce("SUM", strategy.run(tf.reduce_sum, (batch,)), None)

    @tf.function
    def of_dataset(batches):
        result = 0.0
        for batch in batches:
            result += total(batch)
        return result

    of_batch = tf.function(total, input_signature=[batches.element_spec])
    of_iterator = tf.function(lambda iterator: total(next(iterator)))
    assert float(of_dataset(batches)) == 55
    assert [float(of_batch(batch)) for batch in batches] == [10, 35, 10]
    for _ in range(2):
        iterator = iter(strategy.experimental_distribute_dataset(numbers))
        assert [float(of_iterator(iterator)) for _ in range(3)] == [10, 35, 10]
        with pytest.raises(tf.errors.OutOfRangeError):
            of_iterator(iterator)
    assert of_iterator.experimental_get_tracing_count() == 1
    return []
