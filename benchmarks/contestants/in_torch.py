"""PyTorch's optimizers on a sparse gradient, and FBGEMM's fused backward pass."""

from __future__ import annotations

import time
from typing import Any

import torch

from contestants import EPSILON, RATE, Contestant


def make(name: str, rule: str, rows: int, width: int) -> Contestant:
    return (_pytorch if name == "PyTorch" else _fbgemm)(rule, rows, width)


def _pytorch(rule: str, rows: int, width: int) -> Contestant:
    table = torch.nn.Parameter(torch.ones(rows, width))
    kind = {"SGD": torch.optim.SGD, "Adagrad": torch.optim.Adagrad, "Adam": torch.optim.SparseAdam}
    optimizer = kind[rule]([table], RATE, **({} if rule == "SGD" else {"eps": EPSILON}))

    def step(gradient: Any) -> None:
        table.grad = torch.sparse_coo_tensor(*gradient, (rows, width), check_invariants=False)
        optimizer.step()

    return Contestant(
        gradient=lambda ids, values: (torch.from_numpy(ids)[None], values),
        tensor=torch.from_numpy,
        step=step,
        weights=lambda: table.detach().numpy(),
    )


def _fbgemm(rule: str, rows: int, width: int) -> Contestant:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    kinds = {"SGD": "SGD", "Adagrad": "ADAGRAD", "Row-wise Adagrad": "ROWWISE_ADAGRAD"}
    bags = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, width, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)],
        optimizer=getattr(ops.OptimType, f"EXACT_{kinds[rule]}"),
        learning_rate=RATE,
        eps=EPSILON,
    )
    bags.split_embedding_weights()[0].fill_(1.0)

    def step(gradient: Any) -> float:
        """Only the backward pass is timed, so it finds the weights of its rows in the cache."""
        ids, offsets, values = gradient
        output = bags(ids, offsets)
        start = time.perf_counter()
        output.backward(values)
        return time.perf_counter() - start

    return Contestant(
        gradient=lambda ids, values: (torch.from_numpy(ids), torch.arange(len(ids) + 1), values),
        tensor=torch.from_numpy,
        step=step,
        weights=lambda: bags.split_embedding_weights()[0].numpy(),
    )
