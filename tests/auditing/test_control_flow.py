"""`audit` finds the lookups whose gradient a branch or a loop pads."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso


class Model(keras.Model):
    def __init__(self, form):
        super().__init__()
        self.form, self.table = form, tso.layers.Embedding(100, 4)
        self.table.build()
        self.built = True

    def call(self, ids):
        return self.form(self.table, ids)


def findings(form):
    model = Model(form)
    model.compile(tso.Adam(), "mse", jit_compile=False)
    return tso.audit(model, np.array([1, 2]), np.zeros((2, 4)))


@pytest.mark.parametrize(
    "form",
    [
        lambda table, ids: tf.cond(ids[0] > 0, lambda: table(ids), lambda: tf.zeros([2, 4])),
        lambda table, ids: tf.map_fn(table, ids, fn_output_signature=tf.float32),
    ],
    ids=["branch", "loop"],
)
def test_a_padded_gradient_is_one_finding(form):
    (finding,) = findings(form)
    assert "branch or loop" in finding.cause and "before the tf.cond" in finding.fix
    assert finding.bytes_per_step == 1600


def test_a_lookup_in_every_branch_is_clean():
    def form(table, ids):
        return tf.cond(ids[0] > 0, lambda: table(ids), lambda: table(ids + 1))

    assert findings(form) == []
