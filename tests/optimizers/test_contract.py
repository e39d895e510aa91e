"""What every optimizer promises, on every path and in both front ends."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tf_sparse_opt as tso
from support import harness
from support.harness import Run, check_against_reference, each_case, each_optimizer, random_sparse


def test_both_front_ends_have_every_optimizer():
    assert len(harness.OPTIMIZERS) >= 9
    assert set(harness.OPTIMIZERS) == set(tso.legacy.__all__) - {"LossScaleOptimizer", "layers"}


def test_the_optimizers_are_also_where_keras_has_them():
    wrappers = {"LossScaleOptimizer", "SplitOptimizer"}
    assert set(tso.optimizers.__all__) == {*harness.OPTIMIZERS, *wrappers}
    for name in tso.optimizers.__all__:
        assert getattr(tso.optimizers, name) is getattr(tso, name)


@each_case
def test_equals_the_reference_and_leaves_idle_rows_alone(front, path, name, arguments):
    rng = np.random.default_rng(0)
    weights = [rng.normal(size=(9, 19)), rng.normal(size=(3, 2))]
    steps = [[random_sparse(rng, (9, 19)), rng.normal(size=(3, 2))] for _ in range(6)]
    run = check_against_reference(front, path, name, weights, steps, **arguments)

    for rows in (range(6), range(3, 9)):  # Every row, in the shape that is traced already.
        run.step(harness.sparse(rng.normal(size=(6, 19)), rows), steps[0][1])
    before = run.everything()
    (values, ids, _), dense = steps[0]
    after = run.step((100 * values, ids, 0), dense).everything()  # A new peak for AMSGrad.
    idle = np.setdiff1d(range(9), ids)
    for old, new in zip(before, after, strict=True):
        if old.shape[:1] == (9,):
            np.testing.assert_array_equal(new[idle], old[idle])
            assert not np.array_equal(new, old)


@each_case
@pytest.mark.parametrize("path", harness.EAGER_PATHS, ids=str)
def test_eager_float64_of_any_rank_with_dense_and_sparse_steps_mixed(front, path, name, arguments):
    rng = np.random.default_rng(1)
    shapes = [(), (7,), (6, 2, 3), (4, 600)]
    weights = [rng.normal(size=shape) for shape in shapes]
    steps = [
        [random_sparse(rng, s) if s and step != 1 else rng.normal(size=s) for s in shapes]
        for step in range(3)
    ]
    check_against_reference(
        front, path, name, weights, steps, "float64", index_dtype="int32", **arguments
    )


@given(
    case=st.sampled_from(harness.CASES),
    shape=st.lists(st.integers(1, 9), min_size=1, max_size=3).map(tuple),
    counts=st.lists(st.integers(0, 20), min_size=1, max_size=4),
    dtype=st.sampled_from(["float32", "float64"]),
    index_dtype=st.sampled_from(["int32", "int64"]),
    seed=st.integers(0, 2**16),
)
@pytest.mark.parametrize("path", harness.EAGER_PATHS, ids=str)
def test_drawn_shapes_and_indices(front, path, case, shape, counts, dtype, index_dtype, seed):
    rng = np.random.default_rng(seed)
    steps = [[random_sparse(rng, shape, count, among=shape[0])] for count in counts]
    weights = [rng.normal(size=shape)]
    check_against_reference(
        front, path, case[0], weights, steps, dtype, index_dtype=index_dtype, **case[1]
    )


@each_optimizer
def test_an_empty_gradient_changes_nothing_but_counts(front, path, name, arguments):
    run = Run(front, path, name, [np.ones((3, 2))], build_in_trace=True, **arguments)
    before = run.step(harness.sparse(np.ones((1, 2)), [1])).everything()
    after = run.step(harness.sparse(np.ones((0, 2)), [])).everything()
    assert int(run.optimizer.iterations.numpy()) == 2
    # The step count comes right after the weights.
    harness.assert_identical(after[:1] + after[2:], before[:1] + before[2:])


@each_optimizer
@pytest.mark.parametrize("fused", [None, False])
def test_the_traced_train_step_is_flat_and_takes_the_chosen_path(front, name, arguments, fused):
    with tf.device("CPU"):
        model = harness.table_model(front, rows=7001)
        model.compile(getattr(front.ours, name)(fused=fused, idle_rows="skip", **arguments), "mse")
        graph = harness.train_step_graph(model, build_in_trace=fused is None)
    assert harness.table_sized(graph, 7001) == []
    applied = [op for op in harness.all_operations(graph) if op.type == "TsoApply"]
    assert len(applied) == (2 if fused is None else 0)  # The table; the dense variables.


def test_the_flatness_check_sees_a_stock_embedding():
    model = harness.table_model(harness.KERAS_3, 7001, layer=harness.keras.layers.Embedding)
    model.compile(tso.SGD(), "mse")
    assert harness.table_sized(harness.train_step_graph(model), 7001)


@each_case
def test_the_config_holds_every_argument(front, name, arguments):
    arguments = {"l2": 0.25, "idle_rows": "update", "master_weights": True, **arguments}
    arguments |= {"clipnorm": 2.0, "use_ema": True, "gradient_accumulation_steps": 3}
    optimizer = getattr(front.ours, name)(0.5, fused=False, **arguments)
    saving = front.keras.optimizers
    copy = saving.deserialize(saving.serialize(optimizer))
    assert type(copy) is type(optimizer)
    assert copy.get_config() == optimizer.get_config()
    assert {key: copy.get_config()[key] for key in arguments} == arguments
    assert copy.fused is None


def test_a_schedule(front, path):
    schedule = front.keras.optimizers.schedules.ExponentialDecay(0.25, 1, 0.5)
    run = Run(front, path, "NovoGrad", [np.ones((4, 2))], schedule)
    expected = harness.reference.Reference("NovoGrad", [np.ones((4, 2))], lambda t: 0.25 * 0.5**t)
    for seed in range(3):
        gradient = random_sparse(np.random.default_rng(seed), (4, 2))
        expected.step([gradient])
        harness.assert_close(run.step(gradient).weights, expected.weights)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_fit_learns(front, device, jit_compile):
    with harness.fitting_on(device):
        model = harness.table_model(front)
        model.compile(front.ours.NovoGrad(0.05), "mse", jit_compile=jit_compile)
        before = model.get_weights()[0]
        losses = model.fit(*harness.table_data(), batch_size=24, epochs=15, verbose=0).history
    assert losses["loss"][-1] < 0.5 * losses["loss"][0]
    np.testing.assert_array_equal(model.get_weights()[0][40:], before[40:])


def test_legacy_updates_go_through_resource_apply_sparse():
    seen = []

    class Watched(tso.legacy.NovoGrad):
        def _resource_apply_sparse(self, grad, var, indices, apply_state=None):
            seen.append(indices.numpy().tolist())
            super()._resource_apply_sparse(grad, var, indices, apply_state)

    w = tf.Variable([1.0, 1.0])
    Watched(0.1).apply_gradients([(tf.IndexedSlices(tf.ones(2), tf.constant([0, 0])), w)])
    assert seen == [[0, 0]]
    tso.legacy.NovoGrad(0.1)._resource_apply_sparse(tf.ones(2), w, tf.constant([1, 1]))
    np.testing.assert_allclose(w.numpy(), [0.9, 0.9], rtol=1e-6)
