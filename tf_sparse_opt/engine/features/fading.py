"""Keras 2's Nadam: the slots of idle rows decay, and their weights stay."""

from __future__ import annotations

import tensorflow as tf

from tf_sparse_opt.backends.protocol import Gradient
from tf_sparse_opt.core.types import Gate
from tf_sparse_opt.engine.update import Feature, Update
from tf_sparse_opt.storage.regions import WHOLE, gated


class Fading(Feature):
    """Decays the slots of idle rows.

    It decays every row, and then undoes that for the touched rows, which the rule itself decays.
    """

    @staticmethod
    def applies(update: Update) -> bool:
        return update.parameter.idle_rows == "fade" and update.axis is not None

    def begin(self, update: Update, gate: Gate) -> None:
        assert update.source is not None
        context, parameter = update.context, update.parameter
        fractions = context.rule.fading(context.coefficients(parameter.decays)[0])
        kept = {
            name: gated(gate, tf.cast(fraction, parameter.compute_dtype), 1)
            for name, fraction in fractions.items()
        }
        for name, fraction in kept.items():
            WHOLE.write(parameter.state[name], WHOLE.read(parameter.state[name]) * fraction)

        def undo(part: Gradient) -> float:
            for name, fraction in kept.items():
                slot = parameter.state[name]
                part.region.write(slot, tf.math.divide_no_nan(part.region.read(slot), fraction))
            return 0.0

        update.source.over_parts(undo)
