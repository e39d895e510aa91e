"""`audit` names each cause of table-sized work, nothing else, and changes nothing."""

import random
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness
from tf_sparse_opt import kernels
from tf_sparse_opt.core import stamps

ROWS, WIDTH = 500, 4
BYTES = ROWS * WIDTH * 4
X, Y = harness.table_data(8)
STOCK, ZERO = keras.layers.Embedding, keras.regularizers.L2(0.0)

pytestmark = pytest.mark.filterwarnings("ignore:`embeddings_regularizer`", "ignore:.*was wrapped")


def make(optimizer=None, rows=ROWS, **arguments):
    model = harness.table_model(harness.KERAS_3, rows, WIDTH, **arguments)
    model.compile(optimizer or tso.Adam(), "mse", metrics=["mae"], jit_compile=False)
    return model


class Custom(keras.Model):
    """A user's own table, read by `read(table, ids)`."""

    def __init__(self, read, shape=(ROWS, WIDTH), optimizer=None):
        super().__init__()
        self.read, self.table = read, self.add_weight(shape=shape, name="table")
        self(X)
        self.compile(optimizer or tso.Adam(), "mse", jit_compile=False)

    def call(self, ids):
        return tf.reduce_sum(self.read(self.table, ids)) * tf.ones_like(ids[:, :1], tf.float32)


def assert_causes(model, *expected):
    findings = tso.audit(model, X, Y)
    assert len(findings) == len(expected), findings
    for finding, cause in zip(findings, expected, strict=True):
        assert cause in finding.cause
        assert finding.variable == model.weights[0].path
        assert finding.bytes_per_step == model.weights[0].numpy().nbytes
    return findings


def test_a_clean_model_gives_an_empty_list():
    optimizer = tso.LossScaleOptimizer(tso.Adam(weight_decay=0.1, global_clipnorm=1, use_ema=True))
    keras.mixed_precision.set_global_policy("mixed_float16")
    model = make(optimizer, embeddings_constraint=keras.constraints.MaxNorm(axis=1))
    findings = tso.audit(model, X, Y)
    assert findings == [] and str(findings) == "No findings."


def test_layers_without_a_table_are_not_findings():
    dense = keras.layers.Dense(ROWS, kernel_regularizer="l2", kernel_constraint="max_norm")
    model = keras.Sequential([keras.Input((2,)), dense, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    assert tso.audit(model, X, Y) == []


def test_partial_fc_is_clean():
    x, labels = keras.Input((2,)), keras.Input((), dtype="int32")
    model = keras.Model([x, labels], tso.layers.PartialFC(ROWS, logits="arcface")(x, labels))
    model.compile(tso.SGD())
    assert tso.audit(model, [X.astype(float), X[:, 0]]) == []


@pytest.mark.parametrize(
    "arguments, cause, fix",
    [
        ({"layer": STOCK}, "stock Embedding", "tso.convert"),
        ({"embeddings_regularizer": "l2"}, "regularizer", "tso.convert"),
        ({"embeddings_regularizer": "l1"}, "regularizer", "weight_decay"),
        ({"layer": STOCK, "embeddings_regularizer": ZERO}, "stock Embedding", "tso.convert"),
        ({"embeddings_constraint": "max_norm"}, "constraint", "MaxNorm(axis=1)"),
        ({"optimizer": "adam"}, "stock optimizer Adam", "tso.convert"),
        ({"optimizer": "lamb"}, "stock optimizer Lamb", "an optimizer of tso"),
    ],
)
def test_one_cause(arguments, cause, fix):
    assert fix in assert_causes(make(**arguments), cause)[0].fix


def test_a_regularizer_of_zero_is_no_finding_and_costs_nothing():
    model = make(embeddings_regularizer=ZERO)
    assert_causes(model)
    assert harness.table_sized(harness.train_step_graph(model), ROWS) == []


def test_lora():
    assert_causes(make(lora_rank=2))
    (finding,) = [f for f in tso.audit(make(layer=STOCK, lora_rank=2), X, Y) if "convert" in f.fix]
    assert "stock Embedding" in finding.cause


def test_idle_rows():
    assert_causes(make(tso.Adam(idle_rows="update"), 70_000), 'idle_rows="update"')
    assert_causes(make(tso.SGD(momentum=0.9, idle_rows="defer")))
    model = make(tso.SGD(momentum=0.9, idle_rows="defer"), embeddings_constraint="non_neg")
    assert_causes(model, "it has a constraint")


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("select, causes", [(None, []), (["kernel"], ["stock optimizer Adam"])])
def test_a_table_is_judged_by_its_part_of_a_split_optimizer(select, causes, built):
    split = tso.SplitOptimizer(tso.Adagrad(), keras.optimizers.Adam(), select)
    model = make(tso.LossScaleOptimizer(split))
    if built:
        model.optimizer.build(model.trainable_variables)
    assert_causes(model, *causes)


def test_a_small_table_is_no_finding_for_its_idle_rows():
    for optimizer in (tso.Lion(), tso.Adam(idle_rows="update")):
        model = harness.table_model(harness.KERAS_3)
        model.compile(optimizer, "mse")
        assert_causes(model)


@pytest.mark.parametrize("fused", [None, False])
def test_a_whole_read_of_a_deferred_table_is_named_by_its_op(fused):
    optimizer = tso.Adam(idle_rows="defer", fused=fused)
    assert_causes(Custom(in_branch, optimizer=optimizer), "whole table (Sum)")


def test_the_stock_loss_scale_optimizer_that_compile_adds():
    keras.mixed_precision.set_global_policy("mixed_float16")
    assert_causes(make(), "stock LossScaleOptimizer")


@pytest.mark.parametrize("arguments", [{}, {"momentum": 0.9}, {"global_clipnorm": 1.0}])
def test_stock_sgd_is_a_finding_just_when_its_graph_is_table_sized(arguments):
    rows = 2 * stamps.histories()  # A table of any size has that many histories of idle steps.
    model = make(keras.optimizers.SGD(**arguments), rows)
    findings = tso.audit(model, X, Y)
    graph = harness.train_step_graph(model)
    assert bool(findings) == bool(harness.table_sized(graph, rows)) == bool(arguments)


def test_a_frozen_stock_embedding_counts_only_when_it_is_cast():
    assert_causes(make("adam", layer=STOCK, trainable=False))
    assert_causes(make(layer=STOCK, trainable=False, dtype="mixed_bfloat16"), "stock Embedding")


def tied(table, ids):
    return tf.matmul(tso.gather(table, ids[:, 0]), table, transpose_b=True)


def in_branch(table, ids):
    total = tf.cond(ids[0, 0] > 0, tf.function(lambda: tf.reduce_sum(table)), lambda: 0.0)
    return tso.gather(table, ids) + total


@pytest.mark.parametrize(
    "read, cause",
    [
        (tied, "tied weights or another use of the whole table (MatMul)"),
        (in_branch, "Sum"),
        (tf.gather, "read before a gather"),
        (lambda table, ids: keras.ops.take(table, ids, axis=0), "read before a gather"),
        (lambda table, ids: tso.gather(table, ids) + table[0], "StridedSlice"),
    ],
)
def test_a_users_own_reads(read, cause):
    assert_causes(Custom(read), cause)


@pytest.mark.parametrize("gather", [tf.gather, tso.gather])
def test_a_gather_on_axis_1(gather):
    model = Custom(lambda table, ids: gather(table, ids, axis=1), (WIDTH, ROWS))
    assert_causes(model, "gather on axis 1")


def test_custom_train_steps():
    class Columns(Custom):
        def train_step(self, data):
            ids = data[0][:, 0]
            columns = tso.gather(self.table, ids, axis=1)
            self.optimizer.apply([tso.ColumnSlices(2 * columns, ids)], [self.table])
            return {}

    class Densifies(Custom):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = self(data[0])
            gradient = tf.convert_to_tensor(tape.gradient(loss, self.table))
            self.second.apply_gradients([(gradient, self.table)])
            return {}

    assert_causes(Columns(lambda table, ids: tso.gather(table, ids, axis=1), (WIDTH, ROWS)))
    model = Densifies(tso.gather)
    model.second = keras.optimizers.Adagrad()
    assert_causes(model, "dense gradient", "stock optimizer Adagrad")
    assert not model.second.built


def test_missing_kernels(monkeypatch):
    monkeypatch.setattr(kernels, "_load", lambda: (None, "they are hidden"))
    warnings_given = kernels.warn_of_absence.cache_info()
    with tf.device("CPU"):
        (finding,) = tso.audit(make(), X, Y)
        assert tso.audit(make(tso.Adam(fused=False)), X, Y) == []
    assert "fused kernels" in finding.cause and finding.bytes_per_step == X.size * WIDTH * 4
    assert kernels.warn_of_absence.cache_info() == warnings_given


def test_mirrored(mirrored):
    with mirrored.scope():
        clean, stock = make(), make("adam", layer=STOCK)
    assert_causes(clean)
    assert_causes(stock, "stock Embedding", "stock optimizer")


def test_a_dataset_and_several_outputs():
    ids = keras.Input((2,), dtype="int32", name="ids")
    rows = keras.layers.Flatten()(STOCK(ROWS, WIDTH)(ids))
    model = keras.Model({"ids": ids}, [keras.layers.Dense(1, name=name)(rows) for name in "ab"])
    model.compile(tso.Adam(), {"a": "mse", "b": "mae"})
    data = tf.data.Dataset.from_tensor_slices(({"ids": X}, {"a": Y, "b": Y})).batch(3)
    assert len(tso.audit(model, data)) == 1
    assert model.metrics_names == ["loss"]


def test_all_causes_come_at_once_as_a_table():
    model = make("adam", layer=STOCK, embeddings_regularizer="l2", embeddings_constraint="max_norm")
    findings = assert_causes(model, "Embedding", "regularizer", "constraint", "optimizer")
    heading, _, first, *_ = str(findings).splitlines()
    assert heading.split() == ["variable", "cause", "bytes", "per", "step", "fix"]
    assert first.index("8.0 kB") == heading.index("bytes") and repr(findings) == str(findings)


@pytest.mark.slow
def test_nothing_changes():
    def build():
        keras.utils.set_random_seed(0)
        options = {"embeddings_regularizer": "l2", "activity_regularizer": "l2"}
        table = tso.layers.Embedding(ROWS, WIDTH, **options)
        rest = [keras.layers.Dropout(0.5), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
        model = keras.Sequential(
            [keras.Input((2,), dtype="int32"), table, keras.layers.Flatten(), *rest]
        )
        model.compile(tso.LossScaleOptimizer(tso.Adam()), "mse", metrics=["mae"], jit_compile=False)
        model(X)
        return model

    def state(model):
        variables = [*model.variables, *model.optimizer.variables, *model.metrics_variables]
        return [v.numpy() for v in variables] + [loss.numpy() for loss in model.losses]

    audited, untouched = build(), build()
    for trained in (False, True):
        python_seed = random.getstate()
        assert_causes(audited, "regularizer")
        assert random.getstate() == python_seed and audited.optimizer.built == trained
        assert audited.metrics_names == untouched.metrics_names
        harness.assert_identical(state(audited), state(untouched))
        for model in (audited, untouched):
            model.train_on_batch(X, Y)
            model(X)
    harness.assert_identical(state(audited), state(untouched))


def test_warnings_are_neither_given_nor_used_up():
    constrained = make(tso.LazyAdam(), embeddings_constraint="max_norm")
    deferring = Custom(tied, optimizer=tso.SGD(momentum=0.9, idle_rows="defer"))
    for model, message in (
        (constrained, "constraint of variable"),
        (deferring, "gradient is dense"),
    ):
        model.optimizer.build(model.trainable_weights)
        with warnings.catch_warnings(record=True) as given:
            warnings.simplefilter("always")
            assert len(tso.audit(model, X, Y)) == 1
        assert given == []
        with pytest.warns(UserWarning, match=message):
            harness.train_step_graph(model)


def test_models_that_cannot_be_audited():
    with pytest.raises(TypeError, match="Keras 2"):
        tso.audit(harness.table_model(harness.LEGACY), X, Y)
    with pytest.raises(ValueError, match=r"model\.compile"):
        tso.audit(harness.table_model(harness.KERAS_3), X, Y)
    with pytest.raises(ValueError, match="model is not built"):
        tso.audit(keras.Sequential([keras.layers.Dense(1)]), X, Y)
    with pytest.raises(TypeError, match="must be arrays"):
        tso.audit(make(), X.tolist(), Y)
    with pytest.raises(ValueError, match="needs the targets"):
        tso.audit(make(), X)
    with pytest.raises(ValueError, match="`y` must be None"):
        tso.audit(make(), tf.data.Dataset.from_tensors(X), Y)


def test_a_failed_trace_builds_nothing_and_leaves_the_model_whole():
    class Late(keras.Model):
        def __init__(self):
            super().__init__()
            self.late = keras.layers.Dense(1, name="late")

        def build(self, input_shape):
            self.table = self.add_weight(shape=(ROWS, WIDTH))

        def call(self, ids):
            return self.late(tso.gather(self.table, ids[:, 0]))

    model = Late()
    model.build(X.shape)
    model.compile(tso.Adam(), "mse", jit_compile=False)
    with pytest.raises(ValueError, match="layer 'late' is not built"):
        tso.audit(model, X, Y)
    assert not model.late.built
    assert np.isfinite(model.train_on_batch(X, Y)) and model.optimizer.iterations.numpy() == 1


class OwnStep(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self(data[0]) - data[1]))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        for metric in self.metrics:
            metric.update_state(loss.numpy() if self.run_eagerly else loss)
        return {metric.name: metric.result() for metric in self.metrics}


@pytest.mark.filterwarnings("ignore:The model's step runs only eagerly")
@pytest.mark.parametrize("eagerly", [False, True])
def test_a_step_with_its_own_metrics_and_a_generator(eagerly):
    layers = harness.table_model(harness.KERAS_3, layer=keras.layers.Embedding).layers
    model = OwnStep([keras.Input((2,), dtype="int32"), *layers])
    model.compile("adam", run_eagerly=eagerly)
    batches = (harness.table_data(4) for _ in range(2))
    assert len(tso.audit(model, batches)) == 2
    assert tso.audit(tso.convert(model), batches) == []
