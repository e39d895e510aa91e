"""Matching the layers of a live model with the layers of a saved one.

A layer that its user named matches the saved layer of the same name. Keras numbers its own names
anew in each process, so the layers that it named are matched by their position among the others of
their class. Where that leaves a doubt, a layer has no match.

Throughout, `saved` and `theirs` describe the saved model, and `own` and `ours` the live one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TypeAlias

from tf_sparse_opt.state.description import Description, Layer, Name

#: Some layers, each with its path below the model or the layer that is being matched.
_Paths: TypeAlias = dict[Layer, tuple[Name, ...]]


def match(
    saved: Description, own: Description, rename: Mapping[str, str] | None = None
) -> dict[Layer, Layer]:
    """Maps each live layer that has a match to its saved layer.

    `rename` maps names in the model to saved names. It may name a nested model too.
    """
    theirs, ours = ({layer: layer.path for layer in each.layers} for each in (saved, own))
    matches: dict[Layer, Layer] = {}
    told = [
        (_named(theirs, old, "The source"), _named(ours, new, "The model"))
        for new, old in (rename or {}).items()
    ]
    for old_layers, new_layers in told:
        matches |= _match(old_layers, new_layers)
    theirs = {k: path for k, path in theirs.items() if not any(k in old for old, _ in told)}
    ours = {k: path for k, path in ours.items() if not any(k in new for _, new in told)}
    # One model may be nested in the other.
    return matches | _match(_tower(theirs, own.name, ours), _tower(ours, saved.name, theirs))


def named(description: Description, name: str, whose: str) -> list[Layer]:
    """Returns the layers that a name in `rename` stands for, which are several for a nested model.

    Raises if the name is unknown or ambiguous. The message begins with `whose`, as in "The model".
    """
    return list(_named({layer: layer.path for layer in description.layers}, name, whose))


def candidates(layer: Layer, others: Sequence[Layer]) -> list[Layer]:
    """Returns the `others` that could match a layer which Keras named, judged by names alone."""
    stem, paths = _stem(layer), {each: each.path for each in (layer, *others)}
    alike = (each for each in others if stem and _stem(each) == stem)
    return [each for each in alike if not _is_other_feature(layer, each, paths)]


def why_unmatched(layer: Layer, own: Description, saved: Description, left: Sequence[Layer]) -> str:
    """Returns why a live layer has no match. `left` are the saved layers that have none either."""
    name = own.name_of(layer)
    if alike := candidates(layer, left):
        return (
            f"Keras chose the name of layer '{name}', and neither its position nor its inputs tell "
            f"that it is one of the saved layers {list(map(saved.name_of, alike))}"
        )
    reason = f"there is no saved layer '{name}'"
    if _stem(layer):
        if told := _attributes(layer.path) or sorted(each.text for each in _named_inputs(layer)):
            reason += f" for {list(told)}"
    elif namesakes := [each for each in saved.layers if each.path[-1:] == layer.path[-1:]]:
        paths = ["/".join(each.text for each in other.path) for other in namesakes]
        reason = (
            f"the saved {paths} may be another layer's, by its nested model, its inputs or `rename`"
        )
    if names := [saved.name_of(each) for each in left if _form(each) == _form(layer)]:
        return f"{reason}. If it is one of {names} under a new name, say so in `rename`"
    return reason


def _stem(layer: Layer) -> str:
    """Returns the `Name.stem` of the layer's own name, which is empty if the user chose it."""
    return layer.path[-1].stem if layer.path else ""


def _within(layers: _Paths, name: str) -> dict[tuple[Name, ...], _Paths]:
    """Maps each layer or nested model whose path ends with `name` to the layers it consists of."""
    wanted, found = name.split("/"), defaultdict[tuple[Name, ...], _Paths](dict)
    for layer, path in layers.items():
        texts = [each.text for each in path]
        for end in range(len(wanted), len(path) + 1):
            if texts[end - len(wanted) : end] == wanted:
                found[path[:end]][layer] = path[end:]
                break
    return found


def _named(layers: _Paths, name: str, whose: str) -> _Paths:
    """Does the work of `named`, and also returns the path of each layer below the named one."""
    found = _within(layers, name)
    if len(found) != 1:
        paths = found or [path for layer, path in layers.items() if layer.has_weights]
        raise ValueError(
            f"{whose} has {len(found) or 'no'} layers with weights that '{name}' in `rename` could "
            f"name. It has {['/'.join(each.text for each in path) for path in paths]}."
        )
    return next(iter(found.values()))


def _tower(layers: _Paths, model: Name, its_layers: _Paths) -> _Paths:
    """Narrows `layers` to a nested model that has the name of the other side's whole model.

    `model` and `its_layers` describe the other side. Without such a nested model, all are returned.
    """
    nested = [inner for inner in _within(layers, model.text).values() if any(inner.values())]
    is_tower = len(nested) == 1 and not model.stem and not _within(its_layers, model.text)
    return nested[0] if is_tower else layers


def _given_names(path: tuple[Name, ...]) -> tuple[str, ...]:
    """Returns the names in a path that the user chose."""
    return tuple(name.text for name in path if not name.stem)


def _match(theirs: _Paths, ours: _Paths) -> dict[Layer, Layer]:
    """Matches layers by the names that the user chose, and the rest by `_by_position`."""
    paths, matches = theirs | ours, dict[Layer, Layer]()

    def identity(layer: Layer) -> tuple[Hashable, str]:
        return _given_names(paths[layer]), paths[layer][-1].stem if paths[layer] else ""

    for old, new in _groups(list(theirs), list(ours), identity):
        is_named = not identity(new[0])[1] and len(old) == len(new) == 1
        matches |= {new[0]: old[0]} if is_named else _by_position(old, new, paths)

    # A layer that its user named may have moved into a nested model, or out of one.
    done = {*matches, *matches.values()}
    left = {layer for layer, path in paths.items() if path and not path[-1].stem} - done
    sides = [layer for layer in theirs if layer in left], [layer for layer in ours if layer in left]
    for old, new in _groups(*sides, lambda layer: paths[layer][-1]):
        then, now = _given_names(paths[old[0]]), _given_names(paths[new[0]])
        if len(old) == len(new) == 1 and then != now and _agree(then, now):
            matches[new[0]] = old[0]
    return matches


def _agree(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    """Whether one path is the end of the other."""
    return all(a == b for a, b in zip(reversed(first), reversed(second), strict=False))


def _groups(
    theirs: list[Layer], ours: list[Layer], key: Callable[[Layer], Hashable]
) -> Iterator[tuple[list[Layer], list[Layer]]]:
    """Yields the saved and the live layers for each value of `key` that both sides have."""
    groups = defaultdict[Hashable, tuple[list[Layer], list[Layer]]](lambda: ([], []))
    for side, layers in enumerate((theirs, ours)):
        for layer in layers:
            groups[key(layer)][side].append(layer)
    return (group for group in groups.values() if all(group))


def _form(layer: Layer) -> Hashable:
    """Returns a value that is equal for two layers which could take each other's state."""
    shapes = [(e.role, e.shape, e.dtype) for e in layer.variables if e.if_absent is None]
    return repr((shapes, layer.meaning, layer.encodings))


def _by_position(theirs: list[Layer], ours: list[Layer], paths: _Paths) -> dict[Layer, Layer]:
    """Matches layers that no name tells apart, by their order.

    The order counts only within a group of like layers that is equally large on both sides. Groups
    are first formed by the names of attributes and inputs, which say most, and then more loosely.
    """

    def attributes(layer: Layer) -> tuple[str, ...]:
        return _attributes(paths[layer])

    keys: list[Callable[[Layer], Hashable]] = [
        lambda layer: (attributes(layer), layer.inputs),
        attributes,
        lambda layer: (attributes(layer), _form(layer)),
        lambda _: 0,
        _form,
    ]
    matches: dict[Layer, Layer] = {}
    for key in keys:
        taken = set(matches.values())
        left = [layer for layer in theirs if layer not in taken]
        for old, new in _groups(left, [layer for layer in ours if layer not in matches], key):
            pairs = zip(new, old, strict=True) if len(old) == len(new) else ()
            matches |= {a: b for a, b in pairs if not _is_other_feature(a, b, paths)}

    # A user can give a name like "dense_2" too. So where the numbers in the names of like layers
    # give another order than their positions do, either may be right, and the match is dropped.
    alike = defaultdict[Hashable, list[Layer]](list)
    for own, saved in matches.items():
        told = _named_inputs(own) & _named_inputs(saved), attributes(own)
        alike[_form(saved), told] += [own] * own.has_weights
    for layers in alike.values():
        by_own = sorted(layers, key=lambda layer: layer.path[-1].number)
        by_saved = sorted(layers, key=lambda layer: matches[layer].path[-1].number)
        for doubtful in (a for a, b in zip(by_own, by_saved, strict=True) if a is not b):
            del matches[doubtful]
    return matches


def _named_inputs(layer: Layer) -> frozenset[Name]:
    """Returns those of the model's inputs that reach the layer and that the user has named."""
    return frozenset(name for name in layer.inputs if not name.stem)


def _attributes(path: tuple[Name, ...]) -> tuple[str, ...]:
    return tuple(name.attribute for name in path if name.attribute)


def _is_other_feature(own: Layer, saved: Layer, paths: _Paths) -> bool:
    """Whether the names of their inputs or attributes show that two tables are not the same."""
    now, then = _named_inputs(own), _named_inputs(saved)
    has_other_inputs = bool(now and then) and now.isdisjoint(then)
    has_other_attribute = not _agree(_attributes(paths[own]), _attributes(paths[saved]))
    return own.is_table and (has_other_inputs or has_other_attribute)
