"""A task of a cluster: eager steps, edits and rollbacks of a keyed table that is sharded."""

from unittest import mock

import keras

import tf_sparse_opt as tso
from support.clusters.launch import record
from support.keyed import KEYS, Loop, ints, layer_of
from tf_sparse_opt.storage import variables


def edits(strategy):
    """Each call compares the layer with the reference."""
    arguments = {"momentum": 0.75, "idle_rows": "defer", "weight_decay": 0.25}
    loop = Loop(4, "SGD", arguments, strategy, placement="sharded")
    loop.run_there_and_back()
    loop.assign(KEYS[9:11]), loop.remove(KEYS[:2]), loop.resize(3)
    loop.go_back(remembered := loop.remember(), lambda: loop.layer.set_weights(remembered[1]))
    return loop.layer.get_weights()


def coming_back(strategy):
    """On GPUs, an evicted key's weights wait beside its old row, which another worker may have."""
    with mock.patch.object(variables, "is_on_gpu", lambda _: True):
        arguments = {"momentum": 0.75, "idle_rows": "skip", "fused": False}
        loop = Loop(4, "SGD", arguments, strategy, traced=True, placement="sharded")
        loop.step(KEYS[:2], KEYS[2:4]), loop.step(KEYS[2:4], KEYS[2:4])
        loop.step(KEYS[4:6], KEYS[1::-1]), loop.step(KEYS[6:8], KEYS[:2])
        return loop.layer.get_weights()


def unknown_row(strategy, placement):
    """The workers draw different seeds, and the first one's holds."""
    keras.utils.set_random_seed(strategy.cluster_resolver.task_id)
    with strategy.scope():
        layer = layer_of(4, seed=None, placement=placement)
        layer.build()
    return layer(ints([0])).numpy()


if __name__ == "__main__":
    workers = tso.distribute.MultiWorkerMirroredStrategy()
    record("edits", edits, workers)
    record("coming_back", coming_back, workers)
    record("unknown", lambda: [unknown_row(workers, x) for x in ("replicated", "sharded")])
