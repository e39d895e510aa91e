"""A keyed layer's file records what its rows and its counters mean."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support.harness import assert_identical
from tf_sparse_opt.keras3 import weight_files


def model_of(key_dtype="int64", **arguments):
    layer = tso.layers.KeyedEmbedding(9, 1, key_dtype=key_dtype, **arguments)
    return keras.Sequential([keras.Input((), dtype=key_dtype), layer])


def saved(folder, **arguments):
    """Key 1 has a row, and key 2 has been seen once."""
    model = model_of(**arguments)
    model.layers[0].assign([1], [5.0])
    model(tf.constant([2], tf.int64), training=True)
    model.save_weights(folder / "model.weights.h5")
    return model, folder / "model.weights.h5"


@pytest.mark.parametrize(
    "then, now, cause",
    [
        ({}, {"key_dtype": "string"}, "key_dtype: 'string', where the saved one has 'int64'"),
        ({}, {"mask_key": 1}, "mask_key: 1, where the saved one has None"),
        ({"mask_key": 0}, {"mask_key": -1}, "mask_key: -1, where the saved one has 0"),
    ],
)
def test_another_kind_of_key_or_mask_is_refused(then, now, cause, tmp_path):
    _, path = saved(tmp_path, **then)
    before = (model := model_of(**now)).get_weights()
    with pytest.raises(ValueError, match=cause):
        model.load_weights(path)
    assert_identical(model.get_weights(), before)


@pytest.mark.parametrize(
    "then, now, keeps_counts", [(2, 2, True), (3, 4, True), (2, 5, False), (5, 2, False)]
)
def test_counts_are_kept_only_in_the_same_encoding(then, now, keeps_counts, tmp_path):
    source, path = saved(tmp_path, min_count=then)
    *others, counters = source.get_weights()
    assert counters.any()
    (model := model_of(min_count=now)).load_weights(path)
    assert_identical(model.get_weights(), [*others, counters * np.int32(keeps_counts)])


def test_a_file_from_a_later_release_is_refused(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(weight_files, "FORMAT_VERSION", 3)
        _, path = saved(tmp_path)
    with pytest.raises(ValueError, match="Upgrade tf_sparse_opt"):
        model_of().load_weights(path)
