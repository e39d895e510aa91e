"""SavedModels from Keras 3 models, used by a process that never imports this package."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

import tf_sparse_opt as tso
from support import harness

IDS, TARGETS = harness.table_data(4)
SPECS = [tf.TensorSpec([None, 2], tf.int32), tf.TensorSpec([None, 1])]

USER = """
import json, sys
sys.modules["tf_sparse_opt"] = None
import tensorflow as tf
folder, (ids, targets) = sys.argv[1], json.loads(sys.argv[2])
results = {}
for name in sys.argv[3:]:
    model = tf.saved_model.load(f"{folder}/{name}")
    if hasattr(model, "train"):
        model.train(ids, targets)
    serve = getattr(model, "serve", None) or model.signatures["serving_default"]
    results[name] = tf.nest.flatten(serve(tf.constant(ids)))[0].numpy().tolist()
print(json.dumps(results))
"""


def trained(**arguments):
    model = harness.table_model(harness.KERAS_3, 7001)
    model.compile(tso.LossScaleOptimizer(tso.AdamW(0.1, 0.5, **arguments), 8.0), "mse")
    model.fit(*harness.table_data(), verbose=0)
    return model


def trainer(model):
    def train(ids, targets):
        with tf.GradientTape() as tape:
            loss = model.optimizer.scale_loss(tf.reduce_mean((model(ids) - targets) ** 2))
        model.optimizer.apply(tape.gradient(loss, model.trainable_variables))

    module = tf.Module()
    module.model = model
    module.train = tf.function(train, input_signature=SPECS)
    module.serve = tf.function(lambda ids: model(ids), input_signature=SPECS[:1])
    module.train(IDS[:1], TARGETS[:1])  # Traced with the fused kernel before it is saved.
    return module


def nodes(folder):
    proto = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    functions = proto.meta_graphs[0].graph_def.library.function
    return [node for f in functions if "traced_" not in f.signature.name for node in f.node_def]


@pytest.mark.slow
def test_models_serve_and_train_without_the_package(tmp_path, mirrored):
    model, expected = trained(), {}
    model.export(tmp_path / "exported", verbose=False)
    tf.saved_model.save(model, tmp_path / "saved")
    concrete = tf.function(lambda ids: model(ids)).get_concrete_function(SPECS[0])
    tf.saved_model.save(model, tmp_path / "concrete", signatures=concrete)
    expected |= dict.fromkeys(["exported", "saved", "concrete"], model(IDS).numpy())

    with mirrored.scope():
        model = trained()
    model.export(tmp_path / "mirrored", verbose=False)
    expected["mirrored"] = model(IDS).numpy()

    for name, arguments in {"trainer": {"fused": True}, "deferred": {"idle_rows": "defer"}}.items():
        with tf.device("CPU:0"):  # The fused kernel is for CPUs.
            module = trainer(trained(**arguments))
        tf.saved_model.save(module, tmp_path / name)
        module.train(IDS, TARGETS)
        expected[name] = module.serve(IDS).numpy()

    batch = json.dumps([IDS.tolist(), TARGETS.tolist()])
    command = [sys.executable, "-c", USER, tmp_path, batch, *expected]
    results = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    harness.assert_close([np.array(results[name]) for name in expected], expected.values())

    shapes = [s for _, s in tf.train.list_variables(str(tmp_path / "exported/variables/variables"))]
    assert shapes.count([7001, 4]) == 1
    lookups = [node.op for node in nodes(tmp_path / "exported") if "Gather" in node.op]
    assert set(lookups) == {"ResourceGather"}
