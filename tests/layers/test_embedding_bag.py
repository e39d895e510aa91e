"""`EmbeddingBag` against the float64 reference: forward, backward and the whole step."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tf_sparse_opt as tso
from support import harness, reference
from support.harness import KERAS_3, assert_close, assert_identical
from support.options import OPTIONS
from tf_sparse_opt.checks import MASKED
from tf_sparse_opt.core.bags import Spread

COMBINERS = ["sum", "mean", "sqrtn"]
RAGGED = [[3, 3, 0, 5], [], [0, 0], [1], [5, 2, 0]]
PADDED = [[*bag, *[0] * (4 - len(bag))] for bag in RAGGED]
TABLE = np.random.default_rng(0).normal(size=(9, 19))


def make(table=TABLE, front=KERAS_3, dtype="float32", **arguments):
    layer = front.ours.layers.EmbeddingBag(*table.shape, dtype=dtype, **arguments)
    layer.build((None, None))
    layer.set_weights([table])
    return layer


def in_form(form, lists, dtype):
    values = tf.constant(np.array([x for each in lists for x in each]).astype(dtype))
    ragged = tf.RaggedTensor.from_row_lengths(values, np.array([len(x) for x in lists], np.int64))
    if form == "sparse":  # In reverse, since nothing promises an order.
        sparse = ragged.to_sparse()
        return tf.SparseTensor(sparse.indices[::-1], sparse.values[::-1], sparse.dense_shape)
    return ragged if form == "ragged" else ragged.to_tensor()


def check_passes(path, form, bags, table, combiner, mask_zero, weighted, dtype="float32"):
    rng = np.random.default_rng(1)
    weights = [rng.uniform(0.5, 2, len(bag)) if weighted else np.ones(len(bag)) for bag in bags]
    gradient = rng.normal(size=(len(bags), table.shape[1]))
    with tf.device(path.device):
        layer = make(table, dtype=dtype, combiner=combiner, mask_zero=mask_zero)
        tso.SGD(fused=path.fused).build(layer.weights)

    def passes(ids, scales):
        leaf = getattr(scales, "values", scales)
        with tf.GradientTape() as tape:
            tape.watch(leaf)
            pooled = layer(ids, scales if weighted else None)
        of_table, of_weights = tape.gradient(
            pooled, [layer.weights[0], leaf], tf.cast(gradient, dtype)
        )
        of_weights = tf.reshape(of_weights, [-1]) if weighted else None
        return pooled, of_table.values, of_table.indices, of_weights

    inputs = in_form(form, bags, "int32"), in_form(form, weights, dtype)
    with tf.device(path.device):
        pooled, values, indices, of_weights = path.compile(passes)(*inputs)
    expected = reference.pool(table, bags, weights, combiner, mask_zero, gradient)
    real = indices.numpy() != MASKED
    dense, touched = reference.densify(
        (values.numpy()[real], indices.numpy()[real], 0), table.shape
    )
    expected_dense, expected_touched = reference.densify(expected[1], table.shape)
    assert_close([pooled, dense], [expected[0], expected_dense], dtype)
    assert_identical([touched], [expected_touched])
    if weighted:
        assert_close([of_weights[:: -1 if form == "sparse" else 1]], [expected[2]], dtype)


@pytest.mark.parametrize("form", ["padded", "ragged", "sparse"])
@pytest.mark.parametrize("combiner", COMBINERS)
@pytest.mark.parametrize("mask_zero, weighted", [(False, False), (True, False), (True, True)])
def test_both_passes(path, form, combiner, mask_zero, weighted):
    bags = PADDED if form == "padded" else RAGGED
    check_passes(path, form, bags, TABLE, combiner, mask_zero, weighted)


def test_under_xla_sparse_weights_at_other_places_give_nan():
    ids, weights = (in_form("sparse", bags, "int32") for bags in ([[1, 2], [3]], [[1], [2, 3]]))
    assert np.isnan(tf.function(make(), jit_compile=True)(ids, weights)).all()


@given(
    lengths=st.lists(st.integers(0, 40), min_size=1, max_size=6),
    shape=st.tuples(st.integers(1, 12), st.sampled_from([1, 7, 16, 33, 2100])),
    form=st.sampled_from(["padded", "ragged", "sparse"]),
    options=st.tuples(st.sampled_from(COMBINERS), st.booleans(), st.booleans()),
    dtype=st.sampled_from(["float32", "float64"]),
    seed=st.integers(0, 2**16),
)
@pytest.mark.parametrize("path", [harness.FUSED_EAGER, harness.PORTABLE_EAGER], ids=str)
def test_drawn_bags(path, lengths, shape, form, options, dtype, seed):
    rng = np.random.default_rng(seed)
    bags = [list(rng.integers(0, shape[0], lengths[0] if form == "padded" else n)) for n in lengths]
    check_passes(path, form, bags, rng.normal(size=shape), *options, dtype)


def test_only_the_last_axis_is_pooled():
    layer, flat = make(mask_zero=True), make(mask_zero=True)(np.array(PADDED[:4]))
    dense = tf.reshape(PADDED[:4], [2, 2, 4])
    for ids in (dense, tf.sparse.from_dense(dense)):
        assert_close([layer(ids), tf.function(layer)(ids)], [tf.reshape(flat, [2, 2, 19])] * 2)
    nested = layer(tf.ragged.constant([RAGGED[:1], RAGGED[1:4]]))
    assert nested.row_lengths().numpy().tolist() == [1, 3]
    assert_close([nested.flat_values, layer(np.array(PADDED[0]))], [flat, flat[0]])
    assert layer(tf.zeros([0, 4], tf.int32)).shape == (0, 19)


class Steps:
    """One table, read by a weighted bag, a plain bag and, with `also_rows`, row by row."""

    def __init__(
        self, front, path, name, dtype="float32", scaled=False, also_rows=False, **arguments
    ):
        self.front, self.also_rows, self.rng = front, also_rows, np.random.default_rng(2)
        with tf.device(path.device):
            self.layer = make(TABLE, front, dtype, combiner="mean", mask_zero=True)
            self.optimizer = getattr(front.ours, name)(
                harness.RATE, fused=path.fused, **{"idle_rows": "skip"} | arguments
            )
            if scaled:
                self.optimizer = front.ours.LossScaleOptimizer(self.optimizer, initial_scale=8.0)
            front.build(self.optimizer, self.layer.weights)
        if arguments.get("idle_rows") == "defer":
            arguments["idle_rows"] = "update"
        arguments.pop("master_weights", None)
        initial = [harness.as_array(self.layer.weights[0])]
        self.expected = reference.Reference(
            name, initial, harness.RATE, front.is_legacy, **arguments
        )
        self.function = path.compile(self.step)

    def step(self, ids, weights, pull):
        with tf.GradientTape() as tape:
            rows = self.layer(ids, weights) + self.layer(ids[:, :2])
            if self.also_rows:
                rows += tso.gather(self.layer.weights[0], ids[:, 0])
            loss = self.optimizer.scale_loss(tf.reduce_sum(tf.cast(rows, pull.dtype) * pull))
        gradients = tape.gradient(loss, self.layer.weights)
        self.optimizer.apply_gradients(zip(gradients, self.layer.weights, strict=True))
        return rows

    def batch(self):
        """Takes the step in the reference. Returns its inputs, and the rows that it read."""
        ids, weights = self.rng.integers(0, 7, (3, 3)), self.rng.integers(1, 5, (3, 3)) / 2
        pull, table = self.rng.normal(size=(3, 19)), self.expected.weights[0]
        masked = not self.front.is_legacy
        parts = [
            reference.pool(table, ids, weights, "mean", masked, pull),
            reference.pool(table, ids[:, :2], np.ones((3, 2)), "mean", masked, pull),
            reference.pool(table, ids[:, :1], np.ones((3, 1)), "sum", False, pull),
        ][: 2 + self.also_rows]
        values, indices = (np.concatenate([part[1][i] for part in parts]) for i in (0, 1))
        self.expected.step([(values, indices, 0)])
        inputs = tf.constant(ids), tf.constant(weights, tf.float32), tf.constant(pull, tf.float32)
        return inputs, sum(part[0] for part in parts)

    def check(self, slack=1, run=lambda function, inputs: function(*inputs)):
        for _ in range(6):
            inputs, rows = self.batch()
            seen = tf.cast(run(self.function, inputs), tf.float64)
            table = harness.as_array(self.layer.weights[0])
            assert_close([seen, table], [rows, self.expected.weights[0]], slack=slack)


@harness.each_optimizer
def test_whole_steps_of_every_rule(front, path, name, arguments):
    Steps(front, path, name, **arguments).check()


@harness.each_case
@pytest.mark.parametrize("mode", ["skip", "update", "defer"])
def test_every_kernel_in_every_mode(name, arguments, mode, recwarn):
    if mode == "defer":
        name = "Adam" if name in ("Ftrl", "Lion", "Nadam") else name
        arguments = {"beta_2": 0.9921875} if "Adam" in name else arguments
    arguments = arguments | {"weight_decay": 0.125, "idle_rows": mode}
    Steps(KERAS_3, harness.FUSED, name, **arguments).check()
    assert not [warning for warning in recwarn if "defer" in str(warning.message)]


@pytest.mark.parametrize("option", OPTIONS)
def test_every_option_with_loss_scaling_and_a_further_lookup(option):
    arguments = {k: v for k, v in OPTIONS[option].items() if k != "loss_scale_factor"}
    Steps(KERAS_3, harness.FUSED, "NovoGrad", scaled=True, also_rows=True, **arguments).check()


@pytest.mark.parametrize("name", ["AdamW", "RowwiseAdam"])
@pytest.mark.parametrize("path", [*harness.PATHS, harness.FUSED_EAGER], ids=str)
def test_deferred_on_every_path(path, name):
    arguments = {"weight_decay": 0.5, "gradient_accumulation_steps": 2, "idle_rows": "defer"}
    steps = Steps(KERAS_3, path, name, **arguments)
    steps.check()
    assert_identical([harness.stored(steps.layer.weights[0])[-1]], [np.float32(TABLE[-1])])


@pytest.mark.parametrize("dtype, slack", [("float16", 500), ("bfloat16", 4000)])
@pytest.mark.parametrize("master_weights", [False, True])
def test_16_bit_tables(path, dtype, slack, master_weights):
    Steps(KERAS_3, path, "SGD", dtype, master_weights=master_weights).check(slack)


@pytest.mark.parametrize("mode", ["skip", "defer"])
@pytest.mark.parametrize("device", ["CPU"])  # The fused kernel is for CPUs.
def test_two_replicas(mirrored, mode):
    with mirrored.scope():
        steps = Steps(KERAS_3, harness.FUSED, "Adam", scaled=True, idle_rows=mode)

    @tf.function(autograph=False)
    def on_both(*inputs):
        shares = mirrored.experimental_distribute_values_from_function(
            lambda context: [x[2:] if context.replica_id_in_sync_group else x[:2] for x in inputs]
        )
        return tf.concat(mirrored.experimental_local_results(mirrored.run(steps.step, shares)), 0)

    steps.check(run=lambda _, inputs: on_both(*inputs))
    assert rows_for_each_id(on_both.get_concrete_function(*steps.batch()[0])) == []


def rows_for_each_id(function):
    """The ops that are run and give rows of the table's width, more of them than there are bags."""
    graph = function.graph
    needed, queue = set(), [*graph.control_outputs, *(tensor.op for tensor in graph.outputs)]
    while queue:
        if (op := queue.pop()) not in needed:
            needed.add(op)
            queue += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
    wide = [x for op in needed for x in op.outputs if x.shape.rank and x.shape[-1] == 19]
    return [x.op.type for x in wide if (x.shape.num_elements() or np.inf) > 6 * 19]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("path", [harness.FUSED, harness.PORTABLE], ids=str)
def test_only_the_portable_path_has_a_row_for_each_id(front, path, dtype):
    steps = Steps(front, path, "Adam", dtype, scaled=True, global_clipnorm=1.0)
    function = steps.function.get_concrete_function(*steps.batch()[0])
    ours = {op.type for op in harness.all_operations(function.graph) if "Tso" in op.type}
    assert (rows_for_each_id(function) == []) == bool(ours) == (path is harness.FUSED)


def test_an_eager_step_forms_no_row_for_each_id(monkeypatch):
    layer, optimizer = make(combiner="sum"), tso.SGD(1.0)
    monkeypatch.setattr(Spread, "values", property(lambda _: pytest.fail("They were formed.")))
    with tf.GradientTape() as tape:
        pooled = layer(np.array([[1, 1, 2]]))
    optimizer.apply(tape.gradient(pooled, layer.weights), layer.weights)
    assert_close(layer.get_weights(), [TABLE - np.c_[[0, 2, 1, 0, 0, 0, 0, 0, 0]]])


@pytest.mark.parametrize("path", [harness.FUSED, harness.FUSED_EAGER], ids=str)
@pytest.mark.parametrize("kind", [tso.SGD, keras.optimizers.SGD])
@pytest.mark.parametrize("factor", [None, 3.0])
def test_a_stock_optimizer_or_a_changed_gradient(path, kind, factor):
    layer, optimizer = make(combiner="sum"), kind(1.0)

    def step():
        with tf.GradientTape() as tape:
            pooled = layer(np.array([[1, 1, 2]]), np.array([[1, 2, 4]]))
        (g,) = tape.gradient(pooled, layer.weights)
        if factor:
            g = tf.IndexedSlices(g.values * tf.expand_dims([factor], 1), g.indices + 1)
        optimizer.apply([g], layer.weights)

    path.compile(step)()
    change = np.c_[[0, 0, 9, 12, 0, 0, 0, 0, 0] if factor else [0, 3, 4, 0, 0, 0, 0, 0, 0]]
    assert_close(layer.get_weights(), [TABLE - change])


@pytest.mark.parametrize("path", [harness.FUSED, harness.PORTABLE], ids=str)
def test_bad_input_changes_nothing(front, path):
    steps = Steps(front, path, "Adam")
    specs = [tf.TensorSpec([None, None], dtype) for dtype in (tf.int64, tf.float32, tf.float32)]
    step = tf.function(steps.step, input_signature=specs, autograph=False)
    for ids, weights, message in [
        ([[1, 9]], [[1, 1]], "9.? is out of range"),
        ([[1, -1]], [[1, 1]], "-1.? is out of range"),
        ([[1, 2]], [[1]], "must have the shape"),
        ([[1, 2], [3, 4]], [[1, 1, 1, 1]], "must have the shape"),
    ]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=message.replace(" is", ".*is")):
            step(np.array(ids), np.float32(weights), tf.ones([len(ids), 19]))
    assert_identical(steps.layer.get_weights(), [np.float32(TABLE)])
    assert int(steps.optimizer.iterations.numpy()) == 0


@pytest.mark.parametrize("form", ["padded", "ragged", "sparse"])
def test_weights_of_another_shape_or_form(form):
    layer, ids = make(), in_form(form, [[1, 2], [3]], "int32")
    other = [[1], [1]] if form == "padded" else [[1], [1, 1]]
    another_form = in_form("ragged" if form == "padded" else "padded", [[1, 1], [1]], "float32")
    for weights in (in_form(form, other, "float32"), another_form):
        with pytest.raises(
            (ValueError, tf.errors.InvalidArgumentError), match="must have the shape"
        ):
            layer(ids, weights)


def test_the_gradient_of_the_weights_is_refused_once_the_table_has_changed():
    layer, weights = make(), tf.Variable([[1.0, 2.0]])
    with tf.GradientTape(persistent=True) as tape:
        pooled = layer(np.array([[1, 2]]), weights)
    tso.SGD().apply(tape.gradient(pooled, layer.weights), layer.weights)
    with pytest.raises(tf.errors.InvalidArgumentError, match="before you apply any"):
        tape.gradient(pooled, weights)


def test_forward_mode_and_vectorized_map():
    layer, ids = make(combiner="sum"), tf.constant(PADDED)
    with tf.autodiff.ForwardAccumulator(layer.weights[0].value, tf.ones(TABLE.shape)) as forward:
        pooled = layer(ids)
    assert_close([forward.jvp(pooled)], [np.full((5, 19), 4)])
    with tf.GradientTape() as tape:
        mapped = tf.vectorized_map(layer, ids)
    gradient = tf.convert_to_tensor(tape.gradient(mapped, layer.weights[0]))
    assert_close([mapped, gradient[:, 0]], [pooled, np.bincount(np.ravel(PADDED), minlength=9)])


def test_an_unknown_combiner(front):
    with pytest.raises(ValueError, match="`combiner` must be one of"):
        front.ours.layers.EmbeddingBag(9, 2, combiner="max")


def test_lora_and_quantized_tables():
    ids, layer = np.array(PADDED), make(mask_zero=True)
    layer.enable_lora(2)
    layer.lora_embeddings_b.assign(np.ones((2, 19)))
    merged = make(np.array(layer.embeddings), mask_zero=True)
    assert_close([layer(ids)], [merged(ids)])
    expected = merged(ids)
    merged.quantize("int8")
    assert_close([merged(ids)], [expected], slack=1000)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_fit_save_and_export_in_mixed_precision(jit_compile, tmp_path):
    keras.mixed_precision.set_global_policy("mixed_float16")
    ids, weights = keras.Input((4,), dtype="int64"), keras.Input((4,))
    bags = tso.layers.EmbeddingBag(7001, 8, mask_zero=True, combiner="sqrtn")(ids, weights)
    model = keras.Model([ids, weights], keras.layers.Dense(1, dtype="float32")(bags))
    optimizer = tso.LossScaleOptimizer(tso.RowwiseAdam(0.05, idle_rows="defer"), 64.0)
    model.compile(optimizer, "mse", jit_compile=jit_compile)
    x, y = [np.array(PADDED), np.ones((5, 4), np.float32)], np.float32([[1], [0], [0], [-1], [2]])
    assert tso.audit(model, x, y) == []
    losses = model.fit(x, y, epochs=30, verbose=0).history["loss"]
    assert losses[-1] < 0.1 * losses[0]
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "exported", verbose=False)
    assert b"Tso" not in (tmp_path / "exported/saved_model.pb").read_bytes()
    served = tf.saved_model.load(tmp_path / "exported")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close([served.serve(x), loaded(x)], [model(x)] * 2, slack=100)
