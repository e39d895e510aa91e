"""The layer that stands for the `top_k` of a softmax layer in a functional model."""

from __future__ import annotations

from typing import Any

import keras


@keras.saving.register_keras_serializable("tf_sparse_opt")
class PartialFCTopK(keras.layers.Layer):
    """Calls `top_k` of `head`, which is a `PartialFC` or a `SampledSoftmax`.

    This is a layer of its own because Keras expects all calls of one layer to have the same number
    of outputs.
    """

    def __init__(self, head: keras.Layer, k: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.head, self.k = head, k
        self.supports_masking = True

    def build(self, features_shape: Any) -> None:
        if not self.head.built:
            self.head.build(features_shape)

    def call(self, features: Any) -> Any:
        return self.head.top_k(features, self.k)

    def compute_mask(self, features: Any, mask: Any = None) -> list[Any]:
        return [mask, mask]

    def compute_output_spec(self, features: Any) -> Any:
        shape = (*features.shape[:-1], self.k)
        return keras.KerasTensor(shape, self.compute_dtype), keras.KerasTensor(shape, "int64")

    def get_config(self) -> dict[str, Any]:
        head = keras.saving.serialize_keras_object(self.head)
        return {**super().get_config(), "head": head, "k": self.k}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> PartialFCTopK:
        return cls(**{**config, "head": keras.saving.deserialize_keras_object(config["head"])})
