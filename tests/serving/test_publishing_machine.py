"""Whatever happens to the trainer and the folder, every server equals the model after a publish."""

import os
import shutil
import tempfile
from pathlib import Path

import hypothesis
import keras
import numpy as np
import pytest
from hypothesis import stateful
from hypothesis import strategies as st

import tf_sparse_opt as tso
from daily_serving import follow
from support.serving import assert_serves, names_in, number_of, sent_rows, step

ROWS, WIDTH = 300, 4
INPUTS = {
    "id": np.arange(ROWS),
    "key": np.arange(ROWS) % 12,
    "price": np.linspace(0, 4, ROWS, dtype="f4"),
}
some_ids = st.lists(st.integers(0, 11), min_size=1, max_size=4)


class Trainer:
    """One process of the job. `slope` and `bins` are attributes of ops, and no weights."""

    def __init__(self, folder, slope, bins, max_to_keep):
        inputs = {
            name: keras.Input((), dtype=str(x.dtype), name=name) for name, x in INPUTS.items()
        }
        self.table = tso.layers.Embedding(ROWS, WIDTH, name="table")
        self.keyed = tso.layers.KeyedEmbedding(8, WIDTH, name="keyed")
        self.leaky = keras.layers.LeakyReLU(slope)
        self.buckets = keras.layers.Discretization(list(bins))
        rows = self.leaky(self.table(inputs["id"])), self.keyed(inputs["key"])
        bucket = keras.ops.cast(self.buckets(inputs["price"]), "float32")
        self.model = keras.Model(inputs, keras.ops.hstack([*rows, bucket[:, None]]))
        self.optimizer = tso.AdamW(0.01, weight_decay=0.5, beta_1=0.1, idle_rows="defer")
        self.optimizer.build([self.table.embeddings])
        self.publisher = tso.Publisher(self.model, folder, max_to_keep=max_to_keep)


class Publishing(stateful.RuleBasedStateMachine):
    @stateful.initialize(max_to_keep=st.sampled_from([2, 1, None]))
    def start(self, max_to_keep):
        keras.utils.set_random_seed(0)
        self.folder, self.max_to_keep = Path(tempfile.mkdtemp()), max_to_keep
        self.slope, self.bins = 0.25, (1.0, 2.0)
        self.trainer = Trainer(self.folder, self.slope, self.bins, max_to_keep)
        self.servers, self.number, self.touched = [None], 0, set()
        #: The layers' settings in the newest export; None if a part of its entries is gone.
        self.exported = None
        self.publish(False)

    def teardown(self):
        shutil.rmtree(self.folder)

    @stateful.rule(ids=some_ids, keys=some_ids, publishes=st.booleans())
    def train(self, ids, keys, publishes):
        step(self.trainer.optimizer, self.trainer.table, ids, seed=self.number)
        self.trainer.keyed.remove(np.arange(12)[self.number % 2 :: 2])
        if self.trainer.keyed.stats()["keys"] + len(keys) <= 8:
            self.trainer.keyed.assign(np.unique(keys), np.full(WIDTH, self.number))
        self.touched |= set(ids)
        if publishes:
            self.publish(False)

    @stateful.rule(
        slope=st.sampled_from([0.25, 0.5]), bins=st.sampled_from([(1.0, 2.0), (1.0, 3.0)])
    )
    def edit_layers(self, slope, bins):
        self.slope, self.bins = slope, bins
        self.trainer.leaky.negative_slope, self.trainer.buckets.bin_boundaries = slope, list(bins)

    @stateful.rule(publishes=st.booleans())
    def restart_the_trainer(self, publishes):
        weights = self.trainer.model.get_weights()
        self.trainer = Trainer(self.folder, self.slope, self.bins, self.max_to_keep)
        self.trainer.model.set_weights(weights)
        if publishes:
            self.publish(False)

    @stateful.rule(data=st.data())
    def prune(self, data):
        """It leaves the newest entry or the newest export, which both show the last number."""
        names = names_in(self.folder)
        export = max((name for name in names if name.isdigit()), default="")
        marks = {name for name in (export, f"{self.number:08d}.npz") if name in names}
        if choices := [name for name in names if marks - {name}]:
            name = data.draw(st.sampled_from(choices))
            (shutil.rmtree if name.isdigit() else os.remove)(self.folder / name)
            self.exported = None if name >= export else self.exported

    @stateful.precondition(lambda self: len(self.servers) < 3)
    @stateful.rule()
    def start_a_late_server(self):
        self.servers.append(None)
        self.publish(False)

    @stateful.rule(full=st.sampled_from([False, False, False, True]))
    def publish(self, full):
        path, settings = self.trainer.publisher.publish(full), (self.slope, self.bins)
        assert number_of(path) == self.number + 1
        # These few small updates never outweigh an export.
        assert path.endswith(".npz") == (not full and self.exported == settings)
        self.number, self.exported = self.number + 1, settings
        if path.endswith(".npz"):
            places = [id(variable) for variable in self.trainer.model.variables]
            assert (
                set(sent_rows(path, places.index(id(self.trainer.table.embeddings))))
                <= self.touched
            )
        else:
            assert sum(map(str.isdigit, names_in(self.folder))) <= (self.max_to_keep or self.number)
        self.servers = [follow(self.folder, served) for served in self.servers]
        for served in self.servers:
            assert int(served.last_update()) == self.number
            assert_serves(served, self.trainer.model, INPUTS, atol=1e-8)


TestPublishing = pytest.mark.slow(Publishing.TestCase)
TestPublishing.settings = hypothesis.settings(
    stateful_step_count=12, max_examples=1 + hypothesis.settings.default.max_examples // 5
)
