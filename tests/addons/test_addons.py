"""`legacy` beside the real TensorFlow Addons, which needs TensorFlow 2.15 and so its own run."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_addons as tfa

import tf_sparse_opt as tso

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tf_sparse_opt", "ignore:The `lr`")
each_name = pytest.mark.parametrize("name", ["NovoGrad", "LazyAdam"])
CASES = [
    ("NovoGrad", {}, True),
    ("NovoGrad", {"weight_decay": 0.1, "grad_averaging": True, "epsilon": 0.01}, True),
    ("NovoGrad", {"amsgrad": True, "beta_2": 0.5}, False),  # Addons needs dense gradients for it.
    ("LazyAdam", {}, True),
    ("LazyAdam", {"beta_1": 0.5, "beta_2": 0.75, "epsilon": 0.01}, True),
]
each_case = pytest.mark.parametrize("name, arguments, sparse", CASES)


class Run:
    """A table and a dense vector. The gradients shrink, so that `amsgrad` matters."""

    def __init__(self, package, name, *args, sparse=True, **kwargs):
        rng = np.random.default_rng(0)
        self.variables = [tf.Variable(rng.normal(size=s).astype("f")) for s in [(8, 3), (4,)]]
        self.optimizer, self.sparse = getattr(package, name)(*args, **kwargs), sparse
        self.checkpoint = tf.train.Checkpoint(variables=self.variables, optimizer=self.optimizer)

    def apply(self, gradients):
        self.optimizer.apply_gradients(zip(gradients, self.variables, strict=True))

    def train(self, steps=range(4), traced=False):
        apply = tf.function(self.apply) if traced else self.apply
        for step in steps:
            rng = np.random.default_rng(step + 1)
            rows, vector = (tf.constant(rng.normal(size=s) / 2**step, "float") for s in [(5, 3), 4])
            ids = tf.constant(rng.integers(0, 4, 5))  # At least one is repeated.
            table = tf.IndexedSlices(rows, ids, tf.constant([8, 3], tf.int64))
            apply([table if self.sparse else tf.convert_to_tensor(table), vector])
        return self


def pair(name, *args, **kwargs):
    return Run(tso.legacy, name, *args, **kwargs), Run(tfa.optimizers, name, *args, **kwargs)


def assert_same(ours, theirs):
    for mine, other in zip(ours.variables, theirs.variables, strict=True):
        np.testing.assert_allclose(mine, other, rtol=0, atol=1e-5)


def assert_same_state(ours, theirs):
    for mine, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(np.broadcast_to(mine, other.shape), other, rtol=1e-4, atol=1e-6)


@each_case
@pytest.mark.parametrize("fused", [True, False])
def test_results_and_slots(name, arguments, sparse, fused):
    ours = Run(tso.legacy, name, 0.1, sparse=sparse, fused=fused, **arguments).train(traced=fused)
    theirs = Run(tfa.optimizers, name, 0.1, sparse=sparse, **arguments).train()
    assert_same(ours, theirs)
    assert ours.optimizer.get_slot_names() == theirs.optimizer.get_slot_names()
    for slot in theirs.optimizer.get_slot_names():
        assert_same_state(
            *([run.optimizer.get_slot(v, slot) for v in run.variables] for run in (ours, theirs))
        )
    assert_same_state(ours.optimizer.get_weights(), theirs.optimizer.get_weights())


@each_name
@pytest.mark.parametrize(
    "arguments",
    [
        dict,
        lambda: {"lr": 0.1},
        lambda: {"lr": 0.1, "decay": 0.5},
        lambda: {"learning_rate": lambda: 0.1},
        lambda: {"learning_rate": tf.keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)},
        lambda: {"learning_rate": tf.constant(0.1), "beta_1": tf.constant(0.5)},
        lambda: {"learning_rate": tf.Variable(0.1), "beta_2": tf.Variable(0.5)},
        lambda: {"learning_rate": np.float32(0.1), "epsilon": 0},
    ],
    ids=["defaults", "lr", "decay", "callable", "schedule", "tensor", "variable", "numpy"],
)
def test_ways_to_give_hyperparameters(name, arguments):
    assert_same(*(run.train() for run in pair(name, **arguments())))


@pytest.mark.parametrize(
    "name, arguments",
    [("NovoGrad", (0.1, 0.5, 0.75, 0.01, 0.1, True, False)), ("LazyAdam", (0.1, 0.5, 0.75, 0.01))],
)
def test_positional_arguments(name, arguments):
    assert_same(*(run.train() for run in pair(name, *arguments)))


@each_name
def test_hyperparameters_change_within_a_traced_function(name):
    runs = pair(name, 0.1)
    for run in runs:
        run.apply = tf.function(run.apply)
        run.train([0])
        run.optimizer.lr = 0.5
        run.optimizer.beta_1.assign(0.25)
        tf.keras.backend.set_value(run.optimizer.beta_2, 0.5)
        run.train([1, 2])
    assert_same(*runs)


@each_name
def test_minimize(name):
    runs = pair(name, 0.1)
    for run in runs:

        def loss(table=run.variables[0], vector=run.variables[1]):
            return tf.reduce_sum(tf.gather(table, [1, 1, 5]) ** 2) + tf.reduce_sum(vector**2)

        run.optimizer.minimize(loss, run.variables)
        with tf.GradientTape() as tape:
            value = loss()
        run.optimizer.minimize(value, run.variables, tape=tape)
        assert int(run.optimizer.iterations) == 2
    assert_same(*runs)


@each_name
def test_fit(name):
    weights = []
    for package in (tso.legacy, tfa.optimizers):
        tf.keras.utils.set_random_seed(0)
        layers = tf.keras.layers
        table = layers.Embedding(9, 3, input_length=2)
        model = tf.keras.Sequential([table, layers.Flatten(), layers.Dense(1)])
        model.compile(getattr(package, name)(0.05), "mse")
        ids = np.arange(24).reshape(12, 2) ** 2 % 7
        model.fit(ids, np.sin(ids[:, :1]), batch_size=4, shuffle=False, verbose=0)
        weights.append(model.get_weights())
    assert_same_state(*weights)


@each_case
def test_set_weights_takes_those_of_addons(name, arguments, sparse):
    ours, theirs = pair(name, 0.1, sparse=sparse, **arguments)
    ours.train([7])
    theirs.train(range(2))
    ours.optimizer.set_weights(theirs.optimizer.get_weights())
    for mine, other in zip(ours.variables, theirs.variables, strict=True):
        mine.assign(other)
    assert_same(ours.train([2, 3]), theirs.train([2, 3]))


@each_case
def test_config_of_addons(name, arguments, sparse):
    ours, theirs = pair(name, 0.1, sparse=sparse, decay=0.5, clipvalue=100.0, **arguments)
    config = theirs.optimizer.get_config()
    assert {key: ours.optimizer.get_config()[key] for key in config} == pytest.approx(config)
    assert ours.optimizer.get_config()["amsgrad"] == arguments.get("amsgrad", False)
    ours.optimizer = type(ours.optimizer).from_config(dict(config))
    theirs.optimizer = type(theirs.optimizer).from_config(dict(config))
    assert_same(ours.train(), theirs.train())


@each_case
@pytest.mark.parametrize("built", [False, True], ids=["before_first_step", "after_first_step"])
def test_checkpoint_of_addons_resumes(name, arguments, sparse, built, tmp_path):
    ours, theirs = pair(name, 0.1, sparse=sparse, **arguments)
    theirs.optimizer.lr = 0.25
    prefix = theirs.train(range(2)).checkpoint.write(str(tmp_path / "addons"))
    if built:
        ours.train([7])
    status = ours.checkpoint.read(prefix)
    assert_same(ours.train([2, 3], traced=not built), theirs.train([2, 3]))
    status.assert_consumed()
    assert_same_state(ours.optimizer.get_weights(), theirs.optimizer.get_weights())


def test_novograd_differs_in_where_the_average_starts():
    moved = []
    for package in (tso.legacy, tfa.optimizers):
        weight, optimizer = tf.Variable([1.0]), package.NovoGrad(0.1)
        for gradient in (0.0, 1.0):
            optimizer.apply_gradients([(tf.constant([gradient]), weight)])
        moved.append(float(weight[0]))
    assert moved == pytest.approx([0.9, -2.162], abs=1e-3)


@each_name
def test_clipping_differs_in_that_duplicates_are_summed_first(name):
    moments = []
    for package in (tso.legacy, tfa.optimizers):
        weight, optimizer = tf.Variable([1.0]), getattr(package, name)(beta_2=0.0, clipvalue=1.0)
        gradient = tf.IndexedSlices(tf.ones(2), tf.constant([0, 0]), tf.constant([1]))
        optimizer.apply_gradients([(gradient, weight)])
        moments.append(float(tf.reduce_sum(optimizer.get_slot(weight, "v"))))
    assert moments == [1, 4]
