"""Having XLA launch a kernel, so that the package needs no CUDA code on the host.

A kernel is a struct in kernels/cuda/. Its arguments are given by the names of its fields.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_sparse_opt.backends.cuda import nvrtc
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.tf_compat import xla_ops

#: The target of the custom call with which XLA launches PTX.
TARGET = "__gpu$xla.gpu.ptx"
#: The number of threads in a block.
THREADS = 256
#: Enough blocks to fill any GPU several times over. Each block loops until no work is left.
MOST_BLOCKS = 4096


class TypeNames(NamedTuple):
    """The names of one dtype in C++ and in MLIR."""

    cpp: str
    mlir: str


TYPES = {
    tf.float16: TypeNames("Float16", "f16"),
    tf.bfloat16: TypeNames("BFloat16", "bf16"),
    tf.float32: TypeNames("float", "f32"),
    tf.float64: TypeNames("double", "f64"),
    tf.int32: TypeNames("int32_t", "i32"),
    tf.int64: TypeNames("int64_t", "i64"),
    tf.uint32: TypeNames("uint32_t", "ui32"),
}

_SOURCE = """\
#include "tf_sparse_opt/kernels/cuda/pooling.h"
#include "tf_sparse_opt/kernels/cuda/step.h"
using namespace tso;
using namespace tso::cuda;
extern "C" __global__ void __launch_bounds__({threads}, 1) {name}({parameters}) {{
  {kernel} kernel{{}};
  {assignments}
  kernel.Run();
}}
"""


def blocks_for(count: int | None, per_block: int) -> int:
    """Returns the number of blocks for `count` items, up to `MOST_BLOCKS`; that many for None."""
    return MOST_BLOCKS if count is None else min(max(-(-count // per_block), 1), MOST_BLOCKS)


def compute(
    kernel: str, blocks: int, inputs: Mapping[str, Tensor], field: str, like: Tensor
) -> Tensor:
    """Launches a kernel, and returns what it writes to `field`, shaped and typed as `like`.

    `kernel` is a C++ type, and `inputs` are its other arguments, by the names of their fields.
    """
    operands, lines, attributes = list(inputs.values()), [], []
    names, types = [f"%{i}" for i in range(len(operands))], list(map(_type, operands))
    if like.shape[0] is None:  # XLA fills in the size when it compiles the step.
        rank, shape = like.shape.rank, f"tensor<{like.shape.rank}xi32>"
        lines = [
            f"%n = stablehlo.get_dimension_size %{len(operands)}, dim = 0"
            f" : ({_type(like)}) -> tensor<i32>",
            "%first = stablehlo.reshape %n : (tensor<i32>) -> tensor<1xi32>",
            f"%rest = stablehlo.constant dense<{like.shape[1:].as_list() or ''}>"
            f" : tensor<{rank - 1}xi32>",
            "%shape = stablehlo.concatenate %first, %rest, dim = 0"
            f" : (tensor<1xi32>, tensor<{rank - 1}xi32>) -> {shape}",
        ]
        attributes = [f"indices_of_shape_operands = dense<{len(operands)}> : tensor<1xi64>"]
        operands, names, types = [*operands, like], [*names, "%shape"], [*types, shape]
    attributes += _attributes(kernel, blocks, [*inputs.items(), (field, like)], types, [like])
    return _call(operands, lines, names, types, attributes, [like])[0]


def update(
    kernel: str, blocks: int, inputs: Mapping[str, Tensor], changed: Mapping[str, Tensor]
) -> list[Tensor]:
    """Launches a kernel that changes the tensors in `changed`, and returns their new values.

    XLA reuses their memory, unless the old values are still needed.
    """
    results = list(changed.values())
    operands = [*results, *inputs.values()]
    names, types = [f"%{i}" for i in range(len(operands))], list(map(_type, operands))
    aliases = (
        f"#stablehlo.output_operand_alias<output_tuple_indices = {[i] * (len(results) > 1)}, "
        f"operand_index = {i}, operand_tuple_indices = []>"
        for i in range(len(results))
    )
    # XLA passes each changed buffer twice, as an operand and as a result. The kernel uses the
    # latter.
    arguments = [*((None, old) for old in results), *inputs.items(), *changed.items()]
    attributes = _attributes(kernel, blocks, arguments, types, results)
    attributes.append(f"output_operand_aliases = [{', '.join(aliases)}]")
    return _call(operands, [], names, types, attributes, results)


def _attributes(
    kernel: str,
    blocks: int,
    arguments: Sequence[tuple[str | None, Tensor]],
    operand_types: Sequence[str],
    results: Sequence[Tensor],
) -> list[str]:
    """Compiles the kernel, and returns the MLIR attributes of the custom call that launches it.

    `arguments` are the buffers in XLA's order, each with its field, or None if the kernel ignores
    it.
    """
    name, ptx = _compiled(kernel, [(field, tensor.dtype) for field, tensor in arguments])
    escaped = re.sub(r'["\\\n\t]', lambda match: f"\\{ord(match[0]):02X}", ptx)
    sizes = {"grid_x": blocks, "block_x": THREADS, "shared_mem_bytes": 0}
    sizes |= dict.fromkeys(("grid_y", "grid_z", "block_y", "block_z"), 1)
    config = ", ".join(f"{key} = {size} : i32" for key, size in sizes.items())
    return [
        "api_version = 4 : i32",
        f'backend_config = {{name = "{name}", kernel_type = "ptx", kernel_data = "{escaped}", '
        f"{config}}}",
        f"operand_layouts = [{', '.join(map(_row_major, operand_types))}]",
        f"result_layouts = [{', '.join(_row_major(_type(x)) for x in results)}]",
    ]


def _compiled(kernel: str, arguments: Sequence[tuple[str | None, tf.DType]]) -> tuple[str, str]:
    """Returns the name of the kernel's entry point, and its PTX."""
    digest = hashlib.sha256(repr((kernel, arguments)).encode()).hexdigest()[:8]
    name = f"tso_{kernel.partition('<')[0]}_{digest}"
    parameters = (f"{TYPES[t].cpp}* __restrict__ p{i}" for i, (_, t) in enumerate(arguments))
    assignments = (f"kernel.{field} = p{i};" for i, (field, _) in enumerate(arguments) if field)
    source = _SOURCE.format(
        threads=THREADS,
        name=name,
        parameters=", ".join(parameters),
        kernel=kernel,
        assignments=" ".join(assignments),
    )
    return name, nvrtc.compile_to_ptx(source)


def _call(
    inputs: Sequence[Tensor],
    lines: Sequence[str],
    operands: Sequence[str],
    operand_types: Sequence[str],
    attributes: Sequence[str],
    results: Sequence[Tensor],
) -> list[Tensor]:
    """Builds a StableHLO module around one custom call, and calls the module on `inputs`.

    Args:
        lines: MLIR statements that come before the custom call.
        operands: The MLIR names of the custom call's operands.
        results: Tensors that have the shapes and dtypes of the results.
    """
    parameters = ", ".join(f"%{i}: {_type(x)}" for i, x in enumerate(inputs))
    names = ", ".join(f"%result{i}" for i in range(len(results)))
    types, is_open = ", ".join(map(_type, results)), "?" in parameters
    module = f"""
      module attributes {{jax.uses_shape_polymorphism = {str(is_open).lower()}}} {{
        func.func public @main({parameters}) -> ({types}) {{
          {" ".join(lines)}
          {names} = stablehlo.custom_call @"{TARGET}"({", ".join(operands)})
            {{{", ".join(attributes)}}} : ({", ".join(operand_types)}) -> ({types})
          return {names} : {types}
        }}
      }}"""
    return xla_ops.call_stablehlo(module, inputs, results)


def _type(tensor: Tensor) -> str:
    """Returns the tensor's MLIR type, such as `tensor<?x32xf32>`."""
    sizes = "".join(f"{'?' if size is None else size}x" for size in tensor.shape)
    return f"tensor<{sizes}{TYPES[tensor.dtype].mlir}>"


def _row_major(tensor_type: str) -> str:
    """Returns the MLIR layout that makes a tensor of this MLIR type row-major."""
    rank = tensor_type.count("x")
    return f"dense<{list(reversed(range(rank))) or ''}> : tensor<{rank}xindex>"
