"""Writes docs/api.md from the docstrings.

Usage: python tools/api_reference.py
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tf_sparse_opt as tso
from tf_sparse_opt.frontend.signatures.base import Signature

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
INTRODUCTION = """# API reference

`tools/api_reference.py` makes this page from the docstrings. `help()` also shows examples.
"""
METHODS = {
    "optimizer": (tso.SGD, ["flush", "get_slot", "reset_rows"]),
    "layer": (tso.layers.PartialFC, ["assign_rows", "top_k", "assign_kernel"]),
    "keyed_layer": (
        tso.layers.KeyedEmbedding,
        ["items", "assign", "remove", "stats", "from_lookup"],
    ),
    "manager": (tso.CheckpointManager, ["save", "restore", "saves"]),
    "publisher": (tso.Publisher, ["publish"]),
}


def signature(name: str, target: Any) -> str:
    function = target.__init__ if inspect.isclass(target) else target
    given = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in given if p.name != "self"]
    return f"{name}{inspect.Signature(bare)}".replace("'", '"')


def prose(target: Any) -> str:
    """The docstring up to its example, with each entry of a section as an item of a list."""
    text = (inspect.getdoc(target) or "").partition("\nExample:")[0].strip()
    text = re.sub(r"^(Args|Attributes|Returns|Raises):$", r"\1:\n", text, flags=re.MULTILINE)
    text = re.sub(r"^    ([\w*., ]+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    text = re.sub(r"^(Returns:)\n\n +", r"\1 ", text, flags=re.MULTILINE)
    return re.sub(r"^ {8}", "  ", text, flags=re.MULTILINE)


def entry(name: str, target: Any) -> str:
    return f"### `{name}`\n\n`{signature(name, target)}`\n\n{prose(target)}\n"


def sections() -> Iterator[str]:
    public = {name: getattr(tso, name) for name in sorted(tso.__all__)}
    public = {name: each for name, each in public.items() if not inspect.ismodule(each)}
    rules = {n: c for n, c in public.items() if inspect.isclass(c) and issubclass(c, Signature)}
    yield INTRODUCTION
    yield "## Optimizers\n"
    yield (
        "Each also takes the shared [options](optimizers.md#options), and is in `tso.optimizers` "
        "and,\nfor Keras 2, in `tso.legacy`. See the [formulas](optimizers.md#formulas).\n"
    )
    lines = (f"- `{signature(name, kind)}`\n" for name, kind in rules.items())
    yield "".join(lines).replace(", *args, **kwargs", "").replace(", **kwargs", "")
    yield from (
        entry(name, public.pop(name)) for name in tso.optimizers.__all__ if name not in rules
    )
    yield from methods("optimizer")
    yield "## Layers\n"
    yield from (entry(f"layers.{name}", getattr(tso.layers, name)) for name in tso.layers.__all__)
    yield from methods("layer")
    yield from methods("keyed_layer")
    yield "## Checkpoints and serving\n"
    yield entry("CheckpointManager", public.pop("CheckpointManager"))
    yield from methods("manager")
    yield entry("callbacks.IncrementalCheckpoint", tso.callbacks.IncrementalCheckpoint)
    yield entry("warm_start", public.pop("warm_start"))
    yield entry("Publisher", public.pop("Publisher"))
    yield from methods("publisher")
    yield "## Strategies\n"
    for name in tso.distribute.__all__:
        yield entry(f"distribute.{name}", getattr(tso.distribute, name))
    yield "## Functions and gradients\n"
    yield from (entry(name, target) for name, target in public.items() if name not in rules)


def methods(owner: str) -> Iterator[str]:
    kind, names = METHODS[owner]
    return (entry(f"{owner}.{name}", getattr(kind, name)) for name in names)


def text() -> str:
    return "\n".join(sections())


if __name__ == "__main__":
    PAGE.write_text(text())
