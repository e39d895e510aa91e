"""Where the CUDA kernels cannot run, the portable path does."""

import re

import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import cuda, harness
from tf_sparse_opt.backends.cuda import compiling, nvrtc, support


def kernels_of_a_step(fused, jit_compile=True):
    table, optimizer = tf.Variable(tf.ones([3, 2])), tso.SGD(1.0, fused=fused)
    optimizer.build([table])

    def step():
        with tf.GradientTape() as tape:
            rows = tso.gather(table, [2, 2])
        optimizer.apply(tape.gradient(rows, [table]))

    traced = tf.function(step, jit_compile=jit_compile, autograph=False).get_concrete_function()
    traced()
    assert table.numpy()[:, 0].tolist() == [1, 1, -1]
    return cuda.kernels_in(traced.graph)


def test_what_each_value_of_fused_chooses():
    for fused in (None, True):
        assert kernels_of_a_step(fused) == {"Pool", "SumSpans", "Update"}
        assert kernels_of_a_step(fused, jit_compile=False) == {"Pool", "SumSpans", "Update"}
    assert kernels_of_a_step(False) == set()


@pytest.fixture
def untried():
    caches = support.trial, compiling._traced
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.mark.parametrize(
    "owner, name, value, cause",
    [
        (nvrtc, "library", lambda: None, r"need NVRTC 12.*and-cuda"),
        (tf, "__version__", "2.19.1", "need TensorFlow 2.22, not 2.19.1"),
        (nvrtc, "compile_to_ptx", lambda _: "no-such-kernel", "do not run on .*PU:0"),
    ],
    ids=["nvrtc", "tensorflow", "driver"],
)
def test_without_them_fused_true_raises_and_audit_says_why(
    monkeypatch, untried, owner, name, value, cause
):
    monkeypatch.setattr(owner, name, value)
    assert kernels_of_a_step(None) == set()
    with pytest.raises(ValueError, match=cause):
        kernels_of_a_step(True)
    model = harness.table_model(harness.KERAS_3)
    model.compile(tso.Adam(), "mse")
    (finding,) = tso.audit(model, *harness.table_data(4))
    assert "CUDA kernels cannot run" in finding.cause and re.search(cause, finding.fix)
    model.optimizer.fused = False
    assert tso.audit(model, *harness.table_data(4)) == []
