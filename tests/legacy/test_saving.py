"""Saving, resuming and export on Keras 2."""

import json
import pickle

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import tf_sparse_opt as tso
from support import harness
from support import legacy_runs as run
from support.legacy_runs import scale_and_counters
from support.processes import python

pytestmark = pytest.mark.xdist_group("legacy_saving")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder, the state that was saved in it, and the state of an unbroken run."""
    folder = tmp_path_factory.mktemp("saved")
    model = run.write(folder)
    return folder, run.everything(model), run.everything(run.fit(run.make_model(), 2))


@pytest.fixture(scope="module")
def resumed(saved):
    python("-m", "support.legacy_runs", "resume", saved[0])
    return pickle.loads((saved[0] / "results.pickle").read_bytes())


@pytest.mark.slow
@pytest.mark.parametrize("way", [*run.EXACT, "backup"])
def test_new_process_equals_unbroken_run(saved, resumed, way):
    state, warnings = resumed[way]
    harness.assert_identical(state, saved[2])
    assert warnings == []


def test_saved_model_restores_into_a_built_optimizer(saved):
    model = run.make_model(seed=1)
    step(model.optimizer, model.trainable_variables)
    model.load_weights(saved[0] / "saved_model").expect_partial()
    harness.assert_identical(run.everything(model), saved[1])


@pytest.mark.parametrize("way", ["h5", "keras", "saved_model_alone", "weights", "checkpoint"])
def test_scale_and_counters_come_back(saved, way):
    optimizer = run.load(saved[0], way).optimizer
    assert type(optimizer) is tso.legacy.LossScaleOptimizer
    assert scale_and_counters(optimizer) == (512, 1, 1)
    assert optimizer.inner_optimizer.get_config() == pytest.approx(
        run.make_optimizer().inner_optimizer.get_config()
    )


def step(optimizer, variables):
    optimizer.apply_gradients([(tf.ones(variable.shape), variable) for variable in variables])


@pytest.mark.parametrize("way", run.LOSSY)
def test_formats_without_optimizer_state_restore_the_weights_and_start_at_step_0(saved, way):
    model = run.load(saved[0], way)
    harness.assert_identical(model.get_weights(), saved[1][:3])
    for _ in range(2):
        step(model.optimizer, model.trainable_variables)
    assert int(model.optimizer.iterations) == 2


@pytest.mark.filterwarnings("error::UserWarning")
def test_fresh_starts_that_lose_nothing_do_not_warn(tmp_path):
    model = run.make_model()
    model.save(tmp_path / "untrained.keras")
    model = tf_keras.models.load_model(tmp_path / "untrained.keras")
    model.set_weights(model.get_weights())
    step(model.optimizer, model.trainable_variables)
    clone = type(model.optimizer).from_config(model.optimizer.get_config())
    step(clone, model.trainable_variables)
    assert (int(clone.iterations), int(clone.dynamic_counter)) == (1, 1)


def restore_into(writer, reader, folder):
    source, target = tf.Variable(tf.ones([3, 2])), tf.Variable(tf.ones([3, 2]), name="table")
    writer.apply_gradients([(tf.reshape(tf.range(6.0), [3, 2]), source)])
    prefix = tf.train.Checkpoint(w=source, optimizer=writer).write(str(folder / "other"))
    tf.train.Checkpoint(w=target, optimizer=reader).read(prefix).expect_partial()
    step(reader, [target])


@pytest.mark.parametrize(
    "writer, reader, message",
    [
        (
            {"amsgrad": True},
            {},
            "holds slot 'vhat' of variable 'table:0', which this Adam does not",
        ),
        ({}, {"amsgrad": True}, r"resumes at step 1, but the slots \['vhat'\] .* not restored"),
    ],
)
def test_checkpoint_with_other_slots_warns(writer, reader, message, tmp_path):
    with pytest.warns(UserWarning, match=message):
        restore_into(tso.legacy.Adam(**writer), tso.legacy.Adam(**reader), tmp_path)


@pytest.mark.parametrize(
    "writer, reader", [("Adam", "NovoGrad"), ("NovoGrad", "Adam"), ("Adagrad", "RowwiseAdagrad")]
)
def test_checkpoint_with_a_slot_of_another_shape_raises(writer, reader, tmp_path):
    with pytest.raises(ValueError, match=f"{reader} needs shape .* of variable 'table:0'"):
        restore_into(getattr(tso.legacy, writer)(), getattr(tso.legacy, reader)(), tmp_path)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("built", [False, True])
@harness.each_optimizer
def test_every_optimizer_resumes_from_a_checkpoint(name, arguments, built, tmp_path):
    """With 16-bit tables, whose slots are float32 and whose rounding is seeded by the step."""
    rng = np.random.default_rng(0)
    weights = [rng.normal(size=(6, 3)), rng.normal(size=(5, 2))]
    steps = [[harness.random_sparse(rng, w.shape) for w in weights] for _ in range(2)]
    first, second = (
        harness.Run(
            harness.LEGACY, harness.FUSED_EAGER, name, weights, dtype="float16", **arguments
        )
        for _ in range(2)
    )
    writer, reader = (
        tf.train.Checkpoint(variables=each.variables, optimizer=each.optimizer)
        for each in (first, second)
    )
    first.step(*steps[0])
    prefix = writer.write(str(tmp_path / "run"))
    if built:
        second.step(*steps[1])
    status = reader.read(prefix)
    harness.assert_identical(
        second.step(*steps[1]).everything(), first.step(*steps[1]).everything()
    )
    status.assert_consumed()


class Trainer(tf.Module):
    def __init__(self):
        self.model = run.make_model(None)
        self.optimizer = run.make_optimizer()

    @tf.function(input_signature=[tf.TensorSpec([None, 2], tf.int32), tf.TensorSpec([None, 1])])
    def train(self, ids, targets):
        self.optimizer.minimize(
            lambda: tf.reduce_mean(tf.square(self.model(ids) - targets)),
            self.model.trainable_variables,
        )
        return self.model(ids)


WITHOUT_THE_PACKAGE = """
import json, sys
import tensorflow as tf

ids, targets, folders = json.loads(sys.argv[1])
ids, targets = tf.constant(ids), tf.constant(targets)
*models, trainer = map(tf.saved_model.load, folders)
served = [next(iter(m.signatures["serving_default"](ids).values())) for m in models]
trained = [trainer.train(ids, targets) for _ in range(4)]
assert not any(name.startswith("tf_sparse_opt") for name in sys.modules)
print(json.dumps([[x.numpy().tolist() for x in each] for each in (served, trained)]))
"""


@pytest.mark.slow
def test_saved_models_serve_and_train_without_the_package(saved, tmp_path):
    ids, targets = run.IDS[:4], run.TARGETS[:4]
    model, trainer = run.load(saved[0], "h5"), Trainer()
    model.export(str(tmp_path / "export"))
    trainer.train(ids, targets)  # Traced with the fused kernel, which must stay out of the file.
    tf.saved_model.save(trainer, str(tmp_path / "trainer"))
    folders = [tmp_path / "export", saved[0] / "saved_model", tmp_path / "trainer"]
    request = json.dumps([ids.tolist(), targets.tolist(), list(map(str, folders))])
    served, trained = json.loads(python("-c", WITHOUT_THE_PACKAGE, request).splitlines()[-1])
    harness.assert_close(served, [model(ids).numpy()] * 2)
    harness.assert_close(trained, [trainer.train(ids, targets).numpy() for _ in range(4)])
    assert not np.allclose(trained[0], trained[-1])

    names = [name for name, _ in tf.train.list_variables(f"{folders[0]}/variables/variables")]
    assert len(names) == len(model.weights) + 1  # The last is the object graph.
    graph = tf.saved_model.load(str(folders[0])).serve.concrete_functions[0].graph
    assert harness.table_sized(graph, 10) == []
