"""Lets all workers save a model to the same path, as they do under `ModelCheckpoint`.

Keras writes a file in place. Two writers at once would damage a `.keras` file, and fail on a
weights file.
"""

from __future__ import annotations

import functools
import os
import tempfile
from pathlib import Path
from typing import Any

import keras


def save_atomically(model: keras.Model) -> None:
    """Makes the model's `save` and `save_weights` write a temporary file, and then rename it.

    The file of the last worker to finish is the one that stays.
    """
    for name in ("save", "save_weights"):
        vars(model).setdefault(name, functools.partial(_save, getattr(model, name)))


def _save(save: Any, filepath: Any, overwrite: bool = True, *args: Any, **kwargs: Any) -> Any:
    is_local = isinstance(filepath, str | os.PathLike) and "://" not in os.fspath(filepath)
    path = Path(os.path.realpath(filepath)) if is_local and overwrite else None
    # The other cases are left to Keras: it uploads a remote file only when that is finished, asks
    # before it overwrites, and reports a missing folder.
    if path is None or path.is_dir() or not path.parent.is_dir():
        return save(filepath, overwrite, *args, **kwargs)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}-", dir=path.parent) as folder:
        draft = Path(folder, Path(filepath).name)
        result = save(str(draft), overwrite, *args, **kwargs)
        # Weights may be split into several files. The index that lists them is renamed last.
        for file in sorted(draft.parent.iterdir(), key=draft.__eq__):
            file.replace(path if file == draft else path.parent / file.name)
    return result
