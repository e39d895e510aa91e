"""Adam with one second moment for each row."""

from __future__ import annotations

import tensorflow as tf

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.rules.adam import Adam
from tf_sparse_opt.rules.adam_idle import AdamIdle
from tf_sparse_opt.rules.base import Slot


class RowwiseAdam(Adam):
    """Adam whose second moment averages the mean square of each row's gradient."""

    def __init__(self) -> None:
        self.kernel, self.slots = "rowwise_adam", (Slot("m"), Slot("v", per="row"))

    def begin_rows(
        self, c: Adam.Coefficients, mean_square: Tensor, slot: Tensor
    ) -> tuple[Adam.Coefficients, Tensor]:
        v = slot + c.one_minus_beta_2 * (mean_square - slot)
        return c._replace(rate=c.rate / (tf.sqrt(v) + c.epsilon)), v

    def update(
        self, c: Adam.Coefficients, w: Tensor, g: Tensor, *slots: Tensor
    ) -> tuple[Tensor, ...]:
        m = slots[0] + c.one_minus_beta_1 * (g - slots[0])
        return w - c.rate * m, m

    def idle(self) -> AdamIdle:
        return AdamIdle(amsgrad=False, v_role="row_v")
