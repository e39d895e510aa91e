"""Running each GPU's part of a step as compiled calls, when XLA does not compile the whole step.

Op by op, a step is hundreds of tiny kernels, and the host takes far longer to launch them than the
GPU takes to run them. So each GPU traces the engine's own step for its copies and shards under XLA.

Every GPU is given the gradients of all replicas, and groups them itself. The copies of a variable
get the same bits because their GPUs run the same arithmetic, in a fixed order, on the same inputs.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from tf_sparse_opt.backends.protocol import Gradient
from tf_sparse_opt.core.types import Gate, Tensor
from tf_sparse_opt.engine import norms
from tf_sparse_opt.engine.call_inputs import CallInputs
from tf_sparse_opt.engine.counting import Counts
from tf_sparse_opt.engine.update import Update
from tf_sparse_opt.engine.work import Work
from tf_sparse_opt.storage.regions import Region
from tf_sparse_opt.storage.variables import assign, read
from tf_sparse_opt.tf_compat import compiled_calls, ordering


class GpuCalls:
    """The compiled calls of one step. It takes the updates that are marked for them out of `works`.

    A GPU has one call, unless the gate or a norm depends on a gradient that the GPU does not have.
    Then it has two, `measure` and `write`, between which the devices exchange those scalars.
    `has_external_part` says that the step has gradients besides those of `works`.
    """

    def __init__(
        self, works: Sequence[Work], skips_nonfinite: bool, has_external_part: bool
    ) -> None:
        self._works, self._skips_nonfinite = works, skips_nonfinite
        #: For each GPU, its work for each of `works`.
        self._by_device: dict[str, list[Work]] = {}
        taken = []
        for place, work in enumerate(works):
            own = [each for each in work.variables if each[0].parameter.in_compiled_call]
            work.variables = [
                each for each in work.variables if not each[0].parameter.in_compiled_call
            ]
            taken += own
            for update in (update for copies in own for update in copies):
                blank = [Work(each.context, []) for each in works]
                on_device = self._by_device.setdefault(update.parameter.variable.device, blank)
                on_device[place].variables.append([update])
        self._inputs = CallInputs(taken)
        self.checks = self._inputs.checks
        #: The parameters of the first copies that have a gradient.
        self.parameters = [each[0].parameter for each in taken if each[0].raw is not None]
        has_all = not (has_external_part or any(work.variables for work in works)) and all(
            len(each) == len(self._by_device) and not each[0].parameter.shard for each in taken
        )
        #: The shards whose rule has per-variable slots, which lie on the host.
        self._shards = [u for u, *_ in taken if u.parameter.shard and u.variable_slots]
        clips = any(w.context.options.clipnorm or w.context.options.global_clipnorm for w in works)
        has_scalars = skips_nonfinite or clips or self._shards
        #: Whether the calls find the gate and the norms by themselves, with no call of `measure`.
        self.are_self_contained = bool(taken) and (has_all or not has_scalars)

    def measure(self) -> list[Tensor]:
        """Has each GPU group, check and measure its gradients. Returns each one's verdict, if any.

        The norms that several devices share are added up, and given to all works.
        """
        verdicts = []
        terms: list[list[norms.Term]] = [[] for _ in self._works]
        for device, works in self._by_device.items():
            measure = functools.partial(self._measured, works)
            verdict, measured, tensors = compiled_calls.call(measure, device, "tso_measure")
            for gradient, fields in zip(_gradients_of(works), tensors, strict=True):
                _set_fields(gradient, fields)
            verdicts += [] if verdict is None else [verdict]
            for total, own in zip(terms, measured, strict=True):
                total += own
        for place, work in enumerate(self._works if self._by_device else ()):
            shared = norms.shared(terms[place] + norms.terms_to_share(work.context, work.firsts))
            for each in (work, *(works[place] for works in self._by_device.values())):
                each.shared_norms = shared
        return verdicts

    def write(self, gate: Gate, counts: Counts) -> tuple[Gate, bool]:
        """Has each GPU write its variables. Returns the gate, and whether the step was counted."""
        is_counted, gates = counts.lie_on(self._by_device), []
        for shard in self._shards:
            shard.host_slots = list(map(read, shard.variable_slots))
        for device in self._by_device:
            write = functools.partial(self._write, device, gate, counts if is_counted else None)
            own_gate, host_slots = compiled_calls.call(write, device, "tso_write")
            gates.append(own_gate)
            for shard, values in zip(self._first_shards_on(device), host_slots, strict=True):
                for slot, value in zip(shard.variable_slots, values, strict=True):
                    assign(slot, value)
        return gates[0] if self.are_self_contained else gate, is_counted

    def _write(self, device: str, gate: Gate, counts: Counts | None) -> tuple[Gate, list[Any]]:
        """The body of a call of `write`. Returns the gate, and the new values of host slots."""
        works = self._by_device[device]
        gate = self._grouped(works) if self.are_self_contained else gate
        gate = None if gate is None else ordering.in_one_kernel(gate)
        for work in works:
            work.context = work.context.afresh()
            work.write(gate)
        if counts:
            counts.count(gate, device)
        return gate, [shard.host_slots for shard in self._first_shards_on(device)]

    def _first_shards_on(self, device: str) -> list[Update]:
        """Returns the shards with host slots that lie there and are their table's first."""
        on_device = (each for each in self._shards if each.parameter.variable.device == device)
        return [
            each for each in on_device if each.parameter.shard and not each.parameter.shard.place
        ]

    def _grouped(self, works: Sequence[Work]) -> Gate:
        """Inside a call, groups one GPU's gradients. Returns whether they let the step be taken."""
        for work in works:
            for update in work.firsts:
                update.raw = self._inputs.gradient(update)
            work.group()
        present = [pair for work in works for pair in work.gradients]
        return norms.finite_here(present) if present and self._skips_nonfinite else None

    def _measured(self, works: Sequence[Work]) -> tuple[Gate, list[Any], list[Any]]:
        """The body of a call of `measure`. Its last result carries the gradients to `write`."""
        verdict = self._grouped(works)
        terms = [norms.terms_to_share(work.context, work.firsts) for work in works]
        return verdict, terms, list(map(_fields_of, _gradients_of(works)))


def _gradients_of(works: Sequence[Work]) -> list[Gradient]:
    return [gradient for work in works for _, gradient in work.gradients]


def _fields_of(gradient: Gradient) -> dict[str, Any]:
    """Returns all the tensors of a grouped gradient as a nest, which a compiled call can return."""
    return vars(gradient) | {"region": vars(gradient.region)}


def _set_fields(gradient: Gradient, fields: dict[str, Any]) -> None:
    """Gives a gradient the call's results for what `_fields_of` returned."""
    region = gradient.region if gradient.region.axis is None else Region(**fields["region"])
    vars(gradient).update(fields, region=region)
