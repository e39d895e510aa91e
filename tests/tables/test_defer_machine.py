"""A `"defer"` model and its `"update"` twin go through all that can happen to a table.

`TSO_EXAMPLES=2000` makes it a long run.
"""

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
from tf_sparse_opt.gathering import pool
from tf_sparse_opt.rules.adam_idle import HORIZON

pytestmark = pytest.mark.slow
ROWS, WIDTH = 30, 2
ALL = tf.range(ROWS, dtype=tf.int64)
#: The last optimizer never defers, and the one before it is Keras's own.
OPTIMIZERS = [
    ("SGD", {"momentum": 0.75, "l2": 0.125}),
    ("Adam", {}),
    ("Adam", {"amsgrad": True, "gradient_accumulation_steps": 2}),
    ("RMSprop", {"momentum": 0.5, "centered": True, "epsilon": 1e-2}),
    ("NovoGrad", {}),
    ("Ftrl", {"l1_regularization_strength": 0.125}),
    ("RowwiseAdam", {}),
    ("RowwiseAdagrad", {}),
    ("stock", {}),
    ("SGD", {"momentum": 0.5, "idle_rows": "skip"}),
]
SETTINGS = {
    "learning_rate": (0.01, 0.03125),
    "weight_decay": (0.0, 0.5),
    "epsilon": (1e-2, 1e-1),
    "beta_1": (0.5, 0.875),
    "beta_2": (0.995, 0.9995),
    "rho": (0.5, 0.875),
    "momentum": (0.25, 0.875),
    "nesterov": (False, True),
    "clipvalue": (None, 0.5),
}
any_optimizer = st.tuples(st.sampled_from(OPTIMIZERS), st.sampled_from([None, False]))
any_ids = st.lists(st.integers(0, ROWS - 3), min_size=3, max_size=3)
any_read = st.sampled_from("lookup whole inner columns mapped nested xla dataset".split())  # noqa: SIM905
any_place = st.integers(0, 7)


def traced(function, **arguments):
    return tf.function(function, autograph=False, **arguments)


def pick(items, place):
    return items[-1 - place % len(items)]


def is_comparable(variable):
    """A set of accumulated rows holds them in an order that depends on the mode."""
    return not variable.name.endswith(("_places", "_members"))


class Side:
    def __init__(self, mode):
        self.mode = mode
        initial = keras.initializers.RandomUniform(-1, 1, seed=0)
        self.layer = tso.layers.Embedding(ROWS, WIDTH, initial, dtype="float64")
        self.model = keras.Sequential([keras.Input((), dtype="int64"), self.layer])
        (self.table,) = self.model.weights
        self.optimizers, self.steps, self.reads, self.writes, self.saved = [], [], [], [], []
        self.datasets = []

    def add_optimizer(self, kind, fused):
        name, arguments = kind
        if name == "stock":
            inner = keras.optimizers.SGD(0.03125)
        else:
            arguments = {"idle_rows": self.mode, "weight_decay": 0.25, "fused": fused} | arguments
            inner = getattr(tso, name)(0.03125, **arguments)
        self.optimizers.append(tso.LossScaleOptimizer(inner, initial_scale=4.0))

    def step_of(self, optimizer):
        def step(ids, pull):
            with tf.GradientTape() as tape:
                rows = self.layer(ids[:1]) + pool(self.table, ids[None], None, "mean", False)
                loss = optimizer.scale_loss(tf.reduce_sum(pull * rows + 0.05 * rows**2))
            optimizer.apply(tape.gradient(loss, [self.table]), [self.table])
            return rows

        return step

    def new_read(self, kind):
        """A function without arguments that gives the whole table."""
        inner, earlier = self.table.value, list(self.reads)
        if kind == "dataset":
            data = tf.data.Dataset.from_tensors(ALL).map(self.layer)
            return lambda: data.get_single_element()
        return traced(
            {
                "lookup": lambda: self.layer(ALL),
                "whole": lambda: self.table * 1,
                "inner": lambda: tf.gather(inner, ALL),
                "columns": lambda: tso.gather(self.table, [0, 1], axis=1),
                "mapped": lambda: tf.vectorized_map(self.layer, ALL),
                "nested": lambda: earlier[-1]() if earlier else self.layer(ALL),
                "xla": lambda: self.layer(ALL),
            }[kind],
            jit_compile=kind == "xla",
        )

    def state(self):
        slots = [v for optimizer in self.optimizers for v in optimizer.variables]
        return [
            harness.as_array(variable) for variable in (self.table, *filter(is_comparable, slots))
        ]


class Twins(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.sides = self.deferring, self.updating = Side("defer"), Side("update")
        self.folder, self.quiet = tempfile.TemporaryDirectory(), warnings.catch_warnings()
        self.quiet.__enter__()
        warnings.simplefilter("ignore")

    def teardown(self):
        try:
            self.check_that_it_defers()
        finally:
            self.quiet.__exit__(None, None, None)
            self.folder.cleanup()

    def agree(self, action, writes=True):
        before = harness.stored(self.deferring.table)
        ours, theirs = (tf.nest.flatten(action(side)) for side in self.sides)
        for a, b in zip(ours, theirs, strict=True):
            if a is not None:
                np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6, equal_nan=False)
        if not writes:
            np.testing.assert_array_equal(harness.stored(self.deferring.table), before)

    @invariant()
    def every_variable_agrees_and_reading_it_writes_nothing(self):
        self.agree(lambda side: [side.layer(ALL), *side.state()], writes=False)

    @initialize(choice=any_optimizer, earlier=st.lists(any_read, min_size=1, max_size=3))
    def start(self, choice, earlier):
        for kind in earlier:  # Before any optimizer exists.
            self.trace_a_read(kind)
        self.agree(lambda side: side.add_optimizer(*choice))

    def check_that_it_defers(self):
        """Whatever has happened, a new optimizer defers, and earlier traces follow it."""
        self.agree(lambda side: side.add_optimizer(OPTIMIZERS[0], None), writes=False)
        self.agree(lambda side: side.layer.assign_rows(ALL, [1.0, -1.0]))
        self.step_eagerly(0, [0, 1, 1], False, [2, 2, 3])
        stale = harness.stored(self.deferring.table) != self.deferring.table.numpy()
        assert stale[4:].any(axis=1).sum() >= ROWS - 4 - 2  # Each step sweeps one row.
        self.call_every_read()

    @rule(choice=any_optimizer)
    def change_optimizer(self, choice):
        self.agree(lambda side: side.add_optimizer(*choice), writes=False)

    @rule(place=any_place, ids=any_ids, overflows=st.booleans(), again=any_ids)
    def step_eagerly(self, place, ids, overflows, again):
        for batch, pull in ((ids, np.inf if overflows else 1.0), (again, -1.0)):
            arguments = tf.constant(batch, tf.int64), tf.constant(pull, tf.float64)
            self.agree(lambda s, a=arguments: s.step_of(pick(s.optimizers, place))(*a))

    @rule(place=any_place, jit_compile=st.booleans(), ids=any_ids)
    def trace_a_step(self, place, jit_compile, ids):
        for side in self.sides:
            step = side.step_of(pick(side.optimizers, place))
            side.steps.append(traced(step, jit_compile=jit_compile))
        self.call_a_step(0, ids, 1.0)

    @precondition(lambda self: self.deferring.steps)
    @rule(place=any_place, ids=any_ids, pull=st.sampled_from([1.0, -2.0, np.inf]))
    def call_a_step(self, place, ids, pull):
        arguments = tf.constant(ids, tf.int64), tf.constant(pull, tf.float64)
        self.agree(lambda side: pick(side.steps, place)(*arguments))

    @precondition(lambda self: self.deferring.steps and self.deferring.reads)
    @rule(places=st.tuples(*[any_place] * 4), ids=any_ids, count=st.sampled_from([2, HORIZON // 2]))
    def nest_in_a_loop(self, places, ids, count):
        """Two steps with a read and perhaps a write between them, all traced earlier."""
        ids, pull = tf.constant(ids, tf.int64), tf.ones([], tf.float64)

        def run(side):
            def body(i, _):
                pick(side.steps, places[0])(ids, pull)
                seen = pick(side.reads, places[1])()
                if side.writes and count == 2:
                    pick(side.writes, places[2])()
                pick(side.steps, places[3])(ids[::-1] // 2, -pull)
                return i + 1, tf.reshape(seen, [ROWS, WIDTH])

            start = 0, tf.zeros([ROWS, WIDTH], tf.float64)
            return traced(lambda: tf.while_loop(lambda i, _: i < count, body, start))()

        try:
            self.agree(run)
        except ValueError as error:
            assert "in different ways" in str(error)

    @rule(places=st.tuples(any_place, any_place), ids=any_ids)
    def two_optimizers_in_one_function(self, places, ids):
        arguments = tf.constant(ids, tf.int64), tf.ones([], tf.float64)

        def run(side):
            steps = [side.step_of(pick(side.optimizers, place)) for place in places]
            both = traced(lambda: [step(*arguments) for step in steps])
            return both(), both()

        self.agree(run)

    @rule(kind=any_read)
    def trace_a_read(self, kind):
        for side in self.sides:
            # Within a function, TensorFlow does not order a dataset's reads among the writes.
            (side.datasets if kind == "dataset" else side.reads).append(side.new_read(kind))
        self.call_every_read()

    @rule()
    def call_every_read(self):
        self.agree(lambda side: [read() for read in side.reads + side.datasets], writes=False)

    @rule(place=any_place)
    def read_slots_in_a_function(self, place):
        def read(side):
            slots = list(filter(is_comparable, pick(side.optimizers, place).variables))
            return traced(lambda: [tf.convert_to_tensor(slot) for slot in slots])()

        self.agree(read, writes=False)

    @rule(place=any_place, name=st.sampled_from(list(SETTINGS)), which=st.integers(0, 1))
    def change_a_setting(self, place, name, which):
        for side in self.sides:
            inner = pick(side.optimizers, place).inner_optimizer
            if hasattr(inner, name) and hasattr(inner, "idle_rows"):
                setattr(inner, name, SETTINGS[name][which])

    @rule(place=any_place, mode=st.sampled_from(["skip", "update", None]))
    def change_idle_rows(self, place, mode):
        for side in self.sides:
            pick(side.optimizers, place).inner_optimizer.idle_rows = mode or side.mode

    @rule(row=st.integers(0, ROWS - 1), in_function=st.booleans())
    def assign_a_row(self, row, in_function):
        rows = tf.IndexedSlices(tf.ones([1, WIDTH], tf.float64), tf.constant([row]))

        def assign(side):
            def write():
                side.table.value.scatter_update(rows)

            side.writes += [traced(write)] * in_function
            side.writes[-1]() if in_function else write()

        self.agree(assign)

    @rule(place=any_place, ids=any_ids, how=st.sampled_from(["eager", "traced", "xla"]))
    def replace_rows(self, place, ids, how):
        def replace(side):
            optimizer = pick(side.optimizers, place)

            def write(ids):
                side.layer.assign_rows(ids, [0.5, -0.5])
                if optimizer.built and hasattr(optimizer.inner_optimizer, "idle_rows"):
                    optimizer.reset_rows(side.table, ids)

            (write if how == "eager" else traced(write, jit_compile=how == "xla"))(tf.constant(ids))

        self.agree(replace)

    @rule(place=any_place, slot=any_place, in_function=st.booleans())
    def halve_a_variable(self, place, slot, in_function):
        def halve(side):
            variables = [side.table, *pick(side.optimizers, place).variables]
            variable = pick([v for v in variables if v.shape == (ROWS, WIDTH)], slot)

            def write():
                variable.assign(variable / 2)

            (traced(write) if in_function else write)()

        self.agree(halve)

    @rule(place=any_place)
    def flush(self, place):
        self.agree(lambda side: pick(side.optimizers, place).flush())

    @rule(place=any_place, as_checkpoint=st.booleans())
    def save(self, place, as_checkpoint):
        def save(side):
            optimizer = pick(side.optimizers, place)
            path = str(Path(self.folder.name, f"{side.mode}{len(side.saved)}.weights.h5"))
            if as_checkpoint:
                checkpoint = tf.train.Checkpoint(table=side.table, slots=list(optimizer.variables))
                checkpoint.write(path)
                side.saved.append(lambda: checkpoint.read(path).assert_consumed())
            else:
                side.model.save_weights(path)
                side.saved.append(lambda: side.model.load_weights(path))

        self.agree(save, writes=False)

    @precondition(lambda self: self.deferring.saved)
    @rule(place=any_place)
    def load(self, place):
        for side in self.sides:
            pick(side.saved, place)()


TestTwins = Twins.TestCase
TestTwins.settings = hypothesis.settings(
    max_examples=max(hypothesis.settings().max_examples // 5, 1),
    stateful_step_count=20,
    phases=[hypothesis.Phase.generate],  # Shrinking would trace for many minutes.
)
