"""`SoftmaxHead`: the loss and the `top_k` that `PartialFC` and `SampledSoftmax` share."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.checks import after_checks, check_all, check_equal, in_range, with_shape_of
from tf_sparse_opt.core.arguments import check_integer
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.layers.table_layer import TableLayer
from tf_sparse_opt.layers.top_k import PartialFCTopK
from tf_sparse_opt.storage.shards import Shards, route, shards_of
from tf_sparse_opt.storage.variables import on_device_of
from tf_sparse_opt.tables.table import Table
from tf_sparse_opt.tf_compat import converters, tf_private
from tf_sparse_opt.tf_compat.origin import EVERY_ROW

#: The logit of a class that must not count. It is finite so that gradients stay finite.
_ABSENT = -1e30


def _product(left: Tensor, right: Tensor) -> Tensor:
    """The dot product of each row of one matrix with each of the other."""

    def direct() -> Tensor:
        return tf.matmul(left, right, transpose_b=True)

    def widened() -> Tensor:  # TFLite cannot multiply matrices of 16 bits.
        wide = (tf.cast(x, tf.float32) for x in (left, right))
        return tf.cast(tf.matmul(*wide, transpose_b=True), left.dtype)

    if left.dtype.size > 2:
        return direct()
    return converters.with_convertible_form("tso_product", direct, widened, [left, right])


def _differentiated_on(device: str, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wraps `function` so that its backward pass runs on `device`.

    A tape would run that pass on its own device, and fetch all that it needs from the other.
    """

    @tf.custom_gradient
    def placed(*inputs: Tensor) -> Any:
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(inputs)
            result = function(*inputs)

        def gradient(upstream: Tensor) -> Any:
            with tf.device(device):
                return tape.gradient(result, inputs, upstream)

        return tf.identity(result), gradient

    return placed


class SoftmaxHead(TableLayer):
    """A softmax loss over a table that has a vector for each class, and is never read at once.

    Training scores a sample of the classes. Inference and `top_k` score all of them, `chunk_size`
    at a time. A subclass provides the table and the sample.
    """

    num_classes: int
    #: The factor of every logit.
    scale = 1.0

    def __init__(self, chunk_size: int, seed: int | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.chunk_size = check_integer("chunk_size", chunk_size, 1)
        self.seed = None if seed is None else check_integer("seed", seed, 0, 2**63 - 1)
        # Only the large matrix product runs in 16 bits: norms, margins and the softmax do not.
        self.autocast = False

    def _vectors(self, classes: Tensor) -> Tensor:
        """Looks up the vectors of these classes, and passes them through `_prepared`."""
        raise NotImplementedError

    def _check_features(self, shape: Any) -> None:
        """Raises unless the layer takes features of that shape."""
        raise NotImplementedError

    def _sample(self, labels: Tensor) -> tuple[Tensor, Tensor | None]:
        """Draws the classes of one training step.

        Returns them, and a correction to add to the logit of each, or None if they need none.
        """
        raise NotImplementedError

    def _prepared(self, vectors: Tensor) -> Tensor:
        """Makes features or class vectors ready to be multiplied with each other."""
        return tf.cast(vectors, self._wide_dtype)

    def _true_logits(self, features: Tensor, labels: Tensor, training: bool) -> Tensor:
        """For each row of prepared features, the logit of its label."""
        return tf.reduce_sum(features * self._vectors(labels), axis=1)

    @tf.autograph.experimental.do_not_convert
    def top_k(self, features: Any, k: int = 1) -> tuple[Any, Any]:
        """Returns the `k` largest logits among all classes, without a margin, and their classes.

        Both have a last axis of `k`, best first. `features` may be symbolic, to define a model.

        Example:

        >>> head = tso.layers.PartialFC(3, logits="arcface")
        >>> head.assign_kernel([[1.0, 0.0, -1.0], [0.0, 1.0, 0.0]])
        >>> scores, classes = head.top_k(tf.constant([[3.0, 4.0]]), k=2)
        >>> print(scores.numpy().round(1), classes.numpy())
        [[51.2 38.4]] [[1 0]]
        """
        k = check_integer("k", k, 1, self.num_classes)
        symbolic = isinstance(features, keras.KerasTensor)
        features = features if symbolic else keras.ops.convert_to_tensor(features)
        if not self.built:
            self.build(tuple(features.shape))
        self._check_features(features.shape)
        if symbolic:
            return PartialFCTopK(self, k, dtype=self._wide_dtype)(features)
        scores, classes = self._top_k_of_rows(self._prepared(as_rows(features)), k)
        return like_positions(scores, features), like_positions(classes, features)

    @property
    def _wide_dtype(self) -> str:
        """The dtype of norms, margins, the softmax and the results: at least float32."""
        return "float64" if self.compute_dtype == "float64" else "float32"

    def _add_sampler(self) -> None:
        """Adds the weight that holds the seed and the count of samples drawn.

        Keras does not save a `SeedGenerator`, and a resumed run must go on where it stopped.
        """
        seed = random.getrandbits(31) if self.seed is None else self.seed
        self._sampler = self.add_weight(
            shape=(2,),
            initializer=lambda shape, dtype: integer([seed, 0]),
            dtype="int64",
            trainable=False,
            name="sampler",
        )

    def _next_seed(self) -> Tensor:
        """The seed for one sample, an int64 pair. Each call gives another."""
        state = tf.convert_to_tensor(self._sampler)
        self._sampler.assign(state + tf.constant([0, 1], tf.int64))
        return state

    def _check_label_dtype(self, labels: Any) -> None:
        if not (dtype := tf.as_dtype(labels.dtype)).is_integer:
            raise TypeError(
                f"The labels of layer '{self.name}' must be integers, as from "
                f'`keras.Input((), dtype="int32")`. Received: {dtype.name}'
            )

    def _one_for_each_position(self, labels: Tensor, features: Tensor) -> Tensor:
        """Returns the labels, after a check at run time that each position has exactly one."""
        problem = f"Layer `{self.name}` needs one label for each position of the features."
        has_last_axis = labels.shape.rank == features.shape.rank
        positions = tf.stop_gradient(features[..., :1] if has_last_axis else features[..., 0])
        return with_shape_of(positions, labels, problem)

    def _example_losses(self, features: Tensor, labels: Tensor, training: bool) -> Tensor:
        """The loss of each row of a matrix of features."""
        features = self._prepared(features)
        labels = tf.reshape(tf.cast(labels, tf.int64), tf.shape(features)[:1])
        valid = in_range(labels, self.num_classes)
        limit = f"is out of range for layer `{self.name}`, with {self.num_classes} classes."
        with tf.control_dependencies(check_all(valid, labels, "Label", limit)):
            given, labels = tf.identity(labels), tf.where(valid, labels, tf.zeros_like(labels))
        # XLA cannot raise. There a label out of range reads a row of NaN, which skips the step.
        table = keras_private.variable_in_use(self._table_variable())
        if isinstance(table, tf.Variable):
            Table.of(table).watch_ids(given, self.num_classes, limit, "Label")
        true = self._true_logits(features, given, training)
        if training:
            others = self._log_sum_of_sample(features, labels)
        else:
            others = self._log_sum_of_all_others(features, labels)
        if true.dtype == tf.float64:
            true = converters.refused_by_onnx(
                true,
                f"The loss of layer `{self.name}` cannot be exported to ONNX in float64, for which "
                "ONNX Runtime has no softplus. Give the layer the dtype float32.",
            )
        losses = tf.nn.softplus(excess := others - true)
        if converters.may_be_converted():  # TFLite's softplus overflows on large inputs.
            losses = tf.where(excess > 40, excess, losses)
        return losses

    def _weighted(self, losses: Tensor, sample_weight: Any, features: Tensor) -> Tensor:
        """Multiplies a vector of losses by a weight for each position or each example, if given."""
        if sample_weight is None:
            return losses
        self._check_weights(features, sample_weight := tf.convert_to_tensor(sample_weight))
        weights, positions = tf.cast(sample_weight, losses.dtype), tf.shape(features)[:-1]
        problem = f"Layer `{self.name}` needs a `sample_weight` for each example of the features."
        with after_checks(check_equal(tf.shape(weights)[:1], positions[:1], problem)):
            by_example = tf.reshape(weights, [positions[0], tf.reduce_prod(tf.shape(weights)[1:])])
        grid = [positions[0], tf.reduce_prod(positions[1:])]
        return losses * tf.reshape(tf.broadcast_to(by_example, grid), [-1])

    def _check_weights(self, features: Any, sample_weight: Any) -> None:
        """Raises unless `sample_weight` is None, or has one for each example or position."""
        if sample_weight is None:
            return
        shapes = list(features.shape[:1]), list(features.shape[:-1])
        fitting = [shape + tail for shape in shapes for tail in ([], [1])]
        if not any(map(tf.TensorShape(sample_weight.shape).is_compatible_with, fitting)):
            raise ValueError(
                f"Layer '{self.name}' needs a `sample_weight` for each example or each position. "
                f"Received shape {sample_weight.shape}, and features of shape {features.shape}"
            )

    def _logits(self, features: Tensor, vectors: Tensor) -> Tensor:
        """A matrix of logits, with a row for each row of features and a column for each vector."""
        left, right = (tf.cast(x, self.compute_dtype) for x in (features, vectors))
        return self.scale * tf.cast(_product(left, right), features.dtype)

    def _shards(self) -> Shards | None:
        """The table's shards, if each one's classes are to be scored on its own device.

        None if the table is not sharded. Also None if the shards span several workers: a replica
        then fetches the vectors that it scores.
        """
        shards = shards_of(keras_private.variable_in_use(self._table_variable()))
        return None if shards is None or shards.workers.are_several else shards

    def _log_sum_of_sample(self, features: Tensor, labels: Tensor) -> Tensor:
        """For each example, the log-sum-exp of the logits of a new sample, without its label.

        A shard's classes are scored on its device, and only their sums leave that.
        """
        classes, offsets = self._sample(labels)
        if (shards := self._shards()) is None:
            return self._log_sum_of_others(features, labels, classes, offsets)
        sums = []
        for part, (places, _) in zip(shards.parts, route(classes, len(shards.parts)), strict=True):
            own, added = (None if x is None else tf.gather(x, places) for x in (classes, offsets))
            with on_device_of(part):
                sums.append(self._log_sum_of_others(features, labels, own, added, part.device))
        return tf.reduce_logsumexp(sums, axis=0)

    def _log_sum_of_others(
        self,
        features: Tensor,
        labels: Tensor,
        classes: Tensor,
        offsets: Tensor | None = None,
        device: str | None = None,
    ) -> Tensor:
        """For each example, the log-sum-exp of the logits of `classes`, without its label.

        Classes past the end of the table do not count. `offsets` are added to the logits. `device`
        is that of the shard which holds the classes, and on which the backward pass is to run.
        """

        def log_sum(features: Tensor, vectors: Tensor) -> Tensor:
            logits = self._logits(features, vectors)
            if offsets is not None:
                logits += tf.cast(offsets, logits.dtype)
            counted = tf.not_equal(classes, labels[:, None]) & (classes < self.num_classes)
            logits = tf.where(counted, logits, _ABSENT)
            if device:  # A shard may have no class in the sample.
                logits = tf.pad(logits, [[0, 0], [0, 1]], constant_values=_ABSENT)
            return tf.reduce_logsumexp(logits, axis=1)

        vectors = self._vectors(tf.minimum(classes, self.num_classes - 1))
        return (_differentiated_on(device, log_sum) if device else log_sum)(features, vectors)

    def _log_sum_of_all_others(self, features: Tensor, labels: Tensor) -> Tensor:
        """For each example, the log-sum-exp of the logits of all classes but its label."""

        def add(total: Tensor, classes: Tensor) -> Tensor:
            part = self._log_sum_of_others(features, labels, classes)
            new = tf.reduce_logsumexp([total, part], axis=0)
            new.set_shape(total.shape)  # Forward mode fails on `tf.ensure_shape`.
            return new

        return self._fold_classes(features, add, tf.zeros_like(features[:, 0]) + _ABSENT)

    def _top_k_of_rows(self, features: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The `k` largest logits of each row of prepared features, and their classes."""
        lowest = tf.constant(features.dtype.min, features.dtype)

        def merge(best: tuple[Tensor, Tensor], classes: Tensor) -> tuple[Tensor, Tensor]:
            existing = tf.minimum(classes, self.num_classes - 1)
            logits = self._logits(features, self._vectors(existing))
            logits = tf.where(classes == existing, logits, lowest)
            scores, places = tf.math.top_k(tf.concat([best[0], logits], axis=1), k)
            kept = tf.gather(best[1], tf.minimum(places, k - 1), batch_dims=1)
            new = tf.gather(existing, tf.maximum(places - k, 0))
            return scores, tf.where(places < k, kept, new)

        zeros = tf.tile(tf.zeros_like(features[:, :1]), [1, k])
        initial = zeros + lowest, tf.cast(zeros, tf.int64)
        scores, classes = self._fold_classes(features, merge, initial)
        # An initial score remains only where logits were NaN, and the result must show that.
        found = scores > lowest
        # A constant NaN would make `enable_check_numerics` raise on every call.
        nan_unless_found = tf.sqrt(tf.cast(found, scores.dtype) - 1)
        return tf.where(found, scores, nan_unless_found), classes

    def _fold_classes(
        self, features: Tensor, fold: Callable[[Any, Tensor], Any], initial: Any
    ) -> Any:
        """Computes `result = fold(result, classes)` for each chunk of classes, from `initial` on.

        The chunks of a table or a shard have one size, so the last may hold classes past the end.
        `features` only show whether a forward-mode derivative is being taken.
        """
        if (shards := self._shards()) is None:
            return self._fold_range(features, fold, initial, self.num_classes)
        for shard, part in shards:
            with on_device_of(part):
                initial = self._fold_range(
                    features,
                    lambda done, own, shard=shard: fold(done, shard.unsharded_ids(own)),  # type: ignore[misc]
                    initial,
                    part.shape[0],
                )
        return initial

    def _fold_range(
        self, features: Tensor, fold: Callable[[Any, Tensor], Any], initial: Any, count: int
    ) -> Any:
        """Does what `_fold_classes` does, for the numbers from 0 to `count` on one device."""
        size = min(self.chunk_size, count)
        centers = keras_private.variable_in_use(self._table_variable())  # None in a symbolic build.
        if tf_private.has_tangent(features) or (
            centers is not None and tf_private.has_tangent(tf_private.local_copy(centers))
        ):
            # Forward mode fails on a traced loop that reads a variable.
            starts = range(0, count, size)
            chunks = (tf.range(start, start + size, dtype=tf.int64) for start in starts)
            return functools.reduce(fold, chunks, initial)
        return tf.while_loop(
            lambda start, _: start < count,
            lambda start, done: (start + size, fold(done, start + tf.range(size, dtype=tf.int64))),
            (tf.zeros([], tf.int64), initial),
            name=EVERY_ROW,
            parallel_iterations=1,  # Each parallel iteration would hold a chunk in memory.
            maximum_iterations=math.ceil(count / size),
        )[1]


def as_rows(features: Tensor) -> Tensor:
    """Flattens features of shape `[..., width]` to a matrix with a row for each position."""
    return features if features.shape.rank == 2 else tf.reshape(features, [-1, features.shape[-1]])


def like_positions(values: Tensor, features: Tensor) -> Tensor:
    """Undoes `as_rows` for a result: its first axis becomes the leading axes of `features`."""
    if features.shape.rank == 2:
        return values
    result = tf.reshape(values, tf.concat([tf.shape(features)[:-1], tf.shape(values)[1:]], 0))
    result.set_shape(features.shape[:-1].concatenate(values.shape[1:]))
    return result
