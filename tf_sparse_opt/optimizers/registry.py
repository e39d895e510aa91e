"""What a Keras 3 optimizer knows of its variables."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from tf_sparse_opt.core.parameter import Parameter, State
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.optimizers import converted_tables
from tf_sparse_opt.tables.debtor import Debtor


class Registry:
    """The optimizer's parameters, kept where Keras's attribute tracking does not wrap them."""

    def __init__(self, converted: converted_tables.ConvertedTables) -> None:
        self.converted = converted
        self.entries: dict[Hashable, tuple[Any, Parameter]] = {}
        #: With `idle_rows="defer"`, by each entry's place: one for each of its shards.
        self.debtors_of: dict[int, list[Debtor]] = {}
        #: By each entry's place and a name: a state variable, as Keras has it.
        self.state: dict[int, dict[str, tuple[State, Any]]] = {}
        #: Stands for the optimizer among those that are expected to defer.
        self.token = object()
        #: What each state variable is for, in the order of creation.
        self.roles: list[str] = []
        #: Whether `loss_scale_factor` was set to None from outside, as wrappers do.
        self.scaling_taken_over = False
        self.in_our_scaler = False

    @property
    def debtors(self) -> list[Debtor]:
        return [debtor for each in self.debtors_of.values() for debtor in each]

    def current(self) -> dict[Hashable, Parameter]:
        for variable, parameter in self.entries.values():
            if keras_private.tf_variable(variable) is not parameter.variable:
                raise ValueError(
                    f"Variable '{parameter.name}' was resized without this optimizer. Call "
                    "`tso.resize` again with the same size, and pass it as `optimizer`."
                )
        return {
            key: replace(
                parameter,
                constraint=variable.constraint,
                l2=self.converted.l2(parameter.index, variable),
            )
            for key, (variable, parameter) in self.entries.items()
        }
