"""`warm_start`, which first decides what becomes of every layer, and only then writes."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping

import keras

from tf_sparse_opt.checkpointing.lineage import Lineage
from tf_sparse_opt.checkpointing.live_state import LiveState
from tf_sparse_opt.checkpointing.manager import CheckpointManager
from tf_sparse_opt.state.description import Layer
from tf_sparse_opt.warm_starting import opening
from tf_sparse_opt.warm_starting.layer_plan import LayerPlan
from tf_sparse_opt.warm_starting.optimizer_plan import OptimizerPlan
from tf_sparse_opt.warm_starting.report import Report
from tf_sparse_opt.warm_starting.source import Source


def warm_start(
    model: keras.Model,
    source: str | os.PathLike[str] | CheckpointManager | keras.Model,
    save: int | str | None = None,
    rename: Mapping[str, str] | None = None,
    optimizer: keras.Optimizer | None = None,
) -> Report:
    """Loads into a model each layer that fits of an earlier model, with its optimizer state.

    Layers are matched as in `CheckpointManager.restore`. A layer is loaded whole or not at all. One
    that is not loaded stays *fresh*: it keeps the weights that it has. Tables are copied in chunks,
    so none is held in memory twice. On a cluster, every worker makes the call.

    - A table of another size takes the rows that both tables have. A keyed table takes the source's
      keys in place of its own. If they are too many, it keeps those that `resize` would keep.
    - A table stays fresh if its kind of key or its mask has changed, or the vocabulary, bins or
      hashing that give it its ids. A vocabulary that has only grown at its end still fits.
    - In a subclassed model it is not known which lookup layer feeds which table, so a change to one
      lookup layer may leave every table fresh. A table that `rename` names is still loaded.
    - Call `compile` and `convert` first. A weight takes its slots if the same rule trains it in the
      source and in the model, whatever wraps that optimizer. Keras's Adam and this package's Adam,
      for example, count as two rules. Otherwise the weight's optimizer state starts anew. The
      learning rate always stays as the program has set it.
    - The step count and the loss scale come with the slots, unless the model's optimizer has
      already trained layers that are not loaded. So a learning rate schedule continues, and Adam's
      bias correction does not start over for fresh layers and new rows. At the default betas, their
      early steps are then up to 6.6 times as large as in a new run.
    - A program that keeps saving to the source's folder can be restarted unchanged: all layers then
      fit the newest save, and a `fit` that was cut short resumes. A program that saves to a new
      folder should call `warm_start` only `if manager.restore() is None`.
    - The model in a `.keras` file is rebuilt from its config, without memory for its weights. A
      subclassed model is rebuilt by its current code, so a change to a vocabulary or a mask is not
      noticed if it is only in that code.

    Args:
        model: A built Keras 3 model, or one tower of it.
        source: A run's folder or its `CheckpointManager`, a `.keras` file, or a Keras 3 model.
            `IncrementalCheckpoint` can then keep saving to that folder, or start a new one.
        save: With a folder, a save's number or label. By default, the newest undamaged save.
        rename: Maps the names of layers or nested models in `model` to their names in the source.
        optimizer: The optimizer that trains the model. By default, the one given to `compile`.

    Returns:
        A report. Its `loaded` and `fresh` list the model's layers by name, and `unused` those of
        the source that were not taken. Printing it gives the reasons.

    Raises:
        ValueError: If the source is damaged, or if no layer fits. No value has changed then.
        FileNotFoundError: If there is no such file, or the folder has no save.

    Example:

    >>> def model_with(rows, units):
    ...     table = tso.layers.Embedding(rows, 4, name="items")
    ...     head = keras.layers.Dense(units, name="out")
    ...     model = keras.Sequential([keras.Input((), dtype="int64"), table, head])
    ...     model.compile(tso.Adagrad(), "mse")
    ...     return model
    >>> old, new = model_with(100, 1), model_with(200, 3)
    >>> _ = old.fit(np.arange(64), np.ones(64), verbose=0)
    >>> report = tso.warm_start(new, old)
    >>> report.loaded, report.fresh, int(new.optimizer.iterations)
    (['items'], ['out'], 2)
    """
    if optimizer is not None and not isinstance(optimizer, keras.optimizers.Optimizer):
        raise TypeError(f"`optimizer` must be a Keras 3 optimizer. Received: {optimizer!r}")
    run, rename = LiveState(model, optimizer, "warm_start"), _checked_rename(rename)
    with opening.opened(source, save, run) as opened:
        layers = LayerPlan(run, opened, rename)
        if not any(layer.has_weights for layer in layers.loads):
            raise ValueError(
                "No layer of the source fits the model, so nothing was loaded. If layers have "
                f"other names now, pass `rename={{'new': 'old'}}`.\n{_report(layers, {})}"
            )
        for layer in layers.in_doubt:
            warnings.warn(
                f"A table stays fresh, although the source may have it: {layers.fresh[layer]}. "
                "Give your tables names of your own, or pass "
                f"`rename={{'{layers.own.name_of(layer)}': 'its name in the source'}}`.",
                stacklevel=2,
            )
        state = OptimizerPlan(run, opened, layers.pairs)
        run.workers.together("warm start", lambda: _write(run, layers, state, opened))
    return _report(layers, state.remarks)


def _checked_rename(rename: Mapping[str, str] | None) -> Mapping[str, str]:
    """Returns `rename`, or an empty mapping for None. Raises unless it maps names to names."""
    rename = {} if rename is None else rename
    if not isinstance(rename, Mapping) or not all(
        isinstance(name, str) for pair in rename.items() for name in pair
    ):
        raise TypeError(
            "`rename` must map names in the model to names in the source, as in {'new': 'old'}. "
            f"Received: rename={rename!r}"
        )
    return rename


def _write(run: LiveState, layers: LayerPlan, state: OptimizerPlan, source: Source) -> None:
    """Carries out both plans, and records in the model's lineage where its state came from.

    While the writes are under way, the lineage marks the model as half restored. If they are
    interrupted, the model therefore cannot be saved until those variables have been loaded again.
    """
    lineage, chain = Lineage.of(run.model), source.chain
    loaded, fresh = (
        {entry.place for layer in each if layer.has_weights for entry in layer.variables}
        for each in (layers.loads, layers.fresh)
    )
    # Variables that an interrupted call left half written stay marked, unless they are loaded now.
    spoiled = (lineage.half_written or loaded | fresh) if lineage.is_half_restored else set()
    lineage.rates.meet(run.optimizer)
    lineage.half_written, lineage.is_half_restored = spoiled | loaded, True
    layers.write()
    state.write()
    if chain is not None and lineage.run_id in (None, chain.record.run_id):
        lineage.descend_from(chain.record, chain.later)
    elif source.lineage is not None and lineage.run_id is None:
        lineage.descend_from_model(source.lineage)
    lineage.rates.settle(run.optimizer)
    lineage.is_restored, lineage.progress = True, None
    lineage.rules_not_taken = [] if run.optimizer else [x.rule for x in layers.saved.optimizers]
    if chain and not fresh and not layers.unused:
        # Every layer fits, so this is a restart of the program that wrote the save.
        lineage.resume(chain, run.optimizer)
    lineage.is_half_restored, lineage.half_written = bool(spoiled - loaded), spoiled - loaded


def _report(layers: LayerPlan, remarks: Mapping[int, str]) -> Report:
    """Builds the report. `remarks` are those of `OptimizerPlan`, by the places of weights."""
    own, saved = layers.own, layers.saved

    def how(layer: Layer) -> str:
        load = layers.loads[layer]
        words = [f"from '{saved.name_of(load.saved)}'"]
        if all(pair.is_shared for pair in load.pairs):
            words = ["the source has the very same layer"]
        elif layer in layers.by_position:
            words.append("only its position tells it from other saved tables")
        words += [load.remark, *(remarks.get(pair.own.place, "") for pair in load.pairs)]
        return "; ".join(dict.fromkeys(filter(None, words)))

    why = {old: f"it does not fit '{own.name_of(new)}'" for new, old in layers.matches.items()}
    return Report(
        {own.name_of(layer): how(layer) for layer in layers.loads if layer.has_weights},
        {own.name_of(layer): reason for layer, reason in layers.fresh.items()},
        {saved.name_of(x): why.get(x, "no layer of the model matches it") for x in layers.unused},
    )
