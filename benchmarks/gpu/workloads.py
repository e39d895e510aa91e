"""The passes and the models that are timed, and their ids."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

#: The units of a model's hidden layers, and the learning rate.
HIDDEN, RATE = (512, 256), 0.001
#: The rows for each categorical feature of the Criteo data on Kaggle.
_CRITEO = (
    *(1460, 583, 10_131_227, 2_202_608, 305, 24, 12_517, 633, 3, 93_145, 5683, 8_351_593, 3194),
    *(27, 14_992, 5_461_306, 10, 5652, 2173, 4, 7_046_547, 18, 15, 286_181, 105, 142_572),
)


def _ranks(rng: np.random.Generator, count: int, shape: tuple[int, ...]) -> np.ndarray:
    """Integers below `count`, by a power law with the exponent 1.05."""
    tail = rng.uniform((count + 1) ** -0.05, 1, shape)
    return np.minimum((tail**-20).astype(np.int64), count) - 1


@dataclass(frozen=True)
class Pass:
    """One lookup, or one lazy update from given gradients, with no pooling.

    The sizes are those of the benchmark in NVIDIA's recsys-examples. The tables lie in one buffer.
    """

    #: None for the lookup.
    rule: str | None
    tables: int = 10
    width: int = 128
    #: The rows of each table, and its ids in a batch.
    rows: int = 2**24 // 10
    count: int = 104_857
    batches: int = 16

    def tiny(self) -> Pass:
        return replace(self, rows=100, count=8, batches=2)

    def ids(self) -> np.ndarray:
        """[batches, tables, count], each within its own table."""
        return _ranks(np.random.default_rng(0), self.rows, (self.batches, self.tables, self.count))


@dataclass(frozen=True)
class Model:
    """A summed bag from each table, their pairwise products if there are several, and an MLP."""

    rule: str
    #: The rows of each table.
    sizes: tuple[int, ...]
    width: int
    bags: int
    length: int
    batches: int = 16

    def tiny(self) -> Model:
        """Of several tables, it keeps a small one, and one that is large enough to be deferred."""
        sizes = (self.sizes[0], max(self.sizes))[: len(self.sizes)]
        return replace(self, sizes=tuple(min(n, 20_000) for n in sizes), bags=8, batches=2)

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """The ids, as [batches, tables, bags, length], and labels that follow from them."""
        rng, shape = np.random.default_rng(0), (self.batches, self.bags, self.length)
        # The factor scatters the popular ids.
        ids = np.stack([_ranks(rng, n, shape) * 2_654_435_761 % n for n in self.sizes], 1)
        return ids, (ids[:, 0, :, :1] % 2).astype(np.float32)


WORKLOADS: dict[str, Pass | Model] = {
    "lookup": Pass(None),
    "sgd": Pass("SGD"),
    "adam": Pass("Adam"),
    "small": Model("Adam", (1_000_000,), width=64, bags=2048, length=32),
    "large": Model("Adam", (5_000_000,), width=128, bags=8192, length=32),
    "criteo": Model("Adagrad", _CRITEO, width=16, bags=8192, length=1),
    "multihot": Model("Adagrad", _CRITEO, width=16, bags=8192, length=8),
    "criteo_big": Model("Adagrad", _CRITEO, width=16, bags=65_536, length=1),
    "criteo_adam": Model("Adam", _CRITEO, width=16, bags=8192, length=1),
}
