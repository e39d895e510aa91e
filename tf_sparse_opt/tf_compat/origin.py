"""Telling from a traced gradient whether control flow has padded it with rows of zeros.

TensorFlow starts the gradient of a loop from a whole table of zeros. A branch that does not use a
table gives such a table too, as slices with the indices `range(rows)` if another branch has slices.
"""

from __future__ import annotations

import collections
import enum
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.tf_compat import tf_private

#: The name to give a loop that looks up all rows, and whose gradient is therefore truly dense.
EVERY_ROW = "tso_every_row"

_CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
_BRANCHES = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
_LOOPS = frozenset({"While", "StatelessWhile"})


class Origin(enum.Enum):
    """What the traced graph shows of a gradient: whether control flow has padded it with zeros."""

    #: Nothing but lookups add to it, and control flow fills in zeros for the other rows.
    PADDED = enum.auto()
    #: It has no padding: it is plain slices, or truly dense.
    PLAIN = enum.auto()
    #: It was computed outside the graph: eagerly, or by the caller of a function.
    HIDDEN = enum.auto()


def open_control_flow() -> set[str]:
    """The names of the branches and loop bodies that are being traced. Each name is unique."""
    graphs = (graph for graph in tf_private.traced_graphs() if graph.is_control_flow_graph)
    return {graph.name for graph in graphs if EVERY_ROW not in graph.name}


def of_dense(gradient: Tensor, shape: tuple[int, ...]) -> Origin:
    """Returns whether a dense gradient is padded, plain or hidden, judged by the traced graph.

    `shape` is the shape of the gradient's variable.
    """
    return _Search(shape).run(_Place(gradient, (), False))


def of_indices(indices: Tensor, shape: tuple[int, ...]) -> Origin:
    """Returns whether a sparse gradient is padded, plain or hidden, judged by the traced graph.

    `indices` are the gradient's indices, and `shape` is the shape of its variable.
    """
    return _Search(shape).run(_Place(indices, (), True))


class _Place(NamedTuple):
    """A tensor that the search has reached, and how it got there."""

    tensor: Tensor
    #: The ops through whose functions the search came to it, outermost first.
    callers: tuple[Any, ...]
    #: Whether it holds the indices of slices; if not, a value for each element of the variable.
    is_indices: bool
    #: For indices that a branch returns: the values that it returns with them.
    values: Tensor | None = None


class _Search:
    """Goes back from a gradient to all that adds to it. It makes no ops."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.looked_up = self.padded = self.dense = self.hidden = False

    def run(self, start: _Place) -> Origin:
        queue, seen = collections.deque([start]), set()
        while queue and not self.dense:
            place = queue.popleft()
            if not tf.is_symbolic_tensor(place.tensor):
                self.hidden = True
            elif (key := (place.tensor.ref(), place.callers, place.is_indices)) not in seen:
                seen.add(key)
                queue.extend(self._sources(place))
        if self.dense:
            return Origin.PLAIN
        if self.hidden:
            return Origin.HIDDEN
        return Origin.PADDED if self.looked_up and self.padded else Origin.PLAIN

    def _sources(self, place: _Place) -> Iterator[_Place]:
        kind = place.tensor.op.type
        if kind == "Placeholder":
            return self._arguments(place)
        if kind in _CALLS | _BRANCHES | _LOOPS:
            return self._results(place)
        return self._of_indices(place) if place.is_indices else self._of_values(place)

    def _arguments(self, place: _Place) -> Iterator[_Place]:
        """Yields the tensors that are passed for a function's input."""
        graph = place.tensor.graph
        if not place.callers:
            captures = getattr(graph, "captures", ())
            outer = [outside for outside, inside in captures if inside is place.tensor]
            self.hidden |= not outer
            yield from (place._replace(tensor=tensor) for tensor in outer)
            return
        caller = place.callers[-1]
        index = next(i for i, tensor in enumerate(graph.inputs) if tensor is place.tensor)
        if caller.type in _LOOPS:
            yield place._replace(tensor=graph.outputs[index])
        # A branch op's first input picks the branch, and is not passed on.
        passed = caller.inputs[index + (caller.type in _BRANCHES)]
        yield _Place(passed, place.callers[:-1], place.is_indices)

    def _results(self, place: _Place) -> Iterator[_Place]:
        """Yields the tensors that the functions of a call, a branch or a loop return."""
        op, index = place.tensor.op, place.tensor.value_index
        graphs = [tf_private.function_graph(op, name) for name in _function_names(op)]
        if EVERY_ROW in op.name:
            self.dense = True
            return
        if None in graphs:
            self.hidden = True
            return
        self.padded |= not place.is_indices and op.type not in _CALLS
        if op.type in _LOOPS:
            yield place._replace(tensor=op.inputs[index])
        for graph in graphs:
            values = graph.outputs[index - 1] if op.type in _BRANCHES and index else None
            yield _Place(graph.outputs[index], (*place.callers, op), place.is_indices, values)

    def _of_indices(self, place: _Place) -> Iterator[_Place]:
        op = place.tensor.op
        if op.type in ("Identity", "Cast"):
            yield place._replace(tensor=op.inputs[0])
        elif op.type == "ConcatV2":
            yield from (_Place(tensor, place.callers, True) for tensor in op.inputs[:-1])
        # A range is padding, since a lookup's indices come from a Reshape.
        elif op.type == "Range" and place.values is not None:
            self.padded = True
            yield _Place(place.values, place.callers, False)
        else:
            self.looked_up = True

    def _of_values(self, place: _Place) -> Iterator[_Place]:
        op = place.tensor.op
        if not place.tensor.shape.is_compatible_with(self.shape):
            self.dense = True
        elif op.type == "UnsortedSegmentSum":  # Slices, made dense.
            yield _Place(op.inputs[1], place.callers, True)
        elif not _is_zero(op):
            # Sums, and whatever scales or clips them. If that fills a row, it is no longer idle.
            inputs = [x for x in op.inputs if x.dtype.is_floating and x.shape.num_elements() != 1]
            self.dense |= not inputs
            yield from (_Place(tensor, place.callers, False) for tensor in inputs)


def _function_names(op: Any) -> list[str]:
    if op.type in ("Case", "StatelessCase"):
        return [function.name for function in op.get_attr("branches")]
    if op.type in _BRANCHES:
        return [op.get_attr(name).name for name in ("then_branch", "else_branch")]
    return [op.get_attr("body" if op.type in _LOOPS else "f").name]


def _is_zero(op: Any) -> bool:
    if op.type == "Fill":
        return _is_zero(op.inputs[1].op)
    if op.type == "Const":
        return not tf.make_ndarray(op.get_attr("value")).any()
    return op.type == "ZerosLike"
