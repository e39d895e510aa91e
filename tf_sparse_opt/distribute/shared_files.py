"""Letting all workers save a model to one path, as `ModelCheckpoint` has them do.

Keras writes a file in place. Two writers leave a damaged `.keras` file, and fail on one of weights.
"""

from __future__ import annotations

import functools
import os
import tempfile
from pathlib import Path
from typing import Any


def save_atomically(model: Any) -> None:
    """From now on this model's files are written aside, and then renamed. The last one stays."""
    for name in ("save", "save_weights"):
        vars(model).setdefault(name, functools.partial(_save, getattr(model, name)))


def _save(save: Any, filepath: Any, overwrite: bool = True, *args: Any, **kwargs: Any) -> Any:
    is_local = isinstance(filepath, str | os.PathLike) and "://" not in os.fspath(filepath)
    path = Path(os.path.realpath(filepath)) if is_local and overwrite else None
    # Keras itself uploads a finished file, asks before overwriting, and tells of a missing folder.
    if path is None or path.is_dir() or not path.parent.is_dir():
        return save(filepath, overwrite, *args, **kwargs)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}-", dir=path.parent) as folder:
        draft = Path(folder, Path(filepath).name)
        result = save(str(draft), overwrite, *args, **kwargs)
        for file in sorted(draft.parent.iterdir(), key=draft.__eq__):  # An index after its shards.
            file.replace(path if file == draft else path.parent / file.name)
    return result
