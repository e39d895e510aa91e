"""Early errors for what Keras 3 cannot do on a cluster."""

from __future__ import annotations

import inspect
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.engine import tf_private
from tf_sparse_opt.optimizers import keras_private

#: `compile` reads a layer's `trainable` itself or, before Python 3.12, in a comprehension.
_FRAMES_TO_COMPILE = 4


def refuse_fit(strategy: tf.distribute.Strategy) -> None:
    """Raises if Keras 3's `fit` cannot run under the strategy."""
    if isinstance(strategy, tf.distribute.ParameterServerStrategy):
        kind = "ParameterServerStrategy"
    elif isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy) and (
        strategy.num_replicas_in_sync > len(strategy.extended.worker_devices)
    ):
        kind = "MultiWorkerMirroredStrategy with several workers"
    else:
        return
    raise ValueError(
        f"Keras 3's `fit` does not run under {kind}, with any optimizer. Fix: leave out `compile` "
        "(in `load_model`, pass `compile=False`) and train in a custom loop with `strategy.run`; "
        "or build the model in Keras 2 with `tso.legacy`, where `fit` works."
    )


def _model_being_compiled() -> Any:
    frame = inspect.currentframe()
    for _ in range(_FRAMES_TO_COMPILE):
        frame = frame and frame.f_back
        if frame and frame.f_code.co_name == "compile":
            model = frame.f_locals.get("self")
            return model if isinstance(model, keras.Model) else None
    return None


class ClusterGuards(keras.layers.Layer):
    """Base of a layer that fails early, with the way out, where Keras 3 would fail obscurely."""

    def add_weight(self, *args: Any, **kwargs: Any) -> Any:
        variable = super().add_weight(*args, **kwargs)
        if tf_private.is_sharded(keras_private.tf_variable(variable)):
            raise ValueError(
                f"Keras 3 cannot take the gradient of partitioned variable '{variable.path}'. Fix: "
                "leave out `variable_partitioner` and train in a custom loop; or build the model "
                "in Keras 2 with `tso.legacy`, which trains partitioned tables."
            )
        return variable

    @property
    def trainable(self) -> bool:
        # On a cluster, `fit` fails on its first batch, before it calls any layer or optimizer. The
        # last thing that Keras asks of either is this, in `compile`.
        model = _model_being_compiled()
        if model is not None and type(model).fit is keras.Model.fit:
            refuse_fit(model.distribute_strategy)
        return super().trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        keras.layers.Layer.trainable.fset(self, value)
