"""The daily-retrieval example, run small."""

import re

import pytest

import daily_retrieval


@pytest.mark.slow
def test_updates_keep_the_recall_up_across_a_kill(tmp_path, capsys):
    daily_retrieval.main(["--days=5", "--steps=60", f"--plot={tmp_path}/plot.png"])
    printed = capsys.readouterr().out
    rows = re.findall(r"(\d) +(export|update) +([\d.]+) +([\d.]+) +([\d.]+)", printed)
    days, kinds, sizes, fresh, stale = zip(*rows, strict=True)
    assert "killed on day 2" in printed
    assert (days, kinds) == (tuple("01234"), ("export", "update", "export", "update", "update"))
    assert float(sizes[-1]) < 0.05 * float(sizes[0])
    assert float(fresh[-1]) > max(0.7, float(stale[-1]) + 0.2)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
