"""Ordinary programs with default arguments, where `compile` decides as it does beside a GPU.

They run on a GPU in `make test-gpu`, on the stand-in for one in `make test-cuda`, and on the
portable path in `make test`.
"""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import as_on_gpus, cuda, harness, reference
from support.harness import assert_close

#: Large enough for its idle steps to be deferred.
ROWS, WIDTH = 20_000, 16
TABLE = np.random.default_rng(0).normal(size=(ROWS, WIDTH)).astype("float32")
KERNEL = np.random.default_rng(1).normal(size=(WIDTH, 1)).astype("float32") / 4


@pytest.fixture(autouse=True, params=[f"cuda_{d}" for d in harness.CUDA_DEVICES] or ["portable"])
def _as_users_have_it(beside_a_gpu):
    """Soft placement is what puts the ops on strings on the host."""
    tf.config.set_soft_device_placement(True)
    yield
    tf.config.set_soft_device_placement(False)


def head():
    return keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(KERNEL))


def bag(kind=tso.layers.EmbeddingBag, **arguments):
    initial = keras.initializers.Constant(TABLE)
    return kind(ROWS, WIDTH, embeddings_initializer=initial, **arguments)


class Subclassed(keras.Model):
    def __init__(self, table):
        super().__init__()
        self.table, self.head = table, head()

    def call(self, ids):
        return self.head(self.table(ids))


def drawn(lengths, ragged=False):
    """Batches of four bags and their targets. Rows repeat, and later batches leave some idle."""
    rng, batches = np.random.default_rng(0), []
    for step, length in enumerate(lengths):
        sizes = [length, 0, 1, length - 1] if ragged else [length] * 4
        bags = [rng.integers(1 + step % 3 * 4, 9 + step % 3 * 4, size) for size in sizes]
        batches.append((bags, rng.normal(size=(4, 1)).astype("float32")))
    return batches


def expected(batches, rule="Adam", rate=0.001, idle_rows="update", table=TABLE):
    """The table, the kernel and the bias after a step on each batch, in float64."""
    run = reference.Reference(rule, [table, KERNEL, [0.0]], rate, idle_rows=idle_rows)
    for bags, targets in batches:
        table, kernel, bias = run.weights
        how = table, bags, [np.ones(len(ids)) for ids in bags], "mean", False
        pooled = reference.pool(*how, np.zeros((len(bags), WIDTH)))[0]
        pull = 2 * (pooled @ kernel + bias - targets) / len(bags)
        run.step([reference.pool(*how, pull @ kernel.T)[1], pooled.T @ pull, pull.sum(axis=0)])
    return run.weights


def as_ragged(bags):
    return tf.RaggedTensor.from_row_lengths(np.concatenate(bags), list(map(len, bags)))


FORMS = {
    "padded": tf.constant,
    "ragged": as_ragged,
    "sparse": lambda bags: as_ragged(bags).to_sparse(),
}


def fit(model, batches, form=np.array):
    """Returns the CUDA kernels of the step."""
    with tf.device("CPU:0"):
        given = [(form(bags), tf.constant(targets)) for bags, targets in batches]
    specs = (tf.nest.map_structure(tf.type_spec_from_value, batch) for batch in given)
    first, *others = (tf.data.DatasetSpec(spec) for spec in specs)
    spec = first.most_specific_common_supertype(others).element_spec
    with cuda.traces_of(model, "train_step") as graphs:
        model.fit(tf.data.Dataset.from_generator(lambda: given, output_signature=spec), verbose=0)
    return cuda.kernels_in(graphs[-1])


def assert_fused(kernels, wanted=("Pool", "Update")):
    assert kernels >= set(wanted) if harness.CUDA_DEVICES else kernels == set()


def one_id(bags):
    return np.concatenate(bags)


def test_a_converted_model():
    table, batches = bag(keras.layers.Embedding), drawn([1] * 4)
    model = keras.Sequential([keras.Input((), dtype="int64"), table, head()])
    model.compile(optimizer="adam", loss="mse")
    tso.convert(model)
    assert model.jit_compile
    assert_fused(fit(model, batches, one_id), ("Pool", "Update", "CatchUp"))
    assert_close(model.get_weights(), expected(batches))


def test_loss_scaled_novograd_in_mixed_float16():
    keras.mixed_precision.set_global_policy("mixed_float16")
    model, batches = keras.Sequential([keras.Input((3,), dtype="int64"), bag(), head()]), drawn([3])
    model.compile(tso.LossScaleOptimizer(tso.NovoGrad()), "mse")
    assert model.jit_compile
    assert_fused(fit(model, batches * 6), ("Pool", "Measure", "Update"))
    taken = 6 - int(model.optimizer.skipped_steps)
    assert taken == int(model.optimizer.iterations) >= 3
    assert_close(model.get_weights(), expected(batches * taken, "NovoGrad", idle_rows="skip"))


@pytest.mark.parametrize(
    "make, form",
    [
        (lambda: keras.Sequential([bag(tso.layers.Embedding), head()]), one_id),
        (lambda: Subclassed(bag()), np.array),
    ],
    ids=["sequential", "subclassed"],
)
def test_a_model_without_an_input(make, form):
    model, batches = make(), drawn([1] * 3)
    model.compile(tso.Adam(), "mse")
    assert model.jit_compile
    assert_fused(fit(model, batches, form))
    assert_close(model.get_weights(), expected(batches))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("has_input", [True, False], ids=["input", "subclassed"])
def test_bags_whose_lengths_change(form, has_input):
    """Only an `Input` tells the layer in time that XLA would compile each batch anew."""
    model, batches = Subclassed(bag()), drawn([2, 5, 3], ragged=form != "padded")
    if has_input:
        ids = keras.Input((None,), dtype="int64", **({} if form == "padded" else {form: True}))
        model = keras.Model(ids, head()(bag()(ids)))
    model.compile(tso.Adam(), "mse")
    assert model.jit_compile != has_input
    assert_fused(fit(model, batches, FORMS[form]))
    assert_close(model.get_weights(), expected(batches))


@pytest.mark.parametrize("form", ["ragged", "sparse"])
@pytest.mark.parametrize("place", [0, 2])
def test_a_batch_without_any_id(form, place):
    """The first batch is traced with its own shape, and the third with any."""
    model, batches = Subclassed(bag()), drawn([2, 5, 3], ragged=True)
    batches[place][0][:] = [np.zeros(0, np.int64)] * 4
    model.compile(tso.SGD(0.5), "mse")
    fit(model, batches, FORMS[form])
    assert_close(model.get_weights(), expected(batches, "SGD", 0.5))


def test_convert_leaves_xla_for_ragged_ids():
    ids = keras.Input((None,), dtype="int64", ragged=True)
    model = keras.Model(ids, keras.layers.Embedding(9, 2)(ids))
    model.compile("adam", "mse")
    assert model.jit_compile
    assert tso.convert(model).jit_compile is model.get_compile_config()["jit_compile"] is False


@pytest.mark.parametrize("form", FORMS)
def test_an_embedding_leaves_xla_only_for_ids_that_are_not_padded(form):
    ids = keras.Input((None,), dtype="int64", **({} if form == "padded" else {form: True}))
    model = keras.Model(ids, tso.layers.Embedding(9, 2)(ids))
    model.compile(tso.Adam(), "mse")
    assert model.jit_compile == (form == "padded")
    assert keras.Model.from_config(model.get_config()).jit_compile == (form == "padded")


if harness.CUDA_DEVICES:

    def test_many_lengths_take_few_compilations():
        model = keras.Sequential([keras.Input((None,), dtype="int64"), bag(), head()])
        model.compile(tso.Adam(), "mse")
        with as_on_gpus.counting_programs() as programs:
            fit(model, batches := drawn(range(1, 25)))
        assert not model.jit_compile
        assert max(map(len, programs)) == 2  # For 64 and for 128 ids.
        assert_close(model.get_weights(), expected(batches))


def as_words(bags):
    return tf.strings.as_string(bags)


def test_strings_through_a_vocabulary():
    words = keras.layers.StringLookup(vocabulary=list(map(str, range(1, 20))))
    model = keras.Sequential([keras.Input((3,), dtype="string"), words, bag(), head()])
    model.compile(tso.Adam(), "mse")
    assert_fused(fit(model, batches := drawn([3] * 3), as_words))
    assert_close(model.get_weights(), expected(batches))


@pytest.mark.parametrize("dtype, form", [("int64", np.array), ("string", as_words)])
def test_a_keyed_table(dtype, form):
    table = tso.layers.KeyedEmbeddingBag(
        ROWS, WIDTH, key_dtype=dtype, embeddings_initializer="ones"
    )
    model, batches = (
        keras.Sequential([keras.Input((3,), dtype=dtype), table, head()]),
        drawn([3, 3]),
    )
    model.compile(tso.Adam(), "mse")
    assert_fused(fit(model, batches, form))
    rows, kernel, bias = expected(batches, table=np.ones_like(TABLE))
    bags = np.array(batches[0][0])
    predicted = model.predict(tf.constant(form(bags)), verbose=0)
    assert_close([predicted], [rows[bags].mean(axis=1) @ kernel + bias])


def test_a_table_on_the_host():
    model = keras.Sequential([keras.Input((3,), dtype="int64"), bag(placement="host"), head()])
    model.compile(tso.Adam(), "mse")
    fit(model, batches := drawn([3] * 3))
    assert "CPU:0" in model.weights[0].value.device
    assert_close(model.get_weights(), expected(batches))
