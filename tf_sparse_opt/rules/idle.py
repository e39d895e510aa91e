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

#: The parts that a rule's slots can play: `m` moves the weight; the root of `v` damps that, or of
#: `row_v`, which has one number for each row; `u` and `mean` only fade.
ROLES = ("m", "v", "row_v", "u", "mean")
#: The roles that the weights depend on.
MOVING_ROLES = ROLES[:3]

#: The entries of an idle history (see `Idle`). Each tensor may hold that entry of many histories.
History: TypeAlias = Sequence[Tensor]
#: Applies one step's decoupled weight decay.
Decay: TypeAlias = Callable[[Tensor], Tensor]


class Factors(NamedTuple):
    """What a run of idle steps does; by default, nothing. The twin of kernels/math/idle_rules.h."""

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
    #: With a `v`, only what `m` has beyond this moves the weight.
    threshold: Number = 0.0

    def weights(self, w: Tensor, slots: Mapping[str, Tensor]) -> Tensor:
        """The weights afterwards. A role that is absent from `slots` counts as zeros."""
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
        """The slot in that role afterwards."""
        old = slots[role]
        if role == "m":
            return self.m_kept * old + self.m_from_w * w
        if role == "u" and "mean" in slots:
            old += self.u_from_mean * tf.square(slots["mean"])
        return (self.v_kept if role in MOVING_ROLES else self.u_kept) * old


class Idle(abc.ABC):
    """What idle steps do under one rule.

    A *history* is a few float64 numbers that sum up a run of idle steps, whatever their learning
    rates. A table keeps one for each step at which a row may have stopped. From it come the
    factors.
    """

    #: The name of its twin in kernels/math/histories.h.
    kernel: str
    #: The names of the slots that idle steps read or change, by role.
    roles: Mapping[str, str] = {}
    #: The history of no steps.
    start: tuple[float, ...]
    #: Whether the form still holds when `l2 * w` stands in for the zero gradient.
    takes_l2 = False
    #: Whether the form holds for a moving row over any number of steps.
    is_exact = True

    @abc.abstractmethod
    def advance(self, history: History, c: Any, decay: Decay, l2: float) -> History:
        """The history after one more idle step. `decay` applies decoupled weight decay."""

    @abc.abstractmethod
    def factors(self, history: History) -> Factors: ...

    def rounded_factors(self, history: History, dtype: tf.DType) -> Tensor:
        """A row of factors for each history, in the dtype of the arithmetic.

        Momentum dies out once what is left of it is below that dtype's precision, also beside what
        is left of the root of `v`. So rows come to rest, and no slot sinks to subnormal numbers.
        """
        ones = tf.ones_like(history[0])
        factors = Factors(*(x * ones if isinstance(x, float) else x for x in self.factors(history)))
        precision, kept = float(np.finfo(dtype.as_numpy_dtype).eps), factors.m_kept
        has_died = 16 * kept * kept < precision * precision * factors.v_kept
        factors = factors._replace(m_kept=tf.where(has_died, tf.zeros_like(ones), kept))
        return tf.cast(tf.stack(factors, axis=1), dtype)

    def terms(self, fixed: Mapping[str, float | None]) -> Hashable:
        """The hyper-parameters that must be the same for all steps of one history."""
        return ()

    def objection(self, fixed: Mapping[str, float | None]) -> str | None:
        """Why the form does not hold for these hyper-parameters (None where not fixed), if so."""
        return None


class Shrinking(Idle):
    """Only weight decay acts, and under plain gradient descent `l2`."""

    kernel = "shrinking"
    start = (1.0,)

    def __init__(self, takes_l2: bool = False) -> None:
        self.takes_l2 = takes_l2

    def advance(self, history: History, c: Any, decay: Decay, l2: float) -> History:
        (kept,) = history
        return [decay(kept) - c.rate * l2 * kept if l2 else decay(kept)]

    def factors(self, history: History) -> Factors:
        return Factors(w_kept=history[0])


class Coasting(Idle):
    """An idle step is linear in the weight and one slot.

    So the history is what the rule itself makes of the two starts (1, 0) and (0, 1).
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
