"""`audit`: traces a step, and judges each table by what the trace shows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.auditing import causes, tracing
from tf_sparse_opt.auditing.callbacks import checked, in_callbacks
from tf_sparse_opt.auditing.findings import Findings
from tf_sparse_opt.auditing.uses import GraphUses
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.variables import require_built_model
from tf_sparse_opt.storage.variables import copies


def audit(model: Any, x: Any, y: Any = None, callbacks: Any = None) -> Findings:
    """Finds what makes a training step cost as much as a whole table, and callbacks that read one.

    A table is a weight that the step gathers from. The step is traced and not run, and the model
    and its optimizer stay as they are.

    - It finds whole reads, as by a stock `Embedding`, `tf.gather`, tied weights or a regularizer;
      gradients that are dense or padded; constraints that mix rows; stock optimizers and loss
      scalers; idle rows that are not deferred; and kernels that cannot run, with the reason.
    - It sees the graph of `model.train_step` before TensorFlow optimises it, with your own layers,
      loops and inner functions. Of a step that runs only eagerly, it judges just the layers and the
      optimizer, with a warning.
    - Optimizers and callbacks are judged by their class and arguments. An optimizer that is no
      attribute of the model is traced for real, and so gets built. The map of an unbuilt
      `MultiOptimizer` is called with each table.

    Args:
        model: A Keras 3 model that is built and compiled.
        x: A batch of inputs, or a dataset or generator of batches. Only shapes and dtypes matter.
        y: The batch's targets, if the loss needs any.
        callbacks: Those that you give to `fit`.

    Returns:
        A list that prints as a table, with the costliest finding first; empty for a clean model.
        Each finding has `variable` (a path), `cause`, `fix` and `bytes_per_step` (a lower bound).
        For a callback that is 0, and `bytes_per_call` has its cost.

    Example:

    >>> table = keras.layers.Embedding(1000, 8)
    >>> model = keras.Sequential([keras.Input((), dtype="int32"), table, keras.layers.Dense(1)])
    >>> model.compile(optimizer=tso.Adam(fused=False), loss="mse")
    >>> (finding,) = tso.audit(model, np.array([3, 7]), np.zeros((2, 1)))
    >>> finding.cause, finding.bytes_per_step, finding.fix
    ('stock Embedding reads the whole table', 32000, 'Call tso.convert(model).')
    """
    require_built_model(model, "audit")
    if not model.compiled:
        raise ValueError("`audit` needs the optimizer and the loss. Call `model.compile` first.")
    has_targets = y is not None or isinstance(x, tf.data.Dataset | keras.utils.PyDataset | Iterator)
    if model.loss is not None and not has_targets:
        raise ValueError("The model was compiled with a loss, so `audit` needs the targets `y`.")
    callbacks = checked(callbacks)

    trace = tracing.trace(model, x, y)
    graph = GraphUses(trace.graph)
    embeddings = {
        id(keras_private.embedding_table(layer)): layer
        for layer in trace.layers
        if isinstance(layer, keras.layers.Embedding) and layer.built
    }
    findings = Findings()
    for variable in model.weights:
        inner = keras_private.tf_variable(variable)
        optimizer, gradient = trace.updates.get(id(inner), (None, None))
        uses = graph.of(copies(inner)[0])
        layer = embeddings.get(id(variable))
        weight = causes.Weight(variable, uses, layer, optimizer, gradient)
        if weight.is_table:
            findings += causes.in_model(weight)
            findings += causes.in_optimizer(weight, model)
            findings += in_callbacks(variable, callbacks)
    findings.sort(key=lambda finding: (-finding.bytes_per_step, -finding.bytes_per_call))
    return findings
