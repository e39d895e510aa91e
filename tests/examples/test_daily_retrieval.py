"""The daily-retrieval example, run small."""

import re

import numpy as np
import pytest

import daily_retrieval
import daily_training
import tf_sparse_opt as tso


@pytest.mark.slow
def test_updates_keep_the_recall_up_across_a_kill_a_new_feature_and_a_bad_day(tmp_path, capsys):
    daily_retrieval.main(["--days=6", "--steps=60", f"--plot={tmp_path}/plot.png"])
    printed = capsys.readouterr().out
    rows = re.findall(r"(\d) +(export|update) +([\d.]+) +([\d.]+) +([\d.]+)", printed)
    days, kinds, sizes, fresh, stale = zip(*rows, strict=True)
    assert "killed on day 2" in printed
    assert "keeps ['users', 'items'], and adds ['categories']" in printed
    assert re.findall(r"Day (\d) .* undone", printed) == ["5"]
    assert days == tuple("123456")
    assert kinds == ("export", "update", "update", "export", "update", "update")
    assert float(sizes[-1]) < 0.05 * float(sizes[0])
    assert float(sizes[4]) < 0.1 * float(sizes[-1])  # Nothing of the bad day is left to send.
    assert float(fresh[-1]) > max(0.7, float(stale[-1]) + 0.2)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_warm_start_leaves_the_kept_tables_unchanged_with_their_slots(tmp_path):
    old, new = daily_training.two_towers(3), daily_training.two_towers(4)
    checkpoint = tso.callbacks.IncrementalCheckpoint(tmp_path)
    old.fit(daily_training.batches(3, 2), shuffle=False, verbose=0, callbacks=[checkpoint])
    assert tso.warm_start(new, tmp_path).fresh == ["categories"]
    for name in ("users", "items"):
        layers = [model.get_layer(name) for model in (new, old)]
        assert layers[0].stats()["keys"] > 500
        np.testing.assert_equal(*(layer.get_weights() for layer in layers))
        pairs = zip((new, old), layers, strict=True)
        slots = (m.optimizer.get_slot(layer.embeddings, "accumulator") for m, layer in pairs)
        np.testing.assert_array_equal(*(slot.numpy() for slot in slots))
