"""`master_weights`: a float32 copy of 16-bit weights, which back ends use where it exists."""

from __future__ import annotations

import tensorflow as tf

from tf_sparse_opt.engine.options import Options
from tf_sparse_opt.engine.update import Feature
from tf_sparse_opt.storage import precision
from tf_sparse_opt.storage.parameter import Parameter, StateSpec


class MasterWeights(Feature):
    """Declares the float32 copy as optimizer state. The option needs no hook in the step."""

    @staticmethod
    def state(parameter: Parameter, options: Options) -> list[StateSpec]:
        needed = options.master_weights and parameter.is_16_bit
        return [StateSpec(precision.MASTER, parameter.shape, tf.float32)] if needed else []
