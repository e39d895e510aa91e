"""A lookup in a branch or a loop leaves unseen rows idle, and its cost is told once."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness, reference
from support.replicas import assert_replicas_identical
from tf_sparse_opt.engine import padding

ROWS, WIDTH = 9, 3
TABLE = np.random.default_rng(0).normal(size=(ROWS, WIDTH)).astype("float32")
#: A batch that starts with 0 does not take the branch. Rows 6 to 8 are never seen.
BATCHES = [[3, 1, 3], [0, 2, 2], [5, 4, 1]]
ARGUMENTS = {"weight_decay": 0.5, "beta_1": 0.75, "epsilon": 0.01}

pytestmark = pytest.mark.filterwarnings("error:.*is looked up in")


def absent():
    return tf.zeros([3, WIDTH])


def branch(read, ids):
    return tf.cond(ids[0] > 0, lambda: read(ids), absent)


def switch(read, ids):
    return tf.switch_case(tf.minimum(ids[0], 1), [absent, lambda: read(ids), absent])


def loop(read, ids):
    def body(i, total):
        return i + 1, total + tf.one_hot(i, 3)[:, None] * read(ids[i])

    return tf.while_loop(lambda i, _: i < 3, body, (0, absent()), maximum_iterations=3)[1]


def mapped(read, ids):
    return tf.map_fn(read, ids, fn_output_signature=tf.float32)


def converted(read, ids):
    @tf.function
    def inner(ids):
        rows = absent()
        for _ in tf.range(2):
            if ids[0] > 0:
                rows += read(ids) / 2
        return rows

    return inner(ids)


def everywhere(ids):
    return ids


def if_taken(ids):
    return ids if ids[0] else []


#: Each way to look up, and the ids that it looks up for a batch.
FORMS = {
    "cond": (branch, if_taken),
    "switch_case": (switch, if_taken),
    "while_loop": (loop, everywhere),
    "map_fn": (mapped, everywhere),
    "autograph_in_a_function": (converted, if_taken),
    "cond_in_a_function": (lambda read, ids: tf.function(branch)(read, ids), if_taken),
    "cond_and_outside": (
        lambda read, ids: tf.concat([branch(read, ids), read(ids)], 0),
        lambda ids: if_taken(ids) + ids,
    ),
    "loop_in_one_branch": (
        lambda read, ids: tf.cond(ids[0] > 0, lambda: loop(read, ids), lambda: read(ids)),
        everywhere,
    ),
}


class Trainer:
    """Minimises half the squares of the rows, so that the gradient of a row is the row."""

    def __init__(self, form, front=harness.KERAS_3, wrap=lambda x: x, read=tso.gather, **arguments):
        self.table, self.form = front.variable(TABLE), form
        self.read = lambda ids: read(self.table, ids)
        arguments = {"idle_rows": "skip"} | arguments
        self.optimizer = wrap(front.ours.Adam(harness.RATE, **ARGUMENTS, **arguments))
        front.build(self.optimizer, [self.table])

    def loss(self, ids):
        return tf.reduce_sum(self.form(self.read, ids) ** 2) / 2

    def gradient(self, ids, loss=None):
        with tf.GradientTape() as tape:
            value = (loss or self.loss)(ids)
        return tape.gradient(value, self.table)

    def apply(self, gradient):
        self.optimizer.apply_gradients([(gradient, self.table)])

    def step(self, ids):
        self.apply(self.gradient(ids))

    def check(self, step, seen, warns=1, clip=None):
        expected = reference.Reference("Adam", [TABLE], harness.RATE, clipvalue=clip, **ARGUMENTS)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for ids in BATCHES:
                step(tf.constant(ids))
                expected.step([harness.sparse(expected.weights[0][seen(ids)], seen(ids))])
                harness.assert_close([harness.as_array(self.table)], expected.weights)
        np.testing.assert_array_equal(self.table.numpy()[6:], TABLE[6:])
        told = [w for w in caught if "before the `tf.cond` or the loop" in str(w.message)]
        assert len(told) == warns


@pytest.mark.parametrize("name", FORMS)
def test_unseen_rows_stay_idle(name):
    form, seen = FORMS[name]
    trainer = Trainer(form)
    trainer.check(harness.FUSED.compile(trainer.step), seen)


@pytest.mark.parametrize("name", ["cond_and_outside", "while_loop"])
def test_every_path_and_front_end(name, front, path):
    form, seen = FORMS[name]
    with tf.device(path.device):
        trainer = Trainer(form, front, fused=path.fused)
        trainer.check(path.compile(trainer.step), seen)


@pytest.mark.parametrize("name", ["cond", "while_loop"])
def test_a_stock_lookup(name):
    form, seen = FORMS[name]
    trainer = Trainer(form, read=tf.gather)
    trainer.check(harness.FUSED.compile(trainer.step), seen)


def multi(optimizer):
    return tso.LossScaleOptimizer(keras.optimizers.MultiOptimizer(lambda _: optimizer), 1)


@pytest.mark.parametrize("name", ["cond_and_outside", "while_loop"])
@pytest.mark.parametrize("wrap", [lambda inner: tso.LossScaleOptimizer(inner, 1), multi])
def test_loss_scaling(name, wrap):
    form, seen = FORMS[name]
    trainer = Trainer(form, wrap=wrap)
    trainer.check(harness.FUSED.compile(trainer.step), seen)


def test_a_gradient_that_the_user_clips():
    trainer = Trainer(loop)
    step = tf.function(lambda ids: trainer.apply(tf.clip_by_value(trainer.gradient(ids), -1, 1)))
    trainer.check(step, everywhere, clip=1)


@pytest.mark.parametrize("name", ["cond", "while_loop"])
def test_replicas(name, front, mirrored):
    form, seen = FORMS[name]
    with mirrored.scope():
        trainer = Trainer(form, front)
    step = tf.function(lambda ids: mirrored.run(trainer.step, (ids,)), autograph=False)
    trainer.check(step, lambda ids: 2 * seen(ids))
    assert_replicas_identical(mirrored, [trainer.table])


def test_a_row_that_is_seen_beside_a_branch_moves_even_if_its_gradient_is_zero():
    trainer = Trainer(lambda read, ids: branch(read, ids) + 0 * read(ids))
    with pytest.warns(UserWarning, match="is looked up in"):
        tf.function(trainer.step)(tf.constant([0, 1, 2]))
    moved = (trainer.table.numpy() != TABLE).any(axis=1)
    assert np.flatnonzero(moved).tolist() == [0, 1, 2]


def test_an_eager_tape_around_a_traced_branch():
    trainer = Trainer(branch)
    loss = tf.function(trainer.loss)
    trainer.check(lambda ids: trainer.apply(trainer.gradient(ids, loss)), if_taken)


def test_slices_that_come_from_another_function():
    trainer = Trainer(branch)
    gradient, apply = tf.function(trainer.gradient), tf.function(trainer.apply)
    trainer.check(lambda ids: apply(gradient(ids)), if_taken, warns=0)


@pytest.mark.parametrize("path", [harness.FUSED, harness.FUSED_EAGER], ids=str)
def test_a_dense_gradient_from_another_function_warns_once(path):
    trainer = Trainer(loop)
    gradient = tf.function(trainer.gradient)(tf.constant(BATCHES[0]))
    with pytest.warns(UserWarning, match="every row is updated.* in one `tf.function`"):
        path.compile(trainer.apply)(gradient)
    trainer.apply(gradient)


@pytest.mark.parametrize(
    "form",
    [
        lambda read, ids: read(ids),
        lambda read, ids: tf.cond(ids[0] > 0, lambda: read(ids), lambda: read(ids + 0)),
        lambda read, ids: tf.vectorized_map(read, ids),
        lambda read, ids: read(ids) + 0 * tf.stop_gradient(branch(read, ids)),
    ],
    ids=["plain", "both_branches", "vectorized_map", "branch_without_a_gradient"],
)
def test_what_is_sparse_gets_no_op_and_no_warning(form):
    trainer = Trainer(form)
    step = harness.FUSED.compile(trainer.step)
    trainer.check(step, everywhere, warns=0)
    graph = step.get_concrete_function(tf.constant(BATCHES[0])).graph
    assert "Cumsum" not in {op.type for op in graph.get_operations()}


@pytest.mark.parametrize("form", [branch, loop])
@pytest.mark.parametrize("inside", [False, True])
def test_a_gradient_that_is_dense_by_right_moves_every_row(form, inside):
    def tied(table, ids):  # Its share of the gradient is zero, so only the graph tells.
        return 0 * tf.reduce_sum(table)

    def read(table, ids):
        return tso.gather(table, ids) + (tied(table, ids) if inside else 0)

    trainer = Trainer(
        lambda read, ids: form(read, ids) + (0 if inside else tied(trainer.table, ids)), read=read
    )
    tf.function(trainer.step)(tf.constant(BATCHES[0]))
    expected = reference.Reference("Adam", [TABLE], harness.RATE, **ARGUMENTS)
    expected.step([np.bincount(BATCHES[0], minlength=ROWS)[:, None] * TABLE])
    harness.assert_close([harness.as_array(trainer.table)], expected.weights)


def test_steps_per_execution_does_not_warn(front):
    model = harness.table_model(front)
    model.compile(front.ours.Adam(), "mse", steps_per_execution=2, jit_compile=False)
    model.fit(*harness.table_data(), batch_size=16, verbose=0)
    model.optimizer.apply_gradients([(tf.zeros_like(w), w) for w in model.trainable_weights])


@pytest.mark.parametrize("traced", [False, True])
def test_partial_fc_over_all_classes_does_not_warn(traced):
    head, optimizer = tso.layers.PartialFC(ROWS, chunk_size=4), tso.SGD(weight_decay=0.5)
    head.assign_kernel(TABLE.T)
    optimizer.build([head.centers])
    loss = tf.function(lambda: head(tf.zeros([1, WIDTH]), tf.constant([1])))

    def step():
        with tf.GradientTape() as tape:
            value = loss()
        optimizer.apply([tape.gradient(value, head.centers)], [head.centers])

    (tf.function(step) if traced else step)()
    harness.assert_close([head.centers.numpy()], [TABLE * (1 - 0.01 * 0.5)])


@pytest.mark.parametrize(
    "ids, expected",
    [
        ([], []),
        ([0, 1], [0, 0]),
        ([0, 1, 2], [1, 1, 1]),
        ([0, 0, 1, 2, 2, 0, 1, 2], [0, 1, 1, 1, 0, 1, 1, 1]),
        ([-1, 0, 1, 2, 3], [0, 1, 1, 1, 0]),
        ([0, 0, 2, 1, 2, -(2**63), 2**63 - 1], [0] * 7),
    ],
)
def test_finding_the_full_ranges(ids, expected):
    assert padding._in_full_range(tf.constant(ids, tf.int64), 3).numpy().tolist() == expected
