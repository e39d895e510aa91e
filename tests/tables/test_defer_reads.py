"""Every way to read a deferred table gives its rows as they would be by now, and writes nothing."""

import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import tf_sparse_opt as tso
from support import harness
from support.deferred import BATCHES, INITIAL, ROWS, compile_, expected, make, train
from support.harness import assert_close, assert_identical

pytestmark = pytest.mark.filterwarnings("error:.*defer")

ALL, SPEC = tf.range(ROWS, dtype=tf.int64), tf.TensorSpec([ROWS], tf.int64)


def is_pending(model):
    return not np.allclose(harness.stored(model.weights[0]), model.get_weights()[0])


def ops_of(graph):
    definition = graph.as_graph_def()
    inner = [node for function in definition.library.function for node in function.node_def]
    return {node.op for node in (*definition.node, *inner)}


def traced(function, **arguments):
    concrete = tf.function(function, autograph=False, **arguments).get_concrete_function(SPEC)
    return lambda: concrete(ALL)


def in_dataset(model):
    data = tf.data.Dataset.from_tensors(ALL).map(model)
    return lambda: next(iter(data))


def as_argument(model):
    read = tf.function(lambda variable: variable * 1)
    return lambda: read(model.weights[0].value)


#: Each prepares a read, which is called later.
READS = {
    "function": traced,
    "nested": lambda model: traced(lambda _, inner=traced(model): inner()),  # noqa: B008
    "xla": lambda model: traced(model, jit_compile=True),
    "dataset": in_dataset,
    "predict": lambda model: lambda: model.predict_on_batch(ALL),
    "vectorized_map": lambda model: traced(lambda ids: tf.vectorized_map(model.layers[0], ids)),
    "whole": lambda model: traced(lambda _: model.weights[0] + 0),
    "argument": as_argument,
    "numpy": lambda model: model.weights[0].value.numpy,
    "eager_op": lambda model: lambda inner=model.weights[0].value: tf.raw_ops.Identity(input=inner),
    "slice": lambda model: lambda inner=model.weights[0].value: inner[:],
    "gather_nd": lambda model: lambda: tf.gather_nd(model.weights[0].value, ALL[:, None]),
    "stock_lookup": lambda model: lambda: tf.nn.embedding_lookup(model.weights[0].value, ALL),
    "result_of_assign": lambda model: model.weights[0].value.assign(INITIAL).numpy,
}


@pytest.mark.parametrize("fused", [None, False])
def test_reads_that_were_prepared_before_any_optimizer_existed(fused):
    model = make(mode=None)
    reads = {name: prepare(model) for name, prepare in READS.items()}
    for runs in (0, 1, 2):
        before = harness.stored(model.weights[0])
        for name, read in reads.items():
            np.testing.assert_allclose(read(), expected(runs)[0], atol=1e-5, err_msg=name)
        assert_identical([harness.stored(model.weights[0])], [before])
        assert is_pending(model) == (runs > 0)
        compile_(model, fused=fused)
        train(model)


def test_a_trace_for_one_variable_does_not_serve_another():
    variables = [tf.Variable(INITIAL), *(train(make()).weights[0].value for _ in range(2))]
    for order in (1, -1):
        read = tf.function(lambda variable: variable * 1)
        seen = [read(variable) for variable in variables[::order]][::order]
        assert_close(seen, [INITIAL, *expected() * 2])


def test_a_concrete_function_for_a_deferred_table_refuses_another_variable():
    table = train(make()).weights[0].value
    read = tf.function(lambda variable: variable * 1).get_concrete_function(table)
    assert_close([read(table)], expected())
    with pytest.raises(ValueError, match="cannot take another variable"):
        read(tf.Variable(INITIAL))


def test_a_function_that_took_a_table_as_an_argument_is_saved(tmp_path):
    table, module = make("skip").weights[0].value, tf.Module()
    module.read = tf.function(lambda variable: variable * 1)
    assert_identical([module.read(table)], [INITIAL])
    tf.saved_model.save(module, tmp_path)
    assert_identical([tf.saved_model.load(tmp_path).read(tf.Variable(-INITIAL))], [-INITIAL])


def test_an_optimizer_that_was_replaced_keeps_its_slots():
    models = [train(make(mode)) for mode in ("defer", "update")]
    old = [model.optimizer for model in models]
    compile_(models[0])
    train(models[0])
    assert_close(*([variable.numpy() for variable in each.variables] for each in old))


@pytest.mark.parametrize("use", ["read in the same function", "step of another optimizer"])
def test_a_traced_use_before_the_first_lookup_means_update(use):
    w, optimizer = keras.Variable(np.ones((9, 1))), tso.SGD(0.5, weight_decay=1, idle_rows="defer")
    if use == "step of another optimizer":
        other, gradient = tso.SGD(), tf.IndexedSlices(tf.zeros([1, 1], w.dtype), tf.constant([8]))
        tf.function(lambda: other.apply([gradient], [w]))()

    def step():
        seen = w[8, 0] if use == "read in the same function" else None
        with tf.GradientTape() as tape:
            loss = tso.gather(w, [0])
        optimizer.apply(tape.gradient(loss, [w]), [w])
        return seen

    with pytest.warns(UserWarning, match="before any `tf.function` uses it"):
        tf.function(step).get_concrete_function()()
    assert harness.stored(w)[8, 0] == 0.5


def test_a_lookup_is_traced_alike_whatever_optimizers_exist():
    def ops(model):
        graph = tf.function(model).get_concrete_function(SPEC).graph
        return sorted(op.type for op in graph.get_operations())

    first, unbuilt = ops(make(mode=None)), make(fused=False)
    assert ops(make("skip")) == ops(unbuilt) == ops(train(make())) == first


def test_inferring_shapes_and_auditing_are_no_earlier_trace():
    class Lookup(keras.Layer):
        def build(self, _):
            self.table = self.add_weight(shape=(ROWS, 3), initializer="ones")

        def call(self, ids):
            return tso.gather(self.table, ids)

    model = keras.Sequential([keras.Input((), dtype="int64"), Lookup()])
    compile_(model, "skip")
    assert tso.audit(model, BATCHES[0], np.ones((3, 3))) == []
    compile_(model)
    assert is_pending(train(model))


@pytest.mark.parametrize("fused", [None, False])
def test_a_model_that_is_built_by_its_first_step(fused):
    class Late(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = tso.layers.Embedding(ROWS, 3, keras.initializers.Constant(INITIAL))

        def call(self, ids):
            return self.table(ids)

    model = Late()
    compile_(model, fused=fused)
    assert is_pending(train(model))
    assert_close(model.get_weights(), expected())


@pytest.mark.parametrize("fused", [None, False])
@pytest.mark.parametrize("mapper", [lambda f, ids: f(ids), tf.vectorized_map], ids=["plain", "map"])
def test_gradients_reach_the_table(mapper, fused):
    model = train(make(fused=fused))

    def gradient():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(mapper(model.layers[0], ALL) ** 2) / 2
        return tf.convert_to_tensor(tape.gradient(loss, model.weights[0]))

    assert_close([gradient(), tf.function(gradient)()], expected() * 2)


@pytest.mark.parametrize("fused", [None, False])
def test_forward_mode_and_second_derivatives(fused):
    model = train(make(fused=fused))
    table = model.weights[0].value

    def forward():
        with tf.autodiff.ForwardAccumulator(table, tf.ones([ROWS, 3])) as accumulator:
            squares = model(ALL) ** 2 / 2
        return accumulator.jvp(squares)

    def forward_whole():
        with tf.autodiff.ForwardAccumulator(table, tf.ones([ROWS, 3])) as accumulator:
            squares = table**2 / 2
        return accumulator.jvp(squares)

    def second():
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                cubes = model(ALL) ** 3 / 6
            slopes = inner.gradient(cubes, table).values
        return tf.convert_to_tensor(outer.gradient(slopes, table))

    for function in (forward, forward_whole, second):
        assert_close([function(), tf.function(function)()], expected() * 2)


def frozen(model, folder):
    function = tf.function(model).get_concrete_function(tf.TensorSpec([None], tf.int64))
    function = convert_variables_to_constants_v2(function)
    assert not [op for op in ops_of(function.graph) if "Tso" in op or "Variable" in op]
    constants = [op.outputs[0] for op in function.graph.get_operations() if op.type == "Const"]
    assert [constant.shape for constant in constants].count([ROWS, 3]) == 1
    return function(ALL)[0]


def lite(converter):
    interpreter = tf.lite.Interpreter(model_content=converter.convert())
    (place,) = interpreter.get_input_details()
    interpreter.resize_tensor_input(place["index"], [ROWS])
    interpreter.allocate_tensors()
    interpreter.set_tensor(place["index"], ALL)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def lite_from_function(model, folder):
    function = tf.function(model).get_concrete_function(SPEC)
    return lite(tf.lite.TFLiteConverter.from_concrete_functions([function]))


def lite_from_model(model, folder):
    return lite(tf.lite.TFLiteConverter.from_keras_model(model))


def onnx(model, folder):
    import onnxruntime

    model(ALL)
    model.export(folder / "model.onnx", format="onnx", verbose=False)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return session.run(None, {session.get_inputs()[0].name: ALL.numpy()})[0]


def onnx_of_a_branch(model, folder):
    import onnxruntime
    import tf2onnx

    def serve(ids):
        return tf.cond(ids[0] < 5, lambda: model(ids), lambda: -model(ids))

    converted, _ = tf2onnx.convert.from_function(tf.function(serve), [SPEC])
    session = onnxruntime.InferenceSession(converted.SerializeToString())
    return session.run(None, {session.get_inputs()[0].name: ALL.numpy()})[0]


def saved_concrete_function(model, folder):
    tf.saved_model.save(model, folder, tf.function(model).get_concrete_function(SPEC))
    assert b"Tso" not in (folder / "saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(folder)
    return tf.nest.flatten(loaded.signatures["serving_default"](ALL))[0]


@pytest.mark.parametrize(
    "export",
    [frozen, lite_from_function, lite_from_model, onnx, onnx_of_a_branch, saved_concrete_function],
)
@pytest.mark.filterwarnings("ignore:.*tf.lite.Interpreter")
def test_exports_in_mid_run(export, tmp_path):
    model = train(make())
    assert_close([export(model, tmp_path)], expected())
    assert is_pending(model)


def test_saving_does_not_change_a_run(tmp_path):
    saved, unbroken = train(make()), train(make())
    saved.save(tmp_path / "model.keras")
    tf.train.Checkpoint(model=saved).write(str(tmp_path / "checkpoint"))
    saved.export(tmp_path / "exported", verbose=False)
    assert_identical(train(saved).get_weights(), train(unbroken).get_weights())


def test_a_reader_thread_does_not_change_a_run():
    def fit(reads):
        model, stop, count = harness.table_model(harness.KERAS_3, 5000), threading.Event(), []
        compile_(model)
        x, y = harness.table_data(800, among=300)

        def read():
            while not stop.is_set():
                model.get_weights(), model.predict_on_batch(x[:8])
                count.append([variable.numpy() for variable in model.optimizer.variables][:1])

        thread = threading.Thread(target=read)
        start = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: reads and batch == 0 and thread.start()
        )
        try:
            model.fit(x, y, batch_size=2, shuffle=False, verbose=0, callbacks=[start])
        finally:
            stop.set()
        if reads:
            thread.join()
            assert count
        return model.get_weights()

    assert_identical(fit(reads=True), fit(reads=False))
