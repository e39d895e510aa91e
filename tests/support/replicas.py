"""Runs on the two replicas of a `MirroredStrategy`."""

import tensorflow as tf

from support import harness


class Replicas:
    """An optimizer on mirrored variables, given a list of gradients for each replica."""

    def __init__(self, front, strategy, weights, make, dtype="float32", traced=True):
        self.front, self.strategy, self.dtype = front, strategy, dtype
        with strategy.scope():
            self.variables = [front.variable(w, dtype) for w in weights]
            self.optimizer = make()
        self.function = tf.function(self._run, reduce_retracing=True) if traced else self._run

    def build(self):
        """Without this, the first step builds the optimizer inside a replica."""
        with self.strategy.scope():
            self.front.build(self.optimizer, self.variables)

    def _run(self, by_replica):
        def apply(gradients):
            self.optimizer.apply_gradients(zip(gradients, self.variables, strict=True))

        values = self.strategy.experimental_distribute_values_from_function(
            lambda context: by_replica[context.replica_id_in_sync_group]
        )
        self.strategy.run(apply, (values,))

    def _tensors(self, by_replica):
        return [[harness.to_tensorflow(g, self.dtype) for g in each] for each in by_replica]

    def step(self, *by_replica):
        self.function(self._tensors(by_replica))
        return self.weights()

    def graph(self, *by_replica):
        return self.function.get_concrete_function(self._tensors(by_replica)).graph

    def weights(self):
        assert_replicas_identical(self.strategy, self.variables + self.front.state(self.optimizer))
        return [harness.as_array(variable) for variable in self.variables]


def assert_replicas_identical(strategy, variables):
    for variable in variables:
        inner = variable if isinstance(variable, tf.Variable) else variable.value
        first, second = strategy.experimental_local_results(inner)
        assert first.numpy().tobytes() == second.numpy().tobytes(), variable.name
