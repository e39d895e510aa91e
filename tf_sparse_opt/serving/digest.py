"""Digests that are equal in any two processes that would compute the same."""

from __future__ import annotations

import hashlib
import re
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.keras3.resources import checksum
from tf_sparse_opt.tf_compat.converters import ONNX_REFUSAL

#: The attributes that differ between two traces of one model, and that change no answer.
_IGNORED = {
    "_class",  # It names the nodes with which a node shares its device.
    "_gradient_op_type",  # It numbers a custom gradient, and a server takes no gradients.
    "_user_specified_name",  # It names an argument after the tensor that was passed.
    "config_proto",  # It holds the devices and threads of the process that traced a call.
    ONNX_REFUSAL,  # It holds an error message, which names a layer.
}
#: The seeds of a random op, which follow from how many such ops the process has made.
_SEEDS = {"seed", "seed2"}
_UUID = re.compile(rb"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")


def of_facts(*facts: Any) -> bytes:
    """The facts are numbers, strings and bytes, or lists and tuples of them."""
    return hashlib.sha256(repr(facts).encode()).digest()


def of_function(function: Any) -> bytes:
    """The digest of a concrete function's ops, attributes and edges, but not of its captures."""
    return _Library(function.graph.as_graph_def().library).of_definition(function.function_def)


def of_structure(structure: Any) -> bytes:
    """The digest of nested specs: their keys, order, dtypes and shapes, but not their names."""
    if isinstance(structure, Mapping):
        return of_facts(sorted((repr(key), of_structure(x)) for key, x in structure.items()))
    if isinstance(structure, list | tuple):
        kind = getattr(structure, "_fields", isinstance(structure, tuple))
        return of_facts(kind, list(map(of_structure, structure)))
    if isinstance(structure, tf.TensorSpec):
        return of_facts(structure.dtype.name, str(structure.shape))
    return of_facts(repr(structure))


def of_capture(tensor: Tensor, resource: Any) -> bytes:
    """The digest of what a captured tensor holds. `resource` has it as its handle, or is None."""
    if isinstance(resource, tf.Variable):
        return of_capture(tf.convert_to_tensor(resource), None)
    if hasattr(resource, "key_dtype") and hasattr(resource, "value_dtype"):
        return of_facts(resource.key_dtype.name, resource.value_dtype.name, checksum(resource))
    if tensor.dtype in (tf.resource, tf.variant):
        # Its content cannot be read, so it equals only itself. A copy of it has another `id`.
        return of_facts(vars(tensor).setdefault("_tso_identity", uuid.uuid4().bytes), id(tensor))
    if tensor.dtype == tf.string:
        content = tf.io.serialize_tensor(tensor).numpy()
    else:
        content = np.ravel(tensor).view(np.uint8)
    return of_facts(tensor.dtype.name, str(tensor.shape), hashlib.sha256(content).digest())


class _Library:
    """Digests of functions that may call each other. No name of a node or a function counts."""

    def __init__(self, library: Any) -> None:
        self._definitions = {each.signature.name: each for each in library.function}
        self._digests: dict[str, bytes] = {}
        self._uuids: dict[bytes, int] = {}

    def of_definition(self, definition: Any) -> bytes:
        signature = definition.signature
        results = [definition.ret[result.name] for result in signature.output_arg]
        results += [f"^{name}" for name in definition.control_ret.values()]
        nodes = _needed_nodes(definition, results)
        numbers = {each.name: i for i, each in enumerate([*signature.input_arg, *nodes])}

        def numbered(edges: Iterable[str]) -> tuple[list[Any], list[int]]:
            """An edge is "node:output:index", or "^node" if it only orders two nodes."""
            parts = [edge.partition(":") for edge in edges]
            data = [(numbers[name], output) for name, _, output in parts if name[0] != "^"]
            return data, sorted({numbers[name[1:]] for name, _, _ in parts if name[0] == "^"})

        return of_facts(
            [argument.type for argument in signature.input_arg],
            self._attributes(definition.attr),
            [
                (self._of_callee(node.op), node.device, numbered(_edges_into(node)))
                for node in nodes
            ],
            [self._attributes(node.attr, _ignored_in(node)) for node in nodes],
            numbered(results),
        )

    def _of_callee(self, name: str) -> bytes:
        """The digest of one of the library's functions, or else the name of an op."""
        if name in self._definitions and name not in self._digests:
            self._digests[name] = self.of_definition(self._definitions[name])
        return self._digests.get(name, name.encode())

    def _attributes(self, attributes: Any, ignored: set[str] = _IGNORED) -> list[Any]:
        return [(key, self._value(key, attributes[key])) for key in sorted({*attributes} - ignored)]

    def _value(self, key: str, value: Any) -> Any:
        if functions := [value.func] if value.HasField("func") else value.list.func:
            return [(self._of_callee(each.name), self._attributes(each.attr)) for each in functions]
        if key == "shared_name" and _UUID.search(value.s):  # Only who shares it counts.
            return self._uuids.setdefault(value.s, len(self._uuids))
        return hashlib.sha256(value.SerializeToString(deterministic=True)).digest()


def _needed_nodes(definition: Any, results: list[str]) -> list[Any]:
    """The nodes that the results depend on, in the order in which they were made."""
    unseen, waiting = {node.name: node for node in definition.node_def}, list(results)
    while waiting:
        if (node := unseen.pop(waiting.pop().lstrip("^").partition(":")[0], None)) is not None:
            waiting += _edges_into(node)
    return [node for node in definition.node_def if node.name not in unseen]


def _edges_into(node: Any) -> list[str]:
    """The message of an `Assert` is left out, since it may hold a name that Keras chose."""
    if node.op == "Assert":
        return [node.input[0], *(edge for edge in node.input if edge[0] == "^")]
    return list(node.input)


def _ignored_in(node: Any) -> set[str]:
    if node.op in ("CheckNumerics", "CheckNumericsV2"):
        return _IGNORED | {"message"}
    # With `deterministic`, as in `FractionalMaxPool`, the seeds decide the answer.
    is_random = "seed2" in node.attr and "deterministic" not in node.attr
    return _IGNORED | _SEEDS if is_random else _IGNORED
