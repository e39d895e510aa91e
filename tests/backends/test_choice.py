"""A back end is a folder, and nothing else in the package knows of it."""

import sys

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness, options
from tf_sparse_opt import backends
from tf_sparse_opt.backends import choice

THIRD = """
from tf_sparse_opt.backends.portable import Portable


class Third(Portable):
    rank, calls = 2, []

    def obstacle(self, variable, rule, insisted):
        return None if variable.shape[0] == 9 else "It wants nine rows."


def recorded(name):
    def method(self, *args):
        self.calls.append(name)
        return getattr(Portable, name)(self, *args)

    return method


for name in ("lookup", "group", "waiting", "average"):
    setattr(Third, name, recorded(name))
BACKEND = Third()
"""


@pytest.fixture
def third(tmp_path, monkeypatch):
    (tmp_path / "third").mkdir()
    (tmp_path / "third/__init__.py").write_text(THIRD)
    monkeypatch.setattr(backends, "__path__", [*backends.__path__, str(tmp_path)])
    choice._by_rank.cache_clear()
    yield choice._by_rank()[0]
    choice._by_rank.cache_clear()
    del sys.modules["tf_sparse_opt.backends.third"]


def test_a_third_back_end_serves_the_variables_that_it_accepts(front, third):
    rng = np.random.default_rng(0)
    weights = [rng.normal(size=(9, 3)), rng.normal(size=(5, 3))]
    steps = [[harness.random_sparse(rng, w.shape) for w in weights] for _ in range(4)]
    run = harness.check_against_reference(
        front, harness.FUSED_EAGER, "Adam", weights, steps, **options.OPTIONS["together"]
    )
    for variable in run.variables:
        tso.gather(variable, [0])
    assert set(third.calls) == {"lookup", "group", "waiting", "average"}
    assert (third.calls.count("group"), third.calls.count("lookup")) == (4, 1)


def test_fused_true_names_the_obstacle_of_each_back_end(third):
    w, optimizer = tf.Variable([1.0]), tso.SGD(fused=True)
    step = tf.function(lambda: optimizer.apply([tf.ones(1)], [w]), jit_compile=True)
    with pytest.raises(ValueError, match=r"nine rows\. XLA cannot run it"):
        step()


@pytest.mark.parametrize(
    "front, wrap",
    [
        (harness.KERAS_3, tso.LossScaleOptimizer),
        (harness.KERAS_3, lambda inner: tso.SplitOptimizer(inner, tso.SGD())),
        (harness.KERAS_3, lambda o: tso.LossScaleOptimizer(tso.SplitOptimizer(o, tso.SGD()))),
        (harness.LEGACY, tso.legacy.LossScaleOptimizer),
    ],
    ids=["scaled", "split", "both", "legacy"],
)
def test_fused_is_set_through_a_wrapper(front, wrap):
    model, inner = harness.table_model(front), front.ours.SGD(fused=False)
    model.compile(wrap(inner), "mse")
    assert model.optimizer.fused is False
    model.optimizer.fused = True
    assert inner.fused is model.optimizer.fused is True
    operations = harness.all_operations(harness.train_step_graph(model))
    assert "TsoApply" in {op.type for op in operations}


def test_a_stock_optimizer_has_no_fused_path(front):
    with pytest.raises(AttributeError, match="'SGD' object has no attribute 'fused'"):
        front.ours.LossScaleOptimizer(front.stock.SGD()).fused = True
