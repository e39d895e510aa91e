"""Days of a run: no step or edit is lost unless it is undone, and no table gets another's rows.

The reference is Adagrad in float64, on a dict of keys for each feature. Each feature has its own
keys, and the loss is linear, so the tables do not affect each other.
"""

import contextlib
import copy
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import tf_sparse_opt as tso

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
FEATURES, RATE, START, EPSILON = ("city", "item", "user"), 0.5, 0.1, 1e-7
seeds = st.integers(0, 2**16)
feature_lists = st.lists(st.sampled_from(FEATURES), min_size=1, max_size=2, unique=True)


class State(NamedTuple):
    #: For each feature and key: the weight and the accumulator.
    tables: dict
    steps: int = 0

    def after(self, batch, labels):
        tables = copy.deepcopy(self.tables)
        for feature, table in tables.items():
            for key in set(keys := batch[feature].tolist()):
                gradient = sum(y for k, y in zip(keys, labels, strict=True) if k == key) / len(keys)
                weight, total = table.get(key, (0.0, START))
                total += gradient**2
                table[key] = weight - RATE * gradient / np.sqrt(total + EPSILON), total
        return State(tables, self.steps + 1)


def keys_of(feature, seed, count):
    return 100 * FEATURES.index(feature) + np.random.default_rng(seed).integers(0, 6, count)


def build(features, has_dropout):
    """The tables are large enough for increments, and only their inputs have names."""
    inputs = {name: keras.Input((), dtype="int64", name=name) for name in features}
    tables = {name: tso.layers.KeyedEmbedding(1100, 1, "zeros") for name in features}
    rows = [tables[name](keys) for name, keys in inputs.items()]
    rows[-1] = keras.layers.Dropout(0.0)(rows[-1]) if has_dropout else rows[-1]
    model = keras.Model(inputs, sum(rows[1:], rows[0]))
    optimizer = tso.Adagrad(RATE, START, EPSILON)
    model.compile(
        optimizer, lambda labels, outputs: tf.reshape(labels, [-1, 1]) * outputs, run_eagerly=True
    )
    return model, tables


class Days(RuleBasedStateMachine):
    @initialize(features=feature_lists, limit=st.sampled_from([1, 2, None]))
    def start(self, features, limit):
        self.root, self.limit = Path(tempfile.mkdtemp()), limit
        #: The state of each save that was ever written, and the saves that must not be deleted.
        self.saved, self.pinned, self.started_from = {}, set(), set()
        self.base = None
        self.make(features, False)

    def teardown(self):
        shutil.rmtree(getattr(self, "root", ""), ignore_errors=True)

    def make(self, features, has_dropout):
        self.model, self.tables = build(features, has_dropout)
        self.manager = tso.CheckpointManager(self.model, self.root / "run", self.limit)
        self.state, self.awaits_restore = State({name: {} for name in features}), False

    def numbers(self):
        return [save.number for save in self.manager.saves()]

    def take(self, number):
        """Goes back to a save. If the features differ, only a warm start may."""
        saved = self.saved[number]
        if saved.tables.keys() == self.tables.keys():
            assert self.manager.restore(number) == number
        else:
            with pytest.raises(ValueError, match="warm_start"):
                self.manager.restore(number)
            self.make(list(self.tables), False)
            if not (kept := saved.tables.keys() & self.tables.keys()):
                self.make(list(saved.tables), False)
                self.take(number)
                return
            report = tso.warm_start(self.model, self.root / "run", save=number)
            assert sorted(report.loaded) == sorted(self.tables[name].name for name in kept)
            saved = State({name: saved.tables.get(name, {}) for name in self.tables}, saved.steps)
        self.state, self.base, self.awaits_restore = saved, number, False

    @precondition(lambda self: self.saved)
    @rule(features=st.none() | feature_lists, has_dropout=st.booleans(), by_hand=st.booleans())
    def new_process(self, features, has_dropout, by_hand):
        newest = max(self.saved)
        self.make(features or list(self.saved[newest].tables)[::-1], has_dropout)
        if by_hand or self.saved[newest].tables.keys() != self.tables.keys():
            self.take(newest)
        else:
            self.awaits_restore = True

    @rule(
        seed=seeds,
        epochs=st.integers(1, 2),
        fate=st.sampled_from(["ends", "is interrupted", "has a slip", "meets a NaN"]),
        with_manager=st.booleans(),
    )
    def fit(self, seed, epochs, fate, with_manager):
        batch = {name: keys_of(name, seed, 4) for name in self.tables}
        labels = np.random.default_rng(seed).normal(size=4).astype("f4")
        if self.awaits_restore:
            self.base, self.awaits_restore = max(self.saved), False
            self.state = self.saved[self.base]
        states = [self.state]
        for _ in range(epochs):
            states.append(states[-1].after(batch, labels.astype("f8")))

        def interrupt(batch, logs=None):
            if (
                fate == "is interrupted"
                and int(self.model.optimizer.iterations) == states[-2].steps
            ):
                raise KeyboardInterrupt

        where = (self.manager,) if with_manager else (self.root / "run", "epoch", self.limit)
        callbacks = [
            tso.callbacks.IncrementalCheckpoint(
                *where, label=f"fit {len(self.saved)} {self.state.steps}"
            ),
            keras.callbacks.LambdaCallback(on_train_batch_begin=interrupt),
        ]
        inputs = {"slip": labels} if fate == "has a slip" else batch
        data = tf.data.Dataset.from_tensors(
            (inputs, labels * (np.nan if fate == "meets a NaN" else 1))
        )
        error = {"ends": None, "is interrupted": KeyboardInterrupt}.get(fate, ValueError)
        with pytest.raises(error) if error else contextlib.nullcontext():
            self.model.fit(data, epochs=epochs, callbacks=callbacks, shuffle=False, verbose=0)

        taken = {"ends": epochs, "is interrupted": epochs - 1}.get(fate, 0)
        first, self.state = max(self.saved, default=0) + 1, states[taken]
        self.saved |= dict(enumerate(states[1 : 1 + taken], first))
        if taken:
            self.started_from, self.base = {self.base} - {None}, max(self.saved)
        if fate == "meets a NaN":
            with pytest.raises(ValueError, match="NaN"):
                self.manager.save()
            self.take(self.base) if self.base else self.make(list(self.tables), False)

    @precondition(lambda self: not self.awaits_restore)
    @rule(seed=seeds, removes=st.booleans())
    def edit(self, seed, removes):
        name = list(self.tables)[seed % len(self.tables)]
        key, tables = int(keys_of(name, seed, 1)[0]), copy.deepcopy(self.state.tables)
        _, total = tables[name].pop(key, (0.0, START))
        if removes:
            self.tables[name].remove([key])
        else:
            self.tables[name].assign([key], [seed / 1000])
            tables[name][key] = seed / 1000, total
        self.state = self.state._replace(tables=tables)

    @precondition(lambda self: not self.awaits_restore)
    @rule(seed=seeds)
    def step_without_the_callback(self, seed):
        batch, labels = {name: keys_of(name, seed, 4) for name in self.tables}, np.ones(4)
        self.model.train_on_batch(batch, labels)
        self.state = self.state.after(batch, labels)

    @precondition(lambda self: not self.awaits_restore)
    @rule(pin=st.booleans())
    def save(self, pin):
        self.base = self.manager.save(pin=pin)
        self.saved[self.base] = self.state
        self.pinned |= {self.base} if pin else set()

    @rule()
    def back_up(self):
        tso.CheckpointManager(self.model, tempfile.mkdtemp(dir=self.root)).save()

    @precondition(lambda self: self.saved)
    @rule(data=st.data())
    def roll_back(self, data):
        self.take(data.draw(st.sampled_from(self.numbers())))
        self.started_from = set()

    @invariant()
    def the_model_is_the_reference(self):
        assert int(self.model.optimizer.iterations) == self.state.steps
        for name, table in self.tables.items():
            (keys, rows), expected = table.items(), self.state.tables[name]
            assert keys.tolist() == sorted(expected)
            np.testing.assert_allclose(rows[:, 0], [expected[key][0] for key in keys], 1e-4, 1e-5)

    @invariant()
    def the_saves_that_matter_are_there(self):
        numbers = self.numbers()
        assert numbers[-1:] == sorted(self.saved)[-1:]
        assert self.pinned | self.started_from <= set(numbers)


TestDays = pytest.mark.slow(Days.TestCase)
TestDays.settings = hypothesis.settings(stateful_step_count=14)
