"""Running a series of writes that Ctrl-C must not cut in two."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_Result = TypeVar("_Result")


def uninterrupted(action: Callable[[], _Result]) -> _Result:
    """Calls `action` and returns its result. Ctrl-C takes effect only before or after the call.

    Python interrupts only its main thread, so the action runs in another while the caller waits.
    There it is eager, and outside the caller's device scope, strategy scope and gradient tapes.
    """
    outcome: Future[_Result] = Future()
    running, is_wanted = threading.Lock(), True

    def run() -> None:
        with running:
            if is_wanted:
                try:
                    outcome.set_result(action())
                except BaseException as error:
                    outcome.set_exception(error)

    thread = threading.Thread(target=run)
    try:
        thread.start()
        thread.join()
    finally:
        with running:
            is_wanted = False
    return outcome.result()
