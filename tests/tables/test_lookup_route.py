"""Every lookup goes from its layer through `Table` to an op, and never turns back on the way."""

import contextlib
import itertools
import traceback
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from tf_sparse_opt.backends import choice
from tf_sparse_opt.tf_compat import tf_private

PACKAGE, IDS = Path(tso.__file__).parent, np.array([[1, 4, 4], [0, 1, 7]])
LAYERS = ["Embedding", "EmbeddingBag", "KeyedEmbedding", "KeyedEmbeddingBag"]


def files_on_the_stack():
    """Those of the package, from the layer's `call` down. Calls within one file count once."""
    frames = [f for f in traceback.extract_stack() if Path(f.filename).is_relative_to(PACKAGE)]
    frames = itertools.dropwhile(lambda frame: frame.name != "call", frames)
    names = (Path(frame.filename).relative_to(PACKAGE).as_posix() for frame in frames)
    return [name for name, _ in itertools.groupby(names)][:-1]  # The last is `watching_ops`.


@pytest.mark.parametrize("fused", [None, False])
@pytest.mark.parametrize("placement", ["replicated", "host", "sharded"])
@pytest.mark.parametrize("kind", LAYERS)
def test_no_file_is_entered_twice_and_the_back_end_is_chosen_once(
    kind, placement, fused, monkeypatch
):
    shards = 2 if placement == "sharded" else 1
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]) if shards > 1 else None
    with strategy.scope() if strategy else contextlib.nullcontext():
        layer = getattr(tso.layers, kind)(8, 2, placement=placement)
        model = keras.Sequential([keras.Input((3,), dtype="int64"), layer])
        model.compile(tso.Adam(idle_rows="defer", fused=fused), "mse", jit_compile=False)
    model.train_on_batch(IDS, np.ones((2, *model.output_shape[1:])))  # Steps are now pending.
    routes, choices, by_rank = [], [], choice._by_rank
    monkeypatch.setattr(choice, "_by_rank", lambda: choices.append(1) or by_rank())

    def note_read(op, _):
        if op in ("TsoGather", "TsoPool", "ResourceGather"):
            routes.append((op, files_on_the_stack()))

    with tf_private.watching_ops(note_read):
        layer(IDS)
    of_table = [(op, files) for op, files in routes if "tables/table.py" in files]
    kernel = "TsoPool" if kind.endswith("Bag") else "TsoGather"
    assert {op for op, _ in of_table} == {"ResourceGather" if fused is False else kernel}
    assert all(len(set(files)) == len(files) for _, files in of_table), of_table
    assert len(choices) == shards


def test_a_lookup_in_one_copy_has_its_gradient_there(mirrored):
    with mirrored.scope():
        copies = tf.Variable([1.0, 2.0]).values
    with tf.GradientTape() as tape:
        row = tso.gather(copies[1], [1])
    first, second = tape.gradient(row, copies)
    assert first is None and second.indices.numpy().tolist() == [1]
