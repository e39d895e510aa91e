"""`audit`: traces a training step, and reports the costly uses of each table in the trace."""

from __future__ import annotations

from typing import Any

import keras

from tf_sparse_opt.auditing import causes, tracing
from tf_sparse_opt.auditing.callbacks import checked_callbacks, in_callbacks
from tf_sparse_opt.auditing.findings import Findings
from tf_sparse_opt.auditing.uses import GraphUses
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.variables import require_built_model
from tf_sparse_opt.storage.variables import copies


def audit(model: keras.Model, x: Any, y: Any = None, callbacks: Any = None) -> Findings:
    """Finds what makes a training step cost as much as a whole table, and callbacks that read one.

    Any weight from which the step gathers rows counts as a table. The step is traced but not run,
    so the model and its optimizer stay as they are.

    - It finds reads of a whole table, as by a stock `Embedding`, `tf.gather`, tied weights or a
      regularizer; gradients that are dense, or padded with zeros; constraints that mix rows; stock
      optimizers and loss scalers; idle rows that are not deferred; and fused kernels that cannot
      run, with the reason.
    - It inspects the graph of `model.train_step` before TensorFlow optimises it, including your own
      layers, loops and inner functions. If the step can only run eagerly, it warns, and inspects
      just the layers and the optimizer.
    - Optimizers and callbacks are judged by their class and arguments, and are not called. The
      exception is an optimizer that the step uses but that is not an attribute of the model: it is
      traced with the step, and so gets built. The `optimizer_map` of an unbuilt `MultiOptimizer` is
      called with each table.

    Args:
        model: A Keras 3 model that is built and compiled.
        x: A batch of inputs; or a `tf.data.Dataset`, `PyDataset` or generator of batches, as for
            `fit`. Only shapes and dtypes matter. A generator loses one batch.
        y: The targets of the batch `x`. None if the model has no compiled loss, or if `x` yields
            whole batches.
        callbacks: The callbacks that you pass to `fit`, if they are to be checked too.

    Returns:
        A list of findings that prints as a table, with the costliest first. It is empty if nothing
        was found. Each finding has `variable` (the table's path), `cause`, `fix`, and
        `bytes_per_step`, a lower bound on the memory that each step goes through because of it. For
        a callback, `bytes_per_step` is 0, and `bytes_per_call` is the cost each time it acts.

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
    if model.loss is not None and y is None and not isinstance(x, tracing.DATASETS):
        raise ValueError("The model was compiled with a loss, so `audit` needs the targets `y`.")
    callbacks = checked_callbacks(callbacks)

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
            findings += in_callbacks(weight, callbacks)
    findings.sort(key=lambda finding: (-finding.bytes_per_step, -finding.bytes_per_call))
    return findings
