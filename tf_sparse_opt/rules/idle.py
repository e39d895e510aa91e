"""One closed form for any number of steps with a zero gradient, for `idle_rows="defer"`.

Every rule's idle steps fit it. So rows can be read and caught up without knowing which optimizer
deferred the steps, even by a function that was traced before that optimizer was built.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from tf_sparse_opt.core.types import Number, Tensor

#: The roles that a rule's slots can have in the closed form. `m` is a momentum, which moves the
#: weight. The square root of `v` divides that movement, as does that of `row_v`, which has one
#: number for each row. `u` and `mean` only decay, and do not affect the weight.
ROLES = ("m", "v", "row_v", "u", "mean")
#: The roles that the weights depend on.
MOVING_ROLES = ROLES[:3]

#: The entries of an idle history (see `Idle`). Each tensor may hold that entry of many histories.
History: TypeAlias = Sequence[Tensor]
#: Applies one step's decoupled weight decay.
Decay: TypeAlias = Callable[[Tensor], Tensor]


class Factors(NamedTuple):
    """The effect of some consecutive idle steps on a row. The defaults change nothing.

    With `root = sqrt(v)`, the weight and the slots (by their `ROLES`) become:

        pull = near_weight / (near * root + epsilon) + far_weight / (far * root + epsilon)
        w = w_kept * w - pull * m
        m = m_kept * m + m_from_w * w
        v = v_kept * v
        u = u_kept * (u + u_from_mean * mean**2)
        mean = u_kept * mean

    The right-hand sides use the old values. Without a `v` or `row_v`, `pull` is `near_weight`.
    The fields must match those in kernels/math/idle_rules.h, in order.
    """

    w_kept: Number = 1.0
    near_weight: Number = 0.0
    near: Number = 0.0
    far_weight: Number = 0.0
    far: Number = 0.0
    epsilon: Number = 1.0
    m_kept: Number = 1.0
    m_from_w: Number = 0.0
    v_kept: Number = 1.0
    u_kept: Number = 1.0
    u_from_mean: Number = 0.0
    #: With a `v`, only the magnitude of `m` beyond this moves the weight. It is FTRL's L1 term.
    threshold: Number = 0.0

    def weights(self, w: Tensor, slots: Mapping[str, Tensor]) -> Tensor:
        """Returns the weights after the idle steps. A role absent from `slots` counts as zeros."""
        if "m" not in slots:
            return self.w_kept * w
        m, pull = slots["m"], self.near_weight
        if squares := [slots[role] for role in ("v", "row_v") if role in slots]:
            root = tf.sqrt(sum(squares[1:], squares[0]))
            pull = self.near_weight / (self.near * root + self.epsilon)
            pull += self.far_weight / (self.far * root + self.epsilon)
            m -= tf.maximum(tf.minimum(m, self.threshold), -self.threshold)
        return self.w_kept * w - m * pull

    def slot(self, role: str, w: Tensor, slots: Mapping[str, Tensor]) -> Tensor:
        """Returns the slot in `role` after the idle steps, given the old weights and slots."""
        old = slots[role]
        if role == "m":
            return self.m_kept * old + self.m_from_w * w
        if role == "u" and "mean" in slots:
            old += self.u_from_mean * tf.square(slots["mean"])
        return (self.v_kept if role in MOVING_ROLES else self.u_kept) * old


class Idle(abc.ABC):
    """The closed form of one rule's idle steps.

    An idle history is a few float64 numbers that sum up all idle steps since some moment, whatever
    their learning rates. `advance` adds one step to a history, and `factors` turns it into the
    `Factors` that catch up a row. A table keeps many histories: see core/stamps.py.
    """

    #: The name of the same closed form in kernels/math/histories.h.
    kernel: str
    #: The names of the slots that idle steps read or change, by role.
    roles: Mapping[str, str] = {}
    #: The entries of a history that has no steps yet.
    start: tuple[float, ...]
    #: Whether the form still holds when `l2 * w` stands in for the zero gradient.
    takes_l2 = False
    #: Whether the form is exact, over any number of steps, for a row that is not at rest.
    is_exact = True

    @abc.abstractmethod
    def advance(self, history: History, c: Any, decay: Decay, l2: float) -> History:
        """Returns the history after one more idle step, whose coefficients are `c`."""

    @abc.abstractmethod
    def factors(self, history: History) -> Factors:
        """Returns the factors that apply all the steps of the history at once."""

    def rounded_factors(self, history: History, dtype: tf.DType) -> Tensor:
        """Returns a matrix in `dtype` that has one row of factors for each history.

        `m_kept` becomes zero once it is below the dtype's precision, relative to the square root of
        `v_kept`. So rows come to rest, and no slot sinks to subnormal numbers.
        """
        ones = tf.ones_like(history[0])
        factors = Factors(*(x * ones if isinstance(x, float) else x for x in self.factors(history)))
        precision, kept = float(np.finfo(dtype.as_numpy_dtype).eps), factors.m_kept
        has_died = 16 * kept * kept < precision * precision * factors.v_kept
        factors = factors._replace(m_kept=tf.where(has_died, tf.zeros_like(ones), kept))
        return tf.cast(tf.stack(factors, axis=1), dtype)

    def terms(self, fixed: Mapping[str, float | None]) -> Hashable:
        """Returns the values of the hyper-parameters that all steps of one history must share."""
        return ()

    def objection(self, fixed: Mapping[str, float | None]) -> str | None:
        """Returns why the form does not hold for these hyper-parameters; None if it holds.

        In `fixed`, a hyper-parameter that may change from step to step is None.
        """
        return None


class Shrinking(Idle):
    """Idle steps that only scale the weight: by weight decay and, for plain SGD, by `l2`."""

    kernel = "shrinking"
    #: The fraction of the weight that is kept.
    start = (1.0,)

    def __init__(self, takes_l2: bool = False) -> None:
        self.takes_l2 = takes_l2

    def advance(self, history: History, c: Any, decay: Decay, l2: float) -> History:
        (kept,) = history
        return [decay(kept) - c.rate * l2 * kept if l2 else decay(kept)]

    def factors(self, history: History) -> Factors:
        return Factors(w_kept=history[0])


class Coasting(Idle):
    """Idle steps that are linear in the weight and one momentum slot.

    Such steps are a 2 x 2 matrix. The history holds its columns, which are what the rule's own
    `update` makes of the pairs (weight, momentum) = (1, 0) and (0, 1).
    """

    start = (1.0, 0.0, 0.0, 1.0)

    def __init__(
        self, kernel: str, update: Callable[..., Sequence[Tensor]], slot: str, takes_l2: bool
    ) -> None:
        self.kernel, self.update, self.roles, self.takes_l2 = kernel, update, {"m": slot}, takes_l2

    def advance(self, history: History, c: Any, decay: Decay, l2: float) -> History:
        starts = history[:2], history[2:]
        return [x for w, m in starts for x in self.update(c, decay(w), l2 * w, m)]

    def factors(self, history: History) -> Factors:
        w_from_w, m_from_w, w_from_m, m_from_m = history
        return Factors(w_from_w, near_weight=-w_from_m, m_kept=m_from_m, m_from_w=m_from_w)
