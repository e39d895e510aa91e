"""Checking whether saved state fits, and pairing its variables with the live ones.

Throughout, `saved` and `theirs` describe the saved state, and `own` and `ours` the live model.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from tf_sparse_opt.state import matching
from tf_sparse_opt.state.description import UNNAMED, Description, Entry, Layer, Optimizer

_State = TypeVar("_State", Description, Layer, Optimizer)


def misfit(saved: _State, own: _State) -> str:
    """Returns why the saved state of a run, a layer or an optimizer does not fit, or "" if it does.

    Two optimizers must use the same places for their weights: see `renumbered`. In two runs, the
    optimizers are compared only if both runs have one.
    """
    checks: dict[type, Callable[[Any, Any], str]]
    checks = {Description: _run_misfit, Layer: _layer_misfit, Optimizer: _optimizer_misfit}
    return checks[type(saved)](saved, own)


def places(saved: Description, own: Description) -> dict[int, int]:
    """Maps the place of each saved variable that can be restored to its place in the live run."""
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
    """Returns the pairs of a saved and a live variable with the same role, shape and dtype."""
    theirs = _by_role(saved)
    pairs = ((theirs[key], entry) for key, entry in _by_role(own).items() if key in theirs)
    return [(a, b) for a, b in pairs if (a.shape, a.dtype) == (b.shape, b.dtype)]


def renumbered(optimizer: Optimizer, weights: Mapping[int, int]) -> Optimizer:
    """Returns a saved optimizer's description, with its slots under the places of the live weights.

    `weights` maps saved places to live ones. The slots of any other weight are left out.
    """
    slots = {weights[old]: each for old, each in optimizer.slots.items() if old in weights}
    return replace(optimizer, slots=slots)


def _by_role(entries: Iterable[Entry]) -> dict[tuple[str, int], Entry]:
    """Keys each variable by its role, and by how many earlier variables have the same role."""
    seen, found = Counter[str](), {}
    for entry in entries:
        found[entry.role, seen[entry.role]] = entry
        seen[entry.role] += 1
    return found


def _run_misfit(saved: Description, own: Description) -> str:
    matches = matching.match(saved, own)
    taken = set(matches.values())
    left = [layer for layer in saved.layers if layer.has_weights and layer not in taken]
    for layer in own.layers:
        if layer not in matches:
            if layer.has_weights:
                return matching.why_unmatched(layer, own, saved, left)
        elif reason := _layer_misfit(matches[layer], layer):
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
    return next(filter(None, (_optimizer_misfit(renumbered(a, weights), b) for a, b in pairs)), "")


def _layer_misfit(saved: Layer, own: Layer) -> str:
    is_only_one_keyed = ("key_dtype" in saved.meaning) != ("key_dtype" in own.meaning)
    if saved.is_table and own.is_table and is_only_one_keyed:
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
    return _variables_misfit(saved.variables, own.variables)


def _optimizer_misfit(saved: Optimizer, own: Optimizer) -> str:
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
    # A counter that is no scalar is a slot whose weight is unknown, so only its position tells.
    if any(entry.shape for entry in own.counters) and list(saved.slots) != list(own.slots):
        return f"{own.rule} keeps state by position, and the variables have another order now"
    groups = [(saved.counters, own.counters), *((saved.slots[p], own.slots[p]) for p in own.slots)]
    return next(filter(None, (_variables_misfit(*group) for group in groups)), "")


def _variables_misfit(saved: Sequence[Entry], own: Sequence[Entry]) -> str:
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
