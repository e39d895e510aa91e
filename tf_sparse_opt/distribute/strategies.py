"""The two strategies, and the calls of Keras 3 that TensorFlow's own refuse."""

from __future__ import annotations

import copy
import functools
import itertools
import zlib
from typing import Any

import tensorflow as tf

from tf_sparse_opt.cluster import collectives
from tf_sparse_opt.cluster.workers import Workers
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.distribute import batches, first_batch, shared_files, steps
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3 import tasks
from tf_sparse_opt.tables.table import Table

# The keys of collectives are one space for a process, in which TensorFlow starts each strategy at
# the same number. Clusters count apart, so that a worker's local strategy shifts none of theirs.
_CLUSTER_KEYS = itertools.count(1000, 100)
_LOCAL_KEYS = itertools.count(2**29, 100)

#: TensorFlow may raise where a short batch leaves a replica none of these.
_NO_EMPTY_PART = tf.RaggedTensorSpec, tf.SparseTensorSpec, type(tf.type_spec_from_value(None))
#: Collectives gather only some dtypes.
_GATHERED_AS = {tf.bfloat16: tf.float32} | dict.fromkeys(
    (tf.bool, tf.int8, tf.int16, tf.uint8, tf.uint16, tf.uint32, tf.uint64), tf.int64
)


def _require_scope(model: Any) -> None:
    """Workers with weights or logs of their own would drift apart, and stop at different epochs."""
    for variable in (*model.trainable_variables, *model.metrics_variables):
        own = keras_private.tf_variable(variable)
        if not (isinstance(own, tf.distribute.DistributedValues) or Table.of(own).state.devices):
            raise ValueError(
                f"Variable '{variable.path}' was made outside the strategy's scope, so each worker "
                "would have its own. Make the model and its metrics, and call `compile`, inside "
                "`with strategy.scope():`."
            )


def _among_trainers(resolver: Any) -> Any:
    """A copy of the resolver whose cluster has only the tasks that train. Any other is alone."""
    jobs = {} if tasks.only_watches(resolver) else resolver.cluster_spec().as_dict()
    cluster = tf.train.ClusterSpec({job: jobs[job] for job in jobs if job not in tasks.WATCHING})
    resolver = copy.copy(resolver)
    resolver.cluster_spec = lambda: cluster
    return resolver


def _as_codes(strings: Tensor) -> tuple[Tensor, Tensor]:
    """The characters of all strings as numbers, and how many each has. They may hold any bytes."""
    text = tf.io.encode_base64(strings)
    codes = tf.strings.unicode_decode(tf.reshape(text, [-1]), "UTF-8")
    return codes.values, tf.strings.length(text)


def _from_codes(codes: Tensor, lengths: Tensor) -> Tensor:
    each = tf.RaggedTensor.from_row_lengths(codes, tf.reshape(lengths, [-1]))
    text = tf.strings.unicode_encode(each, "UTF-8")
    return tf.reshape(tf.io.decode_base64(text), tf.shape(lengths))


class _ForKeras(tf.distribute.Strategy):
    def _adapt(self) -> None:
        """The last step of making a strategy."""
        collectives.adapt_launchers(self)
        first_batch.keep_under(_ForKeras)

    def run(self, fn: Any, args: Any = (), kwargs: Any = None, options: Any = None) -> Any:
        """As TensorFlow's, but Keras's steps give the results of one device."""
        model = steps.model_of(fn)
        if model is not None and fn == model.train_step:
            tasks.require_trainer(model, "train")
        if self.num_replicas_in_sync == 1 or len(args) != 1 or kwargs:
            return super().run(fn, args, kwargs, options)
        if model is not None and Workers.of(self).are_several:
            _require_scope(model)
            shared_files.save_atomically(model)
        return steps.run(self, functools.partial(super().run, options=options), fn, args[0])

    def experimental_distribute_dataset(self, dataset: Any, options: Any = None) -> Any:
        """As TensorFlow's, but by default the workers of a cluster share each batch, never files.

        They raise if their batches differ. An `auto_shard_policy` of `FILE`, `HINT` or `OFF`
        declares that each worker has data of its own, which TensorFlow then deals out.
        """
        if isinstance(dataset, tf.data.Dataset):
            if self._shares(dataset):
                return batches.shared(self, dataset)
            if Workers.of(self).are_several:
                dataset = batches.uncounted(dataset)
        return super().experimental_distribute_dataset(dataset, options)

    def distribute_datasets_from_function(self, dataset_fn: Any, options: Any = None) -> Any:
        """As TensorFlow's, but in `fit` the workers' datasets may differ in length."""

        def own(context: tf.distribute.InputContext) -> Any:
            dataset = dataset_fn(context)
            is_own = isinstance(dataset, tf.data.Dataset) and Workers.of(self).are_several
            return batches.uncounted(dataset) if is_own else dataset

        return super().distribute_datasets_from_function(own, options)

    def _shares(self, dataset: tf.data.Dataset) -> bool:
        if Workers.of(self).are_several:
            policy = dataset.options().experimental_distribute.auto_shard_policy
            return policy.name in ("AUTO", "DATA")
        specs = tf.nest.flatten(dataset.element_spec)
        return self.num_replicas_in_sync > 1 and any(isinstance(s, _NO_EMPTY_PART) for s in specs)

    def reduce(self, reduce_op: Any, value: Any, axis: Any = None) -> Any:
        """As TensorFlow's, but it also takes a nest, and scalars with `axis=0`.

        Keras builds a model on the eager mean of its first batch. So what has no such mean gives
        this worker's first part: strings, ragged and sparse tensors, tensors whose shapes differ,
        and within a nest those of integers.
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
        """As TensorFlow's, but it takes more dtypes, and along axis 0 strings and ragged ones."""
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
    """`tf.distribute.MirroredStrategy`, for the devices of one machine, with its arguments.

    On it Keras 3 also takes string and ragged inputs, and weighs a batch rightly that the replicas
    share unevenly. A process may make several, of any sizes.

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
    """`tf.distribute.MultiWorkerMirroredStrategy`, with its arguments, on which `fit` works.

    So do `evaluate` and `predict`, with all that `MirroredStrategy` here adds. Every worker runs
    the same program, and makes the strategy before any tensor. Without `TF_CONFIG` there is one.

    An `evaluator` or `ps` task is no worker. It may restore, evaluate and predict by itself, and
    raises if it is to train, to save with a `CheckpointManager` or to publish.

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
        self._given_resolver, resolver = given, _among_trainers(given)
        options = communication_options or tf.distribute.experimental.CommunicationOptions()
        if collectives.is_serving(resolver):
            extended = collectives.OnRunningServer(self, resolver, options)
            tf.distribute.Strategy.__init__(self, extended)
        else:
            super().__init__(resolver, options)
        self._adapt()
        if Workers.of(self).are_several:
            collectives.workers_by_rank(self)  # Later, one worker might trace a function alone.

    @property
    def cluster_resolver(self) -> Any:
        """The resolver that describes the cluster and this task."""
        return self._given_resolver
