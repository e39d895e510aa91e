"""Deciding which optimizer state a warm start takes from the source; then writing it.

Throughout, `part` is a live optimizer of the model, which may be a wrapper or lie within one. `own`
is the description of that optimizer, and `saved` the description of one in the source.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import keras

from tf_sparse_opt.checkpointing.live_state import LiveState
from tf_sparse_opt.engine.features.accumulation import SUM
from tf_sparse_opt.engine.features.averaging import AVERAGE
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.optimizers.base import SparseOptimizer, step_counter
from tf_sparse_opt.optimizers.row_access import (
    all_optimizers,
    build_if_loaded,
    inner_optimizers,
    single_optimizers,
)
from tf_sparse_opt.optimizers.rule_names import SCALER, SPLIT, rule_of
from tf_sparse_opt.state import fitting
from tf_sparse_opt.state.description import CALLS, RATE, Entry, Optimizer
from tf_sparse_opt.tables.optimizer_state import OptimizerState
from tf_sparse_opt.warm_starting import copying, slots
from tf_sparse_opt.warm_starting.layer_plan import Pair
from tf_sparse_opt.warm_starting.source import Source

_NO_STATE = "the source has none for it"


class _Clock(NamedTuple):
    """How often an optimizer has been called, and over how many calls it accumulates gradients."""

    calls: int
    accumulation_steps: int


class OptimizerPlan:
    """Which slots and counters a warm start will copy for the loaded variables in `pairs`.

    No value changes until `write` is called. But the constructor builds the model's optimizer if
    the source may have state for it.
    """

    def __init__(self, run: LiveState, source: Source, pairs: Sequence[Pair]) -> None:
        self._source, self._saved = source, source.description.optimizers
        self._pairs = {pair.own.place: pair for pair in pairs}
        #: The report's words on the state that a loaded weight does not get, by its place.
        self.remarks: dict[int, str] = {}
        #: For each weight that takes state, by its place: the saved slots to copy, by role.
        self._slots: dict[int, dict[str, Entry]] = {}
        #: The saved counters to copy, such as the loss scale, by their places in the model.
        self._counters: dict[int, Entry] = {}
        #: The new call count of each optimizer that takes one.
        self._step_count: dict[keras.Optimizer, int] = {}
        self._build(run)
        self._weights, self._variables = run.keras_variables(), run.variables()
        described = run.describe().optimizers
        #: The model's optimizer and all that it wraps, outermost first, with their descriptions.
        self._parts = dict(zip(all_optimizers(run.optimizer), described, strict=False))
        for part, own in self._parts.items():
            if not inner_optimizers(part):
                self._plan(part, own, is_shared=id(step_counter(part)) in source.live_entries)
        for part, own in reversed(self._parts.items()):
            if any(inner in self._step_count for inner in inner_optimizers(part)):
                self._plan_wrapper(part, own)

    def _build(self, run: LiveState) -> None:
        """Builds the model's optimizer if one of its rules trained a loaded weight in the source.

        An optimizer that stays unbuilt takes no state, and each weight gets a remark that says why.
        """
        optimizer, rules = run.optimizer, []
        pairs = (pair for pair in self._pairs.values() if pair.own.trainable)
        trainers = {pair.own.place: self._trainer_of(pair.saved) for pair in pairs}
        if optimizer is not None:
            build_if_loaded(optimizer, run.model.trainable_variables)
            rules = list(map(rule_of, single_optimizers(optimizer)))
            if any(saved and saved.rule in ("", *rules) for saved in trainers.values()):
                run.build()
            if optimizer.built:
                return
        own = " and ".join(rules) or "none"
        for place, saved in trainers.items():
            reason = f"the source has {saved.rule}, and the model has {own}" if saved else _NO_STATE
            self._decline(place, reason)

    def _trainer_of(self, weight: Entry) -> Optimizer | None:
        """Returns the innermost optimizer of the source that trained a saved weight, or None."""
        found = next((x for x in reversed(self._saved) if weight.place in x.slots), None)
        if found and found.rule.endswith((SCALER, SPLIT)):
            # Format 1 lists a weight that has no slots only under the outermost optimizer.
            inner = (x for x in self._saved if not x.rule.endswith((SCALER, SPLIT)))
            return next((x for x in inner if not x.slots), None)
        return found

    def _decline(self, place: int, reason: str) -> None:
        """Notes for the report why the weight at `place` takes no optimizer state."""
        self.remarks[place] = f"its optimizer state was not taken: {reason}"

    def _plan(self, part: keras.Optimizer, own: Optimizer, is_shared: bool) -> None:
        """Chooses the slots and the call count for one optimizer that wraps no other.

        `is_shared` says that a live source has the very same optimizer.

        The call count comes from the optimizer that trained the largest weight whose state fits.
        But an optimizer that has taken steps keeps its count if any of its weights keeps its state.
        State that is valid only at its saved count is dropped where the counts differ.
        """
        trainers: dict[int, Optimizer] = {}
        for place in own.slots:
            pair = self._pairs.get(place)
            if pair is None or (pair.is_shared and is_shared):
                continue
            if (saved := self._trainer_of(pair.saved)) is None:
                self._decline(place, _NO_STATE)
            elif reason := self._misfit(saved, own, pair):
                self._decline(place, reason)
            else:
                trainers[place] = saved
        if not trainers:
            return
        steps = part.gradient_accumulation_steps or 1
        clock = _Clock(int(keras_private.call_counter(part).numpy()), steps)
        renewed = {p for p, pair in self._pairs.items() if p in trainers or not pair.is_shared}
        keeps_count = clock.calls > 0 and not own.slots.keys() <= renewed
        if not keeps_count:
            largest = trainers[max(trainers, key=lambda p: math.prod(self._pairs[p].own.shape))]
            calls, saved_steps = self._clock_of(largest, steps)
            # If the accumulation steps differ, keep `iterations`: the calls divided by those steps.
            self._step_count[part] = calls if saved_steps == steps else calls // saved_steps * steps
            clock = _Clock(self._step_count[part], steps)
            self._pair_counters(largest, own)
        for place, saved in trainers.items():
            theirs = _by_role(saved.slots.get(self._pairs[place].saved.place, ()))
            roles = theirs.keys() & _by_role(own.slots[place]).keys()
            if self._clock_of(saved, steps) != clock:
                lacks = ["the step count stays, since other layers have trained"] * keeps_count
                lacks += ["its moving average starts anew"] * (AVERAGE in roles)
                lacks += ["accumulated gradients were not taken"] * (SUM in theirs)
                self.remarks[place], roles = "; ".join(lacks), roles - slots.STEP_BOUND_ROLES
            self._slots[place] = {role: theirs[role] for role in roles}

    def _misfit(self, saved: Optimizer, own: Optimizer, pair: Pair) -> str:
        """Returns why the rule's saved slots for one weight do not fit, or "" if they do."""
        # Keras's Adafactor has state that names no weight. That is taken whole or not at all.
        if saved.rule == own.rule and any(entry.shape for entry in own.counters):
            weights = {each.saved.place: place for place, each in self._pairs.items()}
            return fitting.misfit(fitting.renumbered(saved, weights), own)
        theirs, ours = _slots_of_rule(saved, pair.saved), _slots_of_rule(own, pair.own)
        if pair.row_map:
            theirs = tuple(copying.with_rows_of(pair.own, entry) for entry in theirs)
        return fitting.misfit(
            replace(saved, counters=(), slots={0: theirs}),
            replace(own, counters=(), slots={0: ours}),
        )

    def _clock_of(self, saved: Optimizer, own_steps: int) -> _Clock:
        """Returns the call count and the accumulation steps of an optimizer in the source.

        A save of format 1 tells only whether gradients were accumulated. If they were, the number
        of steps is assumed to be the model's, `own_steps`.
        """
        accumulates = any(entry.role == SUM for each in saved.slots.values() for entry in each)
        steps = saved.accumulation_steps or (own_steps if accumulates else 1)
        return _Clock(int(self._source.read(_by_role(saved.counters)[CALLS])), steps)

    def _pair_counters(self, saved: Optimizer, own: Optimizer) -> None:
        """Plans to copy the counters that fit, apart from the call count and the learning rate."""
        pairs = fitting.paired(saved.counters, own.counters)
        self._counters |= {new.place: old for old, new in pairs if new.role not in (CALLS, RATE)}

    def _plan_wrapper(self, part: keras.Optimizer, own: Optimizer) -> None:
        """Plans the counters of a wrapper, one of whose inner optimizers takes a call count.

        A loss scaler has no call count of its own, and takes the source's loss scale. Any other
        wrapper gets the highest count among its inner optimizers.
        """
        if not isinstance(part, keras.optimizers.LossScaleOptimizer):
            inner = inner_optimizers(part)
            now = (int(keras_private.call_counter(each).numpy()) for each in inner)
            self._step_count[part] = max(map(self._step_count.get, inner, now))
        elif scaler := next((x for x in self._saved if x.rule.endswith(SCALER)), None):
            self._pair_counters(scaler, own)

    def write(self) -> None:
        """Writes the optimizer state. Call it after `LayerPlan.write` has written the weights.

        Call counts are written last, so that a warm start that is interrupted and repeated makes
        the same plan.
        """
        taking: dict[OptimizerState, int] = {}
        for part, own in self._parts.items():
            if isinstance(part, SparseOptimizer):
                states = {id(state.variable): state for state in part._registry.states.values()}
                taking |= {states[id(self._weights[p])]: p for p in own.slots if p in self._slots}
            elif not inner_optimizers(part):
                self._write_stock(part, own)
        # A loaded weight may have state in further optimizers of this package, which is reset.
        for place, pair in self._pairs.items():
            for state in OptimizerState.all_of(self._variables[place]):
                if state in taking:
                    slots.write_sparse(state, self._source, self._slots[place], pair.row_map)
                elif not pair.is_shared:
                    slots.write_sparse(state, self._source, {}, None)
        for place, saved in self._counters.items():
            copying.copy(self._source, saved, self._variables[place])
        for part, calls in reversed(self._step_count.items()):
            keras_private.call_counter(part).assign(calls)

    def _write_stock(self, part: keras.Optimizer, own: Optimizer) -> None:
        """Writes the slots of an optimizer from outside this package."""
        for place, entries in own.slots.items():
            pair, taken = self._pairs.get(place), self._slots.get(place)
            # A weight that is not loaded is visited too if the call count changes: Keras starts a
            # moving average from the weights only at a count of zero.
            if taken is not None or (pair and not pair.is_shared) or part in self._step_count:
                own_slots = {entry.role: self._variables[entry.place] for entry in entries}
                weight, row_map = self._weights[place], pair.row_map if pair else None
                slots.write_stock(part, weight, own_slots, self._source, taken or {}, row_map)


def _by_role(entries: Sequence[Entry]) -> dict[str, Entry]:
    return {entry.role: entry for entry in entries}


def _slots_of_rule(optimizer: Optimizer, weight: Entry) -> tuple[Entry, ...]:
    """Returns the slots that an optimizer's rule keeps for a weight, without those of options."""
    entries = optimizer.slots.get(weight.place, ())
    return tuple(entry for entry in entries if entry.role not in slots.OPTION_ROLES)
