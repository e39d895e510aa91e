"""A made-up stream of clicks: users are strings, and items are 64-bit ids that come and go."""

from __future__ import annotations

import numpy as np

USERS, TOPICS, ON_OFFER, NEW_A_DAY = 5000, 50, 2000, 200


def on_offer(day: int) -> np.ndarray:
    """The keys of that day's items. Each day the oldest make way for new ones."""
    numbers = day * NEW_A_DAY + np.arange(ON_OFFER)
    return numbers * np.int64(0x2545F4914F6CDD1D)


def clicks(day: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each user clicks on items of one topic, and the i-th item on offer has topic i % TOPICS."""
    rng = np.random.default_rng(day)
    users = rng.integers(USERS, size=count)
    places = users % TOPICS + TOPICS * rng.integers(ON_OFFER // TOPICS, size=count)
    return np.array([f"user {user}" for user in users], object), on_offer(day)[places]
