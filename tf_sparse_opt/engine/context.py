"""The settings and scalars that all variables of one step share."""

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
    """The settings and scalars of a step, each computed once however many variables there are.

    Args:
        hyper: The values of the hyper-parameters in this step.
        calls: The number of steps taken before this one, as int64. With accumulation, it includes
            the steps that only added to the sums of gradients.
        unscale: The factor that undoes loss scaling.
    """

    def __init__(
        self, rule: Rule, options: Options, hyper: Hyper, calls: Tensor, unscale: Number = 1.0
    ) -> None:
        self.rule, self.options, self.calls, self.unscale = rule, options, calls, unscale
        self._hyper = hyper
        steps = options.accumulation_steps
        #: How many earlier steps applied the rule. With accumulation, not every step does.
        self.rule_applications = calls if steps == 1 else calls // steps
        #: Whether this step applies the accumulated gradients; None without accumulation.
        self.due = None if steps == 1 else tf.equal((calls + 1) % steps, 0)
        self._by_decay: dict[bool, tuple[Any, Number]] = {}

    def afresh(self) -> Context:
        """Returns a context with nothing computed yet, for a compiled call to compute its own."""
        return Context(self.rule, self.options, self._hyper, self.calls, self.unscale)

    @functools.cached_property
    def idle(self) -> Idle | None:
        """The closed form of the rule's idle steps, or None if it has none."""
        return self.rule.idle()

    @functools.cached_property
    def _step(self) -> Tensor:
        """The number of this application of the rule, from 1, as float64."""
        return tf.cast(self.rule_applications + 1, tf.float64)

    def coefficients(self, decays: bool) -> tuple[Any, Number]:
        """Returns the rule's coefficients, and the learning rate times the decoupled weight decay.

        `decays` is False for a variable that is excluded from weight decay.
        """
        decays = decays and not is_fixed_at(self._hyper["weight_decay"], 0)
        if decays not in self._by_decay:
            h = self._hyper if decays else {**self._hyper, "weight_decay": 0.0}
            decay = 0.0 if self.rule.owns_weight_decay else h["weight_decay"]
            coefficients = self.rule.coefficients(h, self._step)
            self._by_decay[decays] = coefficients, times(h["learning_rate"], decay)
        return self._by_decay[decays]
