"""The exports and updates of every release serve, and a publisher goes on in their folder."""

import json
import shutil

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from daily_serving import follow
from support import FIXTURES
from support.increments import make
from support.saved_runs import arrays
from support.serving import assert_serves, names_in, sent_rows

MANIFEST = "00000001/assets.extra/tf_sparse_opt/export.json"


def opened(version, tmp_path):
    """The model that was published, and a copy of its folder."""
    fixture, model = FIXTURES.parent / version / "published", make()
    model.set_weights(arrays(fixture / "weights.npz"))
    return model, shutil.copytree(fixture / "entries", tmp_path / "served")


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_an_export_takes_its_updates(version, tmp_path):
    model, folder = opened(version, tmp_path)
    served = tf.saved_model.load(folder / "00000001")
    for update in sorted(folder.glob("*.npz")):
        served.update(**np.load(update))
    assert_serves(served, model)


def test_format_1_is_followed_by_an_export_and_is_pruned_like_any_other(tmp_path):
    model, folder = opened("v1", tmp_path)
    (publisher := tso.Publisher(model, folder)).publish()
    assert names_in(folder) == ["00000001", "00000002.npz", "00000003.npz", "00000004"]
    publisher.publish(full=True)
    assert names_in(folder) == ["00000004", "00000005"]


def test_format_2_is_followed_by_an_update(tmp_path):
    model, folder = opened("v2", tmp_path)
    # Another Keras may trace the model with other ops, which would rightly lead to an export.
    tso.Publisher(model, tmp_path / "today").publish()
    old, new = (json.loads((each / MANIFEST).read_text()) for each in (folder, tmp_path / "today"))
    (folder / MANIFEST).write_text(json.dumps(old | {"digest": new["digest"]}))
    model.layers[0].assign_rows([7])
    assert sent_rows(tso.Publisher(model, folder).publish()) == [7]
    assert_serves(follow(folder), model)
