"""The steps that are compiled for a GPU."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

import keras

from steps import LAYERS, Case
from support.options import OPTIONS
from support.reference import RULES

#: Arguments that change a rule's slots or formula. The reference has a set for each kernel.
_RULES = [
    Case(f"{name}{number or ''}", name, {k: v for k, v in arguments.items() if "beta_" not in k})
    for name, (_, sets) in RULES.items()
    for number, arguments in enumerate(sets)
]
#: Not all: XLA cannot compile the sparse step of stock Adadelta, for one.
_IN_KERAS = ("SGD", "Adagrad", "RMSprop", "Adam", "AdamW")
_OPTIONS = [
    *(Case(name, arguments=options) for name, options in OPTIONS.items() if name != "update"),
    Case("clipped_sum", arguments={**OPTIONS["accumulation"], **OPTIONS["clipnorm"]}),
    Case("schedule", arguments={"learning_rate": keras.optimizers.schedules.CosineDecay(0.1, 99)}),
    Case("constraint", table={"embeddings_constraint": keras.constraints.MaxNorm(1.0, axis=1)}),
    Case("bfloat16", table={"dtype": "bfloat16"}),
    Case("master_weights", arguments={"master_weights": True}, table={"dtype": "float16"}),
    Case("split", split=True),
]
_LAYERS = [
    replace(case, layer=layer)
    for layer in LAYERS[1:]
    for case in (Case("Adam"), Case("accumulation", arguments=OPTIONS["accumulation"]))
]
_ANY_BATCH = [
    Case("any_batch", layer=layer, any_batch=True) for layer in ("Embedding", "EmbeddingBag")
]
_BAGS = Case("2048x32", layer="EmbeddingBag", ids=2048 * 32, bag=32)
#: In their CUDA form, these have every argument of the optimizer at its default. The first is the
#: program in the README.
_DEFAULTS = [
    replace(case, idle_rows="auto")
    for case in (
        Case("converted", converted=True, ids=32, width=16, kernels=("Pool", "Update", "CatchUp")),
        Case("NovoGrad", "NovoGrad", mixed=True, kernels=("Pool", "Measure", "Update")),
        Case("predict", predicts=True, kernels=("Pool",)),
        Case("predict", layer="EmbeddingBag", predicts=True, kernels=("Pool",)),
    )
]
#: XLA's padder refuses some ops on a length that depends on values, above all on one of at most 1.
_FILTERED = [
    Case(f"filtered_{count}", layer=layer, ids=count * bag, idle_rows="defer", filtered=True)
    for layer, bag in (("Embedding", 1), ("EmbeddingBag", Case.bag))
    for count in (1, 64)
]
#: The compiled calls of steps that XLA does not compile whole. A stock part makes them two.
_CALLS = [
    replace(case, label=f"{case.label}_{call}", call=f"tso_{call}", idle_rows="defer", mixed=True)
    for layer in ("Embedding", "EmbeddingBag", "KeyedEmbeddingBag")
    for case, calls in (
        (Case("static", layer=layer), ["lookup", "write"]),
        (Case("any_batch", layer=layer, any_batch=True), ["lookup", "write"]),
        (Case("split", layer=layer, any_batch=True, split=True), ["measure", "write"]),
    )
    for call in calls
]


def all_cases() -> Iterator[Case]:
    yield from _DEFAULTS + _FILTERED + _CALLS
    for case, mode, mixed in itertools.product(
        [*_RULES, *_OPTIONS, *_LAYERS, *_ANY_BATCH, _BAGS],
        ("skip", "defer", "update"),
        (False, True),
    ):
        yield replace(case, idle_rows=mode, mixed=mixed)


def with_cuda(case: Case) -> Case | None:
    """A pass over the whole table takes the portable path anyway."""
    return None if case.idle_rows == "update" else replace(case, cuda=True)


def in_stock_keras(case: Case) -> Case | None:
    has_twin = case.label in _IN_KERAS and case.layer in ("Embedding", "pooled")
    return replace(case, stock=True) if has_twin and case.idle_rows == "skip" else None
