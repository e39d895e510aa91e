"""Digests (SHA-256 hashes) of traced functions, their specs and the tensors that they capture.

A digest covers what decides a function's results, and leaves out what differs between two processes
that trace the same model, such as automatic names.
"""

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

#: The attributes of ops that differ between two traces of one model, and change no result.
_IGNORED = {
    "_class",  # It names the nodes with which a node shares its device.
    "_gradient_op_type",  # It numbers a custom gradient, and a server takes no gradients.
    "_user_specified_name",  # It names an argument after the tensor that was passed.
    "config_proto",  # It holds the devices and threads of the process that traced a call.
    ONNX_REFUSAL,  # It holds an error message, which names a layer.
}
#: The attributes that seed a random op. They depend on how many such ops the process has made.
_SEEDS = {"seed", "seed2"}
_UUID = re.compile(rb"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")


def of_facts(*facts: Any) -> bytes:
    """Returns the digest of some numbers, strings and bytes, or of lists and tuples of them."""
    return hashlib.sha256(repr(facts).encode()).digest()


def of_function(function: Any) -> bytes:
    """Returns the digest of a concrete function's ops, attributes and edges, without captures."""
    return _Library(function.graph.as_graph_def().library).of_definition(function.function_def)


def of_structure(structure: Any) -> bytes:
    """Returns the digest of nested specs: their keys, order, dtypes and shapes, but no names."""
    if isinstance(structure, Mapping):
        return of_facts(sorted((repr(key), of_structure(x)) for key, x in structure.items()))
    if isinstance(structure, list | tuple):
        kind = getattr(structure, "_fields", isinstance(structure, tuple))
        return of_facts(kind, list(map(of_structure, structure)))
    if isinstance(structure, tf.TensorSpec):
        return of_facts(structure.dtype.name, str(structure.shape))
    return of_facts(repr(structure))


def of_capture(tensor: Tensor, resource: Any) -> bytes:
    """Returns the digest of the content of a tensor that a trace has captured.

    If the tensor is a resource handle, `resource` is its variable or hash table, where that is
    known. Otherwise it is None.
    """
    if isinstance(resource, tf.Variable):
        return of_capture(tf.convert_to_tensor(resource), None)
    if hasattr(resource, "key_dtype") and hasattr(resource, "value_dtype"):
        return of_facts(resource.key_dtype.name, resource.value_dtype.name, checksum(resource))
    if tensor.dtype in (tf.resource, tf.variant):
        # The content cannot be read, so the tensor equals only itself. `id` is included because a
        # deep copy of the tensor would have the same attribute.
        return of_facts(vars(tensor).setdefault("_tso_identity", uuid.uuid4().bytes), id(tensor))
    if tensor.dtype == tf.string:
        content = tf.io.serialize_tensor(tensor).numpy()
    else:
        content = np.ravel(tensor).view(np.uint8)
    return of_facts(tensor.dtype.name, str(tensor.shape), hashlib.sha256(content).digest())


class _Library:
    """Computes digests of the functions in a graph's library, which may call each other.

    The names of nodes and of functions do not count: a node is known by its position, and a
    function by its digest.
    """

    def __init__(self, library: Any) -> None:
        self._definitions = {each.signature.name: each for each in library.function}
        self._digests: dict[str, bytes] = {}
        self._uuids: dict[bytes, int] = {}

    def of_definition(self, definition: Any) -> bytes:
        """Returns the digest of a `FunctionDef`, from the nodes that its results depend on."""
        signature = definition.signature
        results = [definition.ret[result.name] for result in signature.output_arg]
        results += [f"^{name}" for name in definition.control_ret.values()]
        nodes = _needed_nodes(definition, results)
        numbers = {each.name: i for i, each in enumerate([*signature.input_arg, *nodes])}

        def numbered(edges: Iterable[str]) -> tuple[list[Any], list[int]]:
            """Returns the data edges and the control edges, with positions for node names.

            A data edge is written "node:output:index", and a control edge "^node".
            """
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
        """Returns the digest of the library's function `name`, or the name itself for an op."""
        if name in self._definitions and name not in self._digests:
            self._digests[name] = self.of_definition(self._definitions[name])
        return self._digests.get(name, name.encode())

    def _attributes(self, attributes: Any, ignored: set[str] = _IGNORED) -> list[Any]:
        return [(key, self._value(key, attributes[key])) for key in sorted({*attributes} - ignored)]

    def _value(self, key: str, value: Any) -> Any:
        """Returns what represents the value of one attribute in a digest."""
        if functions := [value.func] if value.HasField("func") else value.list.func:
            return [(self._of_callee(each.name), self._attributes(each.attr)) for each in functions]
        if key == "shared_name" and _UUID.search(value.s):
            # The name is random, so all that counts is which ops have the same one.
            return self._uuids.setdefault(value.s, len(self._uuids))
        return hashlib.sha256(value.SerializeToString(deterministic=True)).digest()


def _needed_nodes(definition: Any, results: list[str]) -> list[Any]:
    """Returns the nodes that the results depend on, in the order in which they were made."""
    unseen, waiting = {node.name: node for node in definition.node_def}, list(results)
    while waiting:
        if (node := unseen.pop(waiting.pop().lstrip("^").partition(":")[0], None)) is not None:
            waiting += _edges_into(node)
    return [node for node in definition.node_def if node.name not in unseen]


def _edges_into(node: Any) -> list[str]:
    """Returns a node's inputs, without an `Assert`'s message, which may hold an automatic name."""
    if node.op == "Assert":
        return [node.input[0], *(edge for edge in node.input if edge[0] == "^")]
    return list(node.input)


def _ignored_in(node: Any) -> set[str]:
    """Returns the names of the node's attributes that its digest leaves out."""
    if node.op in ("CheckNumerics", "CheckNumericsV2"):
        return _IGNORED | {"message"}
    # With `deterministic`, as in `FractionalMaxPool`, the seeds decide the answer.
    is_random = "seed2" in node.attr and "deterministic" not in node.attr
    return _IGNORED | _SEEDS if is_random else _IGNORED
