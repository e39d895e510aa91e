"""The next-item example, run small."""

import re

import numpy as np
import pytest

import next_item
from ratings_file import read_ratings


def test_both_models_beat_the_most_popular_items(capsys):
    next_item.main(["--items=300", "--width=16", "--sampled=64", "--steps=100", "--batch-size=128"])
    table = capsys.readouterr().out.partition("recall@10")[2]
    popular, stock, ours = map(float, re.findall(r"[a-z] +(0\.\d{3})", table))
    assert min(stock, ours) > popular + 0.05


def test_a_history_holds_only_the_earlier_items_of_its_user():
    training, held_out = next_item.split(np.array([7, 2, 7, 7, 2, 9]), np.array([5, 5, 8, 6, 8, 5]))
    assert (training.histories.tolist(), training.labels.tolist()) == ([[0, 0, 1]], [2])
    assert (held_out.histories.tolist(), held_out.labels.tolist()) == (
        [[0, 0, 1], [0, 1, 2]],
        [2, 3],
    )


@pytest.mark.parametrize(
    "text",
    ["1::5::3::200\n1::6::4::100\n", "timestamp,userId,movieId,rating\n200,1,5,3\n100,1,6,4\n"],
)
def test_ratings_are_put_in_the_order_of_time(text, tmp_path):
    (tmp_path / "ratings").write_text(text)
    assert read_ratings(tmp_path / "ratings", by_time=True).movies.tolist() == [6, 5]


@pytest.mark.parametrize(
    "text, cause",
    [
        ("1,5,3\n", "expected a time"),
        ("userId,movieId,rating,tag\n1,5,3,77\n", "expected a time"),
        ("1,5,3,8.8E+08\n", "whole number of seconds"),
        ("1,5,3,100\n", "a user with three ratings"),
    ],
)
def test_a_file_that_will_not_do_gets_a_message(text, cause, tmp_path):
    (tmp_path / "ratings").write_text(text)
    with pytest.raises(SystemExit, match=cause):
        next_item.main([str(tmp_path / "ratings")])
