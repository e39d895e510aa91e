import functools
import itertools
import os
import random
from unittest import mock

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# `make test-gpu` runs the cases that name a GPU. All others are about CPUs, and must see none.
ON_GPU = bool(os.environ.get("TSO_GPU"))
# `make test-cuda` runs those that name the CUDA kernels, on the host.
ON_STAND_IN = bool(os.environ.get("TSO_CUDA"))
if not ON_GPU:
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    # The tests compile hundreds of tiny programs, whose machine code need not be fast on a CPU.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # The tasks of a cluster share them.
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")  # TF32 has three digits. Subprocesses too.

import hypothesis
import keras
import pytest
import tensorflow as tf
import tf_keras
from _pytest import runner

pytest.register_assert_rewrite("support")

from support import cuda, harness, speed

# Several logical devices of each kind, so that mirrored tests run on any machine.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 3
)
_gpus = tf.config.list_physical_devices("GPU")
if len(_gpus) == 1:
    tf.config.set_logical_device_configuration(
        _gpus[0], [tf.config.LogicalDeviceConfiguration(memory_limit=2048)] * 2
    )
tf.config.set_soft_device_placement(False)
tf.config.experimental.enable_tensor_float_32_execution(False)

collect_ignore = [] if harness.CUDA_DEVICES else ["cuda"]

hypothesis.settings.register_profile(
    "quick",
    max_examples=int(os.environ.get("TSO_EXAMPLES", "25")),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")


class _FreshKeys:
    """Gives each `MirroredStrategy` of the process its own numbers for its collectives.

    TensorFlow starts them all at 1, and then holds a later strategy to the number of devices and
    the shapes of an earlier one. Which tests fail would depend on their order.
    """

    _bases = itertools.count(0, 1000)

    def __get__(self, strategy, kind):
        return next(self._bases)


tf.distribute.MirroredStrategy._collective_key_base = _FreshKeys()


def pytest_collection_finish():
    speed.speed_up()


def pytest_runtest_protocol(item, nextitem):
    return speed.with_room_for_frames(runner.pytest_runtest_protocol, item, nextitem)


def pytest_configure():
    if ON_GPU and not _gpus:
        raise pytest.UsageError("TSO_GPU is set, but TensorFlow finds no GPU.")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="the first case of each test not slow")


@pytest.hookimpl(trylast=True)  # After `-k` has chosen.
def pytest_collection_modifyitems(config, items):
    kept = list(items)
    if ON_GPU:
        kept = [item for item in kept if "GPU" in item.name or item.get_closest_marker("gpu")]
    if config.getoption("quick"):
        first = {(item.parent, item.originalname): item for item in reversed(kept)}
        kept = [item for item in reversed(first.values()) if not item.get_closest_marker("slow")]
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept


@pytest.fixture(autouse=ON_STAND_IN, scope="session")
def _stand_in_for_a_gpu():
    with cuda.on_host():
        yield


@pytest.fixture
def beside_a_gpu(monkeypatch):
    """Keras 3 resolves `jit_compile="auto"` as on a machine with a GPU, even without one."""
    resolve, gpu = keras.Model._resolve_auto_jit_compile, tf.config.PhysicalDevice("", "GPU")

    def with_a_gpu(model):
        with mock.patch.object(tf.config, "list_physical_devices", lambda: [gpu]):
            return resolve(model)

    monkeypatch.setattr(keras.Model, "_resolve_auto_jit_compile", with_a_gpu)


@pytest.fixture(params=harness.FRONTS, ids=str)
def front(request):
    return request.param


@pytest.fixture(params=harness.PATHS, ids=str)
def path(request):
    """Each way to run a step, on each kind of device present."""
    return request.param


@pytest.fixture(params=harness.DEVICES)
def device(request):
    return request.param


@functools.cache
def _mirrored_on(device):
    return tf.distribute.MirroredStrategy([f"{device}:0", f"{device}:1"])


@pytest.fixture
def mirrored(device):
    return _mirrored_on(device)


@pytest.fixture(autouse=True)
def _fresh_process_state():
    random.seed(0)  # Initializers and layers without a seed draw theirs from it.
    yield
    keras.mixed_precision.set_global_policy("float32")
    tf_keras.mixed_precision.set_global_policy("float32")
