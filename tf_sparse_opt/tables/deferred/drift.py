"""`Drift`: how pending steps have changed the rows whose stored bytes are still the same."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tf_sparse_opt.backends.pending import STEPS
from tf_sparse_opt.core import stamps
from tf_sparse_opt.core.types import Array
from tf_sparse_opt.rules.idle import Factors
from tf_sparse_opt.storage.variables import read
from tf_sparse_opt.tables.deferred.pending_steps import PendingSteps

#: The role of the table itself, in a list that also has the roles of its slots.
WEIGHTS = "w"
#: For each role, the name of the factor by which idle steps multiply a row at rest.
_KEPT = {WEIGHTS: "w_kept", "v": "v_kept", "row_v": "v_kept", "u": "u_kept", "mean": "u_kept"}
#: A relative error far above the rounding of idle histories, and far below that of float32.
_TOLERANCE = 1e-10


@dataclass(frozen=True, eq=False)
class Drift:
    """A snapshot of the factors by which each idle history of a table would change a row."""

    #: `exact` has the factors in float64. `rounded` has them as reads apply them, with a row for
    #: each history.
    exact: Factors
    rounded: Array
    #: A history that began recently and will not be reused soon. `since` measures by it.
    reference: int = 0

    @classmethod
    def none(cls) -> Drift:
        """The drift of a table without pending steps."""
        return _none(stamps.histories())

    @classmethod
    def of(cls, pending: PendingSteps | None) -> Drift:
        if pending is None or pending.optimizer is None or not pending.may_have_steps(0):
            return cls.none()
        state = pending.backlogs[0].for_reading()
        exact = pending.optimizer.idle.factors(tf.unstack(read(state.histories)))
        epoch = int(state.read_header()[STEPS]) // stamps.EPOCH
        return cls(
            Factors(*(np.broadcast_to(x, stamps.histories()) for x in exact)),
            read(state.factors).numpy(),
            stamps.of_epoch(epoch) if epoch else 0,
        )

    def since(self, earlier: Drift, roles: Sequence[str | None]) -> tuple[Array, Array]:
        """Compares with an earlier snapshot. `roles` has the role of each variable of interest.

        Returns the factor by which pending steps have scaled each variable in between. Also returns
        two bools for each idle history: whether that factor is the whole change of its moving rows,
        and of its rows at rest.
        """
        factors, holds = np.ones(len(roles)), np.ones(stamps.histories(), bool)
        if self is earlier:
            return factors, np.stack([holds, holds], axis=1)
        for place, role in enumerate(roles):
            if role in _KEPT:
                new, old = (getattr(drift.exact, _KEPT[role]) for drift in (self, earlier))
                if abs(new[earlier.reference]) < abs(old[earlier.reference]):
                    factors[place] = new[earlier.reference] / old[earlier.reference]
                slack = _TOLERANCE * abs(new) + np.finfo(self.rounded.dtype).tiny
                holds &= abs(new - factors[place] * old) <= slack
            if role == "m":
                holds &= self.exact.m_from_w == earlier.exact.m_from_w
                holds &= (self.exact.m_from_w == 0) | self._is_as(earlier)
        stands_still = self._is_as(earlier) & (factors[0] == 1)
        return factors, np.stack([holds & stands_still, holds], axis=1)

    def _is_as(self, earlier: Drift) -> Array:
        """For each idle history, whether a read applies the same factors as it did earlier."""
        return np.all(self.rounded == earlier.rounded, axis=1)


@functools.cache
def _none(histories: int) -> Drift:
    factors = np.tile(Factors(), (histories, 1))
    return Drift(Factors(*factors.T), factors)
