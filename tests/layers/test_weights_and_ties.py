"""`sample_weight` in the call of a softmax head, and the tie between a head and its table."""

import keras
import numpy as np
import pytest

import tf_sparse_opt as tso
from support.harness import assert_close

RNG = np.random.default_rng(0)
FEATURES, LABELS = RNG.normal(size=(4, 3, 5)).astype("float32"), RNG.integers(1, 9, (4, 3))
WEIGHTS = RNG.uniform(0, 2, (4, 3)).astype("float32")


def softmax_head():
    table = tso.layers.Embedding(9, 5)
    table.build()
    return tso.layers.SampledSoftmax(table, 4)


@pytest.mark.parametrize(
    "make, features, labels, weights",
    [
        (lambda: tso.layers.PartialFC(9), FEATURES[:, 0], LABELS[:, 0], WEIGHTS[:, 0]),
        (lambda: tso.layers.PartialFC(9), FEATURES[:, 0], LABELS[:, 0], WEIGHTS[:, :1]),
        (softmax_head, FEATURES, LABELS, WEIGHTS),
        (softmax_head, FEATURES, LABELS, WEIGHTS[:, 0]),
    ],
)
def test_a_weight_multiplies_the_loss(make, features, labels, weights):
    head = make()
    plain = head(features, labels).numpy().astype(np.float64)
    expected = (plain.reshape(4, -1) * weights.reshape(4, -1)).reshape(plain.shape)
    inputs = [keras.Input(x.shape[1:], dtype=x.dtype.name) for x in (features, labels, weights)]
    model = keras.Model(inputs, head(*inputs[:2], sample_weight=inputs[2]))
    assert_close([model([features, labels, weights]), *model.losses], [expected, expected.mean()])


def test_weights_of_another_shape():
    with pytest.raises(ValueError, match="`sample_weight` for each example or each position"):
        softmax_head()(FEATURES, LABELS, sample_weight=WEIGHTS[:, :2])


def loaded(model, path):
    model.save(path)
    return keras.saving.load_model(path)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("kind", [keras.layers.Embedding, tso.layers.Embedding])
@pytest.mark.parametrize(
    "copy",
    [
        loaded,
        lambda model, _: keras.models.clone_model(model),
        lambda model, _: keras.Model.from_config(model.get_config()),
    ],
    ids=["loaded", "cloned", "from_config"],
)
def test_a_table_stays_tied(copy, kind, nested, tmp_path):
    table, inputs = kind(9, 5), [keras.Input((3,), dtype="int64") for _ in range(2)]
    states = (keras.Sequential([table]) if nested else table)(inputs[0])
    model = keras.Model(inputs, tso.layers.SampledSoftmax(table, 4)(states, inputs[1]))
    other = copy(model, tmp_path / "model.keras")
    assert len(other.trainable_weights) == 1
    other.set_weights(model.get_weights())
    assert_close(*([each([LABELS, LABELS])] for each in (other, model)))
