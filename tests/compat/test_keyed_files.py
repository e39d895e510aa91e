"""The first file of keyed layers opens, finds its keys, and resumes."""

import keras
import pytest

from support import FIXTURES, keyed
from support.harness import assert_close, assert_identical
from support.saved_runs import arrays

FOLDER = FIXTURES / "keyed"
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_the_file_opens_whole_and_resumes():
    model = keras.saving.load_model(FOLDER / "model.keras")
    assert_identical(keyed.state(model), arrays(FOLDER / "state.npz"))
    assert_close([model.predict(keyed.clicks(48, 0), verbose=0)], arrays(FOLDER / "predicted.npz"))
    pairs = list(zip(keyed.state(keyed.fit(model, 1)), arrays(FOLDER / "resumed.npz"), strict=True))
    for actual, expected in pairs:
        (assert_close if expected.dtype.kind == "f" else assert_identical)([actual], [expected])
