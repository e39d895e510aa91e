"""The tasks of a cluster that do not train. TensorFlow takes an evaluator for a second chief."""

from __future__ import annotations

from typing import Any

from tf_sparse_opt.keras3 import private as keras_private

#: The jobs whose tasks are no workers of a mirrored strategy.
WATCHING = ("evaluator", "ps")


def only_watches(resolver: Any) -> bool:
    """Whether a cluster resolver, if there is one, says that this task is of such a job."""
    return resolver is not None and resolver.task_type in WATCHING


def require_trainer(model: Any, action: str) -> None:
    """Raises if the strategy of the model, or of one of its variables, is that of such a task."""
    for owner in (model, *map(keras_private.tf_variable, model.variables)):
        resolver: Any = getattr(
            getattr(owner, "distribute_strategy", None), "cluster_resolver", None
        )
        if only_watches(resolver):
            raise RuntimeError(
                f"This is the cluster's '{resolver.task_type}' task, which must not {action} the "
                "model as a second chief. It may restore the workers' saves with a "
                "`CheckpointManager`, evaluate and predict. Branch on "
                "`strategy.cluster_resolver.task_type`, or make the model without the strategy."
            )
