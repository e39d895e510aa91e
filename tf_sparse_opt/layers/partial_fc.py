"""`PartialFC`: a softmax classifier that trains on a sample of its classes."""

from __future__ import annotations

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_opt.core.arguments import check_choice, check_integer
from tf_sparse_opt.core.ranges import POSITIVE, Range
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import HOST, Tensor
from tf_sparse_opt.gathering import gather
from tf_sparse_opt.keras3.added_losses import mean_over
from tf_sparse_opt.keras3.variables import adopt
from tf_sparse_opt.layers.class_sampling import sample_classes
from tf_sparse_opt.layers.softmax_head import SoftmaxHead
from tf_sparse_opt.layers.table_owner import TableOwner

#: For each kind of logits: the default scale, the default margin, and the margins allowed.
_KINDS = {
    "plain": (1.0, 0.0, Range('0 or None with `logits="plain"`', lambda x: x == 0)),
    "cosface": (64.0, 0.35, Range("a number in [0, 2)", lambda x: 0 <= x < 2)),
    "arcface": (64.0, 0.5, Range("an angle in [0, pi/2]", lambda x: 0 <= x <= math.pi / 2)),
}
_RATE = Range("a number in (0, 1]", lambda x: 0 < x <= 1)


@keras.saving.register_keras_serializable("tf_sparse_opt")
class PartialFC(TableOwner, SoftmaxHead):
    """A classifier and its softmax loss, for more classes than a step can afford to visit.

    `layer(features, labels)` returns the loss of each example and adds their mean to the model's
    losses, so `compile` needs no `loss`. In training, the softmax is over the batch's true classes
    and a random sample of the others; otherwise it is over all classes. `top_k` predicts.
    A `sample_weight` in the call multiplies each example's loss. Keras does not pass the
    `sample_weight` of `fit` to any layer.

    Each class has a vector, its *center*, and no bias. Labels are integers of shape `[batch]` or
    `[batch, 1]`. A label out of range raises before any center changes; under XLA its loss is NaN,
    and the step is skipped. Where the angle and the margin together pass pi, ArcFace uses
    `scale * (cos(angle) - margin * sin(margin))`, which keeps falling. Under mixed precision only
    the product of features and centers is in 16 bits.

    To draw the sample, the other classes are cut into ranges of equal length, from a random start,
    and one class is drawn from each. So all have the same chance, none comes twice, and shapes are
    static for XLA. Each replica draws its own sample. The seed and the count of draws are a weight,
    so a resumed run draws as an unbroken one would.

    Args:
        num_classes: The number of classes.
        sample_rate: The fraction of the classes that a training step scores. If that is no more
            than the batch has examples, it scores one class more than it has examples.
        logits: `"plain"` for `scale` times the dot product of features and center. `"cosface"`
            and `"arcface"` use `scale * cos(angle)`; for the true class, the first uses
            `scale * (cos(angle) - margin)` and the second `scale * cos(angle + margin)`.
        scale: By default 1 for plain logits, and 64 for the others.
        margin: By default 0.35 for CosFace and 0.5 for ArcFace.
        centers_initializer: The initializer of `centers`.
        chunk_size: How many classes are scored at once outside training. It bounds the memory.
        seed: Seeds the sampling. By default it follows `keras.utils.set_random_seed`.
        placement: As for `Embedding`. Sharded classes are scored on the devices that hold them.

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

    _table_names, _size_name = ("centers",), "num_classes"
    _initializer_name = "centers_initializer"
    _size_range = 2, 2**63 - 1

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
        placement: str = "replicated",
        **kwargs: Any,
    ) -> None:
        super().__init__(chunk_size, seed, placement=placement, **kwargs)
        check_choice("logits", logits, tuple(_KINDS))
        default_scale, default_margin, margins = _KINDS[logits]
        self.num_classes = check_integer("num_classes", num_classes, 2)
        self.sample_rate = _RATE.check("sample_rate", sample_rate)
        self.logits = logits
        self.scale = POSITIVE.check("scale", default_scale if scale is None else scale)
        self.margin = margins.check("margin", default_margin if margin is None else margin)
        self.centers_initializer = keras.initializers.get(centers_initializer)
        self.input_spec = keras.InputSpec(ndim=2)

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
        adopt(self.centers)
        self._add_sampler()

    def assign_kernel(self, kernel: Any) -> None:
        """Takes the centers from a `[features, num_classes]` matrix, such as a Dense kernel.

        It builds the layer if need be.

        Example:

        >>> head = tso.layers.PartialFC(3)
        >>> head.assign_kernel([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
        >>> print(head.centers.numpy()[0])
        [1. 4.]
        """
        shape = tf.TensorShape(np.shape(kernel))
        width = self.centers.shape[1] if self.built else None
        if not shape.is_compatible_with([width, self.num_classes]):
            raise ValueError(
                f"`kernel` must have shape [{width or 'features'}, {self.num_classes}], with one "
                f"column for each class. Received shape {shape}"
            )
        if not self.built:
            self.build((None, shape[0]))
        with tf.device(HOST):  # The table may be too large for one device to hold a copy.
            centers = tf.transpose(keras.ops.convert_to_tensor(kernel))
            self.centers.assign(tf.cast(centers, self.centers.dtype))

    @tf.autograph.experimental.do_not_convert
    def call(
        self, features: Any, labels: Any, training: bool = False, sample_weight: Any = None
    ) -> Tensor:
        labels = tf.convert_to_tensor(labels)
        self._check_labels(features, labels)
        labels = self._one_for_each_position(labels, features)
        losses = self._example_losses(features, labels, training)
        losses = self._weighted(losses, sample_weight, features)
        self.add_loss(mean_over(losses, tf.size(losses)))
        return losses

    def compute_output_spec(
        self, features: Any, labels: Any, training: bool = False, sample_weight: Any = None
    ) -> keras.KerasTensor:
        self._check_labels(features, labels)
        self._check_weights(features, sample_weight)
        return keras.KerasTensor((features.shape[0],), self._wide_dtype)

    def get_config(self) -> dict[str, Any]:
        names = ("num_classes", "sample_rate", "logits", "scale", "margin", "chunk_size", "seed")
        return {
            **super().get_config(),
            **{name: getattr(self, name) for name in names},
            "centers_initializer": keras.initializers.serialize(self.centers_initializer),
        }

    def _check_labels(self, features: Any, labels: Any) -> None:
        self._check_label_dtype(labels)
        batch = features.shape[0]
        if not any(map(tf.TensorShape(labels.shape).is_compatible_with, ([batch], [batch, 1]))):
            raise ValueError(
                f"Layer '{self.name}' needs one label for each example, of shape [batch] or "
                f"[batch, 1]. Received labels of shape {labels.shape} and features of shape "
                f"{features.shape}"
            )

    def _check_features(self, shape: Any) -> None:
        if not tf.TensorShape(shape).is_compatible_with([None, self.centers.shape[1]]):
            raise ValueError(
                f"Layer '{self.name}' needs features of shape [batch, {self.centers.shape[1]}]. "
                f"Received shape {shape}"
            )

    def _table_variable(self) -> keras.Variable:
        return self.centers

    def _vectors(self, classes: Tensor) -> Tensor:
        return self._prepared(gather(self.centers, classes))

    def _sample(self, labels: Tensor) -> tuple[Tensor, None]:
        size = max(round(self.sample_rate * self.num_classes), 1)
        context = tf.distribute.get_replica_context()
        replica = tf.cast(context.replica_id_in_sync_group if context else 0, tf.int64)
        seed = self._next_seed() + replica * integer([0, 2**48])
        return sample_classes(labels, self.num_classes, size, seed), None

    def _prepared(self, vectors: Tensor) -> Tensor:
        vectors = super()._prepared(vectors)
        return vectors if self.logits == "plain" else tf.math.l2_normalize(vectors, axis=1)

    def _true_logits(self, features: Tensor, labels: Tensor, training: bool) -> Tensor:
        product = super()._true_logits(features, labels, training)
        if self.logits != "arcface":
            return self.scale * (product - self.margin)
        cos, sin = math.cos(self.margin), math.sin(self.margin)
        turned = product * cos - tf.sqrt(tf.maximum(1 - tf.square(product), 1e-12)) * sin
        # Past pi the cosine would rise again, and push the center further away.
        return self.scale * tf.where(product > -cos, turned, product - self.margin * sin)
