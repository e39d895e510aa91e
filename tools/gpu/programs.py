"""Writing a compiled function, and the variables that it uses, in the form that replay.py runs."""

from __future__ import annotations

import lzma
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

#: A variable is stored as its first rows, which repeat.
PERIOD = 31


class Program(NamedTuple):
    stablehlo: str
    #: The handles that follow the batch, and which result replaces which of them.
    handles: list[Any]
    aliases: list[tuple[int, int]]

    @classmethod
    def of(cls, function: Any, *batch: Any) -> Program:
        handles = function.get_concrete_function(*batch).captured_inputs
        compiled = function.experimental_get_compiler_ir(*batch)
        # JAX reads only StableHLO, which has no copy.
        text = re.sub(
            r"mhlo\.copy (%\S+)(?: \{.*\})? : (\S+)",
            r"stablehlo.reshape \1 : (\2) -> \2",
            compiled("stablehlo"),
        )
        aliases = re.findall(r"\{(\d+)\}: \((\d+), \{\}", compiled("hlo").partition("\n")[0])
        skipped = len(tf.nest.flatten(batch))
        return cls(
            text, handles, [(int(result), int(place) - skipped) for result, place in aliases]
        )


def periodic(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    return np.resize(rng.uniform(-0.5, 0.5, (PERIOD, shape[-1])).astype("float32"), shape)


def variable_names(programs: Mapping[str, Program]) -> dict[int, str]:
    """By the id of the handle."""
    handles = dict.fromkeys(id(handle) for each in programs.values() for handle in each.handles)
    return {key: f"v{place}" for place, key in enumerate(handles)}


def write(
    file: Path, programs: Mapping[str, Program], arrays: Mapping[str, Any], rows: int
) -> dict[str, Any]:
    """Writes the files that start with that name, and returns their entry in the contents."""
    names, arrays = variable_names(programs), dict(arrays)
    entry: dict[str, Any] = {"file": file.name, "rows": rows, "variables": {}, "programs": {}}
    for kind, (text, handles, aliases) in programs.items():
        Path(f"{file}.{kind}.mlir.xz").write_bytes(lzma.compress(text.encode(), preset=1))
        entry["programs"][kind] = {
            "arguments": [names[id(handle)] for handle in handles],
            "results": [(result, names[id(handles[place])]) for result, place in aliases],
        }
        for handle in handles:
            value = np.asarray(_value_of(handle))
            entry["variables"][names[id(handle)]] = value.shape, value.dtype.name
            arrays[names[id(handle)]] = _first_rows(value, rows)
    np.savez_compressed(f"{file}.npz", **arrays)
    return entry


def _value_of(handle: Any) -> np.ndarray:
    dtype = handle._handle_data.shape_and_type[0].dtype
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype).numpy()


def _first_rows(value: np.ndarray, rows: int) -> np.ndarray:
    if value.ndim and len(value) >= rows:
        assert np.array_equal(value[PERIOD:], value[:-PERIOD])
        return value[:PERIOD].copy()
    return value
