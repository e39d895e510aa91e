"""One op serves all the variables of a step."""

import collections

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness
from support.harness import FUSED, FUSED_EAGER, KERAS_3, Run, random_sparse
from tf_sparse_opt import kernels


def ops_of_a_step(count, **arguments):
    weights = [np.ones((5, 2))] * (2 * count)
    run = Run(KERAS_3, FUSED, "AdamW", weights, **arguments)
    for table in run.variables[:count]:
        tso.gather(table, [0])
    gradients = [harness.sparse(np.ones((1, 2)), [1])] * count + weights[:count]
    graph = run.build().function.get_concrete_function(run.tensors(gradients)).graph
    ops = collections.Counter(op.type for op in harness.all_operations(graph))
    return {kind: number for kind, number in ops.items() if kind != "Placeholder"}


@pytest.mark.parametrize("arguments", [{}, {"global_clipnorm": 1.0}], ids=["plain", "clipped"])
@pytest.mark.parametrize("mode", ["skip", "defer", "update"])
def test_more_variables_bring_no_more_ops(mode, arguments):
    few, many = (ops_of_a_step(count, idle_rows=mode, **arguments) for count in (2, 9))
    assert few == many and (many["TsoGroup"], many["TsoApply"]) == (1, 2)


@pytest.mark.parametrize("name", ["AdamW", "RowwiseAdagrad", "NovoGrad"])
@pytest.mark.parametrize("mode", ["skip", "defer"])
def test_variables_get_the_same_bits_together_as_alone_with_any_threads(name, mode, monkeypatch):
    rng = np.random.default_rng(0)
    shapes = [(3000, 40), (7, 3), (900, 2, 5), (50,), (4, 600), (2000, 64)]
    weights = [rng.normal(size=shape) for shape in shapes]
    steps = [
        [
            random_sparse(rng, s, 2 * s[0]) if i != 4 else rng.normal(size=s)
            for i, s in enumerate(shapes)
        ]
        for _ in range(3)
    ]

    def after_steps(places, threads):
        monkeypatch.setattr(kernels, "threads", lambda: threads)
        own = [weights[place] for place in places]
        run = Run(KERAS_3, FUSED_EAGER, name, own, idle_rows=mode, weight_decay=0.5)
        for place, variable in zip(places, run.variables, strict=True):
            if place != 4:
                tso.gather(variable, [0])
        for gradients in steps:
            run.step(*(gradients[place] for place in places))
        return run.weights

    alone = [after_steps([place], 1)[0] for place in range(len(shapes))]
    for threads in (1, 2, 5):
        harness.assert_identical(after_steps(range(len(shapes)), threads), alone)


def test_a_bad_id_names_its_own_variable_and_changes_none():
    run = Run(KERAS_3, FUSED_EAGER, "SGD", [np.ones((5, 2))] * 3)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"Index 5 .* variable 'w1'"):
        run.step(*(harness.sparse(np.ones((1, 2)), [row]) for row in (0, 5, 1)))
    harness.assert_identical(run.weights, [np.ones((5, 2))] * 3)
