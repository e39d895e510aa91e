"""`audit` judges each table by the member of a `MultiOptimizer` that trains it."""

import keras
import numpy as np
import pytest

import tf_sparse_opt as tso

WRAPPERS = {
    "bare": lambda optimizer: optimizer,
    "our_scaler": tso.LossScaleOptimizer,
    "stock_scaler": keras.optimizers.LossScaleOptimizer,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("by_function", [False, True])
def test_each_table_has_its_own_optimizer(wrapper, built, by_function):
    members = {"good": tso.Adagrad(), "stock": keras.optimizers.Adam()}
    members["sweeping"] = tso.SGD(idle_rows="update")
    ids = keras.Input((), dtype="int64")
    rows = [tso.layers.Embedding(70_000, 4, name=name)(ids) for name in members]
    model = keras.Model(ids, keras.layers.Dense(1)(keras.layers.Add()(rows)))
    mapping = keras.optimizers.OptimizerMap(
        keras.optimizers.RMSprop(), {f"{name}/.*": member for name, member in members.items()}
    )
    multi = keras.optimizers.MultiOptimizer((lambda v: mapping(v)) if by_function else mapping)
    model.compile(WRAPPERS[wrapper](multi), "mse", jit_compile=False)
    if built:
        model.optimizer.build(model.trainable_variables)

    found = [(f.variable, f.cause) for f in tso.audit(model, np.arange(8), np.ones((8, 1)))]
    expected = [
        ("stock/embeddings", "stock optimizer Adam updates the whole table"),
        ("sweeping/embeddings", 'idle_rows="update" visits every row'),
    ]
    if wrapper == "stock_scaler":
        cause = "stock LossScaleOptimizer makes the gradient dense"
        expected += [(f"{name}/embeddings", cause) for name in members]
    assert sorted(found) == sorted(expected)
    assert [each.built for each in (multi, *members.values())] == [built] * 4
