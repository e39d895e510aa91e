"""The C++ ops: the same bits on any machine, and no trust in their inputs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tf_sparse_opt as tso
from support import harness
from support.harness import FUSED_EAGER, KERAS_3, Run, check_against_reference, sparse
from support.kernel_ops import described, group
from support.large_steps import large_steps
from support.processes import python
from tf_sparse_opt import kernels


def test_the_kernels_are_built():
    assert tso.fused_available(), kernels.absence()


def test_the_result_does_not_depend_on_the_number_of_threads(monkeypatch):
    expected = large_steps()
    for threads in (1, 3, 16):
        monkeypatch.setattr(kernels, "threads", lambda threads=threads: threads)
        harness.assert_identical(large_steps(), expected)


@pytest.mark.slow
def test_the_result_does_not_depend_on_the_instruction_set(tmp_path):
    python("-m", "support.large_steps", tmp_path / "r.npz", TF_SPARSE_OPT_NO_AVX2="1")
    harness.assert_identical(np.load(tmp_path / "r.npz").values(), large_steps())


@pytest.mark.parametrize("idle_rows", ["skip", "update"])
@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("name", ["Adam", "RowwiseAdagrad", "NovoGrad"])
def test_columns_over_many_tiles_and_threads(name, repeats, idle_rows, monkeypatch):
    monkeypatch.setattr(kernels, "threads", lambda: 5)
    rng = np.random.default_rng(0)
    weights, ids = [rng.normal(size=(200, 4000))], rng.choice(4000, 1500, replace=repeats)
    steps = [[sparse(rng.normal(size=(200, 1500)), ids, axis=1)] for _ in range(2)]
    check_against_reference(
        KERAS_3, FUSED_EAGER, name, weights, steps, "float64", idle_rows=idle_rows
    )


PATTERNS = {
    "uniform": lambda rng, size, count: rng.integers(0, size, count),
    "all equal": lambda rng, size, count: np.full(count, size - 1),
    "zipf": lambda rng, size, count: (rng.zipf(1.2, count) - 1) % size,
    "ends": lambda rng, size, count: rng.choice([0, size - 1], count),
    "descending": lambda rng, size, count: np.arange(count)[::-1] % size,
}


@given(
    case=st.sampled_from(harness.CASES),
    shape=st.sampled_from(
        [(1, 1), (700, 0), (3000, 1), (2500, 33), (40, 512), (300, 513), (2, 70_000)]
    ),
    axis=st.integers(0, 1),
    count=st.sampled_from([0, 1, 2, 9, 60, 3000]),
    pattern=st.sampled_from(sorted(PATTERNS)),
    idle_rows=st.sampled_from(["skip", "update"]),
    dtype=st.sampled_from(["float64", "float32", "float16", "bfloat16"]),
    index_dtype=st.sampled_from(["int32", "int64"]),
    master_weights=st.booleans(),
)
def test_drawn_sizes_and_index_patterns(case, shape, axis, count, pattern, dtype, **options):
    axis, rng = axis if shape[1] else 0, np.random.default_rng(count)
    count = min(count, 2**21 // max(shape[1 - axis], 1))
    ids = PATTERNS[pattern](rng, shape[axis], count)
    # Multiples of 1/8 are exact in every dtype, and so are their sums.
    values = rng.integers(-8, 9, (shape[0], count) if axis else (count, shape[1])) / 8
    weights, steps = [rng.integers(-8, 9, shape) / 8], [[sparse(values, ids, axis)]]
    if dtype in ("float32", "float64"):
        options.pop("master_weights")
        check_against_reference(
            KERAS_3, FUSED_EAGER, case[0], weights, steps * 2, dtype, **case[1] | options
        )
        return
    runs = [
        Run(KERAS_3, FUSED_EAGER, case[0], weights, dtype=each, **case[1] | options).step(*steps[0])
        for each in (dtype, "float32")
    ]
    np.testing.assert_allclose(runs[0].weights, runs[1].weights, rtol=2**-7, atol=2**-24)


@pytest.mark.parametrize("stride", [2**16, 2**32, 2**44, 0x9E3779B97F4A7C15])
def test_ids_that_would_collide_in_a_weak_hash(stride):
    ids = (np.arange(50_000, dtype=np.uint64) * np.uint64(stride) % 2**62).astype(np.int64)
    both = np.r_[ids, ids]
    distinct, starts, order = group(both, tf.zeros(len(both)), [2**62])
    np.testing.assert_array_equal(distinct, ids)
    np.testing.assert_array_equal(starts, np.arange(0, len(both) + 1, 2))
    np.testing.assert_array_equal(both[order], ids.repeat(2))


def test_concurrent_steps_lose_no_update():
    run = Run(KERAS_3, harness.FUSED, "SGD", [np.zeros((2000, 64))], 1.0)
    gradients = run.tensors([sparse(np.ones((4000, 64)), np.arange(4000) % 2000)])
    run.function(gradients)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run.function, [gradients] * 199))
    assert (run.weights[0] == -400).all()
    assert int(run.optimizer.iterations) == 200


def test_a_value_read_before_a_step_is_not_changed_by_it():
    run = Run(KERAS_3, FUSED_EAGER, "SGD", [np.ones(4)], 1.0)
    for gradient in (np.ones(4), sparse([1], [0]), np.ones(4)):
        held = run.variables[0].value.read_value()
        before = held.numpy()
        assert (run.step(gradient).weights[0] != before).any()
        np.testing.assert_array_equal(held, before)


@pytest.mark.parametrize(
    "fault",
    [
        {"ids": [0, 3]},
        {"ids": [-1, 0]},
        {"ids": [1, 0], "layout": "all_rows"},
        {"starts": [0, 2]},
        {"starts": [0, 3, 2]},
        {"starts": [0, 0, 2]},
        {"order": [0, 2]},
        {"values": tf.ones([2, 3])},
        {"values": tf.ones([2, 2], tf.float64)},
        {"values": tf.ones([3, 4]), "layout": "dense"},
        {"numbers": [1.0]},
        {"enabled": [True, True]},
        {"rule": "unknown"},
        {"rule": "adam"},
        {"layout": "diagonal"},
        {"master": True},
        {"deferred": True},
        {"shape": [4, 2]},
        {"shape": [2**62, 2**62]},
        {"slot": tf.zeros([2, 2])},
        {"slot": tf.zeros([3, 2], tf.float16)},
        {"slot": tf.fill([3, 2], "text")},
        {"slot": "the weights"},
    ],
    ids=lambda fault: "-".join(fault),
)
def test_the_op_checks_everything_before_it_writes(fault):
    def apply(slot=None, **changes):
        slot = (
            w if isinstance(slot, str) else tf.Variable(tf.zeros([3, 2]) if slot is None else slot)
        )
        arguments = {
            "values": tf.ones([2, 2]),
            "ids": [0, 1],
            "starts": [0, 1, 2],
            "order": [0, 1],
            "numbers": [1, np.inf, 1, 0, 0, 1, 0.5],
            "enabled": True,
            "shape": [3, 2],
            "layout": "rows",
            "master": False,
            "deferred": False,
            "rule": "momentum",
        }
        # The fault is in the second variable, so the first shows what was written too early.
        pair, names = (
            (arguments, arguments | changes),
            ("values", "numbers", "ids", "starts", "order"),
        )
        lists = {name: [each[name] for each in pair] for name in names}
        if pair[1]["layout"] == "dense":
            lists |= {name: lists[name][:1] for name in names[2:]}
        flags = {name: [int(each[name]) for each in pair] for name in ("master", "deferred")}
        flags |= dict.fromkeys(("bagged", "scaled", "accumulated", "seeds"), [0, 0])  # noqa: RUF024
        kernels.ops().tso_apply(
            [tf.Variable(tf.zeros([3, 2])).handle, first.handle, slot.handle, w.handle],
            scales=[],
            enabled=pair[1]["enabled"],
            calls=0,
            layouts=[each["layout"] for each in pair],
            gathered=True,
            threads=0,
            rule=pair[1]["rule"],
            **lists | flags | described(*(each["shape"] for each in pair)),
        )

    first, w = tf.Variable(tf.ones([3, 2])), tf.Variable(tf.ones([3, 2]))
    with pytest.raises(tf.errors.InvalidArgumentError):
        apply(**fault)
    assert (first.numpy() == 1).all()
    assert (w.numpy() == 1).all()
    apply()
    assert w.numpy()[:, 0].tolist() == [0, 0, 1]


@pytest.mark.parametrize("width", [3, 16, 64, 70, 600])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_rows_round_to_the_bits_of_the_portable_path(dtype, width):
    """From zero at a rate of one, the new weight is exact until it is rounded."""
    rng = np.random.default_rng(width)
    halves = rng.normal(size=(2, 40, width)) * 2.0 ** rng.integers(-9, 9, (2, 40, width))
    edges = [0.0, 2.0**-119, 2.0**-120, -(2.0**-125), 2.0**-20, 6e4, -1.69e38, np.inf, np.nan]
    halves[:, : len(edges), 1] = edges  # Each sends its own row down the slow way, or just not.
    halves[1, : len(edges), 1] *= 1 + 2.0**-7
    gradient = sparse(np.concatenate(halves), np.tile(np.arange(40), 2))
    fused, portable = (
        Run(KERAS_3, path, "SGD", [np.zeros((40, width))], 1.0, dtype).step(gradient).weights
        for path in (FUSED_EAGER, harness.PORTABLE_EAGER)
    )
    harness.assert_identical(fused, portable)
    assert np.count_nonzero(fused[0]) > 30 * width
