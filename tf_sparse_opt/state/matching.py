"""Which layer of a model is which layer of a saved one.

A layer that its user named is the one of the same name. Keras numbers its own names anew in each
process, so those layers are matched by their position among the others of their class. Where that
leaves a doubt, a layer has no match.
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
    """For each of the model's layers that has a match, the saved layer.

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
    # One model may be a tower of the other.
    return matches | _match(_tower(theirs, own.name, ours), _tower(ours, saved.name, theirs))


def named(description: Description, name: str, whose: str) -> list[Layer]:
    """The layers that a name in `rename` stands for. `whose` begins the error if there are none."""
    return list(_named({layer: layer.path for layer in description.layers}, name, whose))


def candidates(layer: Layer, others: Sequence[Layer]) -> list[Layer]:
    """The saved layers that one which Keras named might be, as far as any names tell."""
    stem, paths = _stem(layer), {each: each.path for each in (layer, *others)}
    alike = (each for each in others if stem and _stem(each) == stem)
    return [each for each in alike if not _is_other_feature(layer, each, paths)]


def why_unmatched(layer: Layer, own: Description, saved: Description, left: Sequence[Layer]) -> str:
    """Why a layer of the model has no match. `left` are the saved layers that have none either."""
    name = own.name_of(layer)
    if alike := candidates(layer, left):
        return (
            f"Keras chose the name of layer '{name}', and neither its position nor its inputs tell "
            f"that it is one of the saved layers {list(map(saved.name_of, alike))}"
        )
    if _stem(layer):
        told = _attributes(layer.path) or sorted(each.text for each in _named_inputs(layer))
        reason = f"there is no saved layer '{name}'" + (f" for {list(told)}" if told else "")
    elif namesakes := [each for each in saved.layers if each.path[-1:] == layer.path[-1:]]:
        paths = ["/".join(each.text for each in other.path) for other in namesakes]
        reason = (
            f"the saved {paths} may be another layer's, by its nested model, its inputs or `rename`"
        )
    else:
        reason = f"there is no saved layer '{name}'"
    if names := [saved.name_of(each) for each in left if _form(each) == _form(layer)]:
        return f"{reason}. If it is one of {names} under a new name, say so in `rename`"
    return reason


def _stem(layer: Layer) -> str:
    return layer.path[-1].stem if layer.path else ""


def _within(layers: _Paths, name: str) -> dict[tuple[Name, ...], _Paths]:
    """For each layer or nested model whose path ends with the name: what it consists of."""
    wanted, found = name.split("/"), defaultdict[tuple[Name, ...], _Paths](dict)
    for layer, path in layers.items():
        texts = [each.text for each in path]
        for end in range(len(wanted), len(path) + 1):
            if texts[end - len(wanted) : end] == wanted:
                found[path[:end]][layer] = path[end:]
                break
    return found


def _named(layers: _Paths, name: str, whose: str) -> _Paths:
    found = _within(layers, name)
    if len(found) != 1:
        paths = found or [path for layer, path in layers.items() if layer.has_weights]
        raise ValueError(
            f"{whose} has {len(found) or 'no'} layers with weights that '{name}' in `rename` could "
            f"name. It has {['/'.join(each.text for each in path) for path in paths]}."
        )
    return next(iter(found.values()))


def _tower(layers: _Paths, model: Name, its_layers: _Paths) -> _Paths:
    """Those within the nested model that has the other model's name. Without one, all."""
    nested = [inner for inner in _within(layers, model.text).values() if any(inner.values())]
    is_tower = len(nested) == 1 and not model.stem and not _within(its_layers, model.text)
    return nested[0] if is_tower else layers


def _given_names(path: tuple[Name, ...]) -> tuple[str, ...]:
    return tuple(name.text for name in path if not name.stem)


def _match(theirs: _Paths, ours: _Paths) -> dict[Layer, Layer]:
    paths, matches = theirs | ours, dict[Layer, Layer]()

    def identity(layer: Layer) -> tuple[Hashable, str]:
        return _given_names(paths[layer]), paths[layer][-1].stem if paths[layer] else ""

    for old, new in _groups(list(theirs), list(ours), identity):
        is_named = not identity(new[0])[1] and len(old) == len(new) == 1
        matches |= {new[0]: old[0]} if is_named else _by_position(old, new, paths)

    # A layer that its user named may have moved into a nested model, or out of one.
    taken = set(matches.values())
    left = (
        [layer for layer, path in each.items() if path and not path[-1].stem and layer not in done]
        for each, done in ((theirs, taken), (ours, set(matches)))
    )
    for old, new in _groups(next(left), next(left), lambda layer: paths[layer][-1]):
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
    """For each key that both sides have, the layers of each side."""
    groups = defaultdict[Hashable, tuple[list[Layer], list[Layer]]](lambda: ([], []))
    for side, layers in enumerate((theirs, ours)):
        for layer in layers:
            groups[key(layer)][side].append(layer)
    return (group for group in groups.values() if all(group))


def _form(layer: Layer) -> Hashable:
    """Two layers of one form could take each other's state."""
    shapes = [(e.role, e.shape, e.dtype) for e in layer.variables if e.if_absent is None]
    return repr((shapes, layer.meaning, layer.encodings))


def _by_position(theirs: list[Layer], ours: list[Layer], paths: _Paths) -> dict[Layer, Layer]:
    """A position counts only among layers that are alike, if both sides have equally many.

    The names that the user gave to inputs and attributes say most, so those are tried first.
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

    # Where the numbers in their names give another order than their positions do, either may be
    # right, since a user can give a name like "dense_2" too.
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
    return frozenset(name for name in layer.inputs if not name.stem)


def _attributes(path: tuple[Name, ...]) -> tuple[str, ...]:
    return tuple(name.attribute for name in path if name.attribute)


def _is_other_feature(own: Layer, saved: Layer, paths: _Paths) -> bool:
    """Whether the names of their inputs or attributes show that two tables are not the same."""
    now, then = _named_inputs(own), _named_inputs(saved)
    has_other_inputs = bool(now and then) and now.isdisjoint(then)
    has_other_attribute = not _agree(_attributes(paths[own]), _attributes(paths[saved]))
    return own.is_table and (has_other_inputs or has_other_attribute)
