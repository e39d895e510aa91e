"""What a Keras 3 optimizer knows of its variables."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from tf_sparse_opt.keras3.variables import constraint_of, projection_of
from tf_sparse_opt.optimizers import converted_tables
from tf_sparse_opt.optimizers.variable_state import VariableState
from tf_sparse_opt.storage.parameter import Parameter


class Registry:
    """The optimizer's state, kept where Keras's attribute tracking does not wrap it."""

    def __init__(self, converted: converted_tables.ConvertedTables, rate: float | None) -> None:
        self.converted = converted
        #: The learning rate that the optimizer was created with, if that is a number.
        self.first_rate = rate
        #: Whether it was made from a config, whose rate training may have changed.
        self.is_from_config = False
        #: By the key of each variable.
        self.states: dict[Hashable, VariableState] = {}
        #: What each state variable is for, in the order of creation.
        self.roles: list[str] = []
        #: For each of those, the position of the variable that it belongs to.
        self.owners: list[int] = []
        #: Whether `loss_scale_factor` was set to None from outside, as wrappers do.
        self.scaling_taken_over = False
        self.in_our_scaler = False

    def current(self) -> dict[Hashable, Parameter]:
        """The parameters, with the constraint that their variables have now."""
        return {
            key: replace(
                state.parameter,
                constraint=constraint_of(state.variable),
                projection=projection_of(state.variable),
            )
            for key, state in self.states.items()
        }
