"""Any change but one of weights gives an export, and the same model built again gives an update."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso

pytestmark = pytest.mark.filterwarnings("ignore:When providing `inputs` as a dict")
KEYS = tf.constant([[1, 2, 3], [3, 9, 0]], tf.int64)


def is_update(model, folder):
    """Publishes with a new `Publisher`, as a job does after a restart."""
    return tso.Publisher(model, folder).publish().endswith(".npz")


def served(model, folder):
    return tf.saved_model.load(tso.Publisher(model, folder).publish())


def names_in(server):
    specs = server.signatures["serving_default"].structured_input_signature[1]
    return {spec.name for spec in specs.values()}


def keys_input(**arguments):
    return keras.Input((None,), dtype="int64", **arguments)


class Formula(keras.Model):
    """It computes `formula(self, x)`, from two weights and from state that Keras does not know."""

    def __init__(self, formula):
        super().__init__()
        self.formula, self.built = formula, True
        self.a, self.b = (self.add_weight(shape=(2, 2), initializer="ones") for _ in range(2))
        self.unknown = tf.Module()
        self.unknown.scale, self.unknown.tensor = tf.Variable(2.0), tf.range(300.0)
        self.unknown.table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)

    def call(self, x):
        return self.formula(self, x)


def branch(x, then):
    return tf.cond(x[0, 0] > 0, lambda: then(x), lambda: x)


def after(check):
    def formula(model, x):
        with tf.control_dependencies([check(x)]):
            return tf.identity(x)

    return formula


def asserting(limit):
    return after(lambda x: tf.Assert(tf.reduce_all(x < limit), ["Too large."]))


def noise(x):
    return tf.random.uniform(tf.shape(x))


PAIRS = {
    "op": (lambda m, x: x + x, lambda m, x: x * x),
    "attribute": (lambda m, x: tf.nn.leaky_relu(x, 0.1), lambda m, x: tf.nn.leaky_relu(x, 0.2)),
    "edge": (lambda m, x: x - tf.exp(x), lambda m, x: tf.exp(x) - x),
    "output of an op": (lambda m, x: tf.split(x, 2, 1)[0], lambda m, x: tf.split(x, 2, 1)[1]),
    "shared op": (lambda m, x: (y := noise(x)) - y, lambda m, x: noise(x) - noise(x)),
    "condition of an assertion": (asserting(1.0), asserting(2.0)),
    "nested function": (lambda m, x: branch(x, tf.exp), lambda m, x: branch(x, tf.sin)),
    "control edge": (after(lambda x: tf.debugging.check_numerics(x, "")), after(lambda x: x)),
    "weight": (lambda m, x: x @ m.a + m.b[0], lambda m, x: x @ m.b + m.a[0]),
    "key of an output": (lambda m, x: {"score": x}, lambda m, x: {"logit": x}),
    "structure of the outputs": (lambda m, x: [x], lambda m, x: x),
}
FLOATS = [tf.TensorSpec([None, 2])]


@pytest.mark.parametrize("old, new", PAIRS.values(), ids=PAIRS)
def test_another_formula_gives_an_export(tmp_path, old, new):
    publisher = tso.Publisher(model := Formula(old), tmp_path, input_signature=FLOATS)
    publisher.publish()
    assert publisher.publish().endswith(".npz")
    model.formula = new
    assert not publisher.publish().endswith(".npz")


def test_new_boundaries_are_served(tmp_path):
    buckets, prices = keras.layers.Discretization(num_bins=4), np.float32([[9], [30], [60]])
    publisher = tso.Publisher(keras.Sequential([keras.Input((1,)), buckets]), tmp_path)
    for highest in (10, 100):
        buckets.adapt(np.linspace(0, highest, 100)[:, None])
        server = tf.saved_model.load(publisher.publish())
    assert np.ravel(server.serve(prices)).tolist() == [0, 1, 2]


def test_state_that_keras_does_not_know_gives_an_export_when_it_changes(tmp_path):
    def formula(model, x):
        ids, state = tf.cast(x, tf.int64), model.unknown
        found = tf.reshape(state.table.lookup(ids), tf.shape(x))
        return tf.gather(state.tensor, ids) * state.scale + found

    model, x = Formula(formula), tf.constant([[1.0, 2.0]])
    publisher = tso.Publisher(model, tmp_path, input_signature=FLOATS)
    for change in (
        lambda state: None,
        lambda state: state.scale.assign(3.0),
        lambda state: state.table.insert(KEYS[0, :1], [5.0]),
        lambda state: setattr(state, "tensor", -state.tensor),
    ):
        change(model.unknown)
        server = tf.saved_model.load(publisher.publish())
        np.testing.assert_array_equal(server.serve(x), model(x))
        assert publisher.publish().endswith(".npz")


class Unreadable(tf.saved_model.experimental.TrackableResource):
    def __init__(self):
        super().__init__()
        self.handle = self.resource_handle

    def _create_resource(self):
        return tf.raw_ops.AnonymousMutableHashTable(key_dtype=tf.int64, value_dtype=tf.int64)


def test_a_resource_that_cannot_be_read_equals_only_itself(tmp_path):
    model = Formula(lambda m, x: tf.raw_ops.LookupTableSizeV2(table_handle=m.unknown.table.handle))
    model.unknown.table = Unreadable()
    publisher = tso.Publisher(model, tmp_path, input_signature=FLOATS)
    publisher.publish()
    assert publisher.publish().endswith(".npz")
    model.unknown.table = Unreadable()
    assert not publisher.publish().endswith(".npz")


class Checked(keras.layers.Layer):
    """Its trace holds its own name, the name of a function, and seeds."""

    def __init__(self):
        super().__init__()
        entries = tf.lookup.KeyValueTensorInitializer(KEYS[0], KEYS[0] - 1)
        self.table = tf.lookup.StaticVocabularyTable(entries, 2)

    def call(self, keys):
        tf.debugging.assert_non_negative(keys, message=self.name)
        x = tf.cast(tf.reshape(self.table.lookup(keys), tf.shape(keys)), tf.float32)
        x += 0 * tf.random.uniform([], seed=id(self) % 1000)
        return tf.debugging.check_numerics(tf.function(tf.exp)(x), self.name)


def of_many_layers():
    keys, words = keras.Input((3,), dtype="int64"), keras.Input((3,), dtype="string")
    ids = keras.layers.StringLookup(vocabulary=["a", "b"], num_oov_indices=0)(words)
    outputs = [
        Checked()(keys),
        keras.layers.GRU(2)(tso.layers.Embedding(3, 2)(ids)),
        tso.layers.KeyedEmbeddingBag(100, 2)(keys),
    ]
    return keras.Model([keys, words], outputs)


def test_the_same_model_with_other_automatic_names_gives_an_update(tmp_path):
    assert [is_update(of_many_layers(), tmp_path) for _ in range(2)] == [False, True]


def test_other_inputs_give_an_export(tmp_path):
    for inputs in (
        [keras.Input((2,))],
        [keras.Input((2,), name="age")],
        [keras.Input((2,), name="price")],
        {"price": keras.Input((2,))},
        {"price": keras.Input((None,))},
    ):
        model = keras.Model(inputs, keras.tree.flatten(inputs)[0] * 2)
        assert not is_update(model, tmp_path)


def test_an_input_is_called_by_its_name_or_else_by_its_keys(tmp_path):
    inputs = {key: keras.Input(()) for key in ("user", "User", "the price")}
    inputs |= {"item": keras.Input((), name="item_id"), "shop": {"town": keras.Input(())}}
    server = served(keras.Model(inputs, sum(keras.tree.flatten(inputs))), tmp_path)
    assert names_in(server) == {"user", "user_1", "the_price", "item_id", "shop_town"}
    assert server.serve(keras.tree.map_structure(lambda _: tf.ones([1]), inputs)) == [5]


def test_a_sequential_model_has_the_inputs_of_its_first_layer(tmp_path):
    inputs = {"keys": keys_input(), "age": keras.Input((2,))}
    first = keras.Model(inputs, tso.layers.EmbeddingBag(10, 2)(inputs["keys"]) + inputs["age"])
    model = keras.Sequential([first, keras.layers.Dense(1)])
    expected = model(batch := {"keys": KEYS, "age": tf.ones([2, 2])})
    server = served(model, tmp_path)
    np.testing.assert_allclose(server.serve(batch), expected, 1e-5)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("kind", ["ragged", "sparse"])
def test_ragged_and_sparse_inputs_are_served(tmp_path, kind, is_nested):
    bags = tf.ragged.constant([[5, 6, 7], [], [5]], tf.int64)
    parts = {"seen_values": bags.values, "seen_row_splits": bags.row_splits}
    if kind == "sparse":
        bags = bags.to_sparse()
        parts = {f"seen_{n}": getattr(bags, n) for n in ("indices", "values", "dense_shape")}
    table = tso.layers.EmbeddingBag(10, 2)
    if is_nested:
        inputs = [{"seen": keys_input(**{kind: True})}, keras.Input((2,), name="age")]
        model = keras.Model(inputs, table(inputs[0]["seen"]) + inputs[1])
        parts["age"] = tf.ones([3, 2])
        batch = [{"seen": bags}, parts["age"]]
    else:
        model, batch = keras.Sequential([keys_input(name="seen", **{kind: True}), table]), bags
    server = served(model, tmp_path)
    np.testing.assert_allclose(server.serve(batch), model(batch), 1e-6)
    answer = server.signatures["serving_default"](**parts)["output_0"]
    np.testing.assert_allclose(answer, model(batch), 1e-6)


class Inner(keras.Model):
    """One of its weights is read within a function that keeps its traces."""

    def __init__(self):
        super().__init__()
        self.inner, self.outer = (tso.layers.Embedding(600, 2) for _ in range(2))
        self.inner.build(), self.outer.build()
        self.look_up = tf.function(lambda ids: self.inner(ids), autograph=False)

    def call(self, ids):
        return self.look_up(ids) + self.outer(ids)


@pytest.mark.parametrize("steps_first", [False, True])
def test_a_function_within_the_model_is_served_and_goes_on_training(tmp_path, steps_first):
    model, optimizer = Inner(), tso.SGD(1.0)
    model.built, signature = True, [tf.TensorSpec(KEYS.shape, KEYS.dtype)]
    publisher = tso.Publisher(model, tmp_path, input_signature=signature)

    def step():
        before = model.inner.get_weights()[0]
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(KEYS))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        np.testing.assert_allclose(model.inner.get_weights()[0][9], before[9] - 1)

    step() if steps_first else publisher.publish()
    step()
    server = tf.saved_model.load(publisher.publish())
    model.outer.assign_rows([1])
    server.update(**np.load(publisher.publish()))
    np.testing.assert_allclose(server.serve(KEYS), model(KEYS), 1e-6)


def test_a_weight_of_strings_is_served(tmp_path):
    model = Formula(lambda m, x: tf.gather(m.words, tf.cast(x @ m.a, tf.int32)))
    model.words = model.add_weight((2,), lambda *_, **__: ["a", "b"], "string", trainable=False)
    publisher = tso.Publisher(model, tmp_path, input_signature=[tf.TensorSpec([1, 2])])
    publisher.publish(), model.words.assign(["c", "d"])
    server = tf.saved_model.load(publisher.publish())
    model.a.assign([[0, 1], [0, 0]])
    server.update(**np.load(publisher.publish()))
    assert server.serve(tf.ones([1, 2])).numpy().tolist() == [[b"c", b"d"]]
