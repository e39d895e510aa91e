"""PyTorch's optimizers on a sparse gradient, and FBGEMM's fused backward pass."""

from __future__ import annotations

import itertools
import time
from typing import Any

import numpy as np
import torch

from contestants import EPSILON, HIDDEN, RATE, Contestant, Pooled
from measuring import Timer, timer


def make(name: str, rule: str, rows: int, width: int) -> Contestant:
    return (_pytorch if name == "PyTorch" else _fbgemm)(rule, rows, width)


def _optimizer(rule: str, tables: list[Any]) -> Any:
    kind = {"SGD": torch.optim.SGD, "Adagrad": torch.optim.Adagrad, "Adam": torch.optim.SparseAdam}
    return kind[rule](tables, RATE, **({} if rule == "SGD" else {"eps": EPSILON}))


def _pytorch(rule: str, rows: int, width: int) -> Contestant:
    table = torch.nn.Parameter(torch.ones(rows, width))
    optimizer = _optimizer(rule, [table])

    def step(gradient: Any) -> None:
        table.grad = torch.sparse_coo_tensor(*gradient, (rows, width), check_invariants=False)
        optimizer.step()

    return Contestant(
        gradient=lambda ids, values: (torch.from_numpy(ids)[None], values),
        tensor=torch.from_numpy,
        step=step,
        weights=lambda: table.detach().numpy(),
    )


def _fbgemm_tables(rule: str, sizes: list[int], width: int) -> Any:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    kinds = {"SGD": "SGD", "Adagrad": "ADAGRAD", "Row-wise Adagrad": "ROWWISE_ADAGRAD"}
    bags = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, width, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU) for rows in sizes],
        optimizer=getattr(ops.OptimType, f"EXACT_{kinds[rule]}"),
        learning_rate=RATE,
        eps=EPSILON,
    )
    for table in bags.split_embedding_weights():
        table.fill_(1.0)
    return bags


def _fbgemm(rule: str, rows: int, width: int) -> Contestant:
    bags = _fbgemm_tables(rule, [rows], width)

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


def make_pooled(name: str, rule: str, sizes: list[int], width: int) -> Pooled:
    return (_pooled_pytorch if name == "PyTorch" else _pooled_fbgemm)(rule, sizes, width)


def _pooled_pytorch(rule: str, sizes: list[int], width: int) -> Pooled:
    layers = [
        torch.nn.EmbeddingBag.from_pretrained(
            torch.ones(rows, width), False, mode="sum", sparse=True
        )
        for rows in sizes
    ]
    optimizer = _optimizer(rule, [layer.weight for layer in layers])

    def step(batch: Any) -> Any:
        optimizer.zero_grad()
        bags = [layer(ids) for layer, ids in zip(layers, batch[0], strict=True)]
        torch.autograd.backward(bags, batch[1])
        optimizer.step()
        return bags

    def batches(ids: np.ndarray, gradient: np.ndarray) -> list[Any]:
        shared = list(torch.from_numpy(gradient))
        return [(list(torch.from_numpy(batch)), shared) for batch in ids]

    return Pooled(batches, step, lambda bags: torch.cat(bags, 1).detach().numpy())


def _pooled_fbgemm(rule: str, sizes: list[int], width: int) -> Pooled:
    tables = _fbgemm_tables(rule, sizes, width)

    def step(batch: Any) -> Any:
        bags = tables(*batch[:2])
        bags.backward(batch[2])
        return bags

    def batches(ids: np.ndarray, gradient: np.ndarray) -> list[Any]:
        offsets = torch.arange(0, ids[0].size + 1, ids.shape[-1])
        shared = torch.from_numpy(np.concatenate(gradient, 1))
        return [(torch.from_numpy(batch.ravel()), offsets, shared) for batch in ids]

    return Pooled(batches, step, lambda bags: bags.detach().numpy())


def make_dlrm(sizes: list[int], width: int, ids: np.ndarray) -> Timer:
    """Steps of a plain loop. `ids` has the shape [batches, tables, bags, length]."""
    tables = _fbgemm_tables("Row-wise Adagrad", sizes, width)
    for table in tables.split_embedding_weights():
        table.fill_(0.01)
    units = itertools.pairwise([len(sizes) ** 2, *HIDDEN, 1])
    layers = [layer for pair in units for layer in (torch.nn.Linear(*pair), torch.nn.ReLU())]
    network = torch.nn.Sequential(*layers[:-1])
    optimizer = _optimizer("Adagrad", list(network.parameters()))
    offsets = torch.arange(0, ids[0].size + 1, ids.shape[-1])
    targets = np.random.default_rng(0).random((len(ids), ids.shape[2], 1), np.float32)

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        vectors = tables(batch[0], offsets).view(-1, len(sizes), width)
        scores = network(torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1))
        torch.nn.functional.mse_loss(scores, batch[1]).backward()
        optimizer.step()

    pairs = zip(ids, targets, strict=True)
    return timer(step, [(torch.from_numpy(x.ravel()), torch.from_numpy(y)) for x, y in pairs])
