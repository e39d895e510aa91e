"""RMSprop (Hinton, 2012), plain or centered (Graves, 2013)."""

from __future__ import annotations

from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_opt.core.types import Number, Tensor
from tf_sparse_opt.rules.adagrad import damped_root, place_epsilon
from tf_sparse_opt.rules.base import Hyper, Rule, Slot
from tf_sparse_opt.rules.idle import Decay, Factors, History, Idle


class RmsProp(Rule):
    """Divides the gradient by the square root of a moving average of its square.

    Args:
        momentum: Whether the moves go through a momentum slot.
        centered: Whether the gradient's variance takes the place of its mean square.
        epsilon_inside: Whether epsilon is added under the square root, or else after it.
    """

    class Coefficients(NamedTuple):
        """The scalars of a step. The two epsilons come from `place_epsilon`."""

        rate: Number
        rho: Number
        one_minus_rho: Number
        momentum: Number
        inner_epsilon: Number
        outer_epsilon: Number

    def __init__(self, momentum: bool, centered: bool, epsilon_inside: bool) -> None:
        self.momentum, self.centered, self.epsilon_inside = momentum, centered, epsilon_inside
        self.kernel = "centered_" * centered + "rmsprop" + "_momentum" * momentum
        self.slots = (
            Slot("variance" if centered else "rms"),
            *[Slot("momentum")] * momentum,
            *[Slot("mg")] * centered,
        )

    def coefficients(self, h: Hyper, step: Tensor) -> Coefficients:
        epsilons = place_epsilon(h["epsilon"], self.epsilon_inside)
        rho = h["rho"]
        return self.Coefficients(h["learning_rate"], rho, 1 - rho, h["momentum"], *epsilons)

    def update(self, c: Coefficients, w: Tensor, g: Tensor, *slots: Tensor) -> tuple[Tensor, ...]:
        new = list(slots)
        if self.centered:
            # The variance itself is kept: E[g^2] - E[g]^2 cancels to noise on a steady gradient.
            deviation = g - slots[-1]
            new[0] = c.rho * (slots[0] + c.one_minus_rho * tf.square(deviation))
            new[-1] = slots[-1] + c.one_minus_rho * deviation
        else:
            new[0] = c.rho * slots[0] + c.one_minus_rho * tf.square(g)
        move = c.rate * g / damped_root(new[0], c, self.epsilon_inside)
        if self.momentum:
            move = new[1] = c.momentum * slots[1] + move
        return w - move, *new

    def idle(self) -> Idle:
        return RmsPropIdle(self)


class RmsPropIdle(Idle):
    """RMSprop's idle steps: the slots decay, and momentum, if there is any, moves the weight."""

    kernel = "rmsprop"
    #: The fraction kept of the weight; how far a momentum of 1 has moved it; and the fractions kept
    #: of the momentum and of the averages.
    start = (1.0, 0.0, 1.0, 1.0)

    def __init__(self, rule: RmsProp) -> None:
        roles = {"rms": "u", "variance": "u", "momentum": "m", "mg": "mean"}
        self.roles = {roles[name]: name for name in rule.slot_names("element")}

    def advance(self, history: History, c: Any, decay: Decay, l2: float) -> History:
        w_kept, travel, m_kept, v_kept = history
        m_kept *= c.momentum
        return [decay(w_kept), decay(travel) + m_kept, m_kept, c.rho * v_kept]

    def factors(self, history: History) -> Factors:
        w_kept, travel, m_kept, u_kept = history
        return Factors(w_kept, travel, m_kept=m_kept, u_kept=u_kept, u_from_mean=1 - u_kept)
