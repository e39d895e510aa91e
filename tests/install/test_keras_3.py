"""Canary tests of Keras 3.

Each test is named for an undocumented behaviour, and its docstring says which files rely on it.
"""

import inspect
import unittest
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.ops.control_flow_v2_func_graphs import CondBranchFuncGraph

if keras.__version__.startswith("2."):
    raise unittest.SkipTest("Keras 3 is not installed.")

from keras.src.backend.common import global_state, stateless_scope, symbolic_scope
from keras.src.backend.tensorflow.trainer import TFEpochIterator

X, Y = np.ones((4, 1), np.float32), np.zeros((4, 1), np.float32)
QUIET = {"batch_size": 2, "verbose": 0}


def small_model(*layers, loss="mse", **options):
    """A compiled model. Its steps run eagerly by default, which is quicker than tracing them."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1), *layers])
    model.compile(keras.optimizers.SGD(), loss, **{"run_eagerly": True, **options})
    return model


def spy(owner, name):
    """Puts a mock that calls the method in its place, on this one object, and returns the mock."""
    vars(owner)[name] = mock.Mock(wraps=getattr(owner, name))
    return vars(owner)[name]


def stock_optimizers():
    """An instance of each of Keras's optimizers that wraps no other."""
    kinds = (kind for kind in vars(keras.optimizers).values() if inspect.isclass(kind))
    others = {"Optimizer", "LossScaleOptimizer", "MultiOptimizer"}
    if keras.__version__.startswith("3.10."):
        others.add("Muon")  # In that release it fails on TensorFlow, with any variable.
    return [k() for k in kinds if issubclass(k, keras.Optimizer) and k.__name__ not in others]


class Calling(keras.layers.Layer):
    """A layer that calls a function with itself, and passes its inputs on."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs):
        self.function(self)
        return inputs


class LossScaler(unittest.TestCase):
    def test_loss_scaler_assigns_none_to_the_inner_loss_scale_factor(self):
        """optimizers/base.py takes that assignment as the first sign of the stock scaler."""
        assigned = []

        class Inner(keras.optimizers.SGD):
            def __setattr__(self, name, value):
                assigned.append((name, value))
                super().__setattr__(name, value)

        inner = Inner()
        assigned.clear()
        keras.optimizers.LossScaleOptimizer(inner)
        self.assertIn(("loss_scale_factor", None), assigned)

    def test_loss_scaler_calls_the_inner_apply_in_a_branch_with_unscaled_gradients(self):
        """optimizers/base.py takes the branch as the second sign, and then checks for overflows."""
        variable, graphs = keras.Variable(0.0), []

        class Inner(keras.optimizers.SGD):
            def apply(self, grads, trainable_variables=None):
                graphs.append(tf.compat.v1.get_default_graph())
                variable.assign(grads[0])

        scaler = keras.optimizers.LossScaleOptimizer(Inner(), initial_scale=4.0)
        scaler.build([variable])
        tf.function(lambda g: scaler.apply([g], [variable]), autograph=False)(tf.constant(28.0))
        self.assertIsInstance(graphs[0], CondBranchFuncGraph)
        self.assertEqual(variable.numpy(), 7)


class Optimizers(unittest.TestCase):
    def hook_calls(self, optimizer):
        """Takes a step from a weight of 1. Returns each hook's name with the weight at its call."""
        calls = []

        class Watched(keras.Variable):
            @property
            def overwrite_with_gradient(self):
                calls.append(("overwrite_with_gradient", float(self.numpy()[0, 0])))
                return False

            @property
            def constraint(self):
                return lambda w: calls.append(("constraint", float(w.numpy()[0, 0]))) or w

        variable = keras.Variable(np.ones((2, 2), np.float32))
        optimizer.build([variable])
        variable.__class__ = Watched
        optimizer.apply([tf.ones([2, 2])], [variable])
        return calls, float(variable.numpy()[0, 0])

    def test_keras_optimizers_read_overwrite_with_gradient_before_they_write(self):
        """keras3/keyed_tables.py refuses a stock optimizer's step there, before any change."""
        for optimizer in stock_optimizers():
            with self.subTest(optimizer.name):
                self.assertEqual(self.hook_calls(optimizer)[0][0], ("overwrite_with_gradient", 1))

    def test_keras_optimizers_call_constraint_once_after_they_write(self):
        """keras3/keyed_tables.py learns there that a stock optimizer has ended a step."""
        for optimizer in stock_optimizers():
            with self.subTest(optimizer.name):
                calls, final = self.hook_calls(optimizer)
                self.assertNotEqual(final, 1)
                self.assertEqual([w for name, w in calls if name == "constraint"], [final])

    def test_optimizers_know_a_variable_by_the_unique_id_of_its_value(self):
        """keras3/private.py puts a resized variable in the old one's place under that id."""
        optimizer, old, new = keras.optimizers.SGD(), keras.Variable(1.0), tf.Variable(2.0)
        key = optimizer._var_key(old)
        new._unique_id = old._value._unique_id
        old._value = new
        self.assertEqual((optimizer._var_key(old), optimizer._var_key(new)), (key, key))

    def test_swap_ema_weights_iterates_over_model_variables_moving_average(self):
        """optimizers/swapped_averages.py brings the averages up to date at that moment."""
        model, callback = small_model(), keras.callbacks.SwapEMAWeights()
        averages = [keras.Variable(np.full(w.shape, 7, np.float32)) for w in model.weights]
        model.optimizer.build(model.weights)
        model.optimizer.use_ema = True
        vars(model.optimizer)["_model_variables_moving_average"] = iter(averages)
        callback.set_model(model)
        callback.on_test_begin()
        self.assertEqual([w.item() for w in model.get_weights()], [7, 7])


class Variables(unittest.TestCase):
    def test_a_weights_first_tf_variable_is_its_value_and_gets_an_uncalled_initializer(self):
        """keras3/private.py replaces that variable, before a huge table has been drawn."""
        calls, replacement = [], tf.Variable([7.0])
        initializer = mock.Mock(keras.initializers.Zeros())
        with tf.variable_creator_scope(lambda _, **given: calls.append(given) or replacement):
            weight = keras.layers.Layer().add_weight(shape=(1,), initializer=initializer)
        self.assertIs(weight._value, replacement)
        self.assertEqual(len(calls), 1)
        self.assertLessEqual({"dtype", "name", "aggregation"}, calls[0].keys())
        initializer.assert_not_called()

    def test_a_stateless_scope_ends_with_deferred_initialize_and_initialize_with_initializer(self):
        """keras3/private.py patches both on a variable that a symbolic build has left empty."""
        with keras.StatelessScope():
            variable = keras.Variable("ones", shape=(1,))
            self.assertIsNone(variable._value)
            spies = [spy(variable, "_deferred_initialize")]
            spies.append(spy(variable, "_initialize_with_initializer"))
        self.assertEqual([each.call_count for each in spies], [1, 1])
        self.assertIsInstance(variable._value, tf.Variable)

    def test_a_stateless_scope_reads_by_get_and_writes_its_state_mapping_by_id(self):
        """keras3/private.py puts a mapping of its own there, to export other values."""
        variable, stand_in = keras.Variable(1.0), tf.Variable(7.0)

        class Mapping(dict):
            def get(self, key, default=None):
                return stand_in if key == id(variable) else default

        with keras.StatelessScope(initialize_variables=False) as scope:
            self.assertIs(stateless_scope.get_stateless_scope(), scope)
            scope.state_mapping = Mapping()
            self.assertIs(variable.value, stand_in)
            variable.assign(3.0)
        self.assertEqual(float(scope.state_mapping[id(variable)]), 3)
        self.assertEqual(variable.numpy(), 1)


class Layers(unittest.TestCase):
    def test_shapes_are_inferred_in_a_symbolic_scope_and_a_graph_without_a_function(self):
        """keras3/private.py takes these two signs together for a trace that will never run."""
        seen = []

        def look(_):
            graph = tf.compat.v1.get_default_graph()
            seen.append((symbolic_scope.in_symbolic_scope(), graph.structured_input_signature))

        Calling(look)(keras.Input((1,)))
        self.assertEqual(set(seen), {(True, None)})
        tf.function(Calling(look), autograph=False)(X)
        self.assertFalse(seen[-1][0])

    def test_the_call_context_has_the_outermost_layer_as_its_entry_layer(self):
        """keras3/private.py finds there the model whose losses the replicas must keep apart."""
        seen = []
        model = small_model(
            Calling(lambda _: seen.append(global_state.get_global_attribute("current_call_ctx")))
        )
        model(X)
        self.assertIs(seen[-1].entry_layer, model)
        self.assertIsNone(global_state.get_global_attribute("current_call_ctx"))

    def test_only_the_outermost_call_starts_with_clear_losses_on_every_layer(self):
        """layers/embedding.py forgets there which rows the last call has looked up."""
        events = []
        layer = Calling(lambda _: events.append("call"))
        model = keras.Sequential([layer, keras.Sequential([layer])])
        model(X)
        vars(layer)["_clear_losses"] = lambda: events.append("clear")
        events.clear()
        model(X)
        self.assertEqual((set(events[:-2]), events[-2:]), ({"clear"}, ["call", "call"]))

    def test_added_losses_are_the_very_tensors_in_a_list_that_keras_never_replaces(self):
        """keras3/private.py puts a list for each replica there; keras3/added_losses.py tags one."""
        loss, own_list = tf.constant(7.0), []
        layer = Calling(lambda layer: layer.add_loss(loss))
        vars(layer)["_losses"] = own_list
        for _ in range(2):
            layer(X)
        self.assertIs(layer._losses, own_list)
        self.assertEqual(list(map(id, layer.losses)), [id(loss)])
        self.assertEqual(len(own_list), 1)

    def test_batch_normalization_gets_its_mean_and_variance_from_moments(self):
        """distribute/normalization.py overrides that method with those of the whole batch."""
        layer = keras.layers.BatchNormalization(epsilon=0.0)
        vars(layer)["_moments"] = lambda inputs, mask: (tf.constant([-13.0]), tf.constant([4.0]))
        np.testing.assert_allclose(layer(X, training=True), 7, rtol=1e-5)


class Callbacks(unittest.TestCase):
    def test_the_history_that_fit_adds_comes_after_all_other_callbacks(self):
        """keras3/fit_ends.py patches its hooks, to act after every other callback."""
        model, events = small_model(), []

        class First(keras.callbacks.Callback):
            def on_train_begin(self, logs=None):
                history = self.model.history
                events.append((history.params is self.params, hasattr(history, "epoch")))
                history.on_epoch_end = lambda *_: events.append("history: epoch")
                history.on_train_end = lambda *_: events.append("history: fit")

        last = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: events.append("last: epoch"),
            on_train_end=lambda *_: events.append("last: fit"),
        )
        model.fit(X, Y, callbacks=[First(), last], **QUIET)
        expected = ["last: epoch", "history: epoch", "last: fit", "history: fit"]
        self.assertEqual(events, [(True, False), *expected])

    def test_a_listed_history_is_the_models_and_gets_its_epoch_in_on_train_begin(self):
        """keras3/fit_ends.py tells by that attribute that the `History` comes earlier."""
        model, history, seen = small_model(), keras.callbacks.History(), []
        look = keras.callbacks.LambdaCallback(
            on_train_begin=lambda _: seen.append(hasattr(model.history, "epoch"))
        )
        model.fit(X, Y, callbacks=[history, look], **QUIET)
        self.assertIs(model.history, history)
        self.assertEqual(seen, [True])

    def test_fit_calls_reset_metrics_between_the_end_of_an_epoch_and_the_next(self):
        """keras3/fit_ends.py saves there, when all callbacks have seen the end of the epoch."""
        model, events = small_model(), []
        vars(model)["reset_metrics"] = lambda: events.append("reset")
        note = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda *_: events.append("begin"),
            on_epoch_end=lambda *_: events.append("end"),
        )
        model.fit(X, Y, epochs=2, callbacks=[note], **QUIET)
        self.assertEqual(events, ["reset", "begin", "end"] * 2)

    def test_early_stopping_ends_fit_by_giving_set_weights_the_list_from_get_weights(self):
        """keras3/fit_ends.py recognises that list, and saves the best weights once more."""

        class Weights(list):
            def __iter__(self):
                raise AssertionError("The list was read before `set_weights` got it.")

        model, weights, events = small_model(), Weights(), []
        vars(model)["get_weights"] = lambda: weights
        vars(model)["set_weights"] = lambda *args: events.append(args[0] is weights)
        end = keras.callbacks.LambdaCallback(on_train_end=lambda _: events.append("end"))
        stopping = keras.callbacks.EarlyStopping("loss", min_delta=1e9, restore_best_weights=True)
        model.fit(X, Y, epochs=3, callbacks=[end, stopping], **QUIET)
        self.assertEqual(events, ["end", True])

    def test_fit_reads_initial_epoch_from_the_model_after_on_train_begin(self):
        """callbacks.py resumes a `fit` at the epoch that it had reached in that way."""
        model = small_model()
        start = keras.callbacks.LambdaCallback(
            on_train_begin=lambda _: setattr(model, "_initial_epoch", 2)
        )
        self.assertEqual(model.fit(X, Y, epochs=3, callbacks=[start], **QUIET).epoch, [2])
        model._initial_epoch = None
        self.assertEqual(model.fit(X, Y, epochs=2, initial_epoch=1, **QUIET).epoch, [1])


class Steps(unittest.TestCase):
    def functions_given_to_run(self, action):
        """The functions that the default strategy is asked to run during the action."""
        strategy = tf.distribute.get_strategy()
        with mock.patch.object(strategy, "run", wraps=strategy.run) as run:
            action()
        for call in run.call_args_list:
            self.assertEqual(len(call.kwargs["args"]), 1)
        return [call.args[0] for call in run.call_args_list]

    def test_keras_gives_strategy_run_the_models_own_train_step_and_test_step(self):
        """distribute/steps.py recognises them there; tf_compat/tf_private.py knows a step by it."""
        model = small_model()
        for action, step in ((model.fit, model.train_step), (model.evaluate, model.test_step)):
            given = self.functions_given_to_run(lambda action=action: action(X, Y, **QUIET))
            self.assertEqual(given, [step] * 2)

    def test_predict_gives_strategy_run_a_function_defined_in_make_predict_function(self):
        """keras3/private.py recognises a step of `predict` by that function's code."""
        for options in ({}, {"run_eagerly": False, "jit_compile": True}):
            model = small_model(**options)
            given = self.functions_given_to_run(lambda model=model: model.predict_on_batch(X))
            constants = keras.Model.make_predict_function.__code__.co_consts
            self.assertTrue(any(inspect.unwrap(given[0]).__code__ is each for each in constants))

    def test_a_step_computes_and_logs_its_loss_through_methods_of_single_objects(self):
        """distribute/losses.py overrides each of them, to weigh the replicas' losses rightly."""
        metric = keras.metrics.MeanAbsoluteError()
        adding = Calling(lambda layer: layer.add_loss(tf.constant(1.0)))
        model = small_model(adding, metrics=[metric])
        model.train_on_batch(X, Y)
        methods = {
            "_compute_loss": model,
            "_aggregate_additional_loss": model,
            "call": model._compile_loss,
            "update_state": model._loss_tracker,
            "_fn": metric,
            "apply_gradients": model.optimizer,
        }
        spies = {name: spy(owner, name) for name, owner in methods.items()}
        model.train_on_batch(X, Y)
        counts = {name: each.call_count for name, each in spies.items()}
        self.assertEqual(counts, dict.fromkeys(methods, 1))

    def test_the_compiled_loss_calls_the_loss_in_each_named_tuple_of_flat_losses(self):
        """keras3/private.py replaces those losses in a copy of the compiled loss."""
        compiled = small_model()._compile_loss
        compiled.build(Y, Y)
        (entry,) = compiled._flat_losses
        vars(compiled)["_flat_losses"] = [entry._replace(loss=lambda y, p, w: tf.constant(7.0))]
        self.assertEqual(float(compiled.call(Y, Y, None)), 7)


class Data(unittest.TestCase):
    def test_fit_and_evaluate_hand_their_unread_iterator_to_maybe_symbolic_build(self):
        """keras3/private.py wraps that method, so that building a model loses no batch."""
        for name in ("fit", "evaluate"):
            model = small_model()
            build = vars(model)["_maybe_symbolic_build"] = mock.Mock(side_effect=InterruptedError)
            with self.assertRaises(InterruptedError):
                getattr(model, name)(X, Y, **QUIET)
            self.assertEqual(list(build.call_args.kwargs), ["iterator"])
            self.assertIsInstance(build.call_args.kwargs["iterator"], TFEpochIterator)
            self.assertIsNone(build.call_args.kwargs["iterator"]._current_iterator)

    def test_maybe_symbolic_build_builds_a_model_on_a_batch_of_specs(self):
        """distribute/first_batch.py gives it specs in the place of a first batch."""
        with tf.distribute.OneDeviceStrategy("CPU:0").scope():
            model = keras.Sequential([keras.layers.Dense(1)])
            model.compile(keras.optimizers.SGD(), "mse")
            model._maybe_symbolic_build(data_batch=(tf.TensorSpec([None, 1]),) * 2)
        self.assertTrue(model.built and model.optimizer.built)

    def test_an_epoch_reads_distributed_dataset_for_num_batches_steps(self):
        """keras3/private.py replaces both attributes of Keras's iterator."""
        strategy, dataset = tf.distribute.get_strategy(), tf.data.Dataset.range(2).batch(1)
        iterator = TFEpochIterator(x=dataset, distribute_strategy=strategy)
        self.assertIs(iterator._distribute_strategy, strategy)
        longer = tf.data.Dataset.range(7, 10).batch(1)
        iterator.data_adapter._dataset = iterator._distributed_dataset = longer
        iterator._num_batches = iterator.data_adapter.num_batches
        self.assertEqual([int(next(step[-1])[0]) for step in iterator], [7, 8, 9])

    def test_data_adapters_name_their_source_dataset_generator_or_py_dataset(self):
        """keras3/private.py tells by these attributes whether reading a batch would lose it."""

        class Batches(keras.utils.PyDataset):
            def __len__(self):
                return 2

            def __getitem__(self, index):
                return X, Y

        def adapter(data):
            strategy = tf.distribute.get_strategy()
            return TFEpochIterator(x=data, distribute_strategy=strategy).data_adapter

        self.assertIsInstance(adapter(tf.data.Dataset.from_tensors(X))._dataset, tf.data.Dataset)
        self.assertIn("generator", vars(adapter((X, Y) for _ in range(3))))
        self.assertIn("py_dataset", vars(adapter(Batches())))
        self.assertIsNone(adapter(Batches()).enqueuer)
        self.assertIsNotNone(adapter(Batches(workers=2)).enqueuer)
