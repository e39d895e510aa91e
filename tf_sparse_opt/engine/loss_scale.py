"""A dynamic loss scale: its variables, and how a step changes them."""

from __future__ import annotations

import itertools
import warnings

import tensorflow as tf

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.storage.bad_ids import LOOK_EVERY
from tf_sparse_opt.storage.variables import assign, copy_on, increment, read
from tf_sparse_opt.tf_compat import call_hooks

FLOOR, CEILING = 1.0, 2.0**32

#: After this many consecutive skipped steps with the scale at `FLOOR`, the user is warned.
_STUCK_AFTER = 50


class DynamicScale:
    """The variables of a dynamic loss scale, and how a step changes them.

    It is also a call hook of a traced step, which warns if every step is being skipped.

    Args:
        good_steps: The steps since the scale last grew or a step was skipped.
        skipped_steps: All steps that were skipped.
        skips_at_floor: The consecutive steps that were skipped with the scale at `FLOOR`.
    """

    def __init__(
        self,
        scale: tf.Variable,
        good_steps: tf.Variable,
        skipped_steps: tf.Variable,
        skips_at_floor: tf.Variable,
    ) -> None:
        self.scale, self.good_steps = scale, good_steps
        self.skipped_steps, self.skips_at_floor = skipped_steps, skips_at_floor
        self._calls, self._warned = itertools.count(), False

    @property
    def variables(self) -> tuple[tf.Variable, ...]:
        return self.scale, self.good_steps, self.skipped_steps, self.skips_at_floor

    def adjust(self, finite: Tensor, growth_steps: int, device: str | None = None) -> None:
        """Halves the scale unless `finite`, and doubles it after `growth_steps` finite steps.

        With `device`, it changes only the copies that lie there.
        """
        variable, good_steps, skipped, at_floor = (copy_on(v, device) for v in self.variables)
        scale, good = read(variable), tf.cast(finite, tf.int64)
        streak = (read(good_steps) + 1) * good
        grow = streak >= growth_steps
        larger = tf.maximum(scale, tf.minimum(scale * 2, CEILING))
        smaller = tf.maximum(scale / 2, FLOOR)
        assign(variable, tf.where(finite, tf.where(grow, larger, scale), smaller))
        assign(good_steps, streak * tf.cast(~grow, tf.int64))
        increment(skipped, 1 - good)
        stuck = tf.cast(scale <= FLOOR, tf.int64) * (1 - good)
        assign(at_floor, (read(at_floor) + 1) * stuck)
        # The host checks only now and then, so that it need not wait for the device in each step.
        call_hooks.run_or_schedule(self._check_now_and_then)

    def _check_now_and_then(self) -> None:
        """Checks for endless skipping, on one call in every `LOOK_EVERY`."""
        if next(self._calls) % LOOK_EVERY == 0:
            self.warn_if_stuck()

    def warn_if_stuck(self) -> None:
        """Warns, once for each streak, if many steps were skipped with the scale at its floor."""
        skips = int(read(self.skips_at_floor))
        if skips >= _STUCK_AFTER and not self._warned:
            warnings.warn(
                f"The last {skips} steps were all skipped with the loss scale at its floor of 1, "
                "so the model is not training. Its gradients are not finite even unscaled: look "
                "for NaN or inf in the data and the loss, or lower the learning rate.",
                stacklevel=2,
            )
        self._warned = skips >= _STUCK_AFTER
