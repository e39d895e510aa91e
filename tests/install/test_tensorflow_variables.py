"""Canary tests of how TensorFlow reads, writes, saves and restores variables.

Each test is named for an undocumented behaviour, and its docstring says which files rely on it.
"""

import inspect
import re
import tempfile
import types
import unittest
from unittest import mock

import numpy as np
import tensorflow as tf
from tensorflow.python.checkpoint import tensor_callable
from tensorflow.python.checkpoint.restore import CheckpointPosition
from tensorflow.python.framework import convert_to_constants
from tensorflow.python.ops.resource_variable_ops import (
    BaseResourceVariable,
    ResourceVariable,
    UninitializedVariable,
    VariableSpec,
)

#: The prefixes by which tf_compat/tf_views.py finds the methods that write a variable.
WRITES = ("assign", "scatter_", "batch_scatter_", "_strided_slice_assign", "_restore_from_tensors")


def names_in(code):
    """The global and attribute names that some code and the functions within it use."""
    inner = (each for each in code.co_consts if inspect.iscode(each))
    return set(code.co_names).union(*map(names_in, inner))


def methods_that_call(pattern):
    """The names of the methods of variables whose code uses a name that matches the pattern."""
    found = set()
    for kind in (ResourceVariable, UninitializedVariable):
        for name in dir(kind):
            member = inspect.getattr_static(kind, name)
            member = inspect.unwrap(getattr(member, "fget", member))
            used = names_in(member.__code__) if inspect.isfunction(member) else ()
            if any(re.fullmatch(pattern, each) for each in used):
                found.add(name)
    return found


def reading_as_sevens(base):
    """A variable of a subclass of `base` that stores zeros, but whose reads give sevens."""

    class Sevens(base):
        def _read_variable_op(self, no_copy=False):
            return tf.fill([2, 2], 7.0)

        def sparse_read(self, indices, name=None):
            return tf.fill([1, 2], 7.0)

    variable = tf.Variable(tf.zeros([2, 2]))
    variable.__class__ = Sevens
    return variable


#: Ways to read a 2 x 2 variable, each of which gives only values that the variable holds.
READS = {
    "value": lambda v: v.value(),
    "read_value": lambda v: v.read_value(),
    "read_value_no_copy": lambda v: v.read_value_no_copy(),
    "convert_to_tensor": tf.convert_to_tensor,
    "identity": tf.identity,
    "operator": lambda v: v + 0.0,
    "slice": lambda v: v[0],
    "matmul": lambda v: tf.matmul(v, tf.eye(2)),
    "raw op": lambda v: tf.raw_ops.Abs(x=v),
    "gather": lambda v: tf.gather(v, [0]),
    "gather of columns": lambda v: tf.gather(v, [0], axis=1),
    "embedding_lookup": lambda v: tf.nn.embedding_lookup(v, [0]),
}


class ReadsAndWrites(unittest.TestCase):
    def test_every_method_that_writes_a_variable_has_one_of_five_prefixes(self):
        """tf_compat/tf_views.py guards only these. Any other write would skip pending steps."""
        writers = methods_that_call(r".*assign.*variable.*|resource_.*(scatter|assign|apply).*")
        self.assertLessEqual({"assign", "scatter_add", "_strided_slice_assign"}, writers)
        others = {name for name in writers if not name.startswith(WRITES)}
        self.assertEqual(others, {"_init_from_args"})

    def test_only_three_methods_read_a_variable(self):
        """tf_compat/tf_views.py overrides these. Any other read would give stale rows."""
        readers = methods_that_call(r"read_variable_op|resource_gather.*")
        readers -= {"__init__", "_init_from_args"}
        self.assertEqual(readers, {"_read_variable_op", "sparse_read", "gather_nd"})

    def test_traced_reads_go_through_read_variable_op_or_sparse_read(self):
        """tf_compat/tf_views.py brings rows up to date in those two methods."""
        variable = reading_as_sevens(ResourceVariable)
        results = tf.function(lambda: {name: read(variable) for name, read in READS.items()})()
        for name, result in results.items():
            np.testing.assert_array_equal(result, 7, name)

    def test_eager_reads_of_a_base_resource_variable_go_through_the_same_methods(self):
        """tf_compat/tf_views.py changes to that base, since eager ops bypass `ResourceVariable`."""
        variable = reading_as_sevens(BaseResourceVariable)
        for name, read in {**READS, "numpy": lambda v: v.numpy(), "array": np.array}.items():
            np.testing.assert_array_equal(read(variable), 7, name)

    def test_lookups_call_sparse_read_and_read_nothing_else(self):
        """tf_compat/tf_views.py would otherwise catch up the whole table for each lookup."""
        variable = tf.Variable(tf.zeros([2, 2]))
        variable.sparse_read = mock.Mock(return_value=tf.zeros([1, 2]))
        variable._read_variable_op = mock.Mock()
        tf.gather(variable, [0])
        tf.nn.embedding_lookup(variable, [0])
        self.assertEqual(variable.sparse_read.call_count, 2)
        variable._read_variable_op.assert_not_called()

    def test_assigning_to_a_slice_calls_strided_slice_assign(self):
        """tf_compat/tf_views.py guards `variable[i].assign` through that method."""
        variable = tf.Variable([0.0, 0.0])
        variable._strided_slice_assign = mock.Mock()
        variable[0].assign(1.0)
        variable._strided_slice_assign.assert_called_once()
        self.assertEqual(variable.numpy().tolist(), [0, 0])

    def test_writes_return_what_lazy_read_gives(self):
        """tf_compat/tf_views.py overrides it, so that the result of a write is guarded too."""
        variable = tf.Variable([0.0])
        variable._lazy_read = lambda op: "result"
        self.assertEqual(variable.assign([1.0]), "result")
        self.assertEqual(variable.scatter_add(tf.IndexedSlices([1.0], [0])), "result")

    def test_a_variable_argument_is_traced_anew_for_each_alias_id(self):
        """tf_compat/tf_views.py so keeps one table's trace from being used for another table."""

        class Numbered(ResourceVariable):
            def __tf_tracing_type__(self, context):
                context.add_placeholder(-1 - self.handle._id, self)
                return VariableSpec(self.shape, self.dtype, alias_id=-1 - self.handle._id)

        seen, variables = [], [Numbered(1.0), Numbered(2.0)]
        function = tf.function(lambda v: seen.append(v), autograph=False)
        for variable in variables * 2:
            function(variable)
        self.assertEqual(list(map(id, seen)), list(map(id, variables)))

    def test_a_loop_makes_no_gradient_for_a_handle_with_two_entries(self):
        """tf_compat/private_variables.py doubles the entry for variables whose size changes."""

        def count_zero_gradients(is_doubled):
            weight, other = tf.Variable(1.0), tf.Variable([1.0], trainable=False, shape=[None])
            entries = other.handle._handle_data.shape_and_type
            entries.extend([entries[0]] * is_doubled)

            def body(x):
                value = tf.raw_ops.ReadVariableOp(resource=other.handle, dtype=tf.float32)
                return [x * weight + tf.stop_gradient(value)[0]]

            @tf.function(autograph=False)
            def gradient():
                with tf.GradientTape() as tape:
                    (result,) = tf.while_loop(lambda x: x < 3, body, [tf.constant(1.0)])
                return tape.gradient(result, weight)

            operations = gradient.get_concrete_function().graph.get_operations()
            return sum(op.type == "VariableShape" for op in operations)  # Each needs a shape.

        self.assertEqual(count_zero_gradients(is_doubled=False), 2)
        self.assertEqual(count_zero_gradients(is_doubled=True), 1)  # Only the weight's is left.


class Saving(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.path = f"{folder.name}/saved"

    def test_checkpoints_read_a_variable_through_read_variable_op(self):
        """tf_compat/tf_views.py would otherwise let stale rows be saved."""
        tf.train.Checkpoint(v=reading_as_sevens(ResourceVariable)).write(self.path)
        saved = tf.train.load_variable(self.path, "v/.ATTRIBUTES/VARIABLE_VALUE")
        np.testing.assert_array_equal(saved, 7)

    def test_checkpoints_take_their_two_hooks_from_the_variable_and_not_from_its_class(self):
        """tf_compat/saved_values.py sets the hooks on single variables."""
        variable, restored = tf.Variable(1.0), {}
        value = tensor_callable.Callable(lambda: tf.constant(7.0), tf.float32, variable.device)
        variable._serialize_to_tensors = lambda: {"VARIABLE_VALUE": value}
        variable._restore_from_tensors = restored.update
        checkpoint = tf.train.Checkpoint(v=variable)
        checkpoint.read(checkpoint.write(self.path))
        self.assertEqual((float(restored["VARIABLE_VALUE"]), float(variable)), (7, 1))

    def test_a_restore_sets_a_rising_update_uid_before_it_writes(self):
        """tf_compat/restores.py tells by it which values have come from one checkpoint."""
        variable, numbers = tf.Variable(1.0), []
        checkpoint = tf.train.Checkpoint(v=variable)
        checkpoint.write(self.path)
        variable._restore_from_tensors = lambda _: numbers.append(variable._update_uid)
        statuses = [checkpoint.read(self.path) for _ in range(2)]
        self.assertEqual(numbers, [status._checkpoint.restore_uid for status in statuses])
        self.assertLess(*numbers)

    def test_a_child_that_lookup_dependency_denies_is_appended_to_deferred_dependencies(self):
        """tf_compat/restores.py and optimizers/checkpoints.py take over a restore there."""
        waiting = mock.MagicMock()

        class Denying(tf.train.Checkpoint):
            _deferred_dependencies = property(lambda self: waiting)

            def _lookup_dependency(self, name, *args):
                return None

        tf.train.Checkpoint(holder=tf.train.Checkpoint(v=tf.Variable(7.0))).write(self.path)
        holder, variable = Denying(), tf.Variable(0.0)
        status = tf.train.Checkpoint(holder=holder).read(self.path)
        waiting.setdefault.assert_called_once_with("v", [])
        (position,) = waiting.setdefault.return_value.append.call_args.args
        CheckpointPosition(position.checkpoint, position.proto_id).restore(variable)
        self.assertEqual(float(variable), 7)
        status.expect_partial()

    def test_assert_consumed_goes_by_object_by_proto_id_and_matched_proto_ids(self):
        """tf_compat/restores.py enters there the values that it has moved by other means."""
        tf.train.Checkpoint(v=tf.Variable(7.0)).write(self.path)
        root = tf.train.Checkpoint()
        status = root.read(self.path)
        self.assertRaises(AssertionError, status.assert_consumed)
        (position,) = root._deferred_dependencies["v"]
        user = mock.NonCallableMock(["_update_uid"], _update_uid=position.checkpoint.restore_uid)
        position.checkpoint.object_by_proto_id[position.proto_id] = user
        position.checkpoint.matched_proto_ids.add(position.proto_id)
        status.assert_consumed()

    def test_saved_model_asks_a_variable_for_its_trackable_children(self):
        """tf_compat/private_variables.py adds blank variables to an export in that way."""
        root = tf.train.Checkpoint(v=tf.Variable(1.0))
        root.v._trackable_children = mock.Mock(return_value={})
        tf.saved_model.save(root, self.path)
        call = root.v._trackable_children.call_args_list[0]
        self.assertEqual(call.kwargs.get("save_type") or call.args[0], "savedmodel")

    def test_saved_model_is_written_within_save_and_return_nodes(self):
        """legacy/keras_private.py looks for that frame, also while the variables are written."""
        variable, stacks = tf.Variable(1.0), []

        def serialize():
            frames = (each.frame for each in inspect.stack(0))
            stacks.append({(f.f_globals.get("__name__"), f.f_code.co_name) for f in frames})
            return type(variable)._serialize_to_tensors(variable)

        variable._serialize_to_tensors = serialize
        tf.saved_model.save(tf.train.Checkpoint(v=variable), self.path)
        self.assertTrue(stacks)
        for stack in stacks:
            self.assertIn(("tensorflow.python.saved_model.save", "save_and_return_nodes"), stack)


class WatchedObjects(unittest.TestCase):
    """A function may list among its variables an object that is no variable."""

    def setUp(self):
        self.variable, self.questions = tf.Variable([1.0]), []

        class StandIn(types.SimpleNamespace):
            trainable = property(lambda _: self.questions.append("trainable"))
            __hash__ = object.__hash__

        handle, numpy = self.variable.handle, lambda: np.array([7.0], np.float32)
        self.stand_in = StandIn(handle=handle, numpy=numpy, shape=[1], dtype=tf.float32)

        def read():
            tf.compat.v1.get_default_graph().watch_variable(self.stand_in)
            return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)

        self.function = tf.function(read, autograph=False).get_concrete_function()

    def test_freezing_takes_the_value_of_a_handle_from_the_watched_object(self):
        """tf_compat/private_variables.py gives converters a blank value in that way."""
        frozen = convert_to_constants.convert_variables_to_constants_v2(self.function)
        self.assertEqual(tf.nest.flatten(frozen())[0].numpy().tolist(), [7])

    def test_a_call_within_a_trace_asks_each_watched_object_whether_it_is_trainable(self):
        """tf_compat/private_variables.py learns from it which variables an export will need."""
        self.questions.clear()
        tf.function(lambda: self.function(), autograph=False).get_concrete_function()
        self.assertTrue(self.questions)
