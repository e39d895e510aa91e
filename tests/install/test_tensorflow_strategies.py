"""Canary tests of TensorFlow's strategies, collectives and distributed datasets. None is a cluster.

Each test is named for an undocumented behaviour, and its docstring says which files rely on it.
"""

import inspect
import itertools
import unittest
from unittest import mock

import tensorflow as tf
from tensorflow.python.distribute import input_lib, values
from tensorflow.python.distribute.collective_all_reduce_strategy import CollectiveAllReduceExtended
from tensorflow.python.distribute.cross_device_utils import CollectiveReplicaLauncher
from tensorflow.python.eager import context

_cpu = tf.config.list_physical_devices("CPU")[0]
if tf.config.get_logical_device_configuration(_cpu) is None:  # Under pytest, conftest.py sets it.
    tf.config.set_visible_devices([], "GPU")
    tf.config.set_logical_device_configuration(_cpu, [tf.config.LogicalDeviceConfiguration()] * 2)

#: Far from the keys of the other strategies in the process, whose groups may have other sizes.
_key_bases = itertools.count(900_000_000, 1000)


class Mirrored(tf.distribute.MirroredStrategy):
    def __init__(self):
        self._collective_key_base = next(_key_bases)
        super().__init__(["CPU:0", "CPU:1"])


def per_replica(strategy, function):
    return strategy.experimental_local_results(strategy.run(function))


class Collectives(unittest.TestCase):
    def setUp(self):
        self.strategy = Mirrored()
        self.launchers = self.strategy.extended._collective_ops._launchers

    def test_a_strategy_numbers_its_groups_from_its_collective_key_base(self):
        """cluster/collectives.py sets it, so that two strategies of a process share no group."""
        keys = {launcher._group_key for launcher in self.launchers}
        self.assertEqual(keys, {self.strategy._collective_key_base + 1})

    def test_a_strategy_has_one_launcher_for_each_device_in_their_order(self):
        """cluster/collectives.py numbers the launchers, and skips attributes that are missing."""
        extended = self.strategy.extended
        self.assertIs(extended._cross_device_ops, extended._collective_ops)
        self.assertEqual([each._device for each in self.launchers], list(extended.worker_devices))
        for launcher in self.launchers:
            self.assertIs(type(launcher), CollectiveReplicaLauncher)
            self.assertEqual(launcher._group_size, 2)
            self.assertEqual(launcher._ordering_token.handle.dtype, tf.resource)

    def test_collectives_go_through_all_gather_and_next_instance_key_of_a_launcher(self):
        """cluster/collectives.py overrides both: to order the parts, and to work within loops."""
        launcher, extended = self.launchers[0], self.strategy.extended
        launcher.all_gather = mock.Mock(wraps=launcher.all_gather)
        launcher._next_instance_key = mock.Mock(return_value=1)

        def traced(collective):
            launcher._next_instance_key.reset_mock()
            parts = values.PerReplica([tf.ones(1), tf.ones(1)])
            tf.function(lambda: collective(parts), autograph=False).get_concrete_function()
            launcher._next_instance_key.assert_called()

        collectives = extended._collective_ops
        traced(lambda parts: collectives.reduce(tf.distribute.ReduceOp.SUM, parts, "CPU:0"))
        traced(lambda parts: collectives._gather(parts, "CPU:0", axis=0))
        launcher.all_gather.assert_called_once()

    def test_a_worker_starts_no_server_if_std_server_started_is_set(self):
        """cluster/collectives.py sets and reads these attributes on a worker's strategy.

        Running that code takes a cluster, so this test only finds the names in its source.
        """
        source = inspect.getsource(CollectiveAllReduceExtended._initialize_multi_worker)
        self.assertIn('not getattr(self, "_std_server_started", False)', source)
        self.assertIn("if self._enable_check_health", source)
        for name in ("_id_in_cluster", "_num_workers", "_host_cross_device_ops"):
            self.assertIn(f"self.{name} = ", source)
        self.assertIn("_collective_ops_server_def", vars(context.context()))

    def test_the_mean_of_a_mirrored_value_is_one_of_its_copies(self):
        """tf_compat/replicas.py wraps logs so, to spare Keras a collective for each."""
        mirrored = values.Mirrored([tf.constant(1.0), tf.constant(3.0)])
        self.assertEqual(float(self.strategy.reduce("MEAN", mirrored, axis=None)), 1)


class Replicas(unittest.TestCase):
    def test_replicas_run_one_at_a_time_and_take_turns_at_each_merge_call(self):
        """distribute/overrides.py and tf_compat/replicas.py share objects without locks."""
        events = []

        def step():
            replica = tf.distribute.get_replica_context()
            events.append(replica._replica_id_in_sync_group)
            replica.merge_call(lambda _: events.append("merge"))
            events.append(replica._replica_id_in_sync_group)

        Mirrored().run(step)
        self.assertEqual(events, [0, 1, "merge", 0, 1])

    def test_the_handle_of_each_copy_refers_to_its_mirrored_variable(self):
        """tf_compat/tf_private.py would otherwise take a copy for a variable of its own."""
        strategy = Mirrored()
        with strategy.scope():
            variable = tf.Variable(1.0)
        copies = strategy.experimental_local_results(variable)
        for copy in copies:
            self.assertIs(copy.handle._distributed_container(), variable)
        own = per_replica(strategy, lambda: id(variable._get_on_device_or_primary()))
        self.assertEqual(list(own), list(map(id, copies)))

    def test_each_shard_refers_to_its_partitioned_variable(self):
        """tf_compat/tf_private.py would otherwise take a shard for a variable of its own."""
        shards = [tf.Variable([1.0]), tf.Variable([2.0])]
        partitioned = tf.__internal__.distribute.ShardedVariable(shards)
        for shard in shards:
            self.assertIs(shard._sharded_container(), partitioned)


class Datasets(unittest.TestCase):
    def test_a_distributed_datasets_spec_lists_the_spec_of_each_replica(self):
        """tf_compat/datasets.py builds a model on the first, and makes such specs itself."""
        dataset = Mirrored().experimental_distribute_dataset(tf.data.Dataset.range(4).batch(2))
        self.assertEqual(dataset.element_spec._value_specs, (tf.TensorSpec([None], tf.int64),) * 2)
        self.assertEqual(
            dataset.element_spec, values.PerReplicaSpec(*dataset.element_spec._value_specs)
        )

    def test_input_lib_has_the_class_and_the_cardinality_of_distributed_datasets(self):
        """tf_compat/datasets.py derives from that class, so that Keras accepts its datasets."""
        self.assertTrue(issubclass(input_lib.DistributedDataset, tf.distribute.DistributedDataset))
        self.assertIsInstance(input_lib.DistributedDataset.cardinality, property)
        self.assertEqual(int(input_lib._cardinality(tf.data.Dataset.range(4))), 4)

    def test_a_function_is_traced_once_for_composite_tensors_that_serialize_alike(self):
        """tf_compat/datasets.py would otherwise have the step traced anew in each epoch."""

        class Spec(tf.TypeSpec):
            value_type = property(lambda _: Wrapper)
            _component_specs = tf.data.IteratorSpec(tf.TensorSpec([], tf.int64))

            def _serialize(self):
                return ()

            def _to_components(self, value):
                return value.iterator

            def _from_components(self, iterator):
                return Wrapper(iterator)

        class Wrapper(tf.__internal__.CompositeTensor):
            _type_spec = Spec()

            def __init__(self, iterator):
                self.iterator = iterator

        first = tf.function(lambda wrapper: next(wrapper.iterator), autograph=False)
        with tf.device("CPU:0"):
            results = [int(first(Wrapper(iter(tf.data.Dataset.range(i, 9))))) for i in (1, 2)]
        self.assertEqual((results, first.experimental_get_tracing_count()), ([1, 2], 1))
