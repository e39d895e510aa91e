"""Finds the moments when every callback has seen the end of an epoch, or the end of `fit`.

Keras has no hook for those moments, and a callback cannot see the others. So for one call each,
this module wraps public methods of the model and of its `History`, relying on these behaviours:

- The `History` that Keras adds comes after all of the user's callbacks. If the user has listed a
  `History`, Keras adds none.
- `fit` calls the model's `reset_metrics` after one epoch has ended, and before the next begins.
- `EarlyStopping` gives `set_weights` the very list that `get_weights` gave it during the `fit`.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras


class _Weights(list[Any]):
    """The list that `get_weights` returns during the `fit`. It records whether it was used."""

    is_read = False

    def __iter__(self) -> Iterator[Any]:
        self.is_read = True
        return super().__iter__()

    def __reduce__(self) -> tuple[type, tuple[list[Any]]]:
        return list, (self[:],)


class FitEnds:
    """Puts off a callback's work at the end of an epoch or of `fit` until the others have run.

    The callback creates one in `on_train_begin`, and passes its work to `before_next_epoch` or
    `at_the_end`.
    """

    def __init__(self, callback: keras.callbacks.Callback) -> None:
        model, history = callback.model, getattr(callback.model, "history", None)
        # A `History` that comes before the callback has its `epoch` already.
        is_of_this_fit = getattr(history, "params", None) is callback.params
        is_later = is_of_this_fit and not hasattr(history, "epoch")
        self._later_history = weakref.ref(history) if is_later else None
        self._model, self._given = weakref.ref(model), list[weakref.ref[_Weights]]()
        vars(model).pop("reset_metrics", None)  # A failed `fit` may have left our wrapper.
        vars(model)["get_weights"] = self._get_weights

    def _get_weights(self) -> list[Any]:
        model: Any = self._model()
        weights = _Weights(type(model).get_weights(model))
        self._given = [*(each for each in self._given if each() is not None), weakref.ref(weights)]
        return weights

    def before_next_epoch(self, action: Callable[[], None]) -> None:
        """From `on_epoch_end`, schedules the action for just before the next epoch, if any."""
        self._after_history(
            "on_epoch_end",
            lambda: _after_next_call(self._model(), "reset_metrics", lambda *_: action()),
        )

    def at_the_end(self, action: Callable[[], None], again: Callable[[], None]) -> None:
        """From `on_train_end`, schedules `action` for after the `History`'s `on_train_end`.

        If an `EarlyStopping` restores its best weights even later, `again` is called after that.
        """

        def after_set_weights(weights: Any = None) -> None:
            if any(each() is weights for each in self._given):
                again()

        def end() -> None:
            vars(self._model()).pop("get_weights", None)
            action()
            waiting = (weights for each in self._given if (weights := each()) is not None)
            if any(not weights.is_read for weights in waiting):
                _after_next_call(self._model(), "set_weights", after_set_weights)

        vars(self._model()).pop("reset_metrics", None)
        self._after_history("on_train_end", end)

    def _after_history(self, hook: str, action: Callable[[], None]) -> None:
        if self._later_history is None:
            action()
        else:
            _after_next_call(self._later_history(), hook, lambda *_: action())


def _after_next_call(owner: Any, method: str, action: Callable[..., None]) -> None:
    """After the next call of an object's method, calls `action` with its positional arguments."""
    earlier, reference = vars(owner).get(method), weakref.ref(owner)

    def once(*args: Any, **kwargs: Any) -> None:
        del vars(reference())[method]
        vars(reference()).update({method: earlier} if earlier else {})
        getattr(reference(), method)(*args, **kwargs)
        action(*args)

    vars(owner)[method] = once
