"""Computes the logs of a step from the metrics' state on all replicas.

Keras logs the mean of each replica's own result. That is wrong if the replicas' parts of the batch
are uneven or masked, and for a metric that is not a mean, such as the AUC.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.cluster.workers import Workers
from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.distribute.overrides import overriding
from tf_sparse_opt.distribute.parts import device_of_sums, sum_over_replicas
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.tf_compat import replicas


@contextlib.contextmanager
def noting_results(model: keras.Model) -> Iterator[dict[int, keras.Metric]]:
    """Yields a dict, by `id`, of the model's metrics whose `result` is called in the context."""
    asked: dict[int, keras.Metric] = {}

    def noting(metric: keras.Metric, result: Callable[[], Any]) -> Any:
        asked[id(metric)] = metric
        return result()

    with contextlib.ExitStack() as overrides:
        for metric in model.metrics:
            result = functools.partial(noting, metric, metric.result)
            overrides.enter_context(overriding(metric, "result", result))
        yield asked


def of_whole_batch(
    strategy: tf.distribute.Strategy, logs: Any, metrics: Sequence[keras.Metric]
) -> Any:
    """Returns the logs, with each entry of one of `metrics` computed over all replicas."""
    if not (isinstance(logs, dict) and metrics):
        return logs
    results: dict[str, Any] = {}
    with (
        strategy.scope(),
        tf.device(device_of_sums(strategy)),
        keras.StatelessScope(_totals(strategy, metrics), initialize_variables=False),
    ):
        for metric in metrics:
            result = metric.result()
            results |= result if isinstance(result, dict) else {metric.name: result}
    if Workers.of(strategy).are_several:
        results = tf.nest.map_structure(functools.partial(replicas.mirrored, strategy), results)
    return {name: results.get(name, own) for name, own in logs.items()}


def _totals(
    strategy: tf.distribute.Strategy, metrics: Sequence[keras.Metric]
) -> list[tuple[keras.Variable, Tensor]]:
    """Returns each of the metrics' variables that is a sum over replicas, with that sum.

    One collective serves all of them.
    """
    variables = [v for metric in metrics for v in metric.variables if _adds_up(v)]
    if not variables:
        return []
    copies = (strategy.experimental_local_results(keras_private.tf_variable(v)) for v in variables)
    local = [
        tf.concat([tf.cast(tf.reshape(copy, [-1]), tf.float64) for copy in of_replica], 0)
        for of_replica in zip(*copies, strict=True)
    ]
    sizes = [tf.TensorShape(v.shape).num_elements() for v in variables]
    totals = tf.split(sum_over_replicas(strategy, "metrics", local), sizes)
    return [
        (v, tf.cast(tf.reshape(total, v.shape), v.dtype))
        for v, total in zip(variables, totals, strict=True)
    ]


def _adds_up(variable: keras.Variable) -> bool:
    """Whether each replica has its own value of the variable, and a read gives their sum."""
    inner = keras_private.tf_variable(variable)
    return (
        isinstance(inner, tf.distribute.DistributedValues)
        and inner.synchronization == tf.VariableSynchronization.ON_READ
        and inner.aggregation == tf.VariableAggregation.SUM
    )
