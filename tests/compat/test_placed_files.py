"""A model that was sharded over two devices and resized, in the middle of an accumulation."""

import keras
import numpy as np
import pytest

from support import ROOT, harness, placed

FOLDER = ROOT / "tests" / "fixtures" / "v1" / "sharded"


@pytest.mark.parametrize("count", [1, 3])
def test_it_opens_and_resumes(count):
    with placed.strategy_of(count).scope():
        model = keras.saving.load_model(FOLDER / "model.keras")
    table = model.layers[0]
    assert (table.placement, len(placed.parts_of(table.embeddings.value))) == ("sharded", count)
    resumed = placed.fit(model, seed=1, among=17).get_weights()
    harness.assert_close(resumed, list(np.load(FOLDER / "resumed.npz").values()))
