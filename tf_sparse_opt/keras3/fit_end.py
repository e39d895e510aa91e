"""The moment when every callback has seen the end of `fit`, for which Keras has no hook.

The `History` that Keras adds comes after all of the user's callbacks, so its `on_train_end` serves.
But a `History` that the user has listed takes the place of that one, and may come before an
`EarlyStopping`. That callback is then known by what it does: it gives `set_weights` the very list
that `get_weights` gave it during the `fit`.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras


class _Weights(list[Any]):
    """What `get_weights` gives during the `fit`."""

    is_read = False

    def __iter__(self) -> Iterator[Any]:
        self.is_read = True
        return super().__iter__()

    def __reduce__(self) -> tuple[type, tuple[list[Any]]]:
        return list, (self[:],)


class FitEnd:
    """It is made in a callback's `on_train_begin`."""

    def __init__(self, callback: keras.callbacks.Callback) -> None:
        model, history = callback.model, getattr(callback.model, "history", None)
        # A `History` that comes before the callback has its `epoch` already.
        is_later = getattr(history, "params", None) is callback.params and not hasattr(
            history, "epoch"
        )
        self._history = weakref.ref(history) if history is not None and is_later else None
        self._model, self._given = weakref.ref(model), list[weakref.ref[_Weights]]()
        vars(model)["get_weights"] = self._get_weights

    def _get_weights(self) -> list[Any]:
        model: Any = self._model()
        weights = _Weights(type(model).get_weights(model))
        self._given = [*(each for each in self._given if each() is not None), weakref.ref(weights)]
        return weights

    def call(self, action: Callable[[], None], again: Callable[[], None]) -> None:
        """From `on_train_end`: calls `action` as late as it can, and `again` if need be."""

        def end() -> None:
            vars(self._model()).pop("get_weights", None)
            action()
            waiting = (weights for each in self._given if (weights := each()) is not None)
            if any(not weights.is_read for weights in waiting):
                self._after_set_weights(again)

        if (history := self._history() if self._history else None) is None:
            end()
            return
        own = history.on_train_end

        def once(*args: Any, **kwargs: Any) -> None:
            vars(history).pop("on_train_end", None)
            own(*args, **kwargs)
            end()

        vars(history)["on_train_end"] = once

    def _after_set_weights(self, action: Callable[[], None]) -> None:
        earlier = vars(self._model()).get("set_weights")

        def once(weights: Any) -> None:
            model: Any = self._model()
            vars(model).pop("set_weights", None)
            vars(model).update({"set_weights": earlier} if earlier else {})
            model.set_weights(weights)
            if any(each() is weights for each in self._given):
                action()

        vars(self._model())["set_weights"] = once
