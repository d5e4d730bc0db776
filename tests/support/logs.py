"""A small event log, and ways to write it out and to compare what was read."""

from datetime import datetime

import numpy as np

from fastrec.data.events import DAY

# The items 007 and 7 differ, and so do the two ids that are equal as float64.
EVENTS = [
    ("ann", "007", datetime(2023, 5, 2, 8, 5), "tea"),
    ("ann", "7", datetime(2023, 5, 9, 0, 30), "jam"),
    ("bob", "9007199254740993", datetime(2023, 6, 4, 12, 15), "dry goods"),
    ("bob", "9007199254740992", datetime(2023, 6, 4, 12, 15), "tea"),
    ("cy", "NA", datetime(2023, 6, 17, 19, 45), "crème"),
    ("ann", "007", datetime(2023, 7, 25, 23, 59), "tea"),
]
HEADER = ("user", "item", "time", "category")


def log_text(sep=",", header=HEADER, time=str, cell=str, events=EVENTS):
    rows = [header] * bool(header) + [(user, item, time(at), category) for user, item, at, category in events]
    return "".join(sep.join(map(cell, row)) + "\n" for row in rows)


def write(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def rows_of(log):
    """Every row as (user, item, time, category), in the log's order."""
    samples = log.samples
    times = samples.time.astype("datetime64[us]").tolist()
    users, items = log.users.decode(samples.user), log.items.decode(samples.item)
    return list(zip(users, items, times, log.categories.decode(samples.category), strict=True))


def in_order(events):
    return sorted(events, key=lambda event: (event[0], event[2], event[1], event[3]))


class Batches:
    """A data set for DataLoader. It lives here so that a spawned worker can import it."""

    def __init__(self, log):
        self.log = log

    def __len__(self):
        return 2

    def __getitem__(self, number):
        rows = np.arange(number, len(self.log), 7)
        kv = self.log.aggregate(self.log.samples.user[rows], self.log.time[rows])
        return kv.offsets, kv.item, kv.time_partition([DAY]), self.log.negatives(rows, rows, seed=0)
