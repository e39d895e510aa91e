"""Running Python before each call of a traced function. It rests on private names."""

from __future__ import annotations

from collections.abc import Callable, Hashable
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
    """Python code that runs before each call of a traced function."""

    def run(self) -> None:
        """Is called when the function is about to be called eagerly."""

    def nest(self) -> None:
        """Is called when the function is about to be called within another that is being traced."""


def before_each_call(key: Hashable, hook: Hook) -> None:
    """Adds the hook to each function being traced, unless that has a hook under the same key.

    It adds nothing to the graph, so it works under XLA and does not stand in the way of export.
    """
    for graph in () if in_saved_model() else traced_graphs():
        if not graph.is_control_flow_graph:
            _hooks_of(graph).setdefault(key, hook)


def refuse(kind: type[Exception], message: str) -> None:
    """Raises an error now or, within a `tf.function`, before each call of that function.

    Raising during a first trace would leave its new variables without values, and make its
    `tf.function` return None from then on, whatever the arguments.
    """
    if not in_lasting_function() or function_being_traced() is None or in_graph_without_function():
        raise kind(message)
    run_or_schedule(_raise, kind, message)


def _raise(kind: type[Exception], message: str) -> None:
    raise kind(message)


def run_or_schedule(function: Callable[..., object], *arguments: object) -> None:
    """Calls the function now or, within a trace, once before each call of the traced function."""
    call = _Call(function, arguments)
    call.run() if tf.executing_eagerly() else call.nest()


@dataclass(frozen=True)
class _Call:
    """The hook of `run_or_schedule`. It is its own key, so equal calls are made once."""

    function: Callable[..., object]
    arguments: tuple[object, ...]

    def run(self) -> None:
        self.function(*self.arguments)

    def nest(self) -> None:
        before_each_call(self, self)


def hook_of(key: Hashable) -> Any:
    """Returns the hook that a function being traced has under that key, or None."""
    hooks = (getattr(graph, "_tso_hooks", {}) for graph in traced_graphs())
    return next((each[key] for each in hooks if key in each), None)


def _hooks_of(graph: Any) -> dict[Hashable, Hook]:
    """Returns a graph's hooks. They run in the order of their adding, and nest in the reverse."""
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
