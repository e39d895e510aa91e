"""The stamps of a backlog, which say which idle history belongs to each row.

A table with pending steps keeps a fixed number of idle histories (see rules/idle.py). Each sums up
the idle steps since some moment, and a row's stamp is the index of the one that the row has yet to
get. Steps are counted from the last flush. The histories lie in this order:

- The first began at that flush, and is never reused.
- A ring has one for each recent step. A touched row gets the one that begins after its step.
- A second ring has one for the start of each sweep epoch, and so turns far more slowly.

The sweep catches up the rows that are due to the start of the current sweep epoch, and gives them
that history. A row at rest then stays unwritten, until a batch touches it or its place in the
second ring is about to be reused.

`Stamps` in kernels/cpu/backlog.h must agree with this module.
"""

from __future__ import annotations

import tensorflow as tf

from tf_sparse_opt.core.types import Tensor

#: The number of steps in a sweep epoch, and the number of histories in the ring of sweep epochs.
EPOCH, EPOCHS = 512, 1021
#: Added to the stamp of a row that is at rest: its `m` slot is zero, or the rule has no `m`.
AT_REST = 0.5


def recent() -> int:
    """Returns the size of the ring of steps: two sweep epochs, the next step and the one after."""
    return 2 * EPOCH + 2


def histories() -> int:
    """Returns the number of idle histories in a backlog."""
    return 1 + recent() + EPOCHS


def of_step(steps: Tensor) -> Tensor:
    """Returns the index of the history that begins after `steps` steps since the last flush."""
    return 1 + steps % recent()


def of_now(steps: Tensor) -> Tensor:
    """Returns the index of a history that is still empty after `steps` steps.

    Before any step that is the first history, since a blank backlog may have no other.
    """
    return of_step(steps) * tf.minimum(steps, 1)


def of_epoch(epoch: Tensor) -> Tensor:
    """Returns the index of the history that begins with the sweep epoch of this number."""
    return 1 + recent() + epoch % EPOCHS
