"""Each optimizer against its Keras namesake, which is given the densified gradient."""

import inspect

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from support import harness, reference
from support.harness import KERAS_3, LEGACY, Run
from support.options import OPTIONS, drawn_options

SHAPES = [(5, 3), (3,)]


def namesakes(front):
    return [case for case in harness.CASES if hasattr(front.stock, case[0])]


def compare(front, paths, name, arguments, dtype, steps=100, idle=False, constraint=None):
    rng = np.random.default_rng(0)
    weights = [2 + rng.random(shape) for shape in SHAPES]
    runs = [
        Run(front, path, name, weights, 1 / 64, dtype, constraint=constraint, **arguments)
        for path in paths
    ]
    variables = [front.variable(w, dtype, constraint=constraint) for w in weights]
    stock_arguments = {k: v for k, v in arguments.items() if k not in ("idle_rows", "l2")}
    stock = getattr(front.stock, name)(1 / 64, **stock_arguments)
    front.build(stock, variables)
    apply = tf.function(
        lambda g: stock.apply_gradients(zip(g, variables, strict=True)) is None, autograph=False
    )
    for _ in range(steps):
        ids = rng.integers(0, 4, 1).repeat(2) if idle else [*range(5), *rng.integers(0, 5, 4)]
        gradients = [harness.sparse(rng.normal(size=(len(ids), 3)), ids), rng.normal(size=3)]
        dense = [reference.densify(g, s)[0] for g, s in zip(gradients, SHAPES, strict=True)]
        apply([tf.cast(g, dtype) for g in dense])
        for run in runs:
            run.step(*gradients)
    if arguments.get("use_ema"):
        stock.finalize_variable_values(variables)
    for run in runs:
        run.finalize()
        for ours, theirs in zip(run.weights, variables, strict=True):
            # Keras rounds its hyper-parameters to float32, so float64 can only agree to 1e-5.
            rounding = 1e-7 if dtype == "float64" else 1e-5
            np.testing.assert_allclose(ours, theirs.numpy(), rtol=1e-5, atol=rounding)


BOTH = [harness.FUSED, harness.PORTABLE]
KERAS_OPTIONS = {name: OPTIONS[name] for name in OPTIONS.keys() - {"l2", "update", "together"}}


@pytest.mark.parametrize(
    "front, name, arguments",
    [(front, *case) for front in harness.FRONTS for case in namesakes(front)],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_variant(front, name, arguments, dtype):
    compare(front, BOTH, name, arguments, dtype)


@pytest.mark.parametrize("name", dict(namesakes(KERAS_3)))
@pytest.mark.parametrize("option", sorted(KERAS_OPTIONS))
def test_every_option_with_default_arguments(name, option):
    compare(KERAS_3, [harness.FUSED], name, KERAS_OPTIONS[option], "float64")


@pytest.mark.parametrize("option", ["clipvalue", "clipnorm", "global_clipnorm"])
def test_the_options_of_keras_2(option):
    compare(LEGACY, BOTH, "Adam", OPTIONS[option], "float64")


@pytest.mark.parametrize("steps", [None, 3])
def test_a_constraint(steps):
    constraint = KERAS_3.keras.constraints.MinMaxNorm(0.5, 1.0, rate=0.125, axis=-1)
    arguments = {"gradient_accumulation_steps": steps}
    compare(KERAS_3, BOTH, "Adam", arguments, "float64", constraint=constraint)


@pytest.mark.slow
@given(case=st.sampled_from(namesakes(KERAS_3)), options=drawn_options())
def test_drawn_combinations(case, options):
    options.pop("l2", None)
    compare(KERAS_3, BOTH, case[0], case[1] | options, "float64")


@pytest.mark.parametrize(
    "front, name, arguments",
    [(front, *case) for front in harness.FRONTS for case in namesakes(front)],
)
def test_update_with_most_rows_idle(front, name, arguments):
    compare(front, BOTH, name, arguments | {"idle_rows": "update"}, "float64", 30, idle=True)


@pytest.mark.parametrize(
    "front, name", [(front, name) for front in harness.FRONTS for name in dict(namesakes(front))]
)
def test_defaults_and_positions(front, name):
    stock, ours = getattr(front.stock, name), getattr(front.ours, name)
    parameters = inspect.signature(stock.__init__).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    for arguments in ([], list((defaults | {"name": "mine"}).values())):
        expected, config = stock(*arguments).get_config(), ours(*arguments).get_config()
        if not arguments and not front.is_legacy:
            del expected["name"]  # Numbered by Keras.
        assert {key: config[key] for key in expected} == pytest.approx(expected)
