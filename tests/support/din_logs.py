"""Small logs for the DIN family, as lists of (user, item, time, category)."""

import numpy as np

from fastrec.data.events import DAY, EventLog

START = 1_700_000_000 * 10**6
SMALL = {"item_dim": 5, "category_dim": 3, "hidden": (12, 6), "head": (10,)}


def random_events(count, users=4, items=12):
    """Times fall on half days, so ties and ages exactly on an edge are common. Some events change their category."""
    rng, names = np.random.default_rng(0), ["a", "b", "c", "d", "unknown"]
    events = {}
    for _ in range(count):
        user, item, time = rng.integers(users), rng.integers(items), START + int(rng.integers(80)) * DAY // 2
        events[f"u{user}", f"i{item}", time] = names[(item + (rng.random() < 0.15)) % len(names)]
    return [(*key, category) for key, category in events.items()]


def log_of(events, **columns):
    user, item, time, category = zip(*events, strict=True)
    return EventLog.from_arrays(list(user), list(item), np.array(time), list(category), **columns)
