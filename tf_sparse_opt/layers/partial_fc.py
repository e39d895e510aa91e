"""`PartialFC`: a softmax classifier that trains on a sample of its classes."""

from __future__ import annotations

import functools
import math
import numbers
import random
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.core import tf_private
from tf_sparse_opt.core.checks import check_all, in_range
from tf_sparse_opt.core.origin import EVERY_ROW
from tf_sparse_opt.core.ranges import POSITIVE, Range
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.gathering import gather
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.variables import require_tensorflow
from tf_sparse_opt.layers.class_sampling import sample_classes
from tf_sparse_opt.layers.table_layer import TableLayer
from tf_sparse_opt.layers.top_k import PartialFCTopK

#: For each kind of logits: the default scale, the default margin, and the margins allowed.
_KINDS = {
    "plain": (1.0, 0.0, Range('0 or None with `logits="plain"`', lambda x: x == 0)),
    "cosface": (64.0, 0.35, Range("a number in [0, 2)", lambda x: 0 <= x < 2)),
    "arcface": (64.0, 0.5, Range("an angle in [0, pi/2]", lambda x: 0 <= x <= math.pi / 2)),
}
_RATE = Range("a number in (0, 1]", lambda x: 0 < x <= 1)
#: The logit of a class that must not count. It is finite so that gradients stay finite.
_ABSENT = -1e30


def _integer(name: str, value: Any, least: int, most: int = 2**31 - 1) -> int:
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_integer or not least <= value <= most:
        raise ValueError(
            f"`{name}` must be an integer from {least} to {most}. Received: {name}={value!r}"
        )
    return int(value)


def _nan_unless(healthy: Tensor, dtype: tf.DType) -> Tensor:
    """Zero or NaN. A constant NaN would make `enable_check_numerics` raise on every call."""
    return tf.sqrt(tf.cast(healthy, dtype) - 1)


@keras.saving.register_keras_serializable("tf_sparse_opt")
class PartialFC(TableLayer):
    """A classifier and its softmax loss, for more classes than a step can afford to visit.

    `layer(features, labels)` returns the loss of each example and adds their mean to the model's
    losses, so `compile` needs no `loss`. In training, the softmax is over the batch's true classes
    and a random sample of the others; otherwise it is over all classes. `top_k` predicts.

    Args:
        num_classes: The number of classes.
        sample_rate: The share of the classes in each training step. A step takes more classes
            than the batch has examples.
        logits: `"plain"` for `scale` times the dot product of features and center. `"cosface"`
            and `"arcface"` use `scale * cos(angle)`; for the true class, the first uses
            `scale * (cos(angle) - margin)` and the second `scale * cos(angle + margin)`.
        scale: By default 1 for plain logits, and 64 for the others.
        margin: By default 0.35 for CosFace and 0.5 for ArcFace.
        centers_initializer: The initializer of `centers`.
        chunk_size: How many classes are scored at once outside training. It bounds the memory.
        seed: Seeds the sampling. By default it follows `keras.utils.set_random_seed`.

    Attributes:
        centers: The variable of shape `[num_classes, features]`, one row for each class.

    Example:

    >>> features, labels = keras.Input((8,)), keras.Input((), dtype="int32")
    >>> head = tso.layers.PartialFC(100_000, sample_rate=0.01, logits="arcface")
    >>> model = keras.Model([features, labels], head(features, labels))
    >>> model.compile(optimizer=tso.SGD(0.1))
    >>> history = model.fit([np.ones((2, 8)), np.array([7, 99_999])], verbose=0)
    >>> list(history.history)
    ['loss']
    """

    def __init__(
        self,
        num_classes: int,
        sample_rate: float = 0.1,
        *,
        logits: str = "plain",
        scale: float | None = None,
        margin: float | None = None,
        centers_initializer: Any = "random_normal",
        chunk_size: int = 8192,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        require_tensorflow("PartialFC")
        super().__init__(**kwargs)
        if logits not in tuple(_KINDS):
            raise ValueError(
                f"`logits` must be one of {tuple(_KINDS)}. Received: logits={logits!r}"
            )
        default_scale, default_margin, margins = _KINDS[logits]
        self.num_classes = _integer("num_classes", num_classes, 2)
        self.sample_rate = _RATE.check("sample_rate", sample_rate)
        self.logits = logits
        self.scale = POSITIVE.check("scale", default_scale if scale is None else scale)
        self.margin = margins.check("margin", default_margin if margin is None else margin)
        self.centers_initializer = keras.initializers.get(centers_initializer)
        self.chunk_size = _integer("chunk_size", chunk_size, 1)
        self.seed = None if seed is None else _integer("seed", seed, 0, 2**63 - 1)
        self.input_spec = keras.InputSpec(ndim=2)
        # Only the large matrix product runs in 16 bits: norms, margins and the softmax do not.
        self.autocast = False

    def build(self, features_shape: Any) -> None:
        width = features_shape[-1]
        if len(features_shape) != 2 or width is None:
            raise ValueError(
                f"Layer '{self.name}' needs features of shape [batch, width] with a known width. "
                f"Received shape {features_shape}"
            )
        self.input_spec = keras.InputSpec(ndim=2, axes={-1: width})
        self.centers = self.add_weight(
            shape=(self.num_classes, width),
            initializer=self.centers_initializer,
            autocast=False,
            name="centers",
        )
        self._declare_table(self.centers)
        # A weight, because Keras does not save a SeedGenerator: a resumed run must go on sampling
        # where it stopped.
        seed = random.getrandbits(31) if self.seed is None else self.seed
        self._sampler = self.add_weight(
            shape=(2,),
            initializer=lambda shape, dtype: integer([seed, 0]),
            dtype="int64",
            trainable=False,
            name="sampler",
        )

    def assign_kernel(self, kernel: Any) -> None:
        """Takes the centers from a `[features, num_classes]` matrix, such as a Dense kernel.

        It builds the layer if need be.

        Example:

        >>> head = tso.layers.PartialFC(3)
        >>> head.assign_kernel([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
        >>> print(head.centers.numpy()[0])
        [1. 4.]
        """
        kernel = keras.ops.convert_to_tensor(kernel)
        width = self.centers.shape[1] if self.built else None
        if not kernel.shape.is_compatible_with([width, self.num_classes]):
            raise ValueError(
                f"`kernel` must have shape [{width or 'features'}, {self.num_classes}], with one "
                f"column for each class. Received shape {kernel.shape}"
            )
        if not self.built:
            self.build((None, kernel.shape[0]))
        self.centers.assign(tf.transpose(tf.cast(kernel, self.centers.dtype)))

    @tf.autograph.experimental.do_not_convert
    def top_k(self, features: Any, k: int = 1) -> tuple[Any, Any]:
        """The `k` largest logits among all classes, without a margin, and their classes.

        Both have shape `[batch, k]`, best first. `features` may be symbolic, to define a model.

        Example:

        >>> head = tso.layers.PartialFC(3, logits="arcface")
        >>> head.assign_kernel([[1.0, 0.0, -1.0], [0.0, 1.0, 0.0]])
        >>> scores, classes = head.top_k(tf.constant([[3.0, 4.0]]), k=2)
        >>> print(scores.numpy().round(1), classes.numpy())
        [[51.2 38.4]] [[1 0]]
        """
        k, symbolic = _integer("k", k, 1, self.num_classes), isinstance(features, keras.KerasTensor)
        features = features if symbolic else keras.ops.convert_to_tensor(features)
        if not self.built:
            self.build(tuple(features.shape))
        if not tf.TensorShape(features.shape).is_compatible_with([None, self.centers.shape[1]]):
            raise ValueError(
                f"Layer '{self.name}' needs features of shape [batch, {self.centers.shape[1]}]. "
                f"Received shape {features.shape}"
            )
        if symbolic:
            return PartialFCTopK(self, k, dtype=self._wide_dtype)(features)
        return self._best(self._prepared(features), k)

    @tf.autograph.experimental.do_not_convert
    def call(self, features: Any, labels: Any, training: bool = False) -> Tensor:
        features, labels = self._prepared(features), tf.convert_to_tensor(labels)
        self._check_labels(features, labels)
        labels, valid = self._in_range(labels, features)
        true = self._true_logits(features, labels)
        if training:
            others = self._log_sum_of_others(features, labels, self._sample(labels))
        else:
            others = self._log_sum_of_all_others(features, labels)
        # XLA cannot raise. There a label out of range shows in the loss, and has no gradient.
        losses = tf.where(valid, tf.nn.softplus(others - true), _nan_unless(valid, true.dtype))
        count = tf.maximum(tf.size(losses), 1)  # A replica's share of the last batch may be empty.
        self.add_loss(tf.reduce_sum(losses) / tf.cast(count, losses.dtype))
        return losses

    def compute_output_spec(self, features: Any, labels: Any, training: bool = False) -> Any:
        self._check_labels(features, labels)
        return keras.KerasTensor((features.shape[0],), self._wide_dtype)

    def get_config(self) -> dict[str, Any]:
        names = ("num_classes", "sample_rate", "logits", "scale", "margin", "chunk_size", "seed")
        return {
            **super().get_config(),
            **{name: getattr(self, name) for name in names},
            "centers_initializer": keras.initializers.serialize(self.centers_initializer),
        }

    @property
    def _wide_dtype(self) -> str:
        return "float64" if self.compute_dtype == "float64" else "float32"

    def _check_labels(self, features: Any, labels: Any) -> None:
        dtype, batch = tf.as_dtype(labels.dtype), features.shape[0]
        if not dtype.is_integer:
            raise TypeError(
                f"The labels of layer '{self.name}' must be integers, as from "
                f'`keras.Input((), dtype="int32")`. Received: {dtype.name}'
            )
        if not any(map(tf.TensorShape(labels.shape).is_compatible_with, ([batch], [batch, 1]))):
            raise ValueError(
                f"Layer '{self.name}' needs one label for each example, of shape [batch] or "
                f"[batch, 1]. Received labels of shape {labels.shape} and features of shape "
                f"{features.shape}"
            )

    def _in_range(self, labels: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """The labels as an int64 vector that is in range, and which of them were in range."""
        labels = tf.reshape(tf.cast(labels, tf.int64), tf.shape(features)[:1])
        valid = in_range(labels, self.num_classes)
        limit = f"is out of range for layer `{self.name}`, with {self.num_classes} classes."
        with tf.control_dependencies(check_all(valid, labels, "Label", limit)):
            return tf.where(valid, labels, tf.zeros_like(labels)), valid

    def _sample(self, labels: Tensor) -> Tensor:
        state = tf.convert_to_tensor(self._sampler)
        self._sampler.assign(state + tf.constant([0, 1], tf.int64))
        context = tf.distribute.get_replica_context()
        replica = tf.cast(context.replica_id_in_sync_group if context else 0, tf.int64)
        seed = tf.stack([state[0], state[1] + replica * integer(2**48)])
        size = max(round(self.sample_rate * self.num_classes), 1)
        return sample_classes(labels, self.num_classes, size, seed)

    def _prepared(self, vectors: Tensor) -> Tensor:
        vectors = tf.cast(vectors, self._wide_dtype)
        return vectors if self.logits == "plain" else tf.math.l2_normalize(vectors, axis=1)

    def _logits(self, features: Tensor, classes: Tensor) -> Tensor:
        centers = self._prepared(gather(self.centers, classes))
        left, right = tf.cast(features, self.compute_dtype), tf.cast(centers, self.compute_dtype)
        return self.scale * tf.cast(tf.matmul(left, right, transpose_b=True), features.dtype)

    def _true_logits(self, features: Tensor, labels: Tensor) -> Tensor:
        product = tf.reduce_sum(features * self._prepared(gather(self.centers, labels)), axis=1)
        if self.logits != "arcface":
            return self.scale * (product - self.margin)
        cos, sin = math.cos(self.margin), math.sin(self.margin)
        turned = product * cos - tf.sqrt(tf.maximum(1 - tf.square(product), 1e-12)) * sin
        # Past pi the cosine would rise again, and push the center further away.
        return self.scale * tf.where(product > -cos, turned, product - self.margin * sin)

    def _log_sum_of_others(self, features: Tensor, labels: Tensor, classes: Tensor) -> Tensor:
        """For each example, the log-sum-exp over those `classes` that exist and are not its own."""
        logits = self._logits(features, tf.minimum(classes, self.num_classes - 1))
        counted = tf.not_equal(classes, labels[:, None]) & (classes < self.num_classes)
        return tf.reduce_logsumexp(tf.where(counted, logits, _ABSENT), axis=1)

    def _log_sum_of_all_others(self, features: Tensor, labels: Tensor) -> Tensor:
        def add(total: Tensor, classes: Tensor) -> Tensor:
            part = self._log_sum_of_others(features, labels, classes)
            new = tf.reduce_logsumexp([total, part], axis=0)
            new.set_shape(total.shape)  # Forward mode fails on `tf.ensure_shape`.
            return new

        return self._over_chunks(features, add, tf.zeros_like(features[:, 0]) + _ABSENT)

    def _best(self, features: Tensor, k: int) -> tuple[Tensor, Tensor]:
        lowest = tf.constant(features.dtype.min, features.dtype)

        def merge(best: tuple[Tensor, Tensor], classes: Tensor) -> tuple[Tensor, Tensor]:
            existing = tf.minimum(classes, self.num_classes - 1)
            logits = tf.where(classes == existing, self._logits(features, existing), lowest)
            scores, places = tf.math.top_k(tf.concat([best[0], logits], axis=1), k)
            kept = tf.gather(best[1], tf.minimum(places, k - 1), batch_dims=1)
            new = tf.gather(existing, tf.maximum(places - k, 0))
            return scores, tf.where(places < k, kept, new)

        zeros = tf.tile(tf.zeros_like(features[:, :1]), [1, k])
        scores, classes = self._over_chunks(
            features, merge, (zeros + lowest, tf.cast(zeros, tf.int64))
        )
        # The initial scores outlast only logits that are NaN, which must not go unseen.
        found = scores > lowest
        return tf.where(found, scores, _nan_unless(found, scores.dtype)), classes

    def _over_chunks(
        self, features: Tensor, fold: Callable[[Any, Tensor], Any], initial: Any
    ) -> Any:
        """Folds over all classes, in chunks of one size: the last may run past the end."""
        size = min(self.chunk_size, self.num_classes)
        centers = keras_private.tf_variable(self.centers)  # None during a symbolic build.
        if tf_private.has_tangent(features) or (
            centers is not None and tf_private.has_tangent(tf_private.local_copy(centers))
        ):
            # Forward mode fails on a traced loop that reads a variable.
            starts = range(0, self.num_classes, size)
            chunks = (tf.range(start, start + size, dtype=tf.int64) for start in starts)
            return functools.reduce(fold, chunks, initial)
        return tf.while_loop(
            lambda start, _: start < self.num_classes,
            lambda start, done: (start + size, fold(done, start + tf.range(size, dtype=tf.int64))),
            (tf.zeros([], tf.int64), initial),
            name=EVERY_ROW,
            parallel_iterations=1,  # More would hold as many chunks in memory.
            maximum_iterations=math.ceil(self.num_classes / size),
        )[1]
