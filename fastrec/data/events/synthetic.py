"""A seeded log with the statistics of real purchases, and a signal that a model can learn."""

import numpy as np

from fastrec.data.events.clock import DAY, SECOND
from fastrec.data.events.log import EventLog

START = int(np.datetime64("2024-01-01", "us").astype(np.int64))
HISTORY_SPREAD = 0.9  # of the log-normal history lengths
BASKET_SIZE = 4  # events that share a timestamp, on average
REPEAT_SHARE = 0.3  # events that copy one of the user's earlier ones
TASTE_SHARE = 0.7  # fresh choices that fall in one of the user's favourite categories
FAVOURITES = 5


def synthetic_log(
    users: int = 1000,
    items: int = 5000,
    categories: int = 50,
    mean_history: float = 200,
    days: float = 365,
    seed: int = 0,
    labelled: bool = False,
) -> EventLog:
    """Generate about `users * mean_history` events.

    History lengths are log-normal and popularity follows a power law. Users buy in baskets, favour a few categories
    and come back to items, most often to recent ones. With `labelled`, each event gets a negative row beside it.
    """
    if min(users, items, categories) < 1 or mean_history <= 0 or days <= 0:
        raise ValueError("a synthetic log needs positive numbers of users, items, categories, events and days")
    rng = np.random.default_rng(seed)
    categories = min(categories, items)
    lengths = np.ceil(rng.lognormal(np.log(mean_history) - HISTORY_SPREAD**2 / 2, HISTORY_SPREAD, users)).astype(int)
    user = np.repeat(np.arange(users), lengths)
    position = np.arange(len(user)) - np.repeat(lengths.cumsum() - lengths, lengths)  # within the user's history

    time = _basket_times(rng, user, position, days)
    item = _fresh_items(rng, user, items, categories)[_repeated_events(rng, position)]
    if not labelled:
        return EventLog.from_arrays(user, item, time, item % categories)
    label = np.arange(2 * len(user)) < len(user)
    item = np.concatenate([item, rng.permutation(item)])
    return EventLog.from_arrays(np.tile(user, 2), item, np.tile(time, 2), item % categories, label=label)


def _power_law(rng: np.random.Generator, limit: np.ndarray | int, size: int, head: float = 1) -> np.ndarray:
    """Draw ranks below `limit`, with probability close to 1 / (rank + head)."""
    ranks = head * (1 + limit / head) ** rng.random(size) - head
    return np.minimum(ranks.astype(np.int64), limit - 1)


def _basket_times(rng: np.random.Generator, user: np.ndarray, position: np.ndarray, days: float) -> np.ndarray:
    opens_basket = (position == 0) | (rng.random(len(user)) < 1 / BASKET_SIZE)
    seconds = int(np.ceil(days * DAY / SECOND))
    by_user = np.sort(user[opens_basket] * seconds + rng.integers(0, seconds, opens_basket.sum()))
    return START + (by_user % seconds)[opens_basket.cumsum() - 1] * SECOND


def _fresh_items(rng: np.random.Generator, user: np.ndarray, items: int, categories: int) -> np.ndarray:
    """Choose a category, then an item in it. Item i belongs to category i % categories."""
    events, users = len(user), user[-1] + 1
    favourites = _power_law(rng, categories, users * FAVOURITES, head=5).reshape(users, FAVOURITES)
    by_taste = favourites[user, _power_law(rng, FAVOURITES, events)]
    category = np.where(rng.random(events) < TASTE_SHARE, by_taste, _power_law(rng, categories, events, head=2))
    in_category = (items - category + categories - 1) // categories
    return category + categories * _power_law(rng, in_category, events, head=20)


def _repeated_events(rng: np.random.Generator, position: np.ndarray) -> np.ndarray:
    """Return, for each event, the fresh event whose item it takes: itself, or an earlier one of its user."""
    repeats = (position > 0) & (rng.random(len(position)) < REPEAT_SHARE)
    steps_back = 1 + _power_law(rng, np.maximum(position, 1), len(position), head=30)
    source = np.arange(len(position)) - repeats * steps_back
    while repeats[source].any():
        source = source[source]
    return source
