"""Which group of a `.keras` file belongs to which layer or optimizer of a skeleton."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import keras

from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.state.description import Name, without_number
from tf_sparse_opt.state.models import name_given_to, stem_of
from tf_sparse_opt.warm_starting.keras_archive import Group

_SAVED = (keras.Layer, keras.Optimizer)
_CONTAINERS = (list, dict, tuple, set)


def walk(
    root: keras.Layer | keras.Optimizer, path: str, groups: Mapping[str, Group]
) -> dict[str, Any]:
    """The root and the layers and optimizers within it, by the paths that Keras would save."""
    found, seen = {}, set()

    def visit(value: Any, path: str) -> None:
        if id(value) in seen:
            return
        if isinstance(value, _SAVED):
            seen.add(id(value))
            found[path] = value
            for name, inner in keras_private.attributes_to_save(value):
                visit(inner, f"{path}/{name}".lstrip("/"))
        elif isinstance(value, _CONTAINERS):
            counts = Counter[str]()
            for inner in value.values() if isinstance(value, dict) else value:
                if isinstance(inner, _SAVED + _CONTAINERS):
                    stem = stem_of(type(inner)) if isinstance(inner, _SAVED) else "container"
                    inner_path = f"{path}/{stem}" + (f"_{counts[stem]}" if counts[stem] else "")
                    counts[stem] += 1
                    # Older releases of Keras do not look into a container within a container.
                    if stem != "container" or any(x.startswith(f"{inner_path}/") for x in groups):
                        visit(inner, inner_path)

    visit(root, path)
    return found


def of_layers(model: keras.Model, groups: Mapping[str, Group]) -> dict[str, keras.Layer]:
    """The layers that the file has, by the path of their group.

    The code of a subclassed model may have changed since the save, and Keras's paths go by
    position. So a layer that its user named must find that name in its group. One that Keras named
    must be in a list that has kept its number of such layers.
    """
    walked = {k: v for k, v in walk(model, "", groups).items() if isinstance(v, keras.Layer)}
    found, moved = {"": model}, {"": ""}
    for path, layer in list(walked.items())[1:]:
        parent = parent_of(path, walked)
        if parent not in moved:
            continue
        name, expected = name_given_to(layer), moved[parent] + path.removeprefix(parent)
        if name.stem:
            is_sure = _count_alike(path, walked) == _count_alike(expected, groups)
            choices = [expected] if is_sure and expected in groups else []
        else:
            choices = [x for x in groups if x and parent_of(x, groups) == moved[parent]]
        choices = [x for x in choices if x not in found and _has_name(groups[x], name)]
        if expected in choices or len(choices) == 1:
            moved[path] = expected if expected in choices else choices[0]
            found[moved[path]] = layer
    return found


def parent_of(path: str, paths: Collection[str]) -> str:
    """The longest of `paths` that leads to `path`."""
    while (path := path.rpartition("/")[0]) and path not in paths:
        pass
    return path


def saved_name(path: str, group: Group) -> Name:
    """Returns the name of the layer that was saved as `group`, or its path if it has no name."""
    return Name.of(group.name or path, [without_number(path.rpartition("/")[2])])


def _count_alike(path: str, paths: Collection[str]) -> int:
    """How many layers of one class the list has. An attribute is alone under its name."""
    if path.rpartition("/")[0] in paths:
        return 1
    return sum(without_number(each) == without_number(path) for each in paths)


def _has_name(group: Group, name: Name) -> bool:
    """Keras numbers the layers of a subclassed model anew each time that it is made."""
    if group.name is None:
        return bool(name.stem)
    if name.stem:
        return Name.of(group.name, [name.stem]).stem == name.stem
    return group.name == name.text
