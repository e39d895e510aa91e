"""Steps and layers under `enable_check_numerics` and under TensorFlow's NumPy modes."""

import numpy as np
import pytest
import tensorflow as tf

from support import every_step, harness, processes


@pytest.fixture
def checking_numerics():
    tf.debugging.enable_check_numerics()
    yield
    tf.debugging.disable_check_numerics()


@pytest.mark.usefixtures("checking_numerics")
class TestCheckNumerics:
    @pytest.mark.parametrize("path", [harness.FUSED_EAGER, harness.PORTABLE_EAGER], ids=str)
    def test_rules_and_options(self, path):
        every_step.rules(harness.KERAS_3, path)
        every_step.options(harness.KERAS_3, path)
        every_step.narrow_tables(harness.KERAS_3, path)

    @pytest.mark.parametrize("path", [harness.FUSED, harness.PORTABLE], ids=str)
    def test_traced_steps(self, front, path):
        every_step.loss_scaling(front, path)
        every_step.embedding(front, path)

    @pytest.mark.parametrize(
        "path", [harness.FUSED, harness.PORTABLE, harness.FUSED_EAGER], ids=str
    )
    def test_deferred_rows_and_bags(self, path):
        every_step.deferred(path)
        every_step.bags(path)

    @pytest.mark.parametrize("path", [p for p in harness.CUDA_PATHS if p.name != "xla"], ids=str)
    def test_the_kernels_of_a_gpu(self, path):
        every_step.deferred(path)
        every_step.bags(path)

    def test_partial_fc(self):
        every_step.partial_fc(harness.FUSED, ["arcface"])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_without_clipvalue_the_kernel_does_not_clip_infinity(dtype):
    run = harness.Run(harness.KERAS_3, harness.FUSED_EAGER, "SGD", [np.ones((2, 1))], dtype=dtype)
    assert run.step(harness.sparse([[np.inf]], [1])).weights[0].tolist() == [[1], [-np.inf]]


NUMPY_MODES = """
import tensorflow as tf
from support import every_step, speed
speed.speed_up()
for mode in [(False, "legacy"), (True, "legacy"), (False, "safe"), (True, "all")]:
    tf.experimental.numpy.experimental_enable_numpy_behavior(*mode)
    every_step.survey()
    print(mode)
"""


@pytest.mark.slow
def test_numpy_modes():
    """In a process of its own, since they cannot be turned off."""
    assert len(processes.python("-c", NUMPY_MODES).splitlines()) == 4
