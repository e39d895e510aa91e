"""Keyed tables on GPUs, tried on CPUs. The first CPU is the host, and two others are GPUs."""

import collections
import functools
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

import tf_sparse_opt as tso
from support import harness
from support.gpu_kernels import missing, needs_registry
from support.keyed import KEYS, WIDTH, Loop, ints, layer_of
from support.options import EMA
from support.replicas import assert_replicas_identical
from tf_sparse_opt.storage import variables
from tf_sparse_opt.tf_compat import compiled_calls

#: The portable path; and the default, where the CUDA kernels have their stand-in.
PATHS = {"portable": False} | ({"cuda": None} if "CPU" in harness.CUDA_DEVICES else {})
each_path = pytest.mark.parametrize("fused", PATHS.values(), ids=PATHS)
DEFER = {"momentum": 0.75, "idle_rows": "defer", "weight_decay": 0.25}
OPTIONS = {"momentum": 0.75, "idle_rows": "skip", "gradient_accumulation_steps": 2}
OPTIONS |= {**EMA, "ema_overwrite_frequency": 2}
LOOKUP = tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, WIDTH])


def is_off_host(placed):
    return not placed.device.endswith("CPU:0")


@pytest.fixture(autouse=True)
def _gpus():
    with mock.patch.object(variables, "is_on_gpu", is_off_host):
        yield


@functools.cache
def gpus(count):
    devices = [f"CPU:{1 + i}" for i in range(count)]
    return tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())


def loop_on(count, arguments, **more):
    """A loop with one traced step, of two lookups of any lengths."""
    loop = Loop(4, "SGD", arguments, gpus(count), **more)
    loop.function = tf.function(loop._run, input_signature=[[(LOOKUP, LOOKUP)] * count])
    return loop


@each_path
@pytest.mark.parametrize(
    "count, placement, arguments, policy",
    [
        (1, None, OPTIONS, {"evict": "lfu", "min_count": 2}),
        (2, None, DEFER, {}),
        (2, "sharded", DEFER, {}),
    ],
    ids=["one", "replicated", "sharded"],
)
def test_keys_are_evicted_and_come_back_as_on_the_host(count, placement, arguments, policy, fused):
    loop = loop_on(count, arguments | {"fused": fused}, placement=placement, **policy)
    loop.run()
    if placement is None and count > 1:
        assert_replicas_identical(gpus(count), [loop.layer.embeddings, *loop.optimizer.variables])


@pytest.mark.parametrize("placement", ["replicated", "sharded"])
def test_a_key_comes_back_whichever_lookups_are_traced(placement):
    """The lookups are outside the replicas, and so read only one copy."""
    with gpus(2).scope():
        layer = layer_of(2, placement=placement)
        layer.assign([1, 2], [[1.0] * WIDTH, [2.0] * WIDTH])
        layer.build()
    eager = functools.partial(layer, training=True)
    traced = tf.function(lambda keys: eager(keys), input_signature=LOOKUP[:1], autograph=False)
    for evict, bring_back in ((eager, traced), (traced, eager)):
        layer.remove(layer.items()[0])
        layer.assign([1, 2], [[1.0] * WIDTH, [2.0] * WIDTH])
        evict(ints([3]))
        (gone,) = {1, 2} - set(layer.items()[0])
        assert bring_back(ints([gone])).numpy().tolist() == [[gone] * WIDTH]
        if placement == "replicated":
            assert_replicas_identical(gpus(2), [layer.embeddings])
