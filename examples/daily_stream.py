"""A made-up stream of clicks: users are strings, and items are 64-bit ids that come and go."""

from __future__ import annotations

import numpy as np

USERS, TOPICS, ON_OFFER, NEW_A_DAY = 5000, 50, 2000, 200
#: Days count from 1. From the first of these on, items have a category. The second has a bad log.
DAY_OF_CATEGORIES, BAD_DAY = 4, 5


def on_offer(day: int) -> np.ndarray:
    """The keys of that day's items. Each day the oldest make way for new ones."""
    numbers = day * NEW_A_DAY + np.arange(ON_OFFER)
    return numbers * np.int64(0x2545F4914F6CDD1D)


def item_features(day: int, places: np.ndarray) -> dict[str, np.ndarray]:
    """Those of the items at some places of that day's offer. A category spans two topics."""
    categories = {"category": places % TOPICS // 2} if day >= DAY_OF_CATEGORIES else {}
    return {"item": on_offer(day)[places], **categories}


def clicks(day: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Users, and the place of the item that each clicks on, which is of that user's one topic."""
    rng = np.random.default_rng(day)
    users = rng.integers(USERS, size=count)
    places = users % TOPICS + TOPICS * rng.integers(ON_OFFER // TOPICS, size=count)
    return np.array([f"user {user}" for user in users], object), places


def log(day: int, count: int) -> dict[str, np.ndarray]:
    """The day's clicks as they were logged. On the bad day, each has the next one's user."""
    users, places = clicks(day, count)
    return {"user": np.roll(users, -1) if day == BAD_DAY else users, **item_features(day, places)}
