"""Keyed layers in a custom loop, beside a model of them: a dict and the float64 reference.

As a script, `keyed.py FOLDER` writes the files that `tests/fixtures/v1/keyed` holds.
"""

import collections
import copy
import functools
import sys
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness, placed, reference

WIDTH = 3
#: The extremes, and keys that differ only in their high bits.
KEYS = [0, -1, 1, -(2**63), 2**63 - 1, 2**32, 2**22, 2**53, 2**53 + 1, 7, 8, 9, 10, 11]
UNKNOWN = len(KEYS)


def ints(keys):
    return tf.constant(np.array(keys, np.int64))


def layer_of(capacity, **arguments):
    initial = keras.initializers.RandomUniform(-1, 1)
    return tso.layers.KeyedEmbedding(capacity, WIDTH, initial, **{"seed": 5} | arguments)


@functools.cache
def first_rows():
    """The row that each of the keys starts with, from a table of another size and order."""
    return layer_of(99)(ints(KEYS[::-1]), training=True).numpy()[::-1]


@functools.cache
def unknown_row():
    """The row that keys without one start with, from a table of another size."""
    return layer_of(99)(ints([0])).numpy()[0]


def keys_of(layer):
    return set(layer.items()[0].tolist())


def rows_of_keys(weights):
    """Each key that a layer's weights store, with its row."""
    _, _, keys, stamps, *_ = weights
    return {(int(keys[row]), int(row)) for row in np.flatnonzero(stamps >> 23)}


class Expected:
    """The reference has a row for every key there is, which is reset when the key comes or goes."""

    def __init__(self, capacity, name, arguments, min_count=1, evict="lru", max_idle_steps=None):
        self.capacity, self.min_count = capacity, min_count
        self.evict, self.max_idle_steps = evict, max_idle_steps
        arguments = {key: value for key, value in arguments.items() if key != "fused"}
        table = np.r_[np.zeros((UNKNOWN, WIDTH)), [unknown_row()]]
        self.reference = reference.Reference(name, [table], harness.RATE, **arguments)
        #: For each key that has a row: its last step, and its sightings.
        self.held, self.counts = {}, collections.Counter()
        self.stats = collections.Counter()
        #: The steps that the layer has been taken back by, and the optimizer has not.
        self.undone = 0

    @property
    def step(self):
        return self.reference.calls - self.undone

    def go_back(self, earlier, unmoved):
        """Takes the weights of an earlier copy. Only the `unmoved` keys keep their state."""
        self.undone = self.reference.calls - earlier.step
        self.held, self.counts, self.stats = copy.deepcopy(
            (earlier.held, earlier.counts, earlier.stats)
        )
        self.reference.weights[0][:] = earlier.reference.weights[0]
        for row, key in enumerate(KEYS):
            if key not in unmoved:
                self.renew(key, earlier.reference.weights[0][row])

    def rows(self, keys):
        return [KEYS.index(key) if key in self.held else UNKNOWN for key in keys]

    def set_row(self, key, values):
        row = KEYS.index(key)
        self.reference.weights[0][row] = self.reference.averages[0][row] = values

    def renew(self, key, values=0.0):
        r, row, fresh = self.reference, KEYS.index(key), {}
        self.set_row(key, values)
        h, zeros = SimpleNamespace(rate=1.0, decay=0.0, keras_2=False), 0 * r.weights[0]
        reference.RULES[r.name][0](h, fresh, zeros, zeros, 1, **r.arguments)
        for name, state in r.state[0].items():
            if np.ndim(state) == 2:
                state[row] = fresh[name][row]
        for array in r.waiting.get(0, ()):
            array[row] = 0

    def admit(self, key, step, sightings, values):
        self.held[key] = [step, sightings]
        self.counts.pop(key, None)
        self.stats["admitted"] += 1
        self.renew(key, values)

    def drop(self, keys, why="evicted"):
        for key in list(keys):
            del self.held[key]
            self.stats[why] += 1
            self.renew(key)

    def look_up(self, keys):
        """Returns the reference's rows. Until `make_room`, there may be too many keys."""
        sightings = collections.Counter(keys)
        for key in sightings.keys() & self.held.keys():
            self.held[key] = [self.step, self.held[key][1] + sightings[key]]
        for key in [key for key in sightings if key not in self.held]:
            self.counts[key] += sightings[key]
            if self.counts[key] >= self.min_count:
                total, self.counts[key] = self.counts[key], self.min_count - 1
                fixed = [k for k in self.held if not self.evict or self.held[k][0] == self.step]
                if len(fixed) < self.capacity:
                    self.admit(key, self.step, total, first_rows()[KEYS.index(key)])
        self.stats["unknown"] += self.rows(keys).count(UNKNOWN)
        return self.rows(keys)

    def make_room(self, actual, spared):
        """Among keys of equal worth the layer may choose. `actual` are those that it kept."""
        gone = self.held.keys() - actual
        assert actual <= self.held.keys()
        assert len(gone) == max(len(self.held) - self.capacity, 0) and not gone & set(spared)
        worth = {k: v[::-1] if self.evict == "lfu" else v[:1] for k, v in self.held.items()}
        assert all(worth[a] <= worth[b] for a in gone for b in actual - set(spared))
        self.drop(gone)

    def end_step(self, rows, pull):
        self.reference.step([harness.sparse(pull, rows)])
        if self.max_idle_steps is not None:
            idle = {key: self.step - 1 - last for key, (last, _) in self.held.items()}
            self.drop(key for key in idle if idle[key] > self.max_idle_steps)


class Loop:
    """Each call changes both the layer and its model, and compares them."""

    def __init__(
        self, capacity, name, arguments, count=1, traced=False, wrap=None, placement=None, **policy
    ):
        self.strategy, self.rng = placed.strategy_of(count), np.random.default_rng(0)
        self.expected, self.traced = Expected(capacity, name, arguments, **policy), traced
        self.arguments = {**policy, "placement": placement or "replicated"}
        self.make = lambda: (wrap or (lambda x: x))(getattr(tso, name)(harness.RATE, **arguments))
        self.use(self.fresh_model())

    def fresh_model(self, **arguments):
        with self.strategy.scope():
            layer = layer_of(self.expected.capacity, **self.arguments, **arguments)
            model = keras.Sequential([keras.Input((), dtype="int64"), layer])
            model.compile(self.make())
            model.optimizer.build(model.trainable_variables)
        return model

    def use(self, model):
        self.model, self.layer, self.optimizer = model, model.layers[0], model.optimizer
        self.function = tf.function(self._run, reduce_retracing=True) if self.traced else self._run

    def _run(self, by_replica):
        def on_replica(*lookups):
            with tf.GradientTape() as tape:
                losses = (self.layer(keys, training=True) * pull for keys, pull in lookups)
                loss = self.optimizer.scale_loss(sum(map(tf.reduce_sum, losses)))
            self.optimizer.apply(
                tape.gradient(loss, self.layer.weights[:1]), self.layer.weights[:1]
            )

        values = self.strategy.experimental_distribute_values_from_function(
            lambda context: by_replica[context.replica_id_in_sync_group]
        )
        self.strategy.run(on_replica, values)

    def step(self, *lookups):
        """The replicas share out the keys of each lookup."""
        count, expected = self.strategy.num_replicas_in_sync, self.expected
        pulls = [self.rng.normal(size=(len(keys), WIDTH)) for keys in lookups]
        shares = [
            zip(
                np.array_split(np.array(keys, np.int64), count),
                np.array_split(pull, count),
                strict=True,
            )
            for keys, pull in zip(lookups, pulls, strict=True)
        ]
        self.function(
            [
                tuple((ints(keys), tf.constant(pull, tf.float32)) for keys, pull in own)
                for own in zip(*shares, strict=True)
            ]
        )
        rows = [row for keys in lookups for row in expected.look_up(keys)]
        expected.make_room(self._with_expiring(), [key for keys in lookups for key in keys])
        expected.end_step(rows, np.concatenate(pulls))
        self.check()

    def _with_expiring(self):
        """The keys that had rows just before the step ended, which the layer still stores."""
        stored = dict(rows_of_keys(self.layer.get_weights())).keys() & self.expected.held.keys()
        assert keys_of(self.layer) <= stored
        return stored

    def assign(self, keys):
        values, expected = self.rng.normal(size=(len(keys), WIDTH)), self.expected
        self.layer.assign(keys, values)
        for key, row in zip(keys, values, strict=True):
            if key in expected.held:
                expected.held[key][0] = expected.step - 1
                expected.set_row(key, row)
            else:
                expected.admit(key, expected.step - 1, 0, row)
        expected.make_room(keys_of(self.layer), keys)
        self.check()

    def remove(self, keys):
        self.layer.remove(keys)
        self.expected.drop(self.expected.held.keys() & set(keys), "removed")
        for key in keys:
            self.expected.counts.pop(key, None)
        self.check()

    def remember(self):
        return copy.deepcopy(self.expected), self.layer.get_weights()

    def go_back(self, remembered, restore=None):
        """`restore` gives the layer the remembered weights. By default `set_weights` does."""
        earlier, weights = remembered
        if self.expected.reference.o.use_ema:  # The averages take in the steps before the write.
            self.optimizer.get_slot(self.layer.embeddings, "average")
        unmoved = {key for key, _ in rows_of_keys(weights) & rows_of_keys(self.layer.get_weights())}
        restore() if restore else self.model.set_weights(weights)
        harness.assert_identical(self.layer.get_weights(), weights)
        self.expected.go_back(earlier, unmoved)
        self.check()
        return unmoved

    def resize(self, capacity):
        tso.resize(self.model, {self.layer: capacity})
        self.expected.capacity = capacity
        self.expected.make_room(keys_of(self.layer), [])
        self.use(self.model)
        self.check()

    def check(self, table=None):
        expected, (keys, rows) = self.expected, self.layer.items()
        table = expected.reference.weights[0] if table is None else table
        assert keys.tolist() == sorted(expected.held)
        looked_up = self.layer(ints(KEYS)).numpy()
        wanted = table[expected.rows(keys.tolist())], table[expected.rows(KEYS)]
        harness.assert_close([rows, looked_up], wanted, slack=4)
        stats = self.layer.stats()
        assert (stats["keys"], stats["steps"]) == (len(keys), expected.step)
        for name in ("admitted", "evicted", "removed", "unknown"):
            assert stats[name] == expected.stats[name], name

    def finish(self):
        self.optimizer.finalize_variable_values(self.layer.weights[:1])
        r = self.expected.reference
        self.check(r.averages[0] if r.o.use_ema else None)

    def run(self):
        """Keys repeat, stay away, are evicted and come back, also within one step."""
        a, b, c, d, e, f, g, *_ = KEYS
        for lookups in (
            ([a, b, a], [c]),
            ([d, b], [b]),
            ([], []),
            ([e, f], [a, a]),
            ([c], [g, d]),
            ([a, b], [e, c]),
            ([b], [b]),
        ):
            self.step(*lookups)
        self.finish()

    def run_there_and_back(self, save=lambda: None):
        """Of the keys that come back, `b` has kept its row, `a` has moved, and `c` was evicted.

        `save` may return the function that restores the layer.
        """
        a, b, c, d, e, f, *_ = KEYS
        self.step([a, c, b]), self.step([b, c]), self.step([b])
        remembered, restore = self.remember(), save()
        self.step([d, b]), self.step([e, b, d]), self.step([a, b, e, d])
        assert self.go_back(remembered, restore) == {b}
        self.step([b, f]), self.step([a, c, b]), self.step([c])
        self.finish()


def clicks(count, seed):
    """Users are strings, and bags of items are padded with 0. Later seeds have later items."""
    rng = np.random.default_rng(seed)
    users = tf.constant([f"üser {i}" for i in rng.integers(0, 30, count)])
    items = rng.integers(20 * seed + 1, 20 * seed + 60, (count, 4)) << 40
    items[:, 3] *= rng.integers(0, 2, count)
    data = {"user": users, "items": items}, rng.normal(size=(count, 1)).astype("f4")
    return tf.data.Dataset.from_tensor_slices(data).batch(8)


def recommender(seed=1, optimizer=None, **arguments):
    inputs = {
        "user": keras.Input((), dtype="string", name="user"),
        "items": keras.Input((4,), dtype="int64", name="items"),
    }
    users = tso.layers.KeyedEmbedding(
        20, WIDTH, key_dtype="string", evict="lfu", min_count=2, seed=seed, name="users"
    )
    items = tso.layers.KeyedEmbeddingBag(
        40, WIDTH, mask_key=0, max_idle_steps=3, seed=seed, name="bags", **arguments
    )
    both = keras.layers.Concatenate()([users(inputs["user"]), items(inputs["items"])])
    dense = keras.layers.Dense(1, kernel_initializer=keras.initializers.GlorotUniform(seed))
    model = keras.Model(inputs, dense(both))
    model.compile(optimizer or tso.AdamW(0.1, idle_rows="defer"), "mse")
    return model


def fit(model, seed):
    model.fit(clicks(48, seed), shuffle=False, verbose=0)
    return model


def state(model):
    return model.get_weights() + [harness.as_array(v) for v in model.optimizer.variables]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()  # Fails if it exists: a fixture is never written again.
    model = fit(recommender(), 0)
    model.save(folder / "model.keras")
    np.savez(folder / "state.npz", *state(model))
    np.savez(folder / "predicted.npz", model.predict(clicks(48, 0), verbose=0))
    np.savez(folder / "resumed.npz", *state(fit(model, 1)))
