"""Running Python before each call of a traced function. It rests on private names."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Protocol

import tensorflow as tf

from tf_sparse_opt.tf_compat.tf_private import (
    function_being_traced,
    in_graph_without_function,
    in_lasting_function,
    in_saved_model,
    traced_graphs,
)


class Hook(Protocol):
    """What must be done before each call of a traced function."""

    def run(self) -> None:
        """The function is about to be called eagerly."""

    def nest(self) -> None:
        """The function is about to be called within the one being traced."""


def before_each_call(key: Hashable, hook: Hook) -> None:
    """Gives each function being traced the hook, unless it has one under that key.

    It adds nothing to the graph, so it works under XLA and does not stand in the way of export.
    """
    for graph in () if in_saved_model() else traced_graphs():
        if not graph.is_control_flow_graph:
            _hooks_of(graph).setdefault(key, hook)


def refuse(kind: type[Exception], message: str) -> None:
    """Raises now or, in a `tf.function`, before each call of it.

    A first trace that raises leaves its new variables without values, and its `tf.function`
    returning None from then on, whatever the arguments.
    """
    if not in_lasting_function() or function_being_traced() is None or in_graph_without_function():
        raise kind(message)
    _Refusal(kind, message).nest()


@dataclass(frozen=True)
class _Refusal:
    kind: type[Exception]
    message: str

    def run(self) -> None:
        raise self.kind(self.message)

    def nest(self) -> None:
        before_each_call(self, self)


def hook_of(key: Hashable) -> Any:
    """The hook that a function being traced has under that key, or None."""
    hooks = (getattr(graph, "_tso_hooks", {}) for graph in traced_graphs())
    return next((each[key] for each in hooks if key in each), None)


def _hooks_of(graph: Any) -> dict[Hashable, Hook]:
    """The hooks run in the order of their coming, and are nested in the opposite one."""
    if not hasattr(graph, "_tso_hooks"):
        hooks: dict[Hashable, Hook] = {}

        def capture() -> tuple[()]:
            if in_saved_model():
                return ()
            is_eager = tf.executing_eagerly()
            for hook in hooks.values() if is_eager else reversed(hooks.values()):
                hook.run() if is_eager else hook.nest()
            return ()

        # A value that is captured at call time, but that is no tensor and has no placeholder.
        graph.capture_call_time_value(capture, (), key=capture)
        graph._function_captures.by_ref_external[capture] = capture
        del graph._function_captures.by_ref_internal[capture]
        graph._tso_hooks = hooks
    return graph._tso_hooks
