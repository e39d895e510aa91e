"""On a GPU, stamps and sets of rows are kept as floats. Files hold integers, as on a CPU."""

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness
from support.options import OPTIONS
from support.replicas import Replicas

AS_ON_GPU, ON_CPU = harness.STATIC, harness.PORTABLE
SHAPE = (9, 2)
STEPS = [harness.random_sparse(np.random.default_rng(i), SHAPE, 3) for i in range(7)]


def started(front, path):
    return harness.Run(front, path, "Adam", [np.ones(SHAPE)], **OPTIONS["together"])


def checkpoint(run):
    return tf.train.Checkpoint(w=run.variables[0], optimizer=run.optimizer)


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("first, second", [(AS_ON_GPU, ON_CPU), (ON_CPU, AS_ON_GPU)], ids=str)
def test_a_checkpoint_moves_between_devices_in_mid_accumulation(
    front, first, second, built, tmp_path
):
    unbroken, resumed = started(front, first), started(front, second)
    for gradient in STEPS[:3]:
        unbroken.step(gradient)
    prefix = checkpoint(unbroken).write(tmp_path / "run")
    dtypes = tf.train.load_checkpoint(prefix).get_variable_to_dtype_map().values()
    assert tf.float64 not in dtypes
    checkpoint(resumed.build() if built else resumed).read(prefix)
    for gradient in STEPS[3:]:
        harness.assert_close(resumed.step(gradient).weights, unbroken.step(gradient).weights)
    unbroken.finalize()
    resumed.finalize()
    harness.assert_close(resumed.weights, unbroken.weights)


def test_mirrored_state_reads_and_takes_integers(front, mirrored):
    with AS_ON_GPU.scope():
        run = Replicas(front, mirrored, [np.ones(3)], lambda: front.ours.SGD(use_ema=True))
        for row in (0, 2):
            run.step([harness.sparse([1], [row])], [harness.sparse([1], [row])])
        (stamps,) = (v for v in front.state(run.optimizer) if "row_stamps" in v.name)
        assert (stamps.numpy().dtype, stamps.numpy().tolist()) == (np.int64, [0, 0, 1])
        stamps.assign([2, 1, 0])
        run.step([harness.sparse([1], [2])], [harness.sparse([1], [2])])
    assert stamps.numpy().tolist() == [2, 1, 2]


def test_a_saved_training_function_goes_on_from_the_same_state(tmp_path):
    module, ids = tf.Module(), tf.constant([0, 2, 0])
    module.w, module.optimizer = tf.Variable(tf.ones(3)), tso.SGD(0.5, **OPTIONS["together"])

    def train():
        module.optimizer.apply([tf.IndexedSlices(tf.ones(3), ids)], [module.w])

    module.train = tf.function(train, input_signature=[])
    with AS_ON_GPU.scope():
        module.train()
        tf.saved_model.save(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    for _ in range(4):
        module.train()
        loaded.train()
    assert module.w[0] < 1
    harness.assert_close([loaded.w.numpy()], [module.w.numpy()])
