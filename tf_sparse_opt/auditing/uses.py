"""Finds how a traced graph uses a variable, also within loops, branches and inner functions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import tensorflow as tf

from tf_sparse_opt.backends.cuda import launch
from tf_sparse_opt.backends.portable.rows import CORRECTION

_SPARSE_READS = frozenset(
    {"ResourceGather", "ResourceGatherNd", "TsoGather", "TsoPool", "TsoPoolDots"}
)
_ASSIGNMENTS = frozenset({"AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"})
_GATHERS = frozenset({"Gather", "GatherNd", "GatherV2"})
_SHAPES = frozenset({"Rank", "Shape", "ShapeN", "Size"})


@dataclass
class Uses:
    """The ways in which a graph uses one variable."""

    #: Whether rows are gathered straight from the variable, without a read of all of it.
    sparse: bool = False
    #: The axes of the gathers that follow a read of the whole variable. None stands for an axis
    #: that is not a constant.
    axes: set[int | None] = field(default_factory=set)
    #: Whether the whole variable is cast to another dtype.
    cast: bool = False
    #: The types of all other ops that take or assign the whole variable. "Shape" stands for any op
    #: that needs only its shape.
    whole: set[str] = field(default_factory=set)


class _Body:
    """The nodes of one graph or function, with the consumers of each node's outputs."""

    def __init__(self, nodes: Iterable[tf.compat.v1.NodeDef]) -> None:
        self.nodes = {node.name: node for node in nodes}
        #: By the name of a node or argument: each node that takes it, and as which input.
        self.consumers: dict[str, list[tuple[tf.compat.v1.NodeDef, int]]] = defaultdict(list)
        for node in self.nodes.values():
            for place, name in enumerate(_inputs(node)):
                self.consumers[name].append((node, place))

    def axis(self, gather: tf.compat.v1.NodeDef) -> int | None:
        """Returns the axis of a gather node, or None if it is not a constant."""
        if gather.op != "GatherV2":
            return 0
        node = self.nodes.get(_inputs(gather)[2])
        if node is None or node.op != "Const":
            return None
        return int(tf.make_ndarray(node.attr["value"].tensor))


def _inputs(node: tf.compat.v1.NodeDef) -> list[str]:
    """Returns the names of the nodes that give a node its inputs, without control inputs."""
    return [name.partition(":")[0] for name in node.input if not name.startswith("^")]


class GraphUses:
    """Finds the uses of variables in a function's graph, by following their captured handles."""

    def __init__(self, graph: tf.Graph) -> None:
        definition = graph.as_graph_def()
        self._names = {id(outer): inner.op.name for outer, inner in graph.captures}
        self._main = _Body(definition.node)
        self._functions = {
            f.signature.name: (_Body(f.node_def), [a.name for a in f.signature.input_arg])
            for f in definition.library.function
        }

    def of(self, variable: tf.Variable) -> Uses:
        uses = Uses()
        if id(variable.handle) in self._names:
            self._follow(self._main, self._names[id(variable.handle)], uses, is_handle=True)
        return uses

    def _follow(self, body: _Body, name: str, uses: Uses, is_handle: bool) -> None:
        """Adds to `uses` all that consumes the node `name`, and what is passed on from there.

        The node gives the variable's handle if `is_handle`, and otherwise its whole value.
        """
        for node, place in body.consumers[name]:
            # The ops that add pending steps to a read are no use of their own: follow their result.
            if not is_handle and CORRECTION in node.name:
                if node.op in ("AddV2", "StatelessIf", "Identity"):
                    self._follow(body, node.name, uses, is_handle)
                continue
            inner = list(self._passed_on(node, place))
            for function, argument in inner:
                self._follow(function, argument, uses, is_handle)
            if node.op in ("Identity", "StopGradient", "Cast", "ReadVariableOp"):
                uses.cast |= node.op == "Cast"
                self._follow(body, node.name, uses, is_handle and node.op != "ReadVariableOp")
            elif is_handle:
                uses.sparse |= node.op in _SPARSE_READS
                uses.whole |= {node.op} & _ASSIGNMENTS
            elif node.op == "XlaCallModule" and launch.TARGET.encode() in node.attr["module"].s:
                uses.sparse = True
            elif node.op in _GATHERS and place == 0:
                uses.axes.add(body.axis(node))
            elif not inner:
                uses.whole.add("Shape" if node.op in _SHAPES else node.op)

    def _passed_on(self, node: tf.compat.v1.NodeDef, place: int) -> Iterator[tuple[_Body, str]]:
        """Yields each function that gets the node's input `place`, with its name for that input."""
        for attribute in node.attr.values():
            for called in (attribute.func, *attribute.list.func):
                if called.name in self._functions:
                    body, arguments = self._functions[called.name]
                    # A branch does not get the first input, which selects it.
                    index = place - len(_inputs(node)) + len(arguments)
                    if index >= 0:
                        yield body, arguments[index]
