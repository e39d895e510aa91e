"""Updates as TensorFlow Serving delivers them, by gRPC and by REST."""

import json
import os

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support.increments import ROWS, WIDTH, make
from support.serving import step
from support.tf_serving import Replica
from tf_sparse_opt.serving import publisher as publishing

L = tso.layers
KEYS = np.array([0, 3, 5, 2**63 - 1])


def by_grpc(replica, update):
    return int(replica.grpc("update", **update)["output_0"])


def by_rest(replica, update):
    body = {"inputs": {name: array.tolist() for name, array in update.items()}}
    return replica.rest("update", json.dumps(body))


def model_of(dtype):
    keys = keras.Input((), dtype="int64", name="keys")
    keyed, plain = (kind(ROWS, WIDTH, dtype=dtype) for kind in (L.KeyedEmbedding, L.Embedding))
    rows = keras.layers.Dense(WIDTH, dtype=dtype)(keyed(keys) + plain(keys % 7))
    return keras.Model(keys, keras.ops.cast(rows, "float32")), keyed, plain


def answers(replica):
    return replica.grpc("serving_default", keys=KEYS)["output_0"]


@pytest.mark.parametrize(
    "dtype, quantize",
    [("float32", None), ("float32", "int8"), ("bfloat16", None), ("float16", None)],
)
def test_updates_arrive_by_grpc_and_by_rest(tmp_path, dtype, quantize):
    (model, keyed, plain), optimizer = (
        model_of(dtype),
        tso.SGD(0.1, weight_decay=1, idle_rows="defer"),
    )
    publisher = tso.Publisher(model, tmp_path, quantize, update_signature=True)
    export = publisher.publish()
    with Replica(export) as first, Replica(export) as second:
        for change in (
            lambda: None,  # Every array of rows is empty.
            lambda: keyed.assign(KEYS[1:], np.ones((3, WIDTH))),
            lambda: step(optimizer, plain, [3]),
        ):
            change()
            update = dict(np.load(publisher.publish()))
            assert by_grpc(first, update) == by_rest(second, update) == update["number"]
            assert second.rest("last_update", '{"inputs": 0}') == update["number"]
            np.testing.assert_array_equal(answers(first), answers(second))
            is_exact = dtype == "float32" and not quantize
            np.testing.assert_allclose(answers(first), model(KEYS), 0, 1e-6 if is_exact else 0.02)


@pytest.fixture(scope="module")
def due(tmp_path_factory):
    """An export, and an update for it that changes every weight."""
    model, keyed, plain = model_of("float32")
    publisher = tso.Publisher(model, tmp_path_factory.mktemp("served"), update_signature=True)
    export = publisher.publish()
    keyed.assign(KEYS, np.ones((4, WIDTH))), plain.assign_rows([0, 3, 5, 6])
    for weight in model.weights[-2:]:
        weight.assign_add(tf.ones_like(weight))
    return export, dict(np.load(publisher.publish())), model(KEYS)


def test_a_restarted_replica_reports_that_it_is_behind(due):
    export, update, _ = due
    with Replica(export) as current, Replica(export) as restarted:
        by_grpc(current, update)
        numbers = [each.grpc("last_update")["output_0"] for each in (current, restarted)]
    assert numbers == [2, 1]


def misshapen(array):
    yield array[None]
    yield array[..., None]
    yield np.zeros(0, array.dtype)
    if array.ndim:
        yield from (array[0], array[1:], array[..., 1:], array[:0], np.concatenate([array] * 2))
    if array.ndim > 1:
        yield array.ravel()


def test_an_update_with_any_wrong_shape_changes_nothing(due):
    export, update, expected = due
    served = tf.saved_model.load(export)
    with Replica(export) as replica:
        before = answers(replica)
        for name, array in update.items():
            for wrong in misshapen(array):
                with pytest.raises(tf.errors.InvalidArgumentError, match="do not fit"):
                    by_grpc(replica, update | {name: wrong})
                with pytest.raises(tf.errors.InvalidArgumentError, match="do not fit"):
                    served.update(**update | {name: wrong})
        np.testing.assert_array_equal([answers(replica), served.serve(KEYS)], [before] * 2)
        by_grpc(replica, update), served.update(**update)
        np.testing.assert_allclose([answers(replica), served.serve(KEYS)], [expected] * 2, 1e-6)


def test_an_export_takes_the_place_of_an_update_that_is_too_large_to_send(tmp_path, monkeypatch):
    assert publishing.MAX_UPDATE_BYTES == 10**9
    monkeypatch.setattr(publishing, "MAX_UPDATE_BYTES", 12_000)
    model, paths = make(), []
    publishers = [
        tso.Publisher(model, tmp_path / str(x), update_signature=x) for x in (True, False)
    ]
    for count in (0, 250, 350):
        model.layers[0].assign_rows(np.arange(count), np.full((count, WIDTH), count))
        paths.append([publisher.publish() for publisher in publishers])
    assert [[path.endswith(".npz") for path in pair] for pair in paths[1:]] == [[1, 1], [0, 1]]
    assert os.path.getsize(paths[1][0]) < 12_000 < os.path.getsize(paths[2][1])


def test_turning_the_signature_on_leads_to_an_export(tmp_path):
    tso.Publisher(model := make(), tmp_path).publish()
    with Replica(tso.Publisher(model, tmp_path, update_signature=True).publish()) as replica:
        assert {"update", "last_update"} < set(replica.signatures)
