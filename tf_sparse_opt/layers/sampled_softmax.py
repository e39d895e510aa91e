"""`SampledSoftmax`: an output layer that shares its table with the input."""

from __future__ import annotations

import warnings
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.core.arguments import check_choice, check_integer
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.added_losses import mean_over
from tf_sparse_opt.layers.class_sampling import draw, log_expected_count
from tf_sparse_opt.layers.embedding import rows_of
from tf_sparse_opt.layers.softmax_head import SoftmaxHead, as_rows, like_positions
from tf_sparse_opt.tf_compat import tf_private

_SAMPLERS = ("uniform", "log_uniform")


@keras.saving.register_keras_serializable("tf_sparse_opt")
class SampledSoftmax(SoftmaxHead):
    """The softmax loss over the rows of an embedding table, at the cost of a sample of them.

    A class's logit is the dot product of its row and the features. `layer(features, labels)`
    returns the loss at each position and adds their mean to the model's losses, so `compile` needs
    no `loss`. `top_k` predicts.

    In training, the loss is that of `tf.nn.sampled_softmax_loss`. All positions share one sample
    of classes, and each leaves its own label out of it. Each logit is lowered by the log of how
    often its class is expected in the sample. Outside training, the softmax is over all classes.

    Features have shape `[batch, width]` or `[batch, time, width]`. A position adds no loss, and is
    left out of the mean, if the features or the labels are masked there, or if the table has
    `mask_zero` and the label is 0. A `sample_weight` in the call, for each example or each
    position, multiplies the loss. Keras does not pass the `sample_weight` of `fit` to any layer.

    All replicas draw the same sample. With a strategy of `tso.distribute`, `fit` and `evaluate`
    take the mean over the positions of all replicas. Precision and bad labels are as for
    `PartialFC`. Saving, `clone_model` and `Model.from_config` keep the table tied.

    Args:
        table: An `Embedding` or `EmbeddingBag`, whose rows are the classes.
        num_sampled: How many classes each training step draws, with replacement.
        sampler: `"uniform"`, or `"log_uniform"` for classes in falling order of frequency.
        chunk_size: How many classes are scored at once outside training. It bounds the memory.
        seed: Seeds the sampling. By default it follows `keras.utils.set_random_seed`.

    Example:

    >>> items, labels = keras.Input((3,), dtype="int64"), keras.Input((3,), dtype="int64")
    >>> table = tso.layers.Embedding(100_000, 8, mask_zero=True)
    >>> head = tso.layers.SampledSoftmax(table, num_sampled=64)
    >>> model = keras.Model([items, labels], head(table(items), labels))
    >>> model.compile(optimizer=tso.Adagrad(0.1))
    >>> history = model.fit([np.array([[5, 7, 0]]), np.array([[7, 9, 0]])], verbose=0)
    >>> list(history.history)
    ['loss']
    """

    #: Whether the layer came from a config, so that its table may be a duplicate of the model's.
    _may_have_a_copy = False

    def __init__(
        self,
        table: keras.layers.Embedding,
        num_sampled: int,
        sampler: str = "uniform",
        *,
        chunk_size: int = 8192,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(chunk_size, seed, **kwargs)
        if not isinstance(table, keras.layers.Embedding):
            raise TypeError(
                "`table` must be a Keras 3 embedding layer, such as `tso.layers.Embedding`. "
                f"Received: table={table!r}"
            )
        if keras_private.has_own_table(type(table)):
            raise TypeError(
                f"{type(table).__name__} computes its `embeddings`, so they cannot be read by rows."
            )
        check_choice("sampler", sampler, _SAMPLERS)
        self.table, self.sampler = table, sampler
        self.num_sampled = check_integer("num_sampled", num_sampled, 1)
        self.supports_masking = table._is_tied = True

    @property
    def num_classes(self) -> int:  # type: ignore[override]
        return self.table.input_dim

    def build(self, features_shape: Any) -> None:
        self._check_features(features_shape)
        if not self.table.built:
            self.table.build(None)
        self._add_sampler()

    @tf.autograph.experimental.do_not_convert
    def call(
        self,
        features: Any,
        labels: Any,
        training: bool | None = None,
        features_mask: Any = None,
        labels_mask: Any = None,
        sample_weight: Any = None,
    ) -> Tensor:
        if training is None and tf_private.under_tape():
            warnings.warn(
                f"Layer '{self.name}' is being trained but was not told so, and takes the softmax "
                "over the whole table. Give the model's `call` a `training` argument, and in your "
                "own loop pass `training=True`.",
                stacklevel=2,
            )
        self._check_labels(features, labels)
        rows, training = as_rows(features), bool(training)
        labels = tf.reshape(self._one_for_each_position(labels, features), [-1])
        masks = [tf.reshape(m, [-1]) for m in (features_mask, labels_mask) if m is not None]
        masks += [tf.not_equal(labels, 0)] if self.table.mask_zero else []
        if not masks:
            losses = self._example_losses(rows, labels, training)
            losses = self._weighted(losses, sample_weight, features)
            self.add_loss(mean_over(losses, tf.size(losses)))
            return like_positions(losses, features)
        kept = tf.reduce_all([tf.cast(mask, tf.bool) for mask in masks], axis=0)
        # What lies at a masked position may be anything, also NaN or a label out of range.
        rows = tf.where(kept[:, None], rows, tf.zeros([], features.dtype))
        losses = self._example_losses(rows, labels * tf.cast(kept, labels.dtype), training)
        losses = self._weighted(losses, sample_weight, features)
        losses = tf.where(kept, losses, tf.zeros([], losses.dtype))
        self.add_loss(mean_over(losses, tf.reduce_sum(tf.cast(kept, tf.int32))))
        return like_positions(losses, features)

    def compute_mask(self, *args: Any, **kwargs: Any) -> None:
        return None

    def compute_output_spec(self, features: Any, labels: Any, **kwargs: Any) -> keras.KerasTensor:
        self._check_labels(features, labels)
        self._check_weights(features, kwargs.get("sample_weight"))
        return keras.KerasTensor(features.shape[:-1], self._wide_dtype)

    def get_config(self) -> dict[str, Any]:
        names = ("num_sampled", "sampler", "chunk_size", "seed")
        return {
            **super().get_config(),
            **{name: getattr(self, name) for name in names},
            "table": keras.saving.serialize_keras_object(self.table),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> SampledSoftmax:
        head = cls(**{**config, "table": keras.saving.deserialize_keras_object(config["table"])})
        head._may_have_a_copy = True
        return head

    def symbolic_call(self, *args: Any, **kwargs: Any) -> Any:
        self._retie_table((args, kwargs))
        return super().symbolic_call(*args, **kwargs)

    def _retie_table(self, inputs: Any) -> None:
        """Replaces a duplicate of the table by the layer that the symbolic inputs came through.

        Cloning a model, or loading a stock table in a nested model, creates the table once for
        each layer or model that holds it.
        """
        if self._may_have_a_copy:
            self._may_have_a_copy, layers = False, keras_private.layers_before(inputs)
            own = type(self.table), self.table.name, self.table.input_dim, self.table.output_dim
            tables = (each for each in layers if isinstance(each, keras.layers.Embedding))
            twins = [t for t in tables if (type(t), t.name, t.input_dim, t.output_dim) == own]
            if twins and not any(twin is self.table for twin in twins):
                keras_private.replace_sublayer(self, "table", twins[0])
                twins[0]._is_tied = True

    def _check_features(self, shape: Any) -> None:
        width = self.table.output_dim
        if len(shape) not in (2, 3) or shape[-1] != width:
            raise ValueError(
                f"Layer '{self.name}' needs features of shape [batch, {width}] or [batch, time, "
                f"{width}], since that is the width of its table. Received shape {tuple(shape)}"
            )

    def _check_labels(self, features: Any, labels: Any) -> None:
        """Checks, by their static shapes, that there is one integer label for each position."""
        if any(isinstance(x, tf.RaggedTensor | tf.SparseTensor) for x in (features, labels)):
            raise TypeError(f"Layer '{self.name}' needs padded features and labels, with a mask.")
        self._check_features(features.shape)
        self._check_label_dtype(labels)
        positions = list(features.shape[:-1])
        fitting = map(tf.TensorShape(labels.shape).is_compatible_with, (positions, [*positions, 1]))
        if not any(fitting):
            raise ValueError(
                f"Layer `{self.name}` needs one label for each position of the features. Received "
                f"labels of shape {labels.shape} and features of shape {features.shape}"
            )

    def _table_variable(self) -> keras.Variable:
        return keras_private.embedding_table(self.table)

    def _vectors(self, classes: Tensor) -> Tensor:
        return self._prepared(rows_of(self.table, classes))

    def _correction(self, classes: Tensor) -> Tensor:
        """Returns the term for each class's logit that makes up for its chance of being sampled."""
        return -log_expected_count(self.sampler, classes, self.num_classes, self.num_sampled)

    def _true_logits(self, features: Tensor, labels: Tensor, training: bool) -> Tensor:
        logits = super()._true_logits(features, labels, training)
        return logits + tf.cast(self._correction(labels), logits.dtype) if training else logits

    def _sample(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        classes = draw(self.sampler, self.num_classes, self.num_sampled, self._next_seed())
        return classes, self._correction(classes)
