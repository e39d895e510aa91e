"""A file whose save was cut short never passes for a whole one."""

import itertools

import h5py
import keras
import numpy as np
import pytest

import tf_sparse_opt as tso
from support import placed
from support.harness import assert_close
from tf_sparse_opt.keras3 import weight_files
from tf_sparse_opt.storage import rows

MAKERS = {
    "plain": lambda: tso.Adam(0.1),
    "split": lambda: tso.SplitOptimizer(tso.Adam(0.1, idle_rows="defer"), tso.SGD(0.1, 0.5)),
}


def save_until(model, file, monkeypatch, owner, method, calls):
    """Presses Ctrl-C at that call of the method. Returns whether the save came so far."""
    original, counter = getattr(owner, method), itertools.count()

    def interrupted(*arguments):
        if next(counter) == calls:
            raise KeyboardInterrupt
        return original(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(owner, method, interrupted)
        try:
            model.save_weights(file)
        except KeyboardInterrupt:
            return True
    return False


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("is_built", [False, True])
def test_after_any_part_of_a_table_or_slot(tmp_path, monkeypatch, kind, is_built):
    monkeypatch.setattr(rows, "CHUNK_ELEMENTS", 10)
    model, loaded = (placed.model_on(1, "replicated", MAKERS[kind], seed=s) for s in (0, 5))
    placed.steps(model)
    if is_built:
        placed.steps(loaded)
    for parts in itertools.count():
        file = tmp_path / f"{parts}.weights.h5"
        if not save_until(model, file, monkeypatch, h5py.Dataset, "__setitem__", parts):
            break
        with pytest.raises(ValueError, match="cut short"):
            loaded.load_weights(file)
    assert parts == 3 * 4  # The table and two slots, each in four parts.
    loaded.load_weights(file)
    assert_close(placed.steps(loaded).get_weights(), placed.steps(model).get_weights())


@pytest.mark.parametrize("kind", MAKERS)
def test_between_two_slots(tmp_path, monkeypatch, kind):
    model, file = placed.steps(placed.model_on(1, "replicated", MAKERS[kind])), "m.weights.h5"
    assert save_until(model, tmp_path / file, monkeypatch, weight_files.Store, "__setitem__", 4)
    with pytest.raises(ValueError, match="cut short"):
        model.load_weights(tmp_path / file)


def test_a_stock_layer_refuses_it_too(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "CHUNK_ELEMENTS", 10)
    ours, stock = (
        keras.Sequential([keras.Input((), dtype="int64"), source.layers.Embedding(13, 3)])
        for source in (tso, keras)
    )
    before, file = stock.get_weights(), tmp_path / "m.weights.h5"
    assert save_until(ours, file, monkeypatch, h5py.Dataset, "__setitem__", 2)
    with pytest.raises(ValueError, match="could not be loaded"):
        stock.load_weights(file)
    np.testing.assert_array_equal(stock.get_weights()[0], before[0])
