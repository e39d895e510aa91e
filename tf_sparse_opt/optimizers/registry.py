"""`Registry`: what a Keras 3 optimizer records about its variables and its wrappers."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from tf_sparse_opt.keras3.variables import constraint_of, projection_of
from tf_sparse_opt.optimizers.converted_tables import ConvertedTables
from tf_sparse_opt.optimizers.variable_state import VariableState
from tf_sparse_opt.storage.parameter import Parameter


class Registry:
    """An optimizer's bookkeeping, in an object so that Keras does not track or save it."""

    def __init__(self, converted: ConvertedTables, rate: float | None) -> None:
        self.converted = converted
        #: The learning rate that the optimizer was created with, if that is a number.
        self.first_rate = rate
        #: Whether the optimizer came from a config. `first_rate` is then a rate that training may
        #: have changed, and not the one that the program chose.
        self.is_from_config = False
        #: The state for each variable, by Keras's key for it, in the order given to `build`.
        self.states: dict[Hashable, VariableState] = {}
        #: The role of each state variable, such as "m", in the order of creation.
        self.roles: list[str] = []
        #: For each of `roles`, the position of the variable that it belongs to.
        self.owners: list[int] = []
        #: Whether `loss_scale_factor` was set to None from outside, as Keras's wrappers do.
        self.scaling_taken_over = False
        #: Whether this package's loss scaler calls the optimizer through a `MultiOptimizer`.
        self.in_our_scaler = False

    def parameters(self) -> dict[Hashable, Parameter]:
        """Returns each variable's parameter by key, with the constraint that it has now."""
        return {
            key: replace(
                state.parameter,
                constraint=constraint_of(state.variable),
                projection=projection_of(state.variable),
            )
            for key, state in self.states.items()
        }
