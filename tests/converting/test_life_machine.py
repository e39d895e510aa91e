"""Whatever is done with a model between its steps, it agrees with a stock twin."""

import contextlib
import io
import pickle
import tempfile
import warnings
from pathlib import Path

import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import tf_sparse_opt as tso
from support import harness
from support.stock_runs import STOCK, train

ROWS = 40
OPTIMIZERS = [
    ("Adam", {}),
    ("AdamW", {"weight_decay": 0.3, "gradient_accumulation_steps": 2}),
    ("SGD", {"momentum": 0.9, "use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 2}),
    ("Adagrad", {}),
    ("RMSprop", {"centered": True, "epsilon": 1e-3}),
    ("Nadam", {}),
]
any_optimizer = st.tuples(st.sampled_from(OPTIMIZERS), st.booleans())


class Life(RuleBasedStateMachine):
    @initialize(choice=any_optimizer, regularizer=st.sampled_from([None, "l2"]))
    def start(self, choice, regularizer):
        self.folder, self.regularizer, self.steps = tempfile.TemporaryDirectory(), regularizer, 0
        self.rows, self.model, self.twin = ROWS, self.new_model(ROWS), self.new_model(ROWS)
        self.compile(choice, False)

    def teardown(self):
        if hasattr(self, "folder"):
            self.folder.cleanup()

    def new_model(self, rows, layer=STOCK, seed=0):
        return harness.table_model(
            harness.KERAS_3, rows, layer=layer, seed=seed, embeddings_regularizer=self.regularizer
        )

    def new_optimizer(self, ours):
        ((name, arguments), scaled), module = self.choice, tso if ours else keras.optimizers
        optimizer = getattr(module, name)(0.05, **arguments)
        return module.LossScaleOptimizer(optimizer, 4.0, 3) if scaled else optimizer

    @property
    def is_ours(self):
        return type(self.model.optimizer).__module__.startswith("tf_sparse_opt")

    @rule(count=st.integers(1, 3))
    def step(self, count):
        steps = [(self.steps + i) % 8 for i in range(count)]
        self.steps += count
        train(self.model, steps, summed=not self.is_ours)
        train(self.twin, steps)

    @rule(defers=st.booleans())
    def convert(self, defers):
        (name, arguments), _ = self.choice
        mode = "defer" if defers and name != "Nadam" and "use_ema" not in arguments else None
        with contextlib.redirect_stdout(io.StringIO()):
            tso.convert(self.model, mode)
        inner = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        assert type(inner) is getattr(tso, name)

    @rule(choice=any_optimizer, ours=st.booleans())
    def compile(self, choice, ours):
        self.choice = choice
        self.model.compile(self.new_optimizer(ours), "mse")
        self.twin.compile(self.new_optimizer(False), "mse")

    @rule(ours=st.booleans())
    def clone(self, ours):
        weights, self.model = self.model.get_weights(), keras.models.clone_model(self.model)
        self.model.set_weights(weights)
        self.compile(self.choice, ours)

    @precondition(
        lambda self: self.is_ours and isinstance(self.model.layers[0], tso.layers.Embedding)
    )
    @rule(rows=st.integers(30, 50))
    def resize(self, rows):
        """No step looks up a row from 30 on, so the twin can keep its size."""
        tso.resize(self.model, {self.model.layers[0]: rows})
        self.rows = rows

    @rule(pickled=st.booleans())
    def save_whole(self, pickled):
        if pickled:
            self.model = pickle.loads(pickle.dumps(self.model))
        else:
            self.model.save(path := Path(self.folder.name) / "model.keras")
            self.model = keras.saving.load_model(path)

    @rule(
        way=st.sampled_from(["model.weights.h5", "model.keras", "checkpoint"]), built=st.booleans()
    )
    def move_to_a_new_model(self, way, built):
        path, new = str(Path(self.folder.name) / way), self.new_model(self.rows, None, seed=5)
        new.compile(self.new_optimizer(True), "mse")
        if built:
            new.optimizer.build(new.trainable_variables)
        if way == "checkpoint":
            tf.train.Checkpoint(model=self.model).write(path)
            tf.train.Checkpoint(model=new).read(path).expect_partial()
        else:
            (self.model.save if way == "model.keras" else self.model.save_weights)(path)
            new.load_weights(path)
        self.model = new

    @rule(
        way=st.sampled_from(["bare.weights.h5", "bare.keras", "checkpoint"]),
        layer=st.sampled_from([STOCK, None]),
    )
    def load_weights_that_have_no_optimizer(self, way, layer):
        """The optimizer goes on with the state that it has, as the twin's does."""
        path, source = str(Path(self.folder.name) / way), self.new_model(self.rows, layer, seed=7)
        if way == "checkpoint":
            tf.train.Checkpoint(model=source).write(path)
            tf.train.Checkpoint(model=self.model).read(path)
        else:
            (source.save if way == "bare.keras" else source.save_weights)(path)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The saved state.*the file holds none")
                self.model.load_weights(path)
        table, *others = source.get_weights()
        self.twin.set_weights([np.resize(table, (ROWS, table.shape[1])), *others])

    @invariant()
    def agrees(self):
        ours, theirs = ([w[:30] for w in m.get_weights()] for m in (self.model, self.twin))
        harness.assert_close(ours, theirs, slack=10)
        counts = (np.asarray(m.optimizer.iterations) for m in (self.model, self.twin))
        np.testing.assert_array_equal(*counts)


TestLife = Life.TestCase
TestLife.settings = hypothesis.settings(stateful_step_count=12)
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::UserWarning", "error:The saved state"),
]
