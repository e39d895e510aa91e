"""A table on the host keeps its memory. An assignment would move it to pinned memory."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness, placed
from support.harness import assert_close, assert_identical
from support.options import OPTIONS
from tf_sparse_opt.tf_compat import tf_private

SHAPE = placed.ROWS, placed.WIDTH
OPTIMIZERS = {
    "skip": lambda: tso.Adam(0.1),
    "defer": lambda: tso.Adam(0.1, idle_rows="defer"),
    "ema": lambda: tso.Adam(0.1, **OPTIONS["ema"]),
    "update": lambda: tso.Adam(0.1, idle_rows="update", fused=False),
}


@contextlib.contextmanager
def assignments():
    """Collects the ops that give a variable of the table's shape new memory."""
    found, sharing = [], set()

    def watch(kind, inputs):
        if kind == "DisableCopyOnRead":  # Its next assignment takes the value's own memory.
            sharing.add(id(inputs[0]))
        elif kind.startswith("Assign") and inputs[1].shape.is_compatible_with(SHAPE):
            found.extend([kind] * (id(inputs[0]) not in sharing))
            sharing.discard(id(inputs[0]))

    with tf_private.watching_ops(watch):
        yield found


def rewrite(model, folder):
    table = model.layers[0].weights[0]
    model.set_weights([2 * w for w in model.get_weights()])
    table.value.assign_add(np.ones(SHAPE))
    tf.function(lambda value: table.value.assign_sub(value)).get_concrete_function(
        tf.TensorSpec(None, table.dtype)
    )(tf.fill(SHAPE, tf.constant(0.5, table.dtype)))
    model.save_weights(folder / "m.weights.h5")
    placed.steps(model, 1).load_weights(folder / "m.weights.h5")
    checkpoint = tf.train.Checkpoint(model=model)
    path = checkpoint.write(str(folder / "checkpoint"))
    placed.steps(model, 2)
    checkpoint.read(path).assert_consumed()
    return placed.train(model, 3)


@pytest.mark.parametrize(
    "optimizer, dtype", [*((name, "float32") for name in OPTIMIZERS), ("skip", "bfloat16")]
)
def test_no_write_of_all_of_it_gives_it_new_memory(tmp_path, optimizer, dtype):
    moved, models = {}, []
    for placement in ("replicated", "host"):
        model = placed.steps(placed.model_on(1, placement, OPTIMIZERS[optimizer], dtype=dtype))
        with assignments() as moved[placement]:
            models.append(rewrite(model, tmp_path))
    assert moved["replicated"] and not moved["host"]
    assert_close(*([harness.as_array(w) for w in model.weights] for model in models))
    assert_close(*(placed.state(model.optimizer) for model in models))


@pytest.mark.parametrize("shape", [(), (placed.ROWS - 1, placed.WIDTH), (placed.ROWS, 1)], ids=str)
def test_a_value_of_another_shape_is_refused(shape):
    table = placed.steps(placed.model_on(1, "host", tso.SGD)).layers[0].weights[0].value
    before = table.numpy()
    traced = tf.function(table.assign, [tf.TensorSpec(None)])
    for assign in (table.assign, traced):
        with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="hape"):
            assign(tf.zeros(shape))
    assert_identical([table.numpy()], [before])
