"""Makes the replicas' losses add up to the loss that one device would have for the whole batch.

The optimizer sums the replicas' gradients, so each replica must compute its *contribution* to that
loss. Keras takes each replica's own mean, divided by the number of replicas, which is right only if
all means are over equally many values. Here a mean is weighted by what it was taken over: examples,
unmasked positions or sample weights.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.distribute.overrides import Override, overriding
from tf_sparse_opt.distribute.parts import Batch
from tf_sparse_opt.keras3 import added_losses
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.private import METRIC_FUNCTION
from tf_sparse_opt.keras3.regularizers import acts_on_rows
from tf_sparse_opt.tf_compat import origin


class _LossTerm(NamedTuple):
    """One output's loss on one replica."""

    value: Tensor
    #: The count or total weight that the value is a mean over. None if the value is not a mean,
    #: so that the replicas' values simply add up.
    divisor: Tensor | None


def overrides(model: keras.Model, batch: Batch) -> Iterator[Override]:
    """Yields the overrides with which each replica computes its contribution, and logs it."""
    activity_sums: list[Tensor] = []

    def noting(regularizer: keras.Regularizer, output: Tensor) -> Tensor:
        activity_sums.append(regularizer(output))
        return activity_sums[-1]

    # An activity regularizer gives a sum over the examples. Older releases of Keras add that to the
    # loss as it is, so `_added_loss` must recognise it. Newer ones make a mean of it.
    for layer in keras_private.all_layers(model):
        if acts_on_rows(regularizer := layer.activity_regularizer):
            yield layer, "activity_regularizer", functools.partial(noting, regularizer)
    yield model, keras_private.ADDED_LOSS, functools.partial(_added_loss, batch, activity_sums)
    if (compiled := keras_private.compiled_loss(model)) is not None:
        yield compiled, "call", functools.partial(_compiled_loss, batch, compiled)
    if (tracker := keras_private.loss_tracker(model)) is not None:
        yield tracker, "update_state", functools.partial(_track_loss, batch, tracker)
    for metric in keras_private.all_metrics(model):
        if isinstance(metric, keras.metrics.MeanMetricWrapper):
            own = getattr(metric, METRIC_FUNCTION)
            yield metric, METRIC_FUNCTION, functools.partial(_metric_values, batch, own)
    if getattr(model.compute_loss, "__func__", None) is keras.Model.compute_loss:
        yield model, keras_private.STEP_LOSS, model.compute_loss
        yield model, "compute_loss", functools.partial(_loss_for_custom_step, model.compute_loss)
        has_stock_step = getattr(model.train_step, "__func__", None) is keras.Model.train_step
        if (optimizer := model.optimizer) and has_stock_step:
            apply = functools.partial(_apply_unless_empty, batch, model, optimizer.apply_gradients)
            yield optimizer, "apply_gradients", apply


def _compiled_loss(
    batch: Batch, compiled: keras.Loss, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> Any:
    """Returns this replica's contribution to the loss that was passed to `compile`.

    Keras's loss is called twice: first to measure the term of each output, and then to combine the
    weighted terms. In between, one collective sums the divisors of all outputs.
    """
    terms: list[_LossTerm] = []

    def measure(*arguments: Any) -> Tensor:
        terms.append(_loss_term(batch, *arguments))
        return terms[-1].value

    arguments = y_true, y_pred, sample_weight
    keras_private.call_with_losses(compiled, measure, lambda _: None, *arguments)
    fractions = iter(batch.fractions([term.divisor for term in terms if term.divisor is not None]))
    weighted = (
        value if count is None else _weighted(value, next(fractions)) for value, count in terms
    )

    def tracking(metric: keras.Metric) -> SimpleNamespace:
        return SimpleNamespace(update_state=lambda value, **_: _track_loss(batch, metric, value, 1))

    return keras_private.call_with_losses(compiled, lambda *_: next(weighted), tracking, *arguments)


def _loss_term(
    batch: Batch, loss: keras.Loss, y_true: Any, y_pred: Any, sample_weight: Any
) -> _LossTerm:
    """Calls one output's loss, and returns its value on this replica with its divisor."""
    call, results = loss.call, []

    def recording(*args: Any, **kwargs: Any) -> Any:
        results.append(call(*args, **kwargs))
        return results[-1]

    with overriding(loss, "call", recording):
        value = loss(y_true, y_pred, sample_weight)
    if not results or loss.reduction in ("none", None):  # A custom `__call__` may skip `call`.
        return _LossTerm(value, None)
    if value.shape == [0]:  # Keras does not reduce the losses of an empty part.
        value = tf.reduce_sum(value)
    if loss.reduction == "sum":
        return _LossTerm(value, None)
    losses = keras.ops.convert_to_tensor(results[-1])
    masks = [m for m in map(keras_private.mask_of, (y_pred, results[-1])) if m is not None]
    mask = functools.reduce(tf.logical_and, masks) if masks else None
    if loss.reduction == "mean_with_sample_weight" and sample_weight is not None:
        count = tf.reduce_sum(keras_private.masked_weights(sample_weight, mask, loss.dtype))
    elif mask is not None:
        count = tf.reduce_sum(tf.cast(mask, tf.float64))
    elif losses.shape.rank != 0:
        count = tf.size(losses)
    else:  # The loss has taken the mean itself.
        count = batch.part_size()
        if sample_weight is None:  # Keras then does not divide it by the number of replicas.
            return _LossTerm(value, count)
    return _LossTerm(value * _replica_count(), count)  # This undoes Keras's division by replicas.


def _added_loss(batch: Batch, activity_sums: list[Tensor], loss: Tensor) -> Tensor:
    """Returns this replica's contribution for one entry of `model.losses`.

    As in Keras, the entry counts as a mean, unless it is one of `activity_sums`. A penalty on
    weights is the same on all replicas, so treating it as a mean leaves it unchanged.
    """
    value = tf.reduce_sum(loss if loss.dtype.is_floating else tf.cast(loss, keras.config.floatx()))
    if any(loss is each for each in activity_sums):
        return value
    if (count := added_losses.count_of_mean(loss)) is not None:
        return _weighted(value, batch.fractions([count])[0])
    return _weighted(value, tf.math.divide_no_nan(batch.part_size(), batch.size()))


def _apply_unless_empty(
    batch: Batch, model: keras.Model, apply_gradients: Any, pairs: Iterable[tuple[Any, Any]]
) -> Any:
    """Calls `apply_gradients`, with zeros for dense gradients if this replica has no examples.

    That is done only if a layer calls `add_loss`. Its mean over no examples is NaN, and so is the
    gradient of any weight that multiplies the mean.
    """

    def unless_empty(gradient: Any, variable: keras.Variable) -> Any:
        if not isinstance(gradient, tf.Tensor):
            return gradient
        if origin.of_dense(gradient, variable.shape) is origin.Origin.PADDED:
            # The optimizer must still recognise a table's gradient that a branch has made dense.
            return gradient
        return tf.where(batch.part_size() > 0, gradient, tf.zeros([], gradient.dtype))

    if keras_private.has_added_losses(model):
        pairs = [(unless_empty(gradient, variable), variable) for gradient, variable in pairs]
    return apply_gradients(pairs)


def _metric_values(batch: Batch, function: Any, y_true: Any, y_pred: Any, **kwargs: Any) -> Any:
    """Calls the function of a `MeanMetricWrapper`, and returns its values for this replica.

    If the function reduces them to a scalar, every replica gets the result for the whole batch.
    """
    if isinstance(function, keras.losses.Loss):
        value, divisor = _loss_term(batch, function, y_true, y_pred, kwargs.get("sample_weight"))
    else:
        value, divisor = function(y_true, y_pred, **kwargs), batch.part_size()
    if not (isinstance(value, tf.Tensor) and value.shape.rank == 0):
        return value
    contribution = tf.cast(value, tf.float64)
    if divisor is not None:
        contribution = _weighted(contribution, batch.fractions([divisor])[0])
    return tf.distribute.get_replica_context().all_reduce("SUM", contribution)


def _weighted(mean: Tensor, fraction: Tensor) -> Tensor:
    """Returns `mean * fraction`, but 0 if the fraction is 0, where the mean may be NaN."""
    kept = tf.where(tf.equal(fraction, 0), tf.zeros_like(mean), mean)
    return kept * tf.cast(fraction, mean.dtype)


def _track_loss(batch: Batch, metric: keras.Metric, values: Any, sample_weight: Any = None) -> None:
    """Replaces `update_state` of a metric that tracks a loss, so that it logs the batch's loss.

    Keras passes each replica's contribution times the number of replicas. The plain mean of those
    is the loss of the whole batch, so all replicas get the same weight.
    """
    update = functools.partial(type(metric).update_state, metric)
    if sample_weight is None:
        update(values)
    elif len(values.shape):  # Without a reduction, the mean over the examples is logged.
        mean = added_losses.mean_over(values, tf.size(values))
        update(mean / _replica_count(), batch.part_size())
    else:
        update(values, batch.size() / _replica_count())


def _loss_for_custom_step(compute_loss: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Replaces `compute_loss` for a custom `train_step`, which logs the result as it is.

    A scalar result has the gradient of this replica's contribution. Its value is the contribution
    times the number of replicas, which is what Keras's own steps log.
    """
    loss = compute_loss(*args, **kwargs)
    return loss if loss.shape.rank else loss + tf.stop_gradient(loss) * (_replica_count() - 1)


def _replica_count() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync
