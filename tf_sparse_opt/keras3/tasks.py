"""The tasks of a cluster that must not train or save.

TensorFlow treats an evaluator as a second chief, which would write over the real one's files.
"""

from __future__ import annotations

from typing import Any

import keras

from tf_sparse_opt.keras3 import private as keras_private

#: The jobs whose tasks are no workers of a mirrored strategy.
WATCHING = ("evaluator", "ps")


def only_watches(resolver: Any) -> bool:
    """Whether a cluster resolver says that this task's job is in `WATCHING`. False for None."""
    return resolver is not None and resolver.task_type in WATCHING


def require_trainer(model: keras.Model, action: str) -> None:
    """Raises if the strategy of the model, or of one of its variables, says that this task watches.

    `action` is the verb for the message, such as "save". It is what the task must not do to the
    model.
    """
    for holder in (model, *map(keras_private.tf_variable, model.variables)):
        strategy = getattr(holder, "distribute_strategy", None)
        resolver: Any = getattr(strategy, "cluster_resolver", None)
        if only_watches(resolver):
            raise RuntimeError(
                f"This is the cluster's '{resolver.task_type}' task, which must not {action} the "
                "model as a second chief. It may restore the workers' saves with a "
                "`CheckpointManager`, evaluate and predict. Branch on "
                "`strategy.cluster_resolver.task_type`, or make the model without the strategy."
            )
