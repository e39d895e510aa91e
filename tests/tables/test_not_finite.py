"""The pass that takes the checksums finds exactly the variables that are not finite."""

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness
from support.increments import ROWS, WIDTH, deferring
from tf_sparse_opt.keras3.private import tf_variable
from tf_sparse_opt.storage import rows
from tf_sparse_opt.tables.changes import Changes

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
FLOATS = ["float16", "bfloat16", "float32", "float64"]
#: TensorFlow cannot gather rows of 8-bit floats, so only small variables have them.
SIZES = [(dtype, size) for dtype in FLOATS for size in (3, ROWS)]
SIZES += [("float8_e5m2", 3), ("float8_e4m3fn", 3)]


@pytest.fixture(autouse=True)
def several_parts(monkeypatch):
    monkeypatch.setattr(rows, "CHUNK_ELEMENTS", ROWS)


def places(changes, variables):
    return [list(map(id, variables)).index(id(variable)) for variable in changes.not_finite()]


def step(optimizer, table, ids, size=1.0):
    values = tf.cast(tf.fill([len(ids), WIDTH], size), table.dtype)
    optimizer.apply([tf.IndexedSlices(values, tf.constant(ids, tf.int64), table.shape)], [table])


def deferred(optimizer, dtype="float32"):
    """A table with a pending step, and the variables of that table and its slots."""
    layer = tso.layers.Embedding(ROWS, WIDTH, dtype=dtype)
    layer.build()
    step(optimizer, layer.weights[0], [1, 2])
    slots = [v for v in optimizer.variables if tuple(v.shape) == (ROWS, WIDTH)]
    return layer, [tf_variable(v) for v in (layer.weights[0], *slots)]


def read_as_not_finite(variables):
    arrays = (harness.as_array(variable).astype("f8") for variable in variables)
    return [place for place, array in enumerate(arrays) if not np.isfinite(array).all()]


@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype, size", SIZES)
def test_one_bad_value_is_found_and_the_largest_finite_ones_are_not(dtype, bad, size):
    dtype = tf.as_dtype(dtype).as_numpy_dtype
    good = np.full((size, WIDTH), tf.as_dtype(dtype).max, dtype)
    good[-1] = -good[0]
    spoiled = good.copy()
    spoiled[-2, 1] = bad
    variables = [tf.Variable(good), tf.Variable(spoiled), tf.Variable(np.full(good.shape, -1))]
    changes = Changes(variables)
    assert places(changes, variables) == [1]
    for first, second, expected in [
        (good, spoiled, [1]),
        (spoiled, spoiled, [0, 1]),
        (spoiled, good, [0]),
        (good, good, []),
    ]:
        variables[0].assign(first), variables[1].assign(second), changes.find()
        assert places(changes, variables) == expected


def test_a_repair_must_be_whole_and_loses_no_change():
    changes = Changes([table := tf.Variable(tf.zeros([ROWS, WIDTH]))])
    for row, value, expected in [
        (5, 1.0, []),
        (7, np.nan, [0]),
        (8, np.inf, [0]),
        (7, 2.0, [0]),
        (900, 3.0, [0]),
        (8, 4.0, []),
    ]:
        table.scatter_nd_update([[row, 0]], [value])
        (change,) = changes.find()
        assert places(changes, [table]) == expected
    assert change.ids.tolist() == [5, 7, 8, 900]


@pytest.mark.parametrize("rate", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize(
    "make", [deferring, lambda: tso.SGD(0.1, weight_decay=0.1, idle_rows="defer")]
)
def test_pending_steps_count_as_applied(make, rate):
    layer, variables = deferred(optimizer := make())
    changes, good = Changes(variables), list(map(harness.as_array, variables))
    assert places(changes, variables) == []
    optimizer.learning_rate = rate
    for _ in range(2):  # These steps write no row.
        step(optimizer, layer.weights[0], [])
    changes.find()
    found = places(changes, variables), places(Changes(variables), variables)
    assert found == (read_as_not_finite(variables),) * 2 and 0 in found[0]
    for variable, value in zip(variables, good, strict=True):
        variable.assign(value + 1)
    assert all(change.ids is None for change in changes.find())
    assert places(changes, variables) == []


def test_momentum_that_will_overflow_a_weight_is_found():
    optimizer = tso.SGD(1.0, momentum=0.9, idle_rows="defer")
    layer, variables = deferred(optimizer, "float16")
    step(optimizer, layer.weights[0], [700], 3e4)
    changes = Changes(variables)
    assert places(changes, variables) == []
    for _ in range(3):
        step(optimizer, layer.weights[0], [1])
    changes.find()
    assert places(changes, variables) == read_as_not_finite(variables) == [0]


def test_bad_rows_are_still_known_after_a_flush():
    layer, variables = deferred(optimizer := deferring())
    changes = Changes(variables)
    step(optimizer, layer.weights[0], [700], np.nan)
    step(optimizer, layer.weights[0], [1])
    optimizer.flush()
    changes.find()
    assert places(changes, variables) == [0, 1, 2]


def test_every_shard_is_looked_at(mirrored):
    with mirrored.scope():
        layer = tso.layers.Embedding(ROWS, WIDTH, placement="sharded")
        layer.build()
    changes = Changes(variables := [tf_variable(layer.weights[0])])
    for row in (10, 11):
        for value, expected in ((np.nan, [0]), (0.0, [])):
            layer.assign_rows([row], np.full((1, WIDTH), value)), changes.find()
            assert places(changes, variables) == expected
