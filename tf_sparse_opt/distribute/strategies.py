"""The package's two mirrored strategies.

They extend TensorFlow's to accept the calls of Keras 3 that those refuse, and to give a step on
several replicas the results of one device.
"""

from __future__ import annotations

import copy
import functools
import itertools
import zlib
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.cluster import collectives
from tf_sparse_opt.cluster.workers import Workers
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.distribute import batches, first_batch, shared_files, steps
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3 import tasks
from tf_sparse_opt.tables.table import Table

# The keys of collectives must be unique in a process, but TensorFlow starts every strategy at the
# same key. So each strategy gets its own range. Those for clusters are counted separately: all
# workers must use the same keys, even if one of them has also made a local strategy.
_CLUSTER_KEYS = itertools.count(1000, 100)
_LOCAL_KEYS = itertools.count(2**29, 100)

#: With inputs of these specs, TensorFlow may raise if a short batch leaves a replica no examples.
_NO_EMPTY_PART = tf.RaggedTensorSpec, tf.SparseTensorSpec, type(tf.type_spec_from_value(None))
#: For each dtype that collectives cannot gather, the wider dtype in which it is sent.
_GATHERED_AS = {tf.bfloat16: tf.float32} | dict.fromkeys(
    (tf.bool, tf.int8, tf.int16, tf.uint8, tf.uint16, tf.uint32, tf.uint64), tf.int64
)


def _require_scope(model: keras.Model) -> None:
    """Raises if a trainable or metric variable was made outside the strategy's scope.

    Each worker would have its own weights or logs. They would drift apart, and could stop training
    at different epochs.
    """
    for variable in (*model.trainable_variables, *model.metrics_variables):
        own = keras_private.tf_variable(variable)
        if not (isinstance(own, tf.distribute.DistributedValues) or Table.of(own).state.devices):
            raise ValueError(
                f"Variable '{variable.path}' was made outside the strategy's scope, so each worker "
                "would have its own. Make the model and its metrics, and call `compile`, inside "
                "`with strategy.scope():`."
            )


def _without_watching_tasks(resolver: Any) -> Any:
    """Returns a copy of the cluster resolver whose cluster has only the tasks that train.

    If this process is an `evaluator` or `ps` task, the cluster is empty, so that it runs alone.
    """
    jobs = {} if tasks.only_watches(resolver) else resolver.cluster_spec().as_dict()
    cluster = tf.train.ClusterSpec({job: jobs[job] for job in jobs if job not in tasks.WATCHING})
    resolver = copy.copy(resolver)
    resolver.cluster_spec = lambda: cluster
    return resolver


def _as_codes(strings: Tensor) -> tuple[Tensor, Tensor]:
    """Encodes strings as integers, which collectives can gather. `_from_codes` undoes it.

    Returns the character codes of all strings end to end, and the length of each string. Both are
    of the strings in Base64, since the originals may hold any bytes.
    """
    text = tf.io.encode_base64(strings)
    codes = tf.strings.unicode_decode(tf.reshape(text, [-1]), "UTF-8")
    return codes.values, tf.strings.length(text)


def _from_codes(codes: Tensor, lengths: Tensor) -> Tensor:
    each = tf.RaggedTensor.from_row_lengths(codes, tf.reshape(lengths, [-1]))
    text = tf.strings.unicode_encode(each, "UTF-8")
    return tf.reshape(tf.io.decode_base64(text), tf.shape(lengths))


class _ForKeras(tf.distribute.Strategy):
    """The overrides of TensorFlow's methods that both strategies have in common."""

    def _adapt(self) -> None:
        """Adapts the collectives and Keras to this strategy, after TensorFlow has set it up."""
        collectives.adapt_launchers(self)
        first_batch.patch_keras_for(_ForKeras)

    def run(self, fn: Any, args: Any = (), kwargs: Any = None, options: Any = None) -> Any:
        """Calls `fn` on each replica. Keras's steps give the results that one device would."""
        model = steps.model_of(fn)
        if model is not None and fn == model.train_step:
            tasks.require_trainer(model, "train")
        if self.num_replicas_in_sync == 1 or len(args) != 1 or kwargs:
            return super().run(fn, args, kwargs, options)
        if model is not None and Workers.of(self).are_several:
            _require_scope(model)
            shared_files.save_atomically(model)
        run_replicas = functools.partial(super().run, options=options)
        return steps.run_on_replicas(self, run_replicas, fn, args[0])

    def experimental_distribute_dataset(self, dataset: Any, options: Any = None) -> Any:
        """Distributes a dataset. By default, all workers read every batch and keep their part.

        They raise if their batches differ. An `auto_shard_policy` of `FILE`, `HINT` or `OFF`
        declares that each worker has data of its own, which TensorFlow then distributes.
        """
        if isinstance(dataset, tf.data.Dataset):
            if self._splits_batches(dataset):
                return batches.split_dataset(self, dataset)
            if Workers.of(self).are_several:
                dataset = batches.with_unknown_length(dataset)
        return super().experimental_distribute_dataset(dataset, options)

    def distribute_datasets_from_function(self, dataset_fn: Any, options: Any = None) -> Any:
        """Works as TensorFlow's method, but in `fit` the workers' datasets may differ in length."""

        def own(context: tf.distribute.InputContext) -> Any:
            dataset = dataset_fn(context)
            is_own = isinstance(dataset, tf.data.Dataset) and Workers.of(self).are_several
            return batches.with_unknown_length(dataset) if is_own else dataset

        return super().distribute_datasets_from_function(own, options)

    def _splits_batches(self, dataset: tf.data.Dataset) -> bool:
        """Whether the package splits this dataset's batches itself, in place of TensorFlow."""
        if Workers.of(self).are_several:
            policy = dataset.options().experimental_distribute.auto_shard_policy
            return policy.name in ("AUTO", "DATA")
        specs = tf.nest.flatten(dataset.element_spec)
        return self.num_replicas_in_sync > 1 and any(isinstance(s, _NO_EMPTY_PART) for s in specs)

    def reduce(self, reduce_op: Any, value: Any, axis: Any = None) -> Any:
        """Works as TensorFlow's `reduce`, but also takes a nest, and scalars with `axis=0`.

        Keras builds a model on the eager mean of its first batch. So if a value has no mean, an
        eager `"MEAN"` with `axis=None` returns the value of this worker's first replica. That holds
        for strings, bools, ragged and sparse tensors, tensors whose shapes differ among replicas,
        and non-scalar integer tensors within a nest.
        """
        is_mean = str(getattr(reduce_op, "name", reduce_op)).upper() == "MEAN"
        may_be_batch = is_mean and axis is None and tf.executing_eagerly()
        reduce = super().reduce

        def of_leaf(leaf: Any) -> Any:
            first, *others = self.experimental_local_results(leaf)
            if may_be_batch and not self._have_mean(first, others, leaf is not value):
                return first
            is_scalar = tf.is_tensor(first) and first.shape.rank == 0
            return reduce(reduce_op, leaf, None if is_scalar and axis == 0 else axis)

        leaves = tf.nest.flatten(value)
        if not any(
            isinstance(leaf, tf.distribute.DistributedValues | tf.Tensor) for leaf in leaves
        ):
            return reduce(reduce_op, value, axis)
        return tf.nest.map_structure(of_leaf, value)

    def _have_mean(self, first: Any, others: list[Any], is_in_nest: bool) -> bool:
        """Whether the local replicas' values, `first` and `others`, can be averaged."""
        if isinstance(first, tf.RaggedTensor | tf.SparseTensor):
            return False
        if not isinstance(first, tf.Tensor):
            return True
        if first.dtype in (tf.string, tf.bool):
            return False
        if first.shape.rank == 0:
            return True
        if is_in_nest and first.dtype.is_integer:
            return False
        shapes = [zlib.crc32(str(each.shape).encode()) for each in (first, *others)]
        every = Workers.of(self).stack("shapes", tf.constant(shapes, tf.int64))
        return bool(tf.reduce_all(every == shapes[0]))

    def gather(self, value: Any, axis: int) -> Any:
        """Works as TensorFlow's `gather`, but takes more dtypes.

        Along axis 0 it also takes strings and ragged tensors.
        """
        first = self.experimental_local_results(value)[0]
        if isinstance(first, tf.RaggedTensor) and axis == 0:
            parts = self.run(lambda own: (own.values, own.row_lengths()), (value,))
            return tf.RaggedTensor.from_row_lengths(*(self.gather(part, 0) for part in parts))
        dtype = first.dtype if isinstance(first, tf.Tensor) else None
        if dtype is tf.string and axis == 0 and Workers.of(self).are_several:
            return _from_codes(*(self.gather(part, 0) for part in self.run(_as_codes, (value,))))
        if dtype in _GATHERED_AS:
            widened = self.run(lambda own: tf.cast(own, _GATHERED_AS[dtype]), (value,))
            return tf.cast(super().gather(widened, axis), dtype)
        return super().gather(value, axis)


class MirroredStrategy(_ForKeras, tf.distribute.MirroredStrategy):
    """A `tf.distribute.MirroredStrategy` for Keras 3, on the devices of one machine.

    It takes the arguments of TensorFlow's class. Under it, Keras 3 also accepts string and ragged
    inputs, and a batch that splits unevenly among the replicas has the loss that it has on one
    device. A process may make several of these strategies, with any numbers of devices.

    Example:

    >>> with tso.distribute.MirroredStrategy().scope():
    ...     table = tso.layers.KeyedEmbedding(1000, 1, key_dtype="string", placement="sharded")
    ...     model = keras.Sequential([keras.Input((), dtype="string"), table])
    ...     model.compile(tso.Adagrad(), "mse")
    >>> _ = model.fit(tf.constant(["a", "b", "a"]), tf.ones(3), verbose=0)
    >>> table.stats()["keys"]
    2
    """

    def __init__(self, devices: Any = None, cross_device_ops: Any = None) -> None:
        collectives.number_from(self, next(_LOCAL_KEYS))
        super().__init__(devices, cross_device_ops)
        self._adapt()


class MultiWorkerMirroredStrategy(_ForKeras, tf.distribute.MultiWorkerMirroredStrategy):
    """A `tf.distribute.MultiWorkerMirroredStrategy` for Keras 3, on a cluster of workers.

    It takes the arguments of TensorFlow's class. Under it, `fit`, `evaluate` and `predict` work,
    with all that `tso.distribute.MirroredStrategy` adds. Every worker must run the same program,
    and make the strategy before any tensor. Without `TF_CONFIG` or a resolver, this process is the
    only worker.

    An `evaluator` or `ps` task is not a worker. It may restore, evaluate and predict by itself. It
    raises if it is asked to train, to save with a `CheckpointManager` or to publish.

    Example:

    >>> with tso.distribute.MultiWorkerMirroredStrategy().scope():
    ...     table = tso.layers.EmbeddingBag(100_000, 1, placement="sharded")
    ...     model = keras.Sequential([keras.Input((3,), dtype="int64"), table])
    ...     model.compile(tso.AdamW(), "mse")
    >>> _ = model.fit(np.arange(96).reshape(32, 3), np.ones(32), verbose=0)
    """

    def __init__(self, cluster_resolver: Any = None, communication_options: Any = None) -> None:
        collectives.number_from(self, next(_CLUSTER_KEYS))
        given = cluster_resolver or tf.distribute.cluster_resolver.TFConfigClusterResolver()
        self._given_resolver, resolver = given, _without_watching_tasks(given)
        options = communication_options or tf.distribute.experimental.CommunicationOptions()
        if collectives.is_serving(resolver):
            extended = collectives.OnRunningServer(self, resolver, options)
            tf.distribute.Strategy.__init__(self, extended)
        else:
            super().__init__(resolver, options)
        self._adapt()
        if Workers.of(self).are_several:
            # All workers must measure their ranks together. Later, one might be tracing alone.
            collectives.workers_by_rank(self)

    @property
    def cluster_resolver(self) -> Any:
        """The resolver that describes the cluster and this task."""
        return self._given_resolver
