"""Steps of every rule, option and layer, to be run under a global switch of TensorFlow."""

import warnings

import numpy as np
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness, reference
from support.options import OPTIONS

SHAPE = (7, 3)
IDS = np.array([[1, 4], [4, 0]])


def _steps(axis=0):
    rng = np.random.default_rng(0)
    steps = [[harness.random_sparse(rng, SHAPE, 4, axis), rng.normal(size=2)] for _ in range(4)]
    return [rng.normal(size=SHAPE), rng.normal(size=2)], steps


def rules(front, path, dtype="float32"):
    for name, arguments in harness.CASES:
        harness.check_against_reference(front, path, name, *_steps(), dtype, **arguments)


def options(front, path, dtype="float32", names=tuple(OPTIONS)):
    for name in names:
        # A tenth has no exact float32, so a detour through one shows in float64.
        arguments = {"beta_1": 0.7, "beta_2": 0.9, "epsilon": 0.1, **OPTIONS[name]}
        harness.check_against_reference(front, path, "Adam", *_steps(), dtype, **arguments)
    arguments = {"epsilon": 0.1, "clipnorm": 0.3, "weight_decay": 0.1, "l2": 0.1}
    harness.check_against_reference(front, path, "RowwiseAdagrad", *_steps(1), dtype, **arguments)


def narrow_tables(front, path):
    """With weights and gradients of zero, whose neighbours in 16 bits are a special case."""
    weights = np.array([[0.0, 1.0], [0.0, 0.0], [2.0, 2.0]])
    gradient = harness.sparse([[0, 1], [0, 0], [0, 1]], [0, 1, 0])
    for dtype in ("bfloat16", "float16"):
        for master_weights in (False, True):
            run = harness.Run(
                front, path, "SGD", [weights], 0.25, dtype, master_weights=master_weights
            )
            harness.assert_identical(run.step(gradient).weights, [[[0, 0.5], [0, 0], [2, 2]]])


def loss_scaling(front, path):
    weights, steps = _steps()

    def wrap(inner):
        return front.ours.LossScaleOptimizer(inner, initial_scale=4, dynamic_growth_steps=100)

    run = harness.Run(front, path, "Adam", weights, wrap=wrap, clipnorm=0.5)
    factor = 1 if front.is_legacy else 4  # Keras 2 unscales before `apply_gradients`.
    expected = reference.Reference(
        "Adam", weights, harness.RATE, front.is_legacy, clipnorm=0.5, loss_scale_factor=factor
    )
    for gradients in steps:
        expected.step(gradients)
        harness.assert_close(run.step(*gradients).weights, expected.weights)


def embedding(front, path):
    table = np.arange(21, dtype="float32").reshape(SHAPE)
    layer = front.ours.layers.Embedding(*SHAPE)
    layer.build((None,))
    layer.set_weights([table])
    optimizer = front.ours.SGD(0.5, weight_decay=0.5, idle_rows="skip", fused=path.fused)
    front.build(optimizer, layer.weights)

    def step(ids):
        with tf.GradientTape() as tape:
            rows = tf.cond(ids[0, 0] > 0, lambda: layer(ids), lambda: tf.zeros([2, 2, 3]))
        optimizer.apply_gradients([(tape.gradient(rows, layer.weights)[0], layer.weights[0])])
        return rows

    step = path.compile(step)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is looked up in")
        np.testing.assert_array_equal(step(tf.constant(IDS)), table[IDS])
        if path.traced:
            step(tf.constant(0 * IDS))
    expected = reference.Reference("SGD", [table], 0.5, weight_decay=0.5)
    expected.step([harness.sparse(np.ones((4, 3)), IDS.ravel())])
    harness.assert_close(layer.get_weights(), expected.weights)


def bags(path):
    """With an empty bag, whose divisor is zero."""
    table, ids = np.arange(21.0).reshape(SHAPE), np.array([[1, 4, 1], [0, 0, 0]])
    weights, pull = np.array([[0.1, 0.7, 0.3], [1, 1, 1]]), np.ones((2, 3))
    layer = tso.layers.EmbeddingBag(*SHAPE, mask_zero=True, combiner="sqrtn", dtype="float64")
    layer.build()
    layer.set_weights([table])
    optimizer = tso.SGD(0.5, fused=path.fused)
    optimizer.build(layer.weights)

    def step(ids, weights):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            pooled = layer(ids, weights)
        of_table, of_weights = tape.gradient(pooled, [layer.weights[0], weights])
        optimizer.apply([of_table], layer.weights)
        return pooled, tf.reshape(of_weights, [-1])

    results = [x.numpy() for x in path.compile(step)(tf.constant(ids), tf.constant(weights))]
    pooled, slices, of_weights = reference.pool(table, ids, weights, "sqrtn", True, pull)
    moved = table - 0.5 * reference.densify(slices, SHAPE)[0]
    harness.assert_close([*results, *layer.get_weights()], [pooled, of_weights, moved], "float64")


def deferred(path):
    """Of the pending steps of Adam and centered RMSprop: reads, the steps and a flush."""
    weights, steps = _steps()
    for name, arguments in {"Adam": {}, "RMSprop": {"centered": True, "momentum": 0.5}}.items():
        arguments |= {"weight_decay": 0.1, "epsilon": 0.1}
        run = harness.Run(
            harness.KERAS_3, path, name, weights, dtype="float64", idle_rows="defer", **arguments
        )
        expected = reference.Reference(name, weights, harness.RATE, idle_rows="update", **arguments)
        read = path.compile(lambda run=run: tso.gather(run.variables[0], np.arange(SHAPE[0])))
        for gradients in steps:
            harness.assert_close([read().numpy()], expected.weights[:1], "float64", 100)
            expected.step(gradients)
            run.step(*gradients)
        assert all(np.isfinite(each).all() for each in run.everything())
        run.optimizer.flush()
        harness.assert_close(
            [harness.stored(run.variables[0])], expected.weights[:1], "float64", 100
        )


def partial_fc(path, kinds=("plain", "arcface")):
    rng = np.random.default_rng(0)
    features, labels = rng.normal(size=(2, 3)).astype("float32"), np.array([4, 1])
    for kind in kinds:
        _partial_fc(path, kind, features, labels, rng.normal(size=SHAPE).astype("float32"))


def _partial_fc(path, kind, features, labels, centers):
    head = tso.layers.PartialFC(7, 1.0, logits=kind, scale=2.0, margin=0.0, chunk_size=4)
    head.assign_kernel(centers.T)

    def run(features, labels):
        with tf.GradientTape() as tape:
            losses = head(features, labels, training=True)
        gradient = tape.gradient(losses, head.centers)
        return losses, head(features, labels), *head.top_k(features, 5), gradient.values

    trained, evaluated, scores, classes, _ = path.compile(run)(features, labels)
    if kind != "plain":
        features, centers = (x / np.linalg.norm(x, axis=1)[:, None] for x in (features, centers))
    logits = 2.0 * features.astype(float) @ centers.T
    losses = np.log(np.exp(logits).sum(axis=1)) - logits[[0, 1], labels]
    best = np.argsort(-logits)[:, :5]
    assert trained.dtype == evaluated.dtype == scores.dtype == tf.float32
    harness.assert_close(
        [np.asarray(x) for x in (trained, evaluated, scores, classes)],
        [losses, losses, np.take_along_axis(logits, best, 1), best],
    )


def weak_tensors():
    """What `tf.constant` gives without a dtype in the NumPy modes "safe" and "all"."""
    for kind, axis in ((tf.IndexedSlices, 0), (tso.ColumnSlices, 1)):
        table = harness.KERAS_3.variable([[1.0, 1.0], [1.0, 1.0]])
        values = tf.constant([[1.0], [1.0]] if axis else [[1.0, 1.0]])
        optimizer = tso.SGD(tf.constant(0.25), momentum=tf.constant(0.5))
        optimizer.apply([kind(values, tf.constant([1]))], [table])
        moved = tso.gather(table, tf.constant([1, 0]), axis).numpy()
        assert np.moveaxis(moved, axis, 0).tolist() == [[0.75, 0.75], [1, 1]]


def survey():
    """Some of everything, in a few seconds."""
    for path in (harness.FUSED_EAGER, harness.PORTABLE_EAGER):
        rules(harness.KERAS_3, path)
        options(harness.KERAS_3, path, "float64", ["together", "update"])
        narrow_tables(harness.KERAS_3, path)
        deferred(path)
        bags(path)
    for front in harness.FRONTS:
        loss_scaling(front, harness.PORTABLE_EAGER)
        embedding(front, harness.FUSED)
    embedding(harness.KERAS_3, harness.XLA)
    deferred(harness.FUSED)
    partial_fc(harness.FUSED_EAGER)
    weak_tensors()
