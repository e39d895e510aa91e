"""A function that was traced before saving began goes into a SavedModel of stock ops."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness
from support.deferred import INITIAL, ROWS, expected, make, train

ALL, SPEC = tf.range(ROWS, dtype=tf.int64), tf.TensorSpec([ROWS], tf.int64)


def loaded_from(folder):
    assert b"Tso" not in (folder / "saved_model.pb").read_bytes()
    return tf.saved_model.load(folder)


def test_an_endpoint_of_an_archive(tmp_path):
    model, archive = train(make()), keras.export.ExportArchive()
    serve = tf.function(lambda ids: model(ids))
    serve(ALL)
    archive.track(model)
    archive.add_endpoint("serve", serve)
    archive.write_out(str(tmp_path), verbose=False)
    loaded = loaded_from(tmp_path)
    harness.assert_close([loaded.serve(ALL)], expected())


@pytest.mark.parametrize("holds", [lambda w: w, lambda w: w.value], ids=["keras", "inner"])
def test_a_gather_from_a_bare_variable(holds, tmp_path):
    w, module = keras.Variable(INITIAL), tf.Module()
    module.w = holds(w)
    read = tf.function(lambda ids: {"rows": tso.gather(w, ids)}).get_concrete_function(SPEC)
    tf.saved_model.save(module, tmp_path, read)
    loaded = loaded_from(tmp_path)
    harness.assert_identical([loaded.signatures["serving_default"](ALL)["rows"]], [INITIAL])
    if module.w is w:  # A session cannot load a Keras variable that was saved as such.
        return
    with tf.compat.v1.Session(graph=tf.Graph()) as session:  # As TensorFlow Serving loads it.
        graph = tf.compat.v1.saved_model.load(session, ["serve"], str(tmp_path))
        signature = graph.signature_def["serving_default"]
        rows = session.run(
            signature.outputs["rows"].name, {signature.inputs["ids"].name: [3] * ROWS}
        )
    harness.assert_identical([rows], [INITIAL[[3] * ROWS]])


def test_a_write(tmp_path):
    model, module = train(make()), tf.Module()

    def halve(ids):
        model.weights[0].assign(model.weights[0] / 2)
        model.layers[0].assign_rows(ids[:1], tf.zeros(3))
        return model(ids)

    module.model, module.halve = model, tf.function(halve).get_concrete_function(SPEC)
    tf.saved_model.save(module, tmp_path)
    wanted = np.concatenate([np.zeros((1, 3)), expected()[0][1:] / 2])
    harness.assert_close([loaded_from(tmp_path).halve(ALL)], [wanted])


@pytest.mark.parametrize("kind", ["layer", "keras", "tensorflow", "stock_lookup"])
def test_a_step_under_xla_which_keeps_bad_ids(kind, tmp_path):
    module, layer = tf.Module(), tso.layers.Embedding(ROWS, 3, weights=INITIAL.astype("float32"))
    module.layer, module.optimizer = layer, tso.SGD(1.0)
    make_variable = tf.Variable if kind == "tensorflow" else keras.Variable
    w = module.w = layer.weights[0] if kind == "layer" else make_variable(layer.get_weights()[0])
    module.optimizer.build([w])

    def step(ids):
        with tf.GradientTape() as tape:
            rows = (tf.gather if kind == "stock_lookup" else tso.gather)(w, ids)
        module.optimizer.apply(tape.gradient(rows, [w]))
        return rows

    module.step = tf.function(step, jit_compile=True).get_concrete_function(SPEC)
    tf.saved_model.save(module, tmp_path)
    loaded = loaded_from(tmp_path)
    harness.assert_close([loaded.step(ALL), loaded.step(ALL)], [INITIAL, INITIAL - 1])
