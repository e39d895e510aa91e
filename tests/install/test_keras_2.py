"""Canary tests of Keras 2, which is either `keras` itself or `tf_keras`.

Each test is named for an undocumented behaviour, and its docstring says which files rely on it.
"""

import importlib.util
import inspect
import tempfile
import unittest
from unittest import mock

import keras
import tensorflow as tf

if not keras.__version__.startswith("2."):
    if importlib.util.find_spec("tf_keras") is None:
        raise unittest.SkipTest("Keras 2 is not installed.")
    import tf_keras as keras

SGD = keras.optimizers.legacy.SGD


def running_functions():
    """The module and the name of each function on the stack."""
    frames = (each.frame for each in inspect.stack(0))
    return {(frame.f_globals.get("__name__"), frame.f_code.co_name) for frame in frames}


class Saving(unittest.TestCase):
    def stacks_at(self, method, file):
        """Saves a model. Returns the running functions at each call of its optimizer's method."""
        model, stacks = keras.Sequential([keras.layers.Dense(1, input_shape=[1])]), []
        model.compile(SGD(momentum=0.5), "mse")
        model.optimizer._create_all_weights(model.trainable_variables)
        original = getattr(model.optimizer, method)

        def recording(*args, **kwargs):
            stacks.append(running_functions())
            return original(*args, **kwargs)

        vars(model.optimizer)[method] = recording
        with tempfile.TemporaryDirectory() as folder:
            model.save(f"{folder}/{file}")
        self.assertTrue(stacks)
        return stacks

    def test_every_format_asks_for_the_optimizers_config_within_saving_api_save_model(self):
        """legacy/keras_private.py looks for that frame, to add the loss scale to the config."""
        for file in ("model.h5", "model.keras", "saved_model"):
            with self.subTest(file):
                for stack in self.stacks_at("get_config", file):
                    self.assertIn((f"{keras.__name__}.src.saving.saving_api", "save_model"), stack)

    def test_saved_model_asks_for_slots_and_children_within_save_and_return_nodes(self):
        """legacy/keras_private.py looks for that frame, to save slots as plain variables."""
        frame = "tensorflow.python.saved_model.save", "save_and_return_nodes"
        for method in ("get_slot_names", "_trackable_children"):
            with self.subTest(method):
                for stack in self.stacks_at(method, "saved_model"):
                    self.assertIn(frame, stack)


class LossScaler(unittest.TestCase):
    def test_loss_scaler_sets_is_wrapped_by_loss_scale_optimizer_on_the_inner_one(self):
        """legacy/keras_private.py reads it, so that the step checks its sums for overflows."""
        inner = SGD()
        self.assertFalse(getattr(inner, "_is_wrapped_by_loss_scale_optimizer", False))
        keras.mixed_precision.LossScaleOptimizer(inner)
        self.assertTrue(inner._is_wrapped_by_loss_scale_optimizer)

    def test_loss_scaler_calls_the_inner_apply_gradients_without_aggregation(self):
        """legacy/base.py would otherwise add up the replicas' gradients a second time."""
        inner = SGD()
        apply = vars(inner)["apply_gradients"] = mock.Mock(wraps=inner.apply_gradients)
        scaler = keras.mixed_precision.LossScaleOptimizer(inner)
        scaler.apply_gradients([(tf.constant(1.0), tf.Variable(0.0))])
        self.assertIs(apply.call_args.kwargs["experimental_aggregate_gradients"], False)


class Variables(unittest.TestCase):
    def test_an_autocast_variable_holds_its_variable_and_its_cast_dtype(self):
        """tf_compat/tf_private.py reads both, and takes any other variable for a plain one."""
        dtypes = []

        class Layer(keras.layers.Layer):
            def call(self, inputs):
                dtypes.append(weight._cast_dtype)
                return inputs

        layer = Layer(dtype="mixed_float16")
        weight = layer.add_weight("weight", [1])
        layer(tf.ones(1))
        self.assertEqual((dtypes, weight._cast_dtype), ([tf.float16], tf.float32))
        self.assertIs(type(vars(weight)["_variable"]), type(tf.Variable(0.0)))
