"""The closed form of Adam's idle steps.

After k idle steps m has shrunk by beta_1**k and sqrt(v) by s_k = beta_2**(k/2), so the weight
has moved by

    m * sum_k a_k * f(s_k),    f(s) = s / (s * sqrt(v) + epsilon),    a_k = rate_k * beta_1**k / s_k

The sum depends on v, so no fixed set of factors gives it exactly. But f is smooth and the a_k fall
off fast, so two-point Gaussian quadrature, which needs only four moments of s under the weights
a_k, comes very close. It is exact for up to two steps, with AMSGrad, and wherever sqrt(v) is far
from epsilon on either side.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_opt.rules.idle import Decay, Factors, History, Idle

#: The largest relative error of the idle movement that is accepted.
TOLERANCE = 1e-4
#: The sweep keeps every row that is not at rest fewer steps behind than this: two sweep epochs.
HORIZON = 1024


class AdamIdle(Idle):
    """The idle steps of Adam, and of the rules whose slots decay as Adam's do.

    `v_role` is "v" if the second moment has a number for each element, and "row_v" for each row.
    """

    #: The fractions kept of w, m and v; epsilon; the number of steps; and moments 0 to 3 of 1 - s.
    start = (1.0, 1.0, 1.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0)
    #: An idle step multiplies v by `beta_2` to this power.
    beta_2_power = 1

    def __init__(self, amsgrad: bool, v_role: str = "v") -> None:
        self.amsgrad = self.is_exact = amsgrad
        self.kernel = "amsgrad" if amsgrad else "adam"
        self.roles = {"m": "m", "v": "vhat", "u": "v"} if amsgrad else {"m": "m", v_role: "v"}

    def advance(self, history: History, c: Any, decay: Decay, l2: float) -> History:
        w_kept, m_kept, v_kept, epsilon, age, *moments = history
        m_kept, v_kept = m_kept * (1 - c.one_minus_beta_1), v_kept * (1 - c.one_minus_beta_2)
        s = tf.ones_like(v_kept) if self.amsgrad else tf.sqrt(v_kept)
        term, x, sums = tf.math.divide_no_nan(c.rate * m_kept, s), 1 - s, []
        for moment in moments:
            sums.append(decay(moment) + term)
            term *= x
        if not self.is_exact:  # Only rows at rest have an older history, whose sums could overflow.
            sums = [tf.where(age + 1 < HORIZON, each, tf.zeros_like(each)) for each in sums]
        return [decay(w_kept), m_kept, v_kept, 0 * epsilon + c.epsilon, age + 1, *sums]

    def factors(self, history: History) -> Factors:
        w_kept, m_kept, v_kept, epsilon, _, total, first, second, third = history
        mean, second, third = (tf.math.divide_no_nan(x, total) for x in (first, second, third))
        variance = second - mean * mean
        skew = third - mean * (3 * variance + mean * mean)
        # Keeps the variance above rounding noise in a history of one step or none.
        variance += 1e-12
        middle = skew / (2 * variance)
        reach = tf.sqrt(middle * middle + variance)
        near, far = 1 - mean - middle + reach, 1 - mean - middle - reach
        share = total * (0.5 + middle / (2 * reach))
        fading = {"u_kept" if self.amsgrad else "v_kept": v_kept}
        far_weight = (total - share) * far
        return Factors(w_kept, share * near, near, far_weight, far, epsilon, m_kept, **fading)

    def terms(self, fixed: Mapping[str, float | None]) -> Hashable:
        names = ("epsilon",) if self.amsgrad else ("epsilon", "beta_1", "beta_2")
        return tuple(fixed[name] for name in names)

    def objection(self, fixed: Mapping[str, float | None]) -> str | None:
        beta_1, beta_2 = fixed["beta_1"], fixed["beta_2"]
        if fixed["epsilon"] is None:
            return "its closed form needs `epsilon` to be a plain number"
        if self.amsgrad:
            return None
        if beta_1 is None or beta_2 is None:
            return "its accuracy cannot be checked unless `beta_1` and `beta_2` are plain numbers"
        error = self.worst_error(beta_1, beta_2**self.beta_2_power) if beta_2 else np.inf
        if error <= TOLERANCE:
            return None
        return (
            f"at beta_1={beta_1} and beta_2={beta_2} its closed form is off by up to {error:.0e} "
            f"of a row's idle movement, and the limit is {TOLERANCE:.0e}"
        )

    @staticmethod
    @functools.cache
    def worst_error(beta_1: float, beta_2: float) -> float:
        """Returns the closed form's largest relative error in a weight's idle movement.

        The maximum is over every number of steps below `HORIZON` and a wide range of v, at a
        constant learning rate.
        """
        k = np.arange(1.0, HORIZON)[:, None]
        s, root = beta_2 ** (k / 2), np.logspace(-3, 9, 49)  # In units of epsilon.
        with np.errstate(all="ignore"), tf.init_scope():
            a = (beta_1 / np.sqrt(beta_2)) ** k
            exact = np.cumsum(a * s / (s * root + 1), axis=0)
            moments = [tf.constant(np.cumsum(a * (1 - s) ** n, axis=0)) for n in range(4)]
            one = tf.ones([], tf.float64)
            factors = AdamIdle(False).factors([*[one] * 5, *moments])
            moved = -factors.weights(0 * one, {"m": one, "v": tf.constant(root**2)}).numpy()
            error = np.abs(moved - exact) / np.maximum(exact, 1e-300)
        return float(np.max(error)) if np.isfinite(error).all() else np.inf
