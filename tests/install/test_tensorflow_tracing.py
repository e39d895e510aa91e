"""Canary tests of how TensorFlow traces functions, differentiates them and optimizes their graphs.

Each test is named for an undocumented behaviour, and its docstring says which files rely on it.
"""

import tempfile
import unittest

import tensorflow as tf
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.eager import context, forwardprop_util, record
from tensorflow.python.eager.polymorphic_function.tf_method_target import TfMethodTarget
from tensorflow.python.framework import op_callbacks
from tensorflow.python.ops import control_flow_v2_func_graphs, resource_variable_ops
from tensorflow.python.saved_model import save_context

current_graph = tf.compat.v1.get_default_graph
AttrValue = tf.compat.v1.AttrValue
FLOATS, BOOL = tf.TensorSpec([None]), tf.TensorSpec([], tf.bool)


def trace(function, *specs, **options):
    return tf.function(function, autograph=False, **options).get_concrete_function(*specs)


def ops_that_run(function, *arguments):
    """The nodes of a traced function's graph after TensorFlow has optimized it for a call."""
    with context.collect_graphs(optimized=True) as graphs:
        function(*arguments)
    return [node for graph in graphs for node in graph.node]


def function_graph(op, attribute):
    return op.graph._get_function(op.get_attr(attribute).name).graph


def producer(tensor):
    """The op that computes a tensor, not counting `Identity`."""
    return producer(tensor.op.inputs[0]) if tensor.op.type == "Identity" else tensor.op


class WhereCodeRuns(unittest.TestCase):
    def test_vectorized_map_traces_its_function_in_the_name_scope_loop_body(self):
        """tf_compat/tf_private.py recognises it so, to leave out ops that cannot be vectorised."""
        scopes = []

        def body(x):
            scopes.append(current_graph().get_name_scope())
            return x

        tf.vectorized_map(body, tf.ones(2))
        trace(lambda x: [tf.vectorized_map(body, x) for _ in range(2)], FLOATS)
        self.assertEqual(len(scopes), 3)
        for scope in scopes:
            self.assertRegex(scope, r"(^|/)loop_body(_\d+)?(/|$)")

    def test_run_of_the_default_strategy_has_a_replica_context_of_its_own(self):
        """tf_compat/tf_private.py tells by it a step of Keras from a function for an export."""
        default, seen = distribute_lib._get_default_replica_context(), []
        trace(lambda: seen.append(tf.distribute.get_replica_context()))
        tf.distribute.get_strategy().run(lambda: seen.append(tf.distribute.get_replica_context()))
        self.assertIs(seen[0], default)
        self.assertNotIn(seen[1], (None, default))

    def test_could_possibly_record_is_true_only_under_a_tape(self):
        """tf_compat/tf_private.py tells by it whether a lookup may be differentiated."""
        seen = []

        def function():
            seen.append(record.could_possibly_record())
            with tf.GradientTape():
                seen.append(record.could_possibly_record())
                with record.stop_recording():
                    seen.append(record.could_possibly_record())

        function()
        trace(function)
        self.assertEqual(seen, [False, True, False] * 2)

    def test_only_a_graph_opened_by_hand_has_no_structured_input_signature(self):
        """tf_compat/tf_private.py tells by it Keras's shape inference from a `tf.function`."""
        seen = []
        trace(lambda: seen.append(current_graph().structured_input_signature))
        self.assertIsNotNone(seen[0])
        self.assertIsNone(tf.__internal__.FuncGraph("by_hand").structured_input_signature)

    def test_branches_and_loop_bodies_are_control_flow_graphs_of_their_own_classes(self):
        """tf_compat/tf_private.py finds by them the function, branch or loop being traced."""
        graphs = {}

        def note(name, result=None):
            graphs[name] = current_graph()
            return result

        def function(flag):
            tf.cond(flag, lambda: note("branch"), lambda: None)
            tf.while_loop(lambda go: go, lambda go: note("body", [~go]), [flag], name="my_loop")

        outer = trace(function, BOOL).graph
        self.assertIsInstance(graphs["branch"], control_flow_v2_func_graphs.CondBranchFuncGraph)
        self.assertIsInstance(graphs["body"], control_flow_v2_func_graphs.WhileBodyFuncGraph)
        self.assertFalse(outer.is_control_flow_graph)
        for graph in graphs.values():
            self.assertTrue(graph.is_control_flow_graph)
            self.assertIs(graph.outer_graph, outer)

    def test_a_function_called_from_a_compiled_one_sees_an_xla_context(self):
        """tf_compat/tf_private.py learns from it that no custom op can be used."""
        seen = []

        def look():
            seen.append(tf.__internal__.get_enclosing_xla_context() is not None)

        trace(look)
        trace(lambda: tf.function(look, autograph=False)(), jit_compile=True)
        self.assertEqual(seen, [False, True])

    def test_saved_model_traces_functions_anew_within_the_save_context(self):
        """tf_compat/tf_private.py learns from it that a trace must consist of stock ops."""
        seen, module = [], tf.Module()
        module.f = tf.function(lambda: seen.append(save_context.in_save_context()), autograph=False)
        module.f()
        with tempfile.TemporaryDirectory() as folder:
            tf.saved_model.save(module, folder)
        self.assertEqual(seen, [False, True])

    def test_pack_tangents_has_tangents_only_for_what_an_accumulator_follows(self):
        """tf_compat/tf_private.py avoids the kernels there, which have no forward derivative."""
        followed, other = tf.constant(1.0), tf.constant(2.0)
        with tf.autodiff.ForwardAccumulator(followed, tf.constant(1.0)):
            self.assertTrue(forwardprop_util.pack_tangents([followed]).tangents)
            self.assertFalse(forwardprop_util.pack_tangents([other]).tangents)


class Functions(unittest.TestCase):
    def count_traces(self, priority):
        """How often a function is traced that makes a variable through a creator of its own."""
        traces, variables = [], []

        def create(_, **arguments):
            return resource_variable_ops.default_variable_creator_v2(**arguments)

        def function():
            traces.append(None)
            if not variables:
                with tf.init_scope(), current_graph()._variable_creator_scope(create, priority):
                    variables.append(tf.Variable(0.0))

        tf.function(function, autograph=False)()
        return len(traces)

    def test_a_function_traces_twice_only_if_its_creator_below_priority_60_sees_a_variable(self):
        """tf_compat/tf_private.py saves or provokes the second trace of a first step."""
        self.assertEqual(self.count_traces(priority=60), 1)
        self.assertEqual(self.count_traces(priority=1), 2)

    def test_variable_creator_scope_has_a_priority_between_60_and_1000(self):
        """tf_compat/hollow_variables.py adds a creator before it; tf_compat/tf_private.py after."""
        order = []

        def creator(name):
            return lambda create, **arguments: order.append(name) or create(**arguments)

        with (
            current_graph()._variable_creator_scope(creator(1000), 1000),
            tf.variable_creator_scope(creator("public")),
            current_graph()._variable_creator_scope(creator(60), 60),
        ):
            tf.Variable(0.0)
        self.assertEqual(order, [1000, "public", 60])

    def test_a_call_time_capture_without_a_placeholder_runs_before_each_call(self):
        """tf_compat/call_hooks.py runs Python before a traced function in that way."""
        for jit_compile in (False, True):
            with self.subTest(jit_compile=jit_compile):
                self.check_call_time_capture(jit_compile)

    def check_call_time_capture(self, jit_compile):
        variable, calls = tf.Variable(0), []

        def capture():
            calls.append(int(variable) if tf.executing_eagerly() else "nested")
            return ()

        @tf.function(autograph=False, jit_compile=jit_compile)
        def function():
            graph = current_graph()
            graph.capture_call_time_value(capture, (), key=capture)
            graph._function_captures.by_ref_external[capture] = capture
            del graph._function_captures.by_ref_internal[capture]
            variable.assign_add(1)

        function()
        calls.clear()
        function()
        function()
        self.assertEqual(calls, [1, 2])
        trace(lambda: function())
        self.assertEqual(set(calls[2:]), {"nested"})

    def test_a_decorated_method_wraps_a_method_bound_to_a_tf_method_target(self):
        """tf_compat/methods.py finds the model and the plain `train_step` behind one."""

        class Model:
            @tf.function(jit_compile=True)
            def step(self):
                return self

        model = Model()
        bound = model.step.__wrapped__
        self.assertIsInstance(bound.__self__, TfMethodTarget)
        self.assertIs(bound.__self__.target, model)
        self.assertIs(bound.__func__(model), model)
        self.assertEqual((model.step._jit_compile, model.step._autograph), (True, True))

    def test_op_callbacks_are_told_the_name_and_graph_of_each_traced_op(self):
        """tf_compat/rewrites.py marks ops from a callback; tf_compat/tf_private.py watches them."""
        seen = []

        def callback(kind, inputs, attrs, outputs, op_name=None, graph=None):
            if tf.compat.as_str(kind) == "Mul":
                seen.append(graph and graph.get_operation_by_name(op_name).type)

        op_callbacks.add_op_callback(callback)
        try:
            tf.ones(2) * 2
            trace(lambda x: x * 2, FLOATS)
        finally:
            op_callbacks.remove_op_callback(callback)
        self.assertEqual(seen, [None, "Mul"])


class Gradients(unittest.TestCase):
    def setUp(self):
        self.table = tf.Variable(tf.ones([5, 2]))

    def traced_gradient(self, loss):
        """The table's symbolic gradient. `loss` takes a symbolic flag."""
        found = []

        def function(flag):
            with tf.GradientTape() as tape:
                value = loss(flag)
            found.append(tape.gradient(value, self.table))

        self.function = trace(function, BOOL)
        return found[0]

    def lookup(self):
        return tf.reduce_sum(tf.gather(self.table, [1, 1]))

    def test_the_indices_of_a_lookups_gradient_come_from_a_reshape(self):
        """tf_compat/origin.py tells them by that from padding, which comes from a `Range`."""
        self.assertEqual(self.traced_gradient(lambda _: self.lookup()).indices.op.type, "Reshape")

    def test_a_branch_without_a_lookup_returns_zeros_and_then_a_range_of_all_rows(self):
        """tf_compat/origin.py finds that padding, which would make every row count as touched."""
        gradient = self.traced_gradient(lambda flag: tf.cond(flag, self.lookup, lambda: 0.0))
        result = gradient.indices
        while result.op.type in ("Identity", "Cast"):
            result = result.op.inputs[0]
        self.assertIn(result.op.type, ("If", "StatelessIf"))
        outputs = function_graph(result.op, "else_branch").outputs
        values, indices = outputs[result.value_index - 1 : result.value_index + 1]
        self.assertEqual(producer(indices).type, "Range")
        self.assertIn(producer(values).type, ("Fill", "Const", "ZerosLike"))

    def test_a_loops_gradient_starts_from_zeros_and_adds_slices_by_unsorted_segment_sum(self):
        """tf_compat/origin.py tells by these ops that such a dense gradient is one of lookups."""

        def loss(flag):
            loop = tf.while_loop(lambda go, _: go, lambda go, _: (~go, self.lookup()), (flag, 0.0))
            return loop[1]

        result = self.traced_gradient(loss)
        while result.op.type == "Identity":
            result = result.op.inputs[0]
        self.assertIn(result.op.type, ("While", "StatelessWhile"))
        start = producer(result.op.inputs[result.value_index])
        self.assertIn(start.type, ("Fill", "Const", "ZerosLike"))
        total = producer(function_graph(result.op, "body").outputs[result.value_index])
        terms = {producer(term).type for term in total.inputs}
        self.assertEqual(terms, {"Placeholder", "UnsortedSegmentSum"})

    def test_a_loops_name_is_part_of_the_names_of_its_body_and_of_its_gradient_op(self):
        """tf_compat/origin.py marks by name a loop whose gradient is rightly dense."""
        names = []

        def body(go, _):
            names.append(current_graph().name)
            return ~go, self.lookup()

        gradient = self.traced_gradient(
            lambda flag: tf.while_loop(lambda go, _: go, body, (flag, 0.0), name="marked")[1]
        )
        self.assertIn("marked", names[0])
        self.assertIn("marked", producer(gradient).name)

    def test_a_gather_of_a_tensor_is_one_gather_v2_op_with_the_given_name(self):
        """backends/pooled_gradients.py recognises the gradient of pooled ids by these ops."""

        def function(rows, scales):
            for _ in range(2):
                picked = tf.gather(rows, [0, 0], name="picks")
                scaled = tf.multiply(picked, tf.expand_dims(scales, 1), name="scaled")
            self.assertEqual((picked.op.type, scaled.op.type), ("GatherV2", "Mul"))
            self.assertRegex(picked.op.name, "(^|/)picks[^/]*$")
            self.assertRegex(scaled.op.name, "(^|/)scaled[^/]*$")
            self.assertIs(picked.op.inputs[0], rows)
            self.assertIs(scaled.op.inputs[0], picked)
            self.assertIs(scaled.op.inputs[1].op.inputs[0], scales)

        trace(function, tf.TensorSpec([3, 2]), FLOATS)

    def test_a_tape_joins_slices_by_one_concat_of_the_very_tensors_that_it_was_given(self):
        """backends/pooled_gradients.py looks through that op for several lookups of one table."""
        parts = []

        def lookup():
            def backward(_):
                parts.append(tf.ones([1, 2]))
                return [tf.IndexedSlices(parts[-1], tf.constant([0]), tf.constant([5, 2]))]

            resource_variable_ops.variable_accessed(self.table)
            handle, result = tf.convert_to_tensor(self.table.handle), tf.constant(0.0)
            record.record_operation("Lookup", [result], [handle], backward)
            return result

        values = self.traced_gradient(lambda _: lookup()).values
        self.assertIs(values, parts.pop())
        values = self.traced_gradient(lambda _: lookup() + lookup()).values
        self.assertEqual(values.op.type, "ConcatV2")
        self.assertEqual(set(map(id, values.op.inputs[:-1])), set(map(id, parts)))

    def test_symbolic_gradients_use_the_gradient_function_of_a_single_op(self):
        """tf_compat/tf_private.py gives a plain `Identity` a gradient of its own in that way."""

        def function(x):
            result = tf.identity(x)
            result.op._gradient_function = lambda _, gradient: 7 * gradient
            return tf.gradients(result, x)[0]

        self.assertEqual(trace(function, FLOATS)(tf.ones(1)).numpy().tolist(), [7])


class GraphOptimizer(unittest.TestCase):
    def test_grappler_does_not_regroup_an_op_marked_do_not_remove(self):
        """tf_compat/rewrites.py marks arithmetic, so that all copies of a variable round alike."""

        def function(x):
            inner = x * 1e30
            inner.op._set_attr("_grappler_do_not_remove", AttrValue(b=True))
            return inner * 1e-30

        # In the order of the source the inner product overflows. Regrouped, it is 1e30 again.
        self.assertEqual(float(trace(function, FLOATS)(tf.constant([1e30]))[0]), float("inf"))

    def test_a_gather_whose_result_is_unused_does_not_run(self):
        """backends/pooled_gradients.py leaves such a gather, of a row for each id, in the graph."""
        function = trace(lambda x: [tf.gather(x, [0, 0]), -x][1], FLOATS)
        kinds = {node.op for node in ops_that_run(function, tf.ones(1))}
        self.assertEqual(kinds & {"Neg", "GatherV2"}, {"Neg"})

    def test_a_cond_stays_one_op_if_lower_using_switch_merge_is_false(self):
        """tf_compat/tf_private.py sets that, so that the branch not taken costs nothing."""

        def function(flag, x):
            result = tf.cond(flag, lambda: -x, lambda: x * x)
            result.op.inputs[0].op._set_attr("_lower_using_switch_merge", AttrValue(b=False))
            return result

        nodes = ops_that_run(trace(function, BOOL, FLOATS), tf.constant(True), tf.ones(1))
        self.assertTrue({node.op for node in nodes} & {"If", "StatelessIf"})

    def test_grappler_swaps_in_the_function_with_the_same_api_for_the_preferred_device(self):
        """tf_compat/converters.py shows converters a slow form, and lets TensorFlow run another."""

        def function(x):
            def implementation(factor, **attributes):
                attributes["api_implements"] = "canary"
                return trace(lambda: x * factor, experimental_attributes=attributes)

            for device in ("CPU", "GPU"):
                implementation(7.0, api_preferred_device=device).add_to_graph()
            return implementation(2.0)()

        self.assertEqual(trace(function, FLOATS)(tf.ones(1)).numpy().tolist(), [7])

    def test_an_unknown_attribute_that_names_a_function_is_ignored_and_survives_saving(self):
        """tf_compat/converters.py stops tf2onnx with such an attribute."""

        def function(x):
            named = trace(lambda: None)
            named.add_to_graph()
            result, reference = tf.identity(x), tf.compat.v1.NameAttrList(name=named.name)
            result.op._set_attr("_canary", AttrValue(func=reference))
            return result

        module = tf.Module()
        module.f = tf.function(function, [FLOATS], autograph=False)
        with tempfile.TemporaryDirectory() as folder:
            tf.saved_model.save(module, folder)
            loaded = tf.saved_model.load(folder)
        self.assertEqual(loaded.f(tf.ones(1)).numpy().tolist(), [1])
        operations = loaded.f.concrete_functions[0].graph.get_operations()
        self.assertTrue(any("_canary" in op.node_def.attr for op in operations))

    def test_an_independent_op_is_left_out_of_the_chain_of_stateful_ops(self):
        """checks.py keeps one lookup from waiting for the check of another."""
        checks = []

        def function(x):
            checks.extend(tf.raw_ops.Assert(condition=x, data=[x]) for _ in range(3))
            current_graph().experimental_acd_manager.run_independently(checks[1])

        graph = trace(function, BOOL).graph
        self.assertIn(checks[1], graph.control_outputs)
        self.assertEqual([op.control_inputs for op in checks], [[], [], checks[:1]])

    def test_a_concrete_function_can_be_given_other_captures(self):
        """tf_compat/python_gradients.py reads variables in the gradient of a branch."""
        first, second = tf.Variable(1.0), tf.Variable(2.0)
        function = trace(lambda: first + 0)
        function.set_external_captures([second.handle])
        self.assertEqual(function().numpy(), 2)

    def test_an_op_can_be_made_to_wait_for_a_later_one(self):
        """tf_compat/late_errors.py makes a check wait for a write that was traced after it."""
        variable = tf.Variable(0.0)

        def function(x):
            check = tf.raw_ops.Assert(condition=x, data=[x])
            current_graph().experimental_acd_manager.run_independently(check)
            self.assertTrue(check._is_stateful)
            self.assertIn("_independent_side_effects", check.node_def.attr)
            check._add_control_inputs([variable.assign_add(1.0, read_value=False)])

        with self.assertRaises(tf.errors.InvalidArgumentError):
            trace(function, BOOL)(tf.constant(False))
        self.assertEqual(variable.numpy(), 1)

    def test_a_hash_table_without_a_name_lasts_as_long_as_its_function(self):
        """tf_compat/compiled_calls.py keeps the longest lengths so far in one."""

        def function():
            table = tf.raw_ops.MutableHashTableV2(key_dtype=tf.int32, value_dtype=tf.int32)
            calls = tf.raw_ops.LookupTableFindV2(table_handle=table, keys=0, default_value=0) + 1
            tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=0, values=calls)
            return calls

        first, second = trace(function), trace(function)
        self.assertEqual([each().numpy() for each in (first, first, second, first)], [1, 2, 1, 3])
