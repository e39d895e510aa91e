"""Matching the groups of a `.keras` file with the layers and optimizers of its skeleton.

A *group* holds the arrays that one layer or optimizer saved, under a path such as "layers/dense_1".
A *skeleton* is the saved model, rebuilt without values: see skeletons.py.
"""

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
    """Returns `root` and each layer and optimizer in it, by the path that Keras saves it under.

    `path` is the path of `root`. The file's `groups` show whether the release of Keras that wrote
    it looked into nested containers.
    """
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
    """Returns the layers of a skeleton that the file has, by the paths of their groups.

    The code of a subclassed model may have changed since the save, and Keras's paths go by
    position. So a layer that its user named is matched with the group that records that name. A
    layer that Keras named is matched by its path, but only if its list still has as many layers of
    its class.
    """
    walked = {k: v for k, v in walk(model, "", groups).items() if isinstance(v, keras.Layer)}
    # `moved` maps the path of a layer in the skeleton to the path of its group in the file.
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
    """Returns the longest of `paths` that is an ancestor of `path`, or "" if there is none."""
    while (path := path.rpartition("/")[0]) and path not in paths:
        pass
    return path


def saved_name(path: str, group: Group) -> Name:
    """Returns the name of the layer that was saved as `group`, or its path if it has no name."""
    return Name.of(group.name or path, [without_number(path.rpartition("/")[2])])


def _count_alike(path: str, paths: Collection[str]) -> int:
    """Returns how many layers of the same class are in the list that holds the one at `path`.

    A layer that is held directly in an attribute, and not in a list or a dict, counts as one.
    """
    if path.rpartition("/")[0] in paths:
        return 1
    return sum(without_number(each) == without_number(path) for each in paths)


def _has_name(group: Group, name: Name) -> bool:
    """Returns whether a group can belong to the layer with this name.

    The number in an automatic name is ignored, since Keras numbers the layers of a subclassed model
    anew each time that the model is created.
    """
    if group.name is None:
        return bool(name.stem)
    if name.stem:
        return Name.of(group.name, [name.stem]).stem == name.stem
    return group.name == name.text
