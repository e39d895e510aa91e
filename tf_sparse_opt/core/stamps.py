"""Which history is a row's own. The twin of `Stamps` in kernels/cpu/backlog.h.

A table with pending steps keeps many histories (see rules/idle.py), and a row's stamp is the place
of one. Steps are counted from the last flush, in epochs.

- The first history began at that flush, and is never reused.
- A ring has one for each recent step. A row that a step moves gets that step's.
- Another ring has one for the start of each epoch, and turns far more slowly.

Each epoch's sweep moves the rows that are due to the history of that epoch. A row at rest then
stays there, unwritten, until a batch touches it or the slow ring comes round.
"""

from __future__ import annotations

import tensorflow as tf

from tf_sparse_opt.core.types import Tensor

#: The steps in an epoch, and the histories in the ring of epochs.
EPOCH, EPOCHS = 512, 1021
#: What a stamp has beyond its place if the row is at rest: its `m` is zero, or there is no `m`.
AT_REST = 0.5


def recent() -> int:
    """The histories in the ring of steps: two epochs, the step to come and the one after it."""
    return 2 * EPOCH + 2


def histories() -> int:
    return 1 + recent() + EPOCHS


def of_step(steps: Tensor) -> Tensor:
    """The history that begins after so many steps."""
    return 1 + steps % recent()


def of_now(steps: Tensor) -> Tensor:
    """A history of no steps. Before any step it is the first, which may then be the only one."""
    return of_step(steps) * tf.minimum(steps, 1)


def of_epoch(epoch: Tensor) -> Tensor:
    return 1 + recent() + epoch % EPOCHS
