"""The first file of an `EmbeddingBag` trained by `RowwiseAdam` opens and resumes."""

import keras
import pytest

import tf_sparse_opt as tso
from support import FIXTURES, bag_runs
from support.harness import assert_close, assert_identical
from support.released_runs import AFTER, state
from support.saved_runs import arrays

FOLDER = FIXTURES / "embedding_bag"
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_the_file_opens_whole_and_resumes():
    model = keras.saving.load_model(FOLDER / "model.keras")
    bag = model.get_layer("bag")
    assert (type(bag), bag.combiner, bag.mask_zero) == (tso.layers.EmbeddingBag, "sqrtn", True)
    assert type(model.optimizer) is tso.RowwiseAdam
    assert_identical(state(model), arrays(FOLDER / "state.npz"))
    assert_close(state(bag_runs.train(model, AFTER)), arrays(FOLDER / "resumed.npz"))
