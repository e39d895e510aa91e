"""Taking over part of a `tf.train.Checkpoint`'s restore. It rests on private TensorFlow names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.checkpoint.restore import CheckpointPosition


class SavedObject:
    """One object in a checkpoint that is being restored."""

    def __init__(self, checkpoint: Any, node: int) -> None:
        self._checkpoint, self._node = checkpoint, node
        self._proto = checkpoint.object_graph_proto.nodes[node]

    @classmethod
    def parent_of(cls, position: Any, name: str) -> SavedObject:
        """Returns the saved object that has the one at `position` as its child of that name."""
        checkpoint, edge = position.checkpoint, (name, position.proto_id)
        nodes = enumerate(checkpoint.object_graph_proto.nodes)
        holders = (i for i, n in nodes if edge in ((c.local_name, c.node_id) for c in n.children))
        return cls(checkpoint, next(holders))

    @classmethod
    def waiting_for(cls, trackable: Any, child: Any) -> SavedObject | None:
        """Returns the saved object that was restored into `trackable`.

        It returns None unless values from that restore still wait for variables of `child` to be
        created.
        """
        waiting = [p for positions in child._deferred_dependencies.values() for p in positions]
        if not waiting:
            return None
        checkpoint = max((p.checkpoint for p in waiting), key=lambda each: each.restore_uid)
        nodes = (i for i, each in checkpoint.object_by_proto_id.items() if each is trackable)
        return cls(checkpoint, next(nodes))

    def children(self) -> dict[str, SavedObject]:
        return {
            c.local_name: SavedObject(self._checkpoint, c.node_id) for c in self._proto.children
        }

    @property
    def restore(self) -> int:
        """The number of the restore that is reading this saved object. See `last_restore_of`."""
        return self._checkpoint.restore_uid

    @property
    def variable_name(self) -> str:
        return self._proto.attributes[0].full_name

    def value(self) -> Any:
        """Reads the saved value, if the object is a variable."""
        reader = tf.train.load_checkpoint(self._checkpoint.save_path_string)
        return reader.get_tensor(self._proto.attributes[0].checkpoint_key)

    def restore_into(self, trackable: Any) -> None:
        CheckpointPosition(self._checkpoint, self._node).restore(trackable)

    def mark_used(self, sources: Iterable[SavedObject], targets: Iterable[Any]) -> None:
        """Lets the restore's assertions pass, after values were moved by other means."""
        checkpoint = self._checkpoint
        checkpoint._tso_user = user = _User(checkpoint.restore_uid)
        for source in sources:
            checkpoint.object_by_proto_id.setdefault(source._node, user)
            checkpoint.matched_proto_ids.add(source._node)
        for target in targets:
            checkpoint.object_by_proto_id[-id(target)] = target


class _User:
    """Stands in the checkpoint's records for whatever has used a saved object."""

    def __init__(self, uid: int) -> None:
        self._update_uid = uid


def last_restore_of(trackable: Any) -> int:
    """The number of the restore that is writing the object, or that last wrote it."""
    return trackable._update_uid


def forget_waiting(*trackables: Any) -> None:
    """Drops the saved values that wait for variables of these objects to be created."""
    for trackable in trackables:
        trackable._deferred_dependencies.clear()


class Interceptor(dict[str, Any]):
    """Replaces an object's `_deferred_dependencies`, to learn when a checkpoint is restored.

    When a checkpoint has a child of that `name`, which the object lacks, `take` is called with the
    saved object.
    """

    def __init__(
        self, real: dict[str, Any], name: str, take: Callable[[SavedObject], None]
    ) -> None:
        self._real, self._name, self._take = real, name, take

    def setdefault(self, name: str, default: Any = None) -> Any:
        return self if name == self._name else self._real.setdefault(name, default)

    def append(self, position: Any) -> None:
        self._take(SavedObject.parent_of(position, self._name))

    def pop(self, name: str, default: Any = None) -> Any:
        return self._real.pop(name, default)

    def clear(self) -> None:
        self._real.clear()

    def __iter__(self) -> Iterator[str]:
        return iter(self._real)
