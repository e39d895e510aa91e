"""The end of a step: counting it, and adjusting the loss scale."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import tensorflow as tf

from tf_sparse_opt.core.types import Gate
from tf_sparse_opt.engine.loss_scale import DynamicScale
from tf_sparse_opt.storage.variables import copies, copy_on, increment


@dataclass(frozen=True, eq=False)
class Counts:
    """The variables that count a step. See the fields of the same names in `Step`."""

    counters: Sequence[tf.Variable]
    call_counters: Sequence[tf.Variable]
    scale: tuple[DynamicScale, int] | None

    def lie_on(self, devices: Collection[str]) -> bool:
        """Whether each of these variables has a copy on every one of the devices, and no other."""
        of_scale = self.scale[0].variables if self.scale else ()
        variables = *self.counters, *self.call_counters, *of_scale
        places = {tuple(copy.device for copy in copies(variable)) for variable in variables}
        return len(places) == 1 and set(places.pop()) == set(devices)

    def count(self, gate: Gate, device: str | None = None) -> None:
        """Counts a step that had this gate: in the copies on `device`, or by default in all."""
        taken = tf.identity(True) if gate is None else gate
        for counter in self.call_counters:
            increment(copy_on(counter, device), tf.logical_or(taken, True))
        for counter in self.counters:
            increment(copy_on(counter, device), taken)
        if self.scale:
            self.scale[0].adjust(taken, self.scale[1], device)
