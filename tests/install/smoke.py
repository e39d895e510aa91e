"""Trains with an installed copy of the package, on whichever Keras is installed beside it.

    python -I tests/install/smoke.py fused|portable [unittest arguments]

The first argument is the path that the installation is expected to take. The script needs nothing
but the package's own dependencies.
"""

import contextlib
import importlib.util
import io
import runpy
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_opt as tso

REFERENCE = runpy.run_path(str(Path(__file__).parents[1] / "support" / "reference.py"))
EXPECTS_FUSED = {"fused": True, "portable": False}[sys.argv.pop(1)]
RATE, BATCH = 0.0625, 4

tf.config.set_visible_devices([], "GPU")
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)

_rng = np.random.default_rng(0)
TABLE = _rng.uniform(-1, 1, (12, 4)).astype(np.float32)
IDS = np.array([1, 1, 3, 5, 2, 5, 5, 7, 0, 1, 2, 2, 7, 3, 3, 4], np.int32)
TARGETS = _rng.uniform(-1, 1, (len(IDS), 4)).astype(np.float32)


def expected_table(name, keras_2, epochs=1, **arguments):
    """The table after `fit` on the mean squared error, by the float64 reference."""
    reference = REFERENCE["Reference"](name, [TABLE], RATE, keras_2, **arguments)
    batches = list(zip(IDS.reshape(-1, BATCH), TARGETS.reshape(-1, BATCH, 4), strict=True))
    for ids, targets in batches * epochs:
        reference.step([(2 * (reference.weights[0][ids] - targets) / targets.size, ids, 0)])
    return (reference.averages if arguments.get("use_ema") else reference.weights)[0]


def fit(model):
    model.fit(IDS, TARGETS, batch_size=BATCH, shuffle=False, verbose=0)
    return model.get_weights()[0]


class Training:
    """The tests of each front end. A subclass sets `ours`, `keras` and `keras_2`."""

    def model(self, optimizer, layer_dtype=None, **options):
        layer = self.ours.layers.Embedding(*TABLE.shape, dtype=layer_dtype)
        model = self.keras.Sequential([self.keras.Input((), dtype="int32"), layer])
        model.set_weights([TABLE])
        model.compile(optimizer, "mse", **{"jit_compile": False, **options})
        return model

    def assert_table(self, table, name, tolerance=2e-5, **arguments):
        expected = expected_table(name, self.keras_2, **arguments)
        np.testing.assert_allclose(table, expected, rtol=0, atol=tolerance)

    def assert_fits(self, name, fused=None, jit_compile=False, **arguments):
        arguments = {"idle_rows": "skip"} | arguments
        optimizer = getattr(self.ours, name)(RATE, fused=fused, **arguments)
        with self.taking_path(EXPECTS_FUSED and fused is None and not jit_compile):
            model = self.model(optimizer, jit_compile=jit_compile)
            fit(model)
        if self.keras_2:  # Its `fit` does not put the moving average in place.
            optimizer.finalize_variable_values(model.trainable_variables)
        self.assert_table(model.get_weights()[0], name, **arguments)

    @contextlib.contextmanager
    def taking_path(self, fused):
        self.assertEqual(tso.fused_available(), EXPECTS_FUSED, tso.kernels.absence())
        ops = tso.kernels.ops() or mock.Mock()
        with mock.patch.object(ops, "tso_apply", wraps=ops.tso_apply) as op:
            yield
        self.assertEqual(op.called, fused)

    def test_eager_step(self):
        """Nothing is traced here, so a call of the op is a run of the kernel."""
        table = tf.Variable([1.0, 1.0, 1.0])
        gradient = tf.IndexedSlices(tf.ones(2), tf.zeros(2, tf.int32))
        with self.taking_path(EXPECTS_FUSED):
            self.ours.Adagrad(0.1).apply_gradients([(gradient, table)])
        np.testing.assert_allclose(table.numpy(), [1 - 0.2 / 4.1**0.5, 1, 1], rtol=1e-6)

    def test_every_optimizer(self):
        for name, (_, cases) in REFERENCE["RULES"].items():
            with self.subTest(name):
                self.assert_fits(name, **cases[-1])

    def test_options(self):
        for arguments in (
            {"global_clipnorm": 0.25, "weight_decay": 0.125, "l2": 0.125},
            {"gradient_accumulation_steps": 2},
            {"use_ema": True, "ema_momentum": 0.5},
            {"idle_rows": "update"},
        ):
            with self.subTest(**arguments):
                self.assert_fits("SGD", momentum=0.75, **arguments)

    def test_embedding_bag(self):
        """Each bag holds one id twice, so its mean is that row."""
        layer = self.ours.layers.EmbeddingBag(*TABLE.shape, combiner="mean")
        model = self.keras.Sequential([self.keras.Input((2,), dtype="int32"), layer])
        model.set_weights([TABLE])
        model.compile(self.ours.RowwiseAdam(RATE), "mse", jit_compile=False)
        with self.taking_path(EXPECTS_FUSED):
            model.fit(np.c_[IDS, IDS], TARGETS, batch_size=BATCH, shuffle=False, verbose=0)
        self.assert_table(model(np.arange(24).reshape(12, 2) // 2), "RowwiseAdam")

    def test_convert(self):
        """Converts after two of four steps. No id repeats, so stock Keras is a valid reference."""
        if not hasattr(self.ours, "convert"):
            self.skipTest("It is for Keras 3.")
        for name in ("Adamax", "Nadam"):
            results = []
            for converts in (False, True):
                layer = self.keras.layers.Embedding(*TABLE.shape, weights=TABLE)
                model = self.keras.Sequential([self.keras.Input((), dtype="int32"), layer])
                model.compile(getattr(self.keras.optimizers, name)(RATE), "mse", jit_compile=False)
                for step in range(4):
                    model = self.ours.convert(model) if converts and step == 2 else model
                    model.train_on_batch(np.array([step, step + 1]), TARGETS[:2])
                results.append(model.get_weights()[0])
            np.testing.assert_allclose(*results, atol=1e-5)
        head = self.ours.layers.SampledSoftmax(layer, 4)
        self.assertEqual(head(layer(np.array([[1, 2]])), np.array([[2, 3]])).shape, (1, 2))

    def test_portable_path(self):
        self.assert_fits("NovoGrad", fused=False)

    def test_xla(self):
        self.assert_fits("Adam", jit_compile=True)
        options = {"gradient_accumulation_steps": 2, "idle_rows": "update", "l2": 0.125}
        self.assert_fits("Adam", jit_compile=True, **options)

    def test_the_form_for_gpus(self):
        with mock.patch.object(tso.storage.variables, "is_on_gpu", lambda _: True):
            self.assert_fits("Adam", fused=False, use_ema=True, gradient_accumulation_steps=2)

    def test_two_replicas(self):
        with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
            table = tf.Variable([1.0, 1.0, 1.0])
            optimizer = self.ours.LossScaleOptimizer(self.ours.Adagrad(0.1), initial_scale=1)
            strategy = tf.distribute.get_strategy()

        def step():
            optimizer.apply_gradients([(tf.IndexedSlices(tf.ones(1), tf.constant([0])), table)])

        with self.taking_path(EXPECTS_FUSED):
            tf.function(lambda: strategy.run(step))()
        for copy in strategy.experimental_local_results(table):
            np.testing.assert_allclose(copy.numpy(), [1 - 0.2 / 4.1**0.5, 1, 1], rtol=1e-6)

    def test_loss_scaling_skips_an_overflow(self):
        optimizer = self.ours.LossScaleOptimizer(
            self.ours.SGD(RATE, momentum=0.75, loss_scale_factor=8.0)
        )
        model = self.model(optimizer, layer_dtype="mixed_float16")
        model.train_on_batch(IDS[:BATCH], TARGETS[:BATCH] + 1000)
        np.testing.assert_array_equal(model.get_weights()[0], TABLE)
        idle_rows = "skip" if self.keras_2 else "update"  # As each one's own SGD does.
        self.assert_table(fit(model), "SGD", tolerance=1e-3, momentum=0.75, idle_rows=idle_rows)
        self.assertEqual(int(optimizer.skipped_steps.numpy()), 1)

    def test_index_out_of_range(self):
        table = tf.Variable([1.0, 1.0, 1.0], name="table")
        gradient = tf.IndexedSlices(tf.ones(2), tf.constant([0, 77]))
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "77"):
            self.ours.Adam().apply_gradients([(gradient, table)])
        np.testing.assert_array_equal(table.numpy(), 1)

    def test_resuming(self):
        def scaled():
            return self.ours.LossScaleOptimizer(self.ours.Adam(RATE))

        with tempfile.TemporaryDirectory() as folder:
            model = self.model(scaled())
            fit(model)
            checkpoint = tf.train.Checkpoint(model=model, optimizer=model.optimizer)
            prefix = checkpoint.write(f"{folder}/checkpoint")
            # Keras 2 leaves the state of its legacy optimizers out of `.keras` files.
            file = f"{folder}/model.{'h5' if self.keras_2 else 'keras'}"
            model.save(file)
            unbroken = fit(model)
            self.assert_table(unbroken, "Adam", epochs=2, idle_rows="update")
            with self.subTest("load_model"):
                loaded = self.keras.models.load_model(file)
                np.testing.assert_array_equal(fit(loaded), unbroken)
            with self.subTest("Checkpoint"):
                fresh = self.model(scaled())
                tf.train.Checkpoint(model=fresh, optimizer=fresh.optimizer).read(prefix)
                np.testing.assert_array_equal(fit(fresh), unbroken)

    def test_export(self):
        model = self.model(self.ours.SGD(RATE))
        table = fit(model)
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            model.export(folder)
            loaded = tf.saved_model.load(folder)
        np.testing.assert_array_equal(loaded.serve(IDS), table[IDS])


if keras.__version__.startswith("3."):

    class Keras3(Training, unittest.TestCase):
        ours, keras, keras_2 = tso, keras, False

        def test_split_optimizer(self):
            model = self.model(tso.SplitOptimizer(tso.Adagrad(RATE), keras.optimizers.Adam()))
            self.assert_table(fit(model), "Adagrad")

        def test_deferred_rows(self):
            self.assert_fits("SGD", momentum=0.75, idle_rows="defer")
            self.assert_fits("SGD", momentum=0.75, idle_rows="defer", jit_compile=True)

        def test_deferred_rows_are_read_and_saved_in_mid_run(self):
            model = self.model(tso.AdamW(RATE, weight_decay=0.5, idle_rows="defer"))
            serve = tf.function(lambda ids: model(ids))
            serve(tf.range(len(TABLE)))
            for ids, targets in zip(
                IDS.reshape(-1, BATCH), TARGETS.reshape(-1, BATCH, 4), strict=True
            ):
                model.train_on_batch(ids, targets)
            with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
                model.export(folder)
                model.save(f"{folder}/model.keras")
                exported = tf.saved_model.load(folder)
                loaded = keras.models.load_model(f"{folder}/model.keras")
            for read in (serve, model, loaded, exported.serve):
                table = read(tf.range(len(TABLE)))
                self.assert_table(table, "AdamW", weight_decay=0.5, idle_rows="update")
            stored = tf.raw_ops.ReadVariableOp(resource=model.weights[0].handle, dtype=tf.float32)
            np.testing.assert_array_equal(stored[-1], TABLE[-1])

        def test_placed_tables_move_between_devices_in_parts(self):
            def placed(placement):
                layer = tso.layers.Embedding(*TABLE.shape, placement=placement, weights=TABLE)
                model = keras.Sequential([keras.Input((), dtype="int32"), layer])
                model.compile(tso.AdamW(RATE, weight_decay=0.5, idle_rows="defer"), "mse")
                return model

            with (
                tempfile.TemporaryDirectory() as folder,
                mock.patch.object(tso.storage.rows, "CHUNK_ELEMENTS", 8),
            ):
                with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
                    sharded = placed("sharded")
                table, on_host = fit(sharded), placed("host")
                sharded.save_weights(f"{folder}/run.weights.h5")
                on_host.load_weights(f"{folder}/run.weights.h5")
                with contextlib.redirect_stdout(io.StringIO()):
                    sharded.export(f"{folder}/served")
                exported = tf.saved_model.load(f"{folder}/served")
            np.testing.assert_array_equal(exported.serve(IDS), table[IDS])
            self.assert_table(fit(on_host), "AdamW", epochs=2, weight_decay=0.5, idle_rows="update")

        def test_resize_and_single_rows(self):
            model = self.model(tso.Adam(RATE, idle_rows="defer"))
            fit(model)
            layer, optimizer = model.layers[0], model.optimizer
            with mock.patch.object(tso.storage.rows, "CHUNK_ELEMENTS", 8):
                tso.resize(model, {layer: 20})
            self.assert_table(fit(model)[: len(TABLE)], "Adam", epochs=2, idle_rows="update")
            layer.assign_rows([1, 19], [7, 7, 7, 7])
            optimizer.reset_rows(layer.embeddings, [1])
            np.testing.assert_array_equal(model(np.array([1, 19])), 7)
            touched = optimizer.get_slot(layer.embeddings, "m").numpy().any(axis=1)
            self.assertEqual(touched[:3].tolist(), [True, False, True])

        def test_raw_keys_are_resumed_and_served(self):
            keys, arguments = np.arange(len(TABLE)) << 40, {"batch_size": BATCH, "shuffle": False}
            with tempfile.TemporaryDirectory() as folder:
                for _ in range(2):
                    with tso.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
                        layer = tso.layers.KeyedEmbedding(*TABLE.shape, placement="sharded")
                        model = keras.Sequential([keras.Input((), dtype="int64"), layer])
                        model.compile(tso.Adagrad(RATE), "mse")
                    if not tso.CheckpointManager(model, f"{folder}/run").restore():
                        layer.assign(keys, TABLE)
                    publisher = tso.Publisher(model, f"{folder}/published")
                    served = tf.saved_model.load(publisher.publish(full=True))
                    callbacks = [tso.callbacks.IncrementalCheckpoint(f"{folder}/run")]
                    model.fit(keys[IDS], TARGETS, callbacks=callbacks, verbose=0, **arguments)
                    with np.load(publisher.publish()) as update:
                        served.update(**update)
            self.assert_table(served.serve(keys), "Adagrad", epochs=2)

        def test_the_stock_scaler_on_two_replicas_writes_no_nan(self):
            with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
                optimizer = keras.optimizers.LossScaleOptimizer(tso.Adam(RATE))
                model = self.model(optimizer, layer_dtype="mixed_float16")
            targets = TARGETS[:BATCH] + np.c_[[0, 0, 0, 1000]]  # Only replica 1 overflows.
            try:
                model.fit(IDS[:BATCH], targets, batch_size=BATCH, shuffle=False, verbose=0)
            except ValueError as error:
                self.assertIn("tso.LossScaleOptimizer", str(error))
            np.testing.assert_array_equal(model.get_weights()[0], TABLE)


if keras.__version__.startswith("2.") or importlib.util.find_spec("tf_keras"):

    class Legacy(Training, unittest.TestCase):
        ours, keras, keras_2 = tso.legacy, tso.legacy.keras_private.keras, True


if __name__ == "__main__":
    assert Path(tso.__file__).is_relative_to(sys.prefix), f"{tso.__file__} is not installed"
    print(f"TensorFlow {tf.__version__}, Keras {keras.__version__}, NumPy {np.__version__}")
    # With "always", only the package itself can keep its warning from repeating.
    unittest.main(warnings="always")
