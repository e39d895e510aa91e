"""Decides whether the gradients that reach a `LossScaleOptimizer` still carry the loss scale.

A Keras 3 training loop calls `scale_loss` and leaves the unscaling to the step. A Keras 2 loop
unscales by itself, with `get_unscaled_gradients`. Our scalers serve both kinds of loop.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_opt.core.slices import map_values
from tf_sparse_opt.core.types import Number
from tf_sparse_opt.frontend.scaling import multiply
from tf_sparse_opt.tf_compat import tf_private

SCALE_LOSS, UNSCALE = "scale_loss", "get_unscaled_gradients"
GET_SCALED_LOSS = "get_scaled_loss"


class ScaleTracker:
    """Records which methods of a loss scaler a training loop calls, to judge its gradients.

    Args:
        default: Whether gradients count as scaled in a loop that calls neither `scale_loss` nor
            `get_unscaled_gradients`.
    """

    def __init__(self, default: bool) -> None:
        self._default = default
        #: The names of the methods called since the last step, and of those ever called.
        self._recent: set[str] = set()
        self._ever: set[str] = set()
        #: The gradients that went into or came out of `unscale`, and whether each is scaled.
        self._known: list[tuple[weakref.ref[Any], bool]] = []

    def note(self, method: str) -> None:
        """Records that the loop has called the scaler's method of this name."""
        for methods in (self._recent, self._ever, *self._in_traces()):
            methods.add(method)

    def unscale(self, gradients: Sequence[Any], factor: Number) -> list[Any]:
        """Returns the gradients times `factor`, and remembers both the inputs and the results."""
        self.note(UNSCALE)
        results = [map_values(lambda values: multiply(values, factor), g) for g in gradients]
        self._known = [entry for entry in self._known if entry[0]() is not None]
        for each, scaled in ((gradients, True), (results, False)):
            tracked = (g for g in each if tf.is_tensor(g) or hasattr(g, "indices"))
            self._known += [(weakref.ref(gradient), scaled) for gradient in tracked]
        return results

    def are_scaled(self, gradients: Sequence[Any], told: bool | None) -> bool:
        """Returns whether the gradients of the step that is about to be taken carry the scale.

        The first of these that gives an answer decides:

        - `told`, which is the user's argument `scaled`.
        - Whether these very tensors went into `unscale` or came out of it.
        - The methods called within the functions that are being traced; or if there are none, since
          the last step; or else ever.
        """
        if not isinstance(told, bool | None):
            raise ValueError(f"`scaled` must be True, False or None. Received: scaled={told!r}")
        scaled = self._recognise(gradients) if told is None else told
        if scaled is None:
            scaled = self._by_methods(set().union(*self._in_traces()) or self._recent or self._ever)
        self._recent = set()
        return scaled

    def _recognise(self, gradients: Sequence[Any]) -> bool | None:
        """Returns True for inputs of `unscale`, False for its results, and None for others."""
        given = {id(gradient) for gradient in gradients if gradient is not None}
        kinds = {scaled for reference, scaled in self._known if id(reference()) in given}
        if len(kinds) > 1:
            raise ValueError(
                "Some of these gradients came out of `get_unscaled_gradients`, and others went "
                "into it. Apply either all of them scaled or all of them unscaled."
            )
        return kinds.pop() if kinds else None

    def _by_methods(self, methods: set[str]) -> bool:
        """Returns whether a loop that calls these methods applies scaled gradients."""
        if {SCALE_LOSS, UNSCALE} <= methods:
            raise ValueError(
                "This loop uses both `scale_loss` and `get_unscaled_gradients`, which neither "
                "took nor gave these very tensors, so it is unknown whether they carry the scale. "
                "Pass `scaled=True` if they do, and `scaled=False` if they were unscaled."
            )
        return SCALE_LOSS in methods or (UNSCALE not in methods and self._default)

    def _in_traces(self) -> list[set[str]]:
        """Returns, for each function that is being traced, the set of methods that it called."""
        return [tf_private.once_per_graph(self, set, g) for g in tf_private.traced_graphs()]
