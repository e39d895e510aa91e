"""`get_slot`, `reset_rows` and `assign_rows`."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tf_sparse_opt as tso
from support import harness
from support.harness import assert_close, assert_identical
from support.options import OPTIONS
from support.placed import ROWS, WIDTH, Loop, model_on, train
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.storage.regions import Region
from tf_sparse_opt.tables.row_set import RowSet
from tf_sparse_opt.tf_compat import tf_private

PLACES = [(1, "replicated"), (2, "replicated"), (3, "sharded")]
each_place = pytest.mark.parametrize("count, placement", PLACES)


@each_place
@pytest.mark.parametrize("idle_rows", ["skip", "defer"])
def test_get_slot(count, placement, idle_rows):
    loop = Loop(count, placement, "RowwiseAdam", {"idle_rows": idle_rows})
    for ids in ([1, 2, 1], [2, 5], [7]):
        loop.step(ids)
    m, v = (loop.optimizer.get_slot(loop.variables[0], name) for name in ("m", "v"))
    expected = loop.reference.state[0]
    assert_close([m.numpy(), v.numpy()], [expected["m"], expected["row_v"][:, 0]])
    assert_close([tso.gather(m, [5, 1]).numpy()], [expected["m"][[5, 1]]])
    loop.step([1, 3])


def test_the_average_is_up_to_date():
    loop = Loop(2, "sharded", "SGD", OPTIONS["ema"])
    for ids in ([1], [1, 2], [3], [3]):
        loop.step(ids)
    average = loop.optimizer.get_slot(loop.variables[0], "average")
    assert_close([average.numpy()], loop.reference.averages[:1])


@pytest.mark.parametrize(
    "name, arguments",
    [
        ("Adagrad", {}),
        ("RowwiseAdam", {"idle_rows": "defer", "weight_decay": 0.25}),
        ("Adam", {**OPTIONS["ema"], **OPTIONS["accumulation"], "weight_decay": 0.25}),
    ],
    ids=["skip", "defer", "options"],
)
@pytest.mark.parametrize(
    "count, placement, how",  # XLA reaches one device.
    [*((*place, how) for place in PLACES for how in ("eager", "traced")), (*PLACES[0], "xla")],
)
def test_an_id_is_given_to_a_new_item(count, placement, name, arguments, how):
    def call(function, *values):
        run = function if how == "eager" else tf.function(function, jit_compile=how == "xla")
        run(*map(tf.constant, values))

    loop, ids = Loop(count, placement, name, arguments), [1, 6]
    for batch in ([1, 2, 1], [6, 5], [7], [1, 2]):
        loop.step(batch)
    call(lambda ids: loop.optimizer.reset_rows(loop.variables[0], ids), [[1, 6], [6, 6]])
    loop.check()
    call(loop.layer.assign_rows, ids, [[1.0, 2, 3], [4, 5, 6]])

    expected = loop.reference
    expected.weights[0][ids] = expected.averages[0][ids] = [[1, 2, 3], [4, 5, 6]]
    for slot in expected.state[0].values():
        slot[ids] = 0.1 if name == "Adagrad" else 0
    for waiting in expected.waiting.get(0, ()):
        waiting[ids] = 0
    loop.step([2, 6])
    loop.run()


@each_place
@pytest.mark.parametrize("option", ["ema", "ema_overwrite"])
def test_assigned_rows_are_not_averaged_with_the_old_ones(count, placement, option):
    model = train(model_on(count, placement, lambda: tso.SGD(0.1, **OPTIONS[option])))
    tso.resize(model, {model.layers[0]: ROWS + 1})
    ids, values = [ROWS - 3, ROWS], np.arange(2.0 * WIDTH).reshape(2, WIDTH)
    model.layers[0].assign_rows(ids, values)
    assert_close([train(model, seed=1, among=5).get_weights()[0][ids]], [values])


@given(st.lists(st.tuples(st.booleans(), st.lists(st.integers(0, 8), max_size=5)), max_size=6))
def test_rows_leave_a_set_and_join_it_again(plan):
    table = Parameter("w", tf.Variable(tf.zeros([9, 1])))
    state = {s.name: tf.Variable(tf.zeros(s.shape, s.dtype)) for s in RowSet.state(table, "x")}
    rows, expected = RowSet(dataclasses.replace(table, state=state), "x"), set()
    for joins, ids in plan:
        distinct = tf.constant(list(dict.fromkeys(ids)), tf.int64)
        rows.add(Region(0, distinct), None) if joins else rows.remove_rows(distinct)
        expected = expected | set(ids) if joins else expected - set(ids)
        assert sorted(rows.visitor(0, None, None)(lambda r: r.ids.numpy())) == sorted(expected)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_rows_are_replaced_within_a_deferring_step(jit_compile, recwarn):
    def run(mode):
        model = model_on(1, "replicated", lambda: tso.AdamW(0.1, 0.5, idle_rows=mode), rows=5001)

        @tf.function(jit_compile=jit_compile)
        def step(data, fresh):
            model.layers[0].assign_rows(fresh, tf.ones(WIDTH))
            model.optimizer.reset_rows(model.weights[0], fresh)
            model.train_step(data)

        model.optimizer.build(model.trainable_variables)
        for seed in range(4):
            step(tuple(map(tf.constant, harness.table_data(4, 6, seed))), tf.constant([seed, 2, 2]))
        return model

    model, start = run("defer"), model_on(1, "replicated", rows=5001).get_weights()[0]
    assert_close(model.get_weights(), run("update").get_weights())
    assert_identical([harness.stored(model.weights[0])[50:]], [start[50:]])
    assert not [w for w in recwarn if "defer" in str(w.message)]


def test_bad_ids_in_a_function_change_nothing():
    layer = model_on(1, "replicated").layers[0]
    before = layer.get_weights()
    for ids, message in (([1, ROWS], "out of range"), ([2, 2], "several rows")):
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            tf.function(layer.assign_rows)(tf.constant(ids), tf.ones([2, WIDTH]))
    tf.function(layer.assign_rows, jit_compile=True)(tf.constant([-1, ROWS]), tf.ones([2, WIDTH]))
    assert_identical(layer.get_weights(), before)


def test_both_cost_only_their_rows():
    model = model_on(1, "replicated", lambda: tso.Adam(idle_rows="defer"), rows=50_001)
    model.train_on_batch(*harness.table_data())
    model.train_on_batch(*harness.table_data(seed=1))
    table, sizes = model.layers[0].embeddings, [0]
    stored = harness.stored(table)

    def note(kind, inputs):
        sizes.extend(x.shape.num_elements() for x in inputs if isinstance(x, tf.Tensor))

    with tf_private.watching_ops(note):
        model.layers[0].assign_rows([3])
        model.optimizer.reset_rows(table, [4])
    assert 0 < max(sizes) < 50_001
    assert_identical([harness.stored(table)[5:]], [stored[5:]])


@pytest.mark.parametrize("name", ["uniform", "glorot_normal", "he_uniform"])
def test_fresh_rows_are_like_the_others_and_differ_each_time(name):
    keras.utils.set_random_seed(0)
    layer = tso.layers.Embedding(5000, 64, name)
    layer.build()
    tables = [layer.get_weights()[0]]
    for _ in range(2):
        layer.assign_rows(np.arange(50))
        tables.append(layer.get_weights()[0])
        assert (tables[-1][:50] != tables[-2][:50]).mean() > 0.99
        assert tables[-1][:50].std() == pytest.approx(tables[0].std(), rel=0.05)
        assert_identical([tables[-1][50:]], [tables[0][50:]])


@pytest.mark.parametrize("mode", ["fan_in", "fan_out", "fan_avg"])
@pytest.mark.parametrize("axes", [([1], [0]), ([0, 1], []), ([-1], None)], ids=str)
def test_fresh_rows_follow_the_axes_of_the_fans(mode, axes):
    initializer = keras.initializers.VarianceScaling(2.0, mode, "uniform", 0, *axes)
    layer = tso.layers.Embedding(5000, 64, initializer)
    layer.build()
    layer.assign_rows(np.arange(50))
    (table,) = layer.get_weights()
    assert table[:50].std() == pytest.approx(table[50:].std(), rel=0.05)


def test_fresh_rows_of_a_subclassed_initializer_repeat_no_other_row():
    class Small(keras.initializers.RandomNormal):
        def __init__(self):
            super().__init__(stddev=0.01)

    layer = tso.layers.Embedding(8, 4, Small())
    layer.build()
    layer.assign_rows([5])
    layer.assign_rows([6])
    assert len(np.unique(layer.get_weights()[0], axis=0)) == 8


def test_rows_from_a_constant_and_one_row_for_all():
    start = np.arange(8.0).reshape(4, 2)
    head = tso.layers.PartialFC(4, centers_initializer=keras.initializers.Constant(start))
    head.build((None, 2))
    head.assign_rows([0, 2, 3, 2], [9, 9])
    head.assign_rows(2)
    head.assign_rows([])
    assert head.centers.numpy().tolist() == [[9, 9], [2, 3], [4, 5], [9, 9]]


def test_wrappers_pass_the_calls_on():
    split = tso.SplitOptimizer(tso.Adagrad(), keras.optimizers.SGD())
    model = train(model_on(1, "replicated", lambda: tso.LossScaleOptimizer(split)))
    table, kernel, _ = model.trainable_variables
    (name,) = (slot.name for slot in split.tables._make_rule().slots)
    assert (model.optimizer.get_slot(table, name).numpy() > 0.1).any()
    model.optimizer.reset_rows(table, range(ROWS))
    assert_close([split.get_slot(table, name).numpy()], [np.full((ROWS, WIDTH), 0.1)])
    with pytest.raises(ValueError, match="trained by a stock SGD"):
        split.get_slot(kernel, name)


def test_bad_input_changes_nothing():
    model = model_on(1, "replicated", tso.Adam)
    layer, optimizer = model.layers[0], model.optimizer
    whole = tso.layers.Embedding(2, 2, "orthogonal")
    whole.build()
    with pytest.raises(ValueError, match="Take a step first"):
        optimizer.get_slot(layer.embeddings, "m")
    before = train(model).get_weights() + list(map(harness.as_array, optimizer.variables))
    for error, message, call in [
        (ValueError, r"slots \['m', 'v'\]", lambda: optimizer.get_slot(layer.embeddings, "x")),
        (ValueError, "Index 13 is out", lambda: optimizer.reset_rows(layer.embeddings, [1, 13])),
        (TypeError, "not a layer", lambda: optimizer.reset_rows(layer, [1])),
        (ValueError, "Index -1 is out", lambda: layer.assign_rows([1, -1])),
        (TypeError, "must be integers", lambda: layer.assign_rows(np.array([1.5]))),
        (TypeError, "must be integers", lambda: layer.assign_rows(np.arange(ROWS) > 9)),
        (TypeError, "must be integers", lambda: optimizer.reset_rows(layer.embeddings, [True])),
        (ValueError, "only whole tables", lambda: whole.assign_rows([0])),
        (
            ValueError,
            r"shape \[2, 3\] or \[3\]",
            lambda: layer.assign_rows([1, 2], np.ones((3, 2))),
        ),
        (ValueError, "Id 1 has several", lambda: layer.assign_rows([1, 1], np.ones((2, 3)))),
        (RuntimeError, "needs `values`", tf.function(lambda: layer.assign_rows([1]))),
        (ValueError, "not built", lambda: tso.layers.Embedding(2, 2).assign_rows([0])),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert_identical(model.get_weights() + list(map(harness.as_array, optimizer.variables)), before)
