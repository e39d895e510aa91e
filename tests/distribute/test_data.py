"""What the replicas of one process get of a batch, and of data that comes from Python."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tf_sparse_opt as tso
from support.clusters import feeding, fits
from tf_sparse_opt.distribute import batches


@functools.cache
def mirrored():
    return tso.distribute.MirroredStrategy(["CPU:0", "CPU:1", "CPU:2"])


@pytest.mark.slow
def test_generators_and_pydatasets_are_read_as_on_one_device():
    fits.assert_same(feeding.from_python(mirrored()), feeding.from_python(fits.ONE_DEVICE))


def test_a_dataset_of_open_width_builds_the_model_on_a_real_batch():
    rows = tf.data.Dataset.from_tensor_slices(["1 2", "3 4", "5 6"]).batch(3)
    data = rows.map(lambda text: tf.strings.to_number(tf.strings.split(text)).to_tensor())
    with mirrored().scope():
        model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="ones")])
        model.compile(tso.SGD(), "mae")
    assert model.evaluate(data.map(lambda x: (x, 0 * x[:, :1])), verbose=0) == pytest.approx(7)


ROWS = st.lists(st.lists(st.integers(1, 3), max_size=3), max_size=7)


def forms(rows):
    ragged = tf.ragged.constant(rows or [[]], tf.int64, ragged_rank=1)[: len(rows)]
    dense = ragged.to_tensor(shape=[None, 3])
    return {
        "ragged": ragged,
        "text": tf.as_string(dense),
        "sparse": tf.sparse.from_dense(dense),
        "absent": None,
    }


@pytest.mark.parametrize("size", [0, 1, 4, 6])
def test_the_parts_of_a_batch_are_its_rows_in_order(size):
    rows = [[1, 2], [], [3], [2, 2, 1], [], [3, 1]][:size]
    whole = forms(rows)
    (batch,) = batches.split_dataset(mirrored(), tf.data.Dataset.from_tensors(whole))
    parts, length = mirrored().experimental_local_results(batch), -(-len(rows) // 3)
    assert len(parts) == 3
    for number, part in enumerate(parts):
        own = rows[number * length :][:length]
        padded = np.reshape([[*row, 0, 0, 0][:3] for row in own], (-1, 3))
        assert part["ragged"].to_list() == own and part["absent"] is None
        np.testing.assert_array_equal(tf.strings.to_number(part["text"]), padded)
        np.testing.assert_array_equal(tf.sparse.to_dense(part["sparse"]), padded)


@given(first=ROWS, second=ROWS)
def test_only_equal_batches_have_one_checksum(first, second):
    for other in (first, first[::-1], second):
        checksums = [int(batches.checksum(forms(rows))) for rows in (first, other)]
        assert (checksums[0] == checksums[1]) == (first == other) and all(checksums)


@pytest.mark.parametrize("size, expected", [(6, 2), (5, None)])
def test_parts_have_a_static_size_if_they_are_even(size, expected):
    data = batches.split_dataset(
        mirrored(), tf.data.Dataset.range(30).batch(size, drop_remainder=True)
    )
    sizes = []
    tf.function(lambda each: mirrored().run(lambda x: sizes.append(x.shape[0]), (next(each),)))(
        iter(data)
    )
    assert sizes == [expected] * 3 and data.cardinality == 30 // size


@pytest.mark.parametrize("form", ["ragged", "sparse", "absent"])
def test_a_short_batch_leaves_replicas_an_empty_part_of_any_form(form):
    whole = forms([[1, 2], [], [3], [2, 2, 1]])
    whole["ragged"] = tf.expand_dims(whole["ragged"], 2)
    data = tf.data.Dataset.from_tensor_slices((np.arange(4), whole[form])).batch(3)
    each = iter(mirrored().experimental_distribute_dataset(data))
    for expected in ([[0], [1], [2]], [[3], [], []]):
        parts = mirrored().experimental_local_results(each.get_next_as_optional().get_value())
        assert [numbers.numpy().tolist() for numbers, _ in parts] == expected
        assert all(x is None or x.shape[0] == len(numbers) for numbers, x in parts)


def test_a_dataset_without_batches_is_refused():
    with pytest.raises(ValueError, match="`batch` method"):
        batches.split_dataset(mirrored(), tf.data.Dataset.range(3))
