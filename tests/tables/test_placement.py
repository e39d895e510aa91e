"""Sharded tables and tables on the host train as one device does on the joined batch."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness, placed
from support.harness import assert_close, assert_identical
from support.options import OPTIONS
from support.placed import ROWS, WIDTH, Loop, model_on, strategy_of

PLACES = [(2, "sharded"), (3, "sharded"), (2, "host")]
on_replicas = pytest.mark.parametrize("count, placement", PLACES[1:])


@harness.each_optimizer
@pytest.mark.parametrize("count, placement", PLACES)
def test_every_rule(count, placement, name, arguments):
    Loop(count, placement, name, arguments).run()


@pytest.mark.parametrize("option", OPTIONS)
@on_replicas
def test_every_option(count, placement, option):
    Loop(count, placement, "NovoGrad", OPTIONS[option]).run()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, arguments",
    [
        ("NovoGrad", {**OPTIONS["together"], "fused": False}),
        ("RowwiseAdagrad", {**OPTIONS["together"], "idle_rows": "update"}),
        ("Adam", {"idle_rows": "defer", "weight_decay": 0.25}),
        ("SGD", {"idle_rows": "defer", "momentum": 0.5, **OPTIONS["accumulation"]}),
    ],
    ids=["together", "update", "defer", "defer_sums"],
)
@pytest.mark.filterwarnings("error::UserWarning")
@on_replicas
def test_traced(count, placement, name, arguments):
    Loop(count, placement, name, arguments, traced=True).run()


def test_with_the_default_collectives_of_one_strategy_after_another(monkeypatch):
    def default(count):
        return tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(count)])

    monkeypatch.setattr(placed, "strategy_of", default)
    for count in (3, 2):
        Loop(count, "sharded", "Adam", {"clipnorm": 1.0}, traced=True).run()


def test_in_the_form_for_gpus():
    with harness.STATIC.scope():
        Loop(3, "sharded", "Adam", {**OPTIONS["together"], "fused": False}).run()


@on_replicas
@pytest.mark.cuda
def test_a_step_is_whole_or_not_at_all(count, placement):
    loop = Loop(count, placement, "Adam", {}, True, lambda inner: tso.LossScaleOptimizer(inner, 8))
    loop.step([0, 1, 2, 4])
    loop.step([0, 1, 2, 5], factor=np.inf)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"Index\W+13\W.*has 13 rows"):
        loop.step([0, 1, 2, ROWS])
    loop.step([0, 1, 2, 5])
    assert int(loop.optimizer.skipped_steps.numpy()) == 1


@pytest.mark.parametrize("bad", [-1, ROWS])
def test_a_bad_index_in_a_gradient_changes_no_shard(bad):
    loop, gradient = Loop(3, "sharded", "SGD", {}), harness.sparse(np.ones((2, WIDTH)), [0, bad])
    gradients = [harness.to_tensorflow(gradient, "float32"), tf.ones(2)]
    with pytest.raises(tf.errors.InvalidArgumentError, match=rf"\[{bad}\].*has 13 rows"):
        loop.strategy.run(lambda: loop.optimizer.apply(gradients))
    loop.check()


def test_a_dense_gradient():
    loop, dense = (
        Loop(3, "sharded", "RowwiseAdam", {"clipnorm": 1.0}),
        np.arange(39.0).reshape(13, 3),
    )
    loop.strategy.run(lambda: loop.optimizer.apply([tf.constant(dense, tf.float32), tf.ones(2)]))
    loop.reference.step([3 * dense, [3, 3]])
    loop.check()


def split():
    tables = tso.RowwiseAdam(0.1, weight_decay=0.1, idle_rows="defer")
    return tso.LossScaleOptimizer(tso.SplitOptimizer(tables, keras.optimizers.SGD(0.1)), 8)


def fitted(count, placement, layer):
    mask_zero = layer is tso.layers.EmbeddingBag
    return placed.fit(model_on(count, placement, split, 7001, layer=layer, mask_zero=mask_zero))


#: One device is the yardstick of several cases, and is traced once.
yardstick = functools.cache(lambda run, *arguments: run(1, "replicated", *arguments))


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("layer", [tso.layers.Embedding, tso.layers.EmbeddingBag])
@pytest.mark.parametrize("count, placement", [*PLACES, (1, "host")])
def test_fit_equals_one_device_and_is_flat(count, placement, layer):
    single, model = yardstick(fitted, layer), fitted(count, placement, layer)
    assert_close(model.get_weights(), single.get_weights())
    ids = harness.table_data(6)[0]
    assert_close([model.predict(ids, verbose=0)], [single(ids).numpy()])
    graph = harness.train_step_graph(model)
    assert harness.table_sized(graph, 7001 // 3) == []
    updated_on = {op.device[-5:] for op in graph.get_operations() if op.type == "TsoApply"}
    assert updated_on == {f"CPU:{i}" for i in range(count if placement == "sharded" else 1)}
    assert list(tso.audit(model, *harness.table_data(6))) == []


@pytest.mark.parametrize("idle_rows", ["skip", "defer"])
@pytest.mark.parametrize(
    "count, placement, rows",
    [
        (2, "replicated", [1001] * 2),
        (2, "sharded", [501, 500]),
        (3, "sharded", [334, 334, 333]),
        (2, "host", [1001]),
    ],
)
def test_the_bytes_on_each_device(count, placement, rows, idle_rows):
    model = placed.train(model_on(count, placement, lambda: tso.Adam(idle_rows=idle_rows), 1001, 8))
    table = model.layers[0].embeddings
    slots = [model.optimizer.get_slot(table, name) for name in ("m", "v")]
    # Deferral keeps a few blank rows.
    np.testing.assert_allclose(
        placed.bytes_by_device([table, *slots]), np.array(rows) * 3 * 32, atol=140
    )


def test_hot_ids_in_order_spread_evenly():
    table = model_on(3, "sharded", rows=999).layers[0].embeddings
    table.assign(np.arange(999.0)[:, None] + np.zeros(WIDTH))
    firsts = [harness.stored(part)[:2, 0].tolist() for part in placed.parts_of(table.value)]
    assert firsts == [[0, 3], [1, 4], [2, 5]]


def classified(count, placement, logits):
    rng = np.random.default_rng(0)
    data = [rng.normal(size=(12, WIDTH)).astype("float32"), rng.integers(0, ROWS, 12)]
    model, head = placed.classifier(
        count, placement, lambda: tso.SGD(0.01), sample_rate=1.0, logits=logits, scale=2.0
    )
    model.fit(data, batch_size=6, shuffle=False, verbose=0)
    losses = model.predict(data, verbose=0)
    return [head.centers.numpy(), losses, *map(np.array, head.top_k(data[0], 5))]


@pytest.mark.parametrize("logits", ["plain", "arcface"])
@on_replicas
def test_partial_fc(count, placement, logits):
    assert_close(classified(count, placement, logits), yardstick(classified, logits))


def test_sharded_classes_are_scored_where_they_lie():
    """A sample of two classes leaves a shard without any."""
    model, head = placed.classifier(3, "sharded", tso.SGD, sample_rate=0.01)

    @tf.function
    def step(features, labels):
        with tf.GradientTape() as tape:
            tape.watch(features)
            loss = head(features, labels, training=True)
        return loss, tape.gradient(loss, features)

    data = tf.ones([1, WIDTH]), tf.constant([4])
    products = (
        op for op in step.get_concrete_function(*data).graph.get_operations() if op.type == "MatMul"
    )
    assert sorted(op.device[-1] for op in products) == list("000111222")
    assert all(np.isfinite(result).all() for result in step(*data))
    assert model.built


def test_a_tied_softmax_on_a_sharded_table():
    losses = []
    for count in (1, 2):
        with strategy_of(count).scope():
            initial = keras.initializers.RandomNormal(seed=0)
            table = tso.layers.Embedding(ROWS, WIDTH, initial, placement="sharded")
            head = tso.layers.SampledSoftmax(table, 5, "log_uniform", seed=0)
            rows, labels = table(tf.constant([1, 2])), tf.constant([3, 12])
            losses.append([head(rows, labels, training=mode).numpy() for mode in (True, False)])
    assert_close(*losses)


def test_16_bit_tables_constraints_and_regularizers():
    arguments = {"embeddings_constraint": keras.constraints.MaxNorm(0.5, axis=1)}
    with pytest.warns(UserWarning, match="regularizer"):
        models = [
            model_on(n, "sharded", lambda: tso.SGD(0.1), embeddings_regularizer="l2", **arguments)
            for n in (1, 3)
        ]
    assert_close(*(placed.train(model).get_weights() for model in models))
    models = [
        model_on(n, "sharded", lambda: tso.SGD(0.1, master_weights=True), dtype="float16")
        for n in (1, 2)
    ]
    assert_close(*(placed.train(model).get_weights() for model in models), slack=100)


def test_a_lookup_in_a_nested_function_or_a_branch():
    loop = Loop(2, "sharded", "SGD", {"weight_decay": 0.5})

    def step(look_up):
        def on_replica(ids):
            with tf.GradientTape() as tape:
                rows = look_up(ids) + loop.layer(ids)
            loop.optimizer.apply([tape.gradient(rows, loop.variables[0]), tf.zeros(2)])

        tf.function(lambda: loop.strategy.run(on_replica, (tf.constant([7, 2]),)))()

    with pytest.raises(ValueError, match="Look the rows up before"):
        step(lambda ids: tf.cond(ids[0] > 5, lambda: loop.layer(ids), lambda: tf.zeros([2, 3])))
    step(tf.function(lambda ids: loop.layer(ids)))
    loop.reference.step([harness.sparse(4 * np.ones((2, 3)), [7, 2]), [0, 0]])
    loop.check()


def test_a_subclassed_model_that_fit_builds_and_a_layer_that_was_frozen():
    class Model(keras.Model):
        def __init__(self, trainable):
            super().__init__()
            initial = keras.initializers.RandomNormal(seed=0)
            self.table = tso.layers.Embedding(
                ROWS, 1, initial, placement="sharded", trainable=trainable
            )

        def call(self, ids):
            return keras.ops.sum(self.table(ids), axis=1)

    results = []
    for count in (1, 2):
        with strategy_of(count).scope():
            model = Model(trainable=count == 1)
            model.compile(tso.SGD(0.1), "mse")
            model.evaluate(*harness.table_data(6, ROWS), verbose=0)
            before, model.table.trainable = model.get_weights(), True
            model.compile(tso.SGD(0.1), "mse")
        results.append(placed.fit(model).get_weights())
        assert len(placed.parts_of(model.table.embeddings.value)) == count
    assert_close(*results)
    assert (results[1][0] != before[0]).any()


def test_every_kind_of_write_reaches_the_shards():
    table = model_on(3, "sharded").layers[0].embeddings
    expected = table.numpy() + 1
    table.assign_add(1.0)
    table.value.scatter_update(tf.IndexedSlices(tf.zeros([1, WIDTH]), tf.constant([4])))
    expected[4] = 0
    assert_identical([table.numpy()], [expected])


def test_fewer_rows_than_devices():
    model = placed.train(model_on(3, "sharded", tso.Adam, rows=2), among=2)
    assert_close(
        model.get_weights(),
        placed.train(model_on(1, "sharded", tso.Adam, rows=2), among=2).get_weights(),
    )


def test_what_cannot_serve_a_placement_says_what_to_use():
    with pytest.raises(ValueError, match="`placement` must be one of"):
        tso.layers.PartialFC(3, placement="cpu")
    other = tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"])
    with other.scope(), pytest.raises(ValueError, match="Use `MirroredStrategy`"):
        tso.layers.Embedding(3, 1, placement="host").build()
    for model in (model_on(1, "host"), model_on(2, "sharded")):
        with pytest.raises(ValueError, match="jit_compile=False"):
            tf.function(model, jit_compile=True)(tf.constant([[0, 1]]))
    with pytest.warns(UserWarning, match="jit_compile=False"):
        model_on(1, "host").compile(tso.SGD(), "mse", jit_compile=True)
    mixing = keras.constraints.MaxNorm(axis=0)
    with pytest.raises(ValueError, match=r"MaxNorm\(axis=1\)"):
        placed.fit(model_on(2, "sharded", tso.SGD, embeddings_constraint=mixing))
    with pytest.raises(ValueError, match="A stock optimizer cannot train"):
        placed.fit(model_on(2, "host", lambda: tso.LossScaleOptimizer(keras.optimizers.SGD())))
    model = model_on(2, "host", lambda: tso.SGD(use_ema=True))
    data, swap = harness.table_data(6, ROWS), keras.callbacks.SwapEMAWeights()
    with pytest.raises(ValueError, match="Leave the callback out"):
        model.fit(*data, validation_data=data, callbacks=[swap], verbose=0)
