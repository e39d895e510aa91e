"""Whether saved state fits, and which saved variable then goes into which."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from tf_sparse_opt.state import matching
from tf_sparse_opt.state.description import UNNAMED, Description, Entry, Layer, Optimizer

_State = TypeVar("_State", Description, Layer, Optimizer)


def misfit(saved: _State, own: _State) -> str:
    """Why the saved state of a run, a layer or an optimizer does not fit. Empty if it does.

    Two optimizers must give their weights the same places: see `renumbered`. Of two runs, the
    optimizers are compared only if both have one.
    """
    checks: dict[type, Callable[[Any, Any], str]]
    checks = {Description: _of_runs, Layer: _of_layers, Optimizer: _of_optimizers}
    return checks[type(saved)](saved, own)


def places(saved: Description, own: Description) -> dict[int, int]:
    """For each saved variable that is to be restored, its place in a run that it fits."""
    pairs = [
        pair
        for ours, theirs in matching.match(saved, own).items()
        for pair in paired(theirs.variables, ours.variables)
    ]
    if saved.optimizers and own.optimizers:
        pairs += zip(saved.outside, own.outside, strict=False)
        weights = {old.place: new.place for old, new in pairs}
        for each, part in zip(saved.optimizers, own.optimizers, strict=False):
            pairs += paired(each.counters, part.counters)
            for place, slots in renumbered(each, weights).slots.items():
                pairs += paired(slots, part.slots.get(place, ()))
    return {old.place: new.place for old, new in pairs}


def paired(saved: Sequence[Entry], own: Sequence[Entry]) -> list[tuple[Entry, Entry]]:
    """The variables of one owner that have the same role, shape and dtype on both sides."""
    theirs = _by_role(saved)
    pairs = ((theirs[key], entry) for key, entry in _by_role(own).items() if key in theirs)
    return [(a, b) for a, b in pairs if (a.shape, a.dtype) == (b.shape, b.dtype)]


def renumbered(optimizer: Optimizer, weights: Mapping[int, int]) -> Optimizer:
    """A saved optimizer with the state of some weights, under the places that they have now."""
    slots = {weights[old]: each for old, each in optimizer.slots.items() if old in weights}
    return replace(optimizer, slots=slots)


def _by_role(entries: Iterable[Entry]) -> dict[tuple[str, int], Entry]:
    """Variables that share a role are told apart by their order."""
    seen, found = Counter[str](), {}
    for entry in entries:
        found[entry.role, seen[entry.role]] = entry
        seen[entry.role] += 1
    return found


def _of_runs(saved: Description, own: Description) -> str:
    matches = matching.match(saved, own)
    taken = set(matches.values())
    left = [layer for layer in saved.layers if layer.has_weights and layer not in taken]
    for layer in own.layers:
        if layer not in matches:
            if layer.has_weights:
                return matching.why_unmatched(layer, own, saved, left)
        elif reason := _of_layers(matches[layer], layer):
            return f"layer '{own.name_of(layer)}' differs: {reason}"
    if left:
        return f"the model lacks the saved layer '{saved.name_of(left[0])}'"
    if not (saved.optimizers and own.optimizers):
        return ""
    theirs, ours = (" with ".join(part.rule for part in each.optimizers) for each in (saved, own))
    if theirs != ours:
        return (
            f"the saved optimizer is {theirs}, and this one is {ours}. To `convert` the model or "
            "to wrap its optimizer, restore it first"
        )
    if [(e.shape, e.dtype) for e in saved.outside] != [(e.shape, e.dtype) for e in own.outside]:
        return "the saved optimizer trains other variables outside the model. Build this one alike"
    weights = places(saved, own)
    pairs = zip(saved.optimizers, own.optimizers, strict=True)
    return next(filter(None, (_of_optimizers(renumbered(a, weights), b) for a, b in pairs)), "")


def _of_layers(saved: Layer, own: Layer) -> str:
    if (
        saved.is_table
        and own.is_table
        and ("key_dtype" in saved.meaning) != ("key_dtype" in own.meaning)
    ):
        return "one is a keyed table and the other is not; see `KeyedEmbedding.from_lookup`"
    for key in (key for key in own.meaning if key in saved.meaning):
        if (ours := own.meaning[key]) != (theirs := saved.meaning[key]):
            return f"it has another {key}: {ours!r}, where the saved one has {theirs!r}"
    for name in sorted(saved.encodings.keys() & own.encodings.keys()):
        now, then = set(own.encodings[name]), set(saved.encodings[name])
        # A table that several features share may gain or lose one of them.
        if not (now <= then or then <= now) or (name == UNNAMED and bool(now) != bool(then)):
            words = [" and ".join(sorted(each)) or "no encoder" for each in (now, then)]
            return f"its inputs come from {words[0]}, and the saved ones came from {words[1]}"
    return _of_variables(saved.variables, own.variables)


def _of_optimizers(saved: Optimizer, own: Optimizer) -> str:
    if saved.rule and own.rule and saved.rule != own.rule:
        return f"the saved optimizer is {saved.rule}, another rule than {own.rule}"
    theirs, ours = ({e.role for s in each.slots.values() for e in s} for each in (saved, own))
    if theirs != ours:
        return f"the saved optimizer keeps {sorted(theirs)}, and this one keeps {sorted(ours)}"
    if saved.slots.keys() != own.slots.keys():
        return (
            f"the saved optimizer trains the variables numbered {sorted(saved.slots)}, and this "
            f"one {sorted(own.slots)}"
        )
    if any(entry.shape for entry in own.counters) and list(saved.slots) != list(own.slots):
        return f"{own.rule} keeps state by position, and the variables have another order now"
    groups = [(saved.counters, own.counters), *((saved.slots[p], own.slots[p]) for p in own.slots)]
    return next(filter(None, (_of_variables(*group) for group in groups)), "")


def _of_variables(saved: Sequence[Entry], own: Sequence[Entry]) -> str:
    theirs, ours = (_by_role(e for e in each if e.if_absent is None) for each in (saved, own))
    for key, entry in ours.items():
        if (other := theirs.get(key)) is None:
            return f"variable '{entry.path}' was not saved"
        if (entry.shape, entry.dtype) != (other.shape, other.dtype):
            return (
                f"variable '{entry.path}' is {entry.dtype} of shape {list(entry.shape)}, and the "
                f"saved one is {other.dtype} of shape {list(other.shape)}"
            )
    unused = [entry.path for key, entry in theirs.items() if key not in ours]
    return f"there is no variable for the saved '{unused[0]}'" if unused else ""
