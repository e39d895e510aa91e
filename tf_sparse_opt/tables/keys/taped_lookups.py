"""Refusing a step whose gradient came through a lookup that admitted no keys.

That happens if `training=True` does not reach a keyed layer, which would then never learn a key.
Such a lookup is no fault in itself, and neither is its gradient, which may be meant as a saliency.
So the backward pass only takes note, and it is the step that raises. Within a traced function, the
graph shows whether the step uses that gradient. An eager step has no graph, and is refused if such
a gradient was computed after the last lookup that admitted keys.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.tf_compat import ancestry, call_hooks, tf_private


class TapedLookups:
    """Remembers which gradients of a keyed table came through lookups without admission."""

    def __init__(self, name: str) -> None:
        self.name = name
        #: Whether the last lookup under a gradient tape was eager.
        self.was_eager = False
        #: Whether a gradient without admission has been computed since the last admitting lookup.
        self._has_unadmitted = False
        #: For each graph, the names of the tensors that are gradients without admission.
        self._traced: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()

    def note_admission(self) -> None:
        """Records a lookup that admits keys, which makes an eager step acceptable again."""
        if tf.executing_eagerly():
            self._has_unadmitted = False
        else:  # If the function steps first, it has checked that there is nothing to forget.
            call_hooks.before_each_call(self, _Call(self.note_admission))

    def unadmitted(self, rows: Tensor) -> Tensor:
        """Returns the rows of a lookup that admitted nothing. Their gradient will be recorded."""
        is_compiled = tf_private.in_xla()

        def backward(gradient: Any) -> Any:
            if tf.executing_eagerly():
                self._note_gradient()
                return gradient
            if is_compiled or tf_private.in_xla() or tf_private.in_saved_model():
                self._note_gradient()
                notes = []
            else:  # The backward pass of a function is traced whether or not it will be called.
                notes = [tf.numpy_function(self._note_gradient, [], tf.bool)]
            with tf.control_dependencies(notes):
                gradient = tf.identity(tf.convert_to_tensor(gradient))
            self._traced.setdefault(gradient.graph, set()).add(gradient.name)
            return gradient

        return tf_private.with_backward(rows, backward)

    def _note_gradient(self) -> bool:
        if tf.executing_eagerly():
            self._has_unadmitted = True
        else:
            call_hooks.before_each_call(_Call(self._note_gradient), _Call(self._note_gradient))
        return True

    def check_trained(self, applied: Iterable[Tensor] | None = None) -> None:
        """Raises if a step is about to apply a gradient that came without admission.

        `applied` are the tensors that a traced step uses. By default it may use any that were
        traced.
        """
        if tf.executing_eagerly():
            is_refused = self._has_unadmitted
        else:
            applied = ancestry.traced_so_far() if applied is None else applied
            sources = ancestry.ancestors(applied) if self._traced else ()
            is_refused = any(each.name in self._traced.get(each.graph, ()) for each in sources)
            call_hooks.before_each_call(self, _Call(self.check_trained))
        if is_refused:
            call_hooks.refuse(
                ValueError,
                f"Layer '{self.name}' is being trained, but admits no keys, since it was called "
                "without `training=True`. Pass that to the model; the `call` of a subclassed one "
                "needs a `training` argument, and each block must hand it on. To train only the "
                "keys that the layer has, also give it `admit=False`. Take a gradient that is not "
                "for training before the step's lookups, or after the step.",
            )


@dataclass(frozen=True)
class _Call:
    """The call hook that calls a method for each call of a function, eager or traced."""

    method: Callable[[], Any]

    def run(self) -> None:
        self.method()

    nest = run
