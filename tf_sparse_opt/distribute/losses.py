"""Each replica's share of the loss that one device would have for the whole batch.

The optimizer adds up the replicas' gradients, so the shares must add up to that loss. Keras gives
each replica its own mean over the number of replicas. Here a mean is weighed by what it was taken
over: examples, unmasked positions or sample weights.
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


class _Term(NamedTuple):
    """One output's loss on one replica."""

    value: Tensor
    #: What the value is a mean over. None if the replicas' values simply add up.
    divisor: Tensor | None


def overrides(model: keras.Model, batch: Batch) -> Iterator[Override]:
    sums: list[Tensor] = []

    def noting(regularizer: keras.Regularizer, output: Tensor) -> Tensor:
        sums.append(regularizer(output))
        return sums[-1]

    # An activity regularizer gives a sum over the examples. Older releases of Keras add that to the
    # loss as it is, so `_added_share` must recognise it. Newer ones first make a mean of it.
    for layer in keras_private.all_layers(model):
        if acts_on_rows(regularizer := layer.activity_regularizer):
            yield layer, "activity_regularizer", functools.partial(noting, regularizer)
    yield model, keras_private.ADDED_LOSS, functools.partial(_added_share, batch, sums)
    if (compiled := keras_private.compiled_loss(model)) is not None:
        yield compiled, "call", functools.partial(_compiled_share, batch, compiled)
    if (tracker := keras_private.loss_tracker(model)) is not None:
        yield tracker, "update_state", functools.partial(_track, batch, tracker)
    for metric in keras_private.all_metrics(model):
        if isinstance(metric, keras.metrics.MeanMetricWrapper):
            own = getattr(metric, METRIC_FUNCTION)
            yield metric, METRIC_FUNCTION, functools.partial(_metric_values, batch, own)
    if getattr(model.compute_loss, "__func__", None) is keras.Model.compute_loss:
        share = model.compute_loss
        yield model, keras_private.STEP_LOSS, share
        yield model, "compute_loss", functools.partial(_for_own_step, share)
        has_stock_step = getattr(model.train_step, "__func__", None) is keras.Model.train_step
        if model.optimizer and has_stock_step:
            apply = functools.partial(_apply, batch, model, model.optimizer.apply_gradients)
            yield model.optimizer, "apply_gradients", apply


def _compiled_share(
    batch: Batch, compiled: Any, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> Any:
    """Keras goes over the outputs twice, so that the replicas meet once for all of them."""
    terms: list[_Term] = []

    def measure(*arguments: Any) -> Tensor:
        terms.append(_term(batch, *arguments))
        return terms[-1].value

    arguments = y_true, y_pred, sample_weight
    keras_private.call_with_losses(compiled, measure, lambda _: None, *arguments)
    fractions = iter(batch.fractions([term.divisor for term in terms if term.divisor is not None]))
    shares = (
        value if count is None else _weighed(value, next(fractions)) for value, count in terms
    )

    def tracking(metric: Any) -> Any:
        return SimpleNamespace(update_state=lambda value, **_: _track(batch, metric, value, 1))

    return keras_private.call_with_losses(compiled, lambda *_: next(shares), tracking, *arguments)


def _term(batch: Batch, loss: Any, y_true: Any, y_pred: Any, sample_weight: Any) -> _Term:
    call, results = loss.call, []

    def recording(*args: Any, **kwargs: Any) -> Any:
        results.append(call(*args, **kwargs))
        return results[-1]

    with overriding(loss, "call", recording):
        value = loss(y_true, y_pred, sample_weight)
    if not results or loss.reduction in ("none", None):  # Its own `__call__` may skip `call`.
        return _Term(value, None)
    if value.shape == [0]:  # Keras does not reduce the losses of an empty part.
        value = tf.reduce_sum(value)
    if loss.reduction == "sum":
        return _Term(value, None)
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
            return _Term(value, count)
    return _Term(value * _replicas(), count)


def _added_share(batch: Batch, sums: list[Tensor], loss: Tensor) -> Tensor:
    """As Keras does, this takes an entry of `model.losses` for a mean, unless it is in `sums`.

    A penalty on weights is the same on all replicas, and so it is its own mean.
    """
    value = tf.reduce_sum(loss if loss.dtype.is_floating else tf.cast(loss, keras.config.floatx()))
    if any(loss is each for each in sums):
        return value
    if (count := added_losses.count_behind(loss)) is not None:
        return _weighed(value, batch.fractions([count])[0])
    return _weighed(value, tf.math.divide_no_nan(batch.part_size(), batch.size()))


def _apply(batch: Batch, model: Any, apply_gradients: Any, pairs: Iterable[tuple[Any, Any]]) -> Any:
    """Gives an empty part no gradients. A weight that multiplies an added mean would get NaN."""

    def unless_empty(gradient: Any, variable: Any) -> Any:
        if not isinstance(gradient, tf.Tensor):
            return gradient
        if origin.of_dense(gradient, variable.shape) is origin.Origin.PADDED:
            return gradient  # The optimizer must still see that it is a table's, from a branch.
        return tf.where(batch.part_size() > 0, gradient, tf.zeros([], gradient.dtype))

    if keras_private.has_added_losses(model):
        pairs = [(unless_empty(gradient, variable), variable) for gradient, variable in pairs]
    return apply_gradients(pairs)


def _metric_values(batch: Batch, function: Any, y_true: Any, y_pred: Any, **kwargs: Any) -> Any:
    """Where a metric's function reduces its values itself, each replica gets the batch's result."""
    if isinstance(function, keras.losses.Loss):
        value, divisor = _term(batch, function, y_true, y_pred, kwargs.get("sample_weight"))
    else:
        value, divisor = function(y_true, y_pred, **kwargs), batch.part_size()
    if not (isinstance(value, tf.Tensor) and value.shape.rank == 0):
        return value
    share = tf.cast(value, tf.float64)
    if divisor is not None:
        share = _weighed(share, batch.fractions([divisor])[0])
    return tf.distribute.get_replica_context().all_reduce("SUM", share)


def _weighed(mean: Tensor, fraction: Tensor) -> Tensor:
    """The mean over an empty part may be NaN."""
    kept = tf.where(tf.equal(fraction, 0), tf.zeros_like(mean), mean)
    return kept * tf.cast(fraction, mean.dtype)


def _track(batch: Batch, metric: Any, values: Any, sample_weight: Any = None) -> None:
    """Keras logs each share times the number of replicas. Their plain mean is the batch's loss."""
    update = functools.partial(type(metric).update_state, metric)
    if sample_weight is None:
        update(values)
    elif len(values.shape):  # Without a reduction, the mean over the examples is logged.
        mean = added_losses.mean_over(values, tf.size(values))
        update(mean / _replicas(), batch.part_size())
    else:
        update(values, batch.size() / _replicas())


def _for_own_step(compute_share: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """The share's gradient, with the value that Keras's own steps log for it.

    A `train_step` of the user's logs what `compute_loss` gives, as it would on one device.
    """
    share = compute_share(*args, **kwargs)
    return share if share.shape.rank else share + tf.stop_gradient(share) * (_replicas() - 1)


def _replicas() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync
