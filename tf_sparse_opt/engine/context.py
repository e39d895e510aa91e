"""All that one step shares between its variables."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf

from tf_sparse_opt.core.scalars import is_fixed_at, times
from tf_sparse_opt.core.types import Number, Tensor
from tf_sparse_opt.engine.options import Options
from tf_sparse_opt.rules.base import Hyper, Rule
from tf_sparse_opt.rules.idle import Idle


class Context:
    """The scalars of a step, each computed once however many variables there are.

    Args:
        calls: The number of steps taken before this one, as int64. With accumulation, several
            make one update.
        unscale: The factor that undoes loss scaling.
    """

    def __init__(
        self, rule: Rule, options: Options, hyper: Hyper, calls: Tensor, unscale: Number = 1.0
    ) -> None:
        self.rule, self.options, self.calls, self.unscale = rule, options, calls, unscale
        self._hyper = hyper
        steps = options.accumulation_steps
        #: The number of updates made before this step.
        self.rule_applications = calls if steps == 1 else calls // steps
        #: Whether this step ends an accumulation; None without accumulation.
        self.due = None if steps == 1 else tf.equal((calls + 1) % steps, 0)
        self._by_decay: dict[bool, tuple[Any, Number]] = {}

    @functools.cached_property
    def idle(self) -> Idle | None:
        return self.rule.idle()

    @functools.cached_property
    def _step(self) -> Tensor:
        return tf.cast(self.rule_applications + 1, tf.float64)

    def coefficients(self, decays: bool) -> tuple[Any, Number]:
        """The rule's coefficients and the decoupled decay, for variables that decay or do not."""
        decays = decays and not is_fixed_at(self._hyper["weight_decay"], 0)
        if decays not in self._by_decay:
            h = self._hyper if decays else {**self._hyper, "weight_decay": 0.0}
            decay = 0.0 if self.rule.owns_weight_decay else h["weight_decay"]
            coefficients = self.rule.coefficients(h, self._step)
            self._by_decay[decays] = coefficients, times(h["learning_rate"], decay)
        return self._by_decay[decays]
