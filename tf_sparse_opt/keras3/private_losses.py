"""The private names of Keras 3 behind its losses and the steps that compute them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import keras

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.keras3.private import all_layers
from tf_sparse_opt.tf_compat.replicas import ReplicaList

#: The method of a model that makes a term of the total loss from an entry of `model.losses`.
ADDED_LOSS = "_aggregate_additional_loss"
#: The method through which Keras's own steps call `compute_loss`.
STEP_LOSS = "_compute_loss"
#: The method that gives the mean and the variance of a `BatchNormalization`'s inputs.
MOMENTS = "_moments"


def is_predict_step(function: Any) -> bool:
    """Whether Keras has made the function to run some model's `predict_step` on each replica."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    inner = keras.Model.make_predict_function.__code__.co_consts
    return code is not None and any(code is each for each in inner)


def keep_losses_apart(model: Any) -> None:
    """From now on, what `add_loss` gets on one replica is in the `losses` of that replica alone."""
    for layer in all_layers(model):
        if not isinstance(layer._losses, ReplicaList):
            vars(layer)["_losses"] = ReplicaList(layer._losses)


def outermost_layer() -> Any:
    """The layer or model whose call is under way, and whose `losses` it has cleared; or None."""
    from keras.src.backend.common import global_state

    return getattr(global_state.get_global_attribute("current_call_ctx"), "entry_layer", None)


def loss_tracker(model: Any) -> Any:
    """The metric that is logged as `loss`. None before `compile`."""
    return getattr(model, "_loss_tracker", None)


def compiled_loss(model: Any) -> Any:
    """The loss that adds up those that `compile` got, and tracks each in its `metrics`; or None."""
    return getattr(model, "_compile_loss", None)


def call_with_losses(
    compiled: Any,
    call_loss: Callable[..., Tensor],
    for_metric: Callable[[Any], Any],
    *arguments: Any,
) -> Any:
    """What a compiled loss gives with stand-ins for the loss and the metric of each output.

    `call_loss` gets a loss and then its arguments. `for_metric` gives a metric's stand-in, or None.
    """
    if not compiled.built:
        compiled.build(*arguments[:2])
    stand_in = object.__new__(type(compiled))
    vars(stand_in).update(vars(compiled), _metrics=list(map(for_metric, compiled.metrics)))
    vars(stand_in)["_flat_losses"] = [
        each._replace(loss=lambda *args, loss=each.loss: call_loss(loss, *args))
        for each in compiled._flat_losses
    ]
    return type(compiled).call(stand_in, *arguments)


def mask_of(tensor: Any) -> Tensor | None:
    from keras.src.backend.common.masking import get_keras_mask

    return get_keras_mask(tensor)


def masked_weights(sample_weight: Any, mask: Tensor | None, dtype: Any) -> Tensor | None:
    """The sample weights, with zeros where the mask is false. None if there is neither."""
    from keras.src.losses.loss import apply_mask

    return apply_mask(sample_weight, mask, dtype, "sum")
