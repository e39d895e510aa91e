"""The click model, run small."""

import re

import numpy as np
import pytest
import tensorflow as tf

import click_model
import tf_sparse_opt as tso


@pytest.mark.slow
def test_it_learns_exports_and_passes_the_audit(tmp_path, capsys):
    small = "--tables 4 --rows 2000 --width 4 --steps 150 --batch-size 128 --dense-rate 0.01"
    model = click_model.main([*small.split(), "--out", str(tmp_path)])
    printed = capsys.readouterr().out
    before, after = map(float, re.findall(r"Held-out AUC \w+: ([\d.]+)", printed))
    assert after > max(before + 0.1, 0.7)
    assert "step    150/150" in printed and "ms (median)" in printed

    tables = [layer for layer in model.layers if isinstance(layer, tso.layers.EmbeddingBag)]
    assert {table.compute_dtype for table in tables} == {"float16"}
    assert {table.mask_zero for table in tables} == {False, True}

    teacher = click_model.Teacher(click_model.make_fields(4, 2000), np.random.default_rng(1))
    features, clicks, _ = teacher.draw(50)
    loaded = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(loaded.serve(features), model(features), rtol=2e-3, atol=2e-3)
    stored = sum(np.prod(s) for _, s in tf.train.list_variables(f"{tmp_path}/variables/variables"))
    assert stored < model.count_params() + 10  # The weights once, and no optimizer.
    assert tso.audit(model, features, clicks) == []


def test_the_ids_are_skewed_and_only_padding_is_zero():
    fields = click_model.make_fields(click_model.TABLES, 1000)
    features, clicks, _ = click_model.Teacher(fields, np.random.default_rng(0)).draw(2000)
    assert (len(fields), fields[0].rows, fields[-1].rows) == (26, 1000, 4)
    assert 0.05 < clicks.mean() < 0.95
    for field in fields:
        ids = features[field.name]
        assert ids.shape == (2000, field.length) and ids.max() < field.rows
        assert ids.min() == (0 if field.padded else 1)
        assert np.bincount(ids[ids > 0]).argmax() == 1


@pytest.mark.parametrize(
    "scores, expected",
    [([0, 1, 2, 3], 1), ([3, 2, 1, 0], 0), ([1] * 4, 0.5), ([0, 1, 1, 2], 0.875)],
)
def test_auc(scores, expected):
    assert click_model.auc(np.array([0, 0, 1, 1]), np.array(scores)) == expected


@pytest.mark.parametrize(
    "flag",
    [
        "--tables=0",
        "--rows=3",
        "--rows=2147483648",
        "--width=0",
        "--steps=0",
        "--batch-size=0",
        "--table-rate=-1",
        "--dense-rate=nan",
    ],
)
def test_a_bad_flag_gets_a_message(flag, capsys):
    with pytest.raises(SystemExit):
        click_model.main([flag])
    assert f"{flag.partition('=')[0]} must be" in capsys.readouterr().err


def test_a_folder_that_cannot_be_made_gets_a_message(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match="Cannot write to"):
        click_model.main(["--out", str(tmp_path / "file" / "model")])
