"""What the C++ ops are told about their variables. See kernels/tf/variables.h and pending.h."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tf_sparse_opt import kernels
from tf_sparse_opt.backends.pending import Pending
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.storage.parameter import Parameter


def of_one(parameter: Parameter) -> dict[str, Any]:
    """Returns the attributes that describe the variable of an op that serves only one."""
    return {
        "variable_name": parameter.name,
        "variable_shape": parameter.shape,
        "threads": kernels.threads(),
    }


def of_many(parameters: Sequence[Parameter]) -> dict[str, Any]:
    """Returns the attributes that describe the variables of an op that serves many."""
    shapes = [parameter.shape for parameter in parameters]
    return {
        "names": [parameter.name for parameter in parameters],
        "ranks": list(map(len, shapes)),
        "sizes": [size for shape in shapes for size in shape],
        "threads": kernels.threads(),
    }


def table_handles(table: Parameter, pending: Pending | None, roles: Sequence[str]) -> list[Tensor]:
    """Returns the resource handles that an op needs to read or catch up a table's rows.

    With `pending`, the backlog's header, stamps and factors come first, and then its slots in
    `roles`. The table's own handle comes last.
    """
    if pending is None:
        return [table.variable.handle]
    slots = (pending.slots[role] for role in roles)
    variables = pending.header, pending.stamps, pending.factors, *slots, table.variable
    return [variable.handle for variable in variables]
