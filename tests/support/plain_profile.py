"""A profile's statistics from their definitions, in plain Python over (user, item, time, category, label) rows."""

from collections import Counter, defaultdict
from statistics import mean, median


def quantile(values, percent):
    return min(value for value in values if 100 * sum(other <= value for other in values) >= percent * len(values))


def ratio(part, whole):
    return part / whole if whole else None


class PlainProfile:
    def __init__(self, rows):
        self.rows, self.events = rows, [row for row in rows if row[4]]
        self.histories = defaultdict(list, {row[0]: [] for row in rows})
        for user, item, time, category, _ in self.events:
            self.histories[user].append((time, item, category))
        for history in self.histories.values():
            history.sort()
        self.visible = [self.before(user, time) for user, _, time, _, _ in rows]

    def before(self, user, time):
        return [event for event in self.histories[user] if event[0] < time]

    @staticmethod
    def lengths(histories):
        lengths = [len(history) for history in histories]
        shares = {name: quantile(lengths, percent) for name, percent in (("median", 50), ("p90", 90), ("p99", 99))}
        return {"mean": mean(lengths), **shares, "longest": max(lengths), "empty": lengths.count(0) / len(lengths)}

    def truncation(self, last):
        kept = sum(len(history[-last:]) for history in self.visible)
        missed = []
        for user, item, time in {row[:3] for row in self.events}:
            earlier = [event[1] for event in self.before(user, time)]
            if item in earlier:
                missed.append(item not in earlier[-last:])
        enough = [history for history in self.histories.values() if len(history) >= last]
        fewest, most = (quantile([len(history) for history in enough], percent) for percent in (10, 90))

        def span(histories):
            return median((history[-1][0] - history[-last:][0][0]) / 1e6 for history in histories)

        return {
            "last": last,
            "events_kept": ratio(kept, sum(map(len, self.visible))),
            "padding": mean(max(last - len(history), 0) / last for history in self.visible),
            "returns_missed": ratio(sum(missed), len(missed)),
            "active_span_seconds": span(history for history in enough if len(history) >= most),
            "quiet_span_seconds": span(history for history in enough if len(history) <= fewest),
        }

    def keying(self, column):
        """`column` of an event: 1 is its item and 2 its category."""
        pairs = sum(len({event[column] for event in history}) for history in self.histories.values())
        keys = sum(len({event[column] for event in history}) for history in self.visible)
        return {
            "pairs": pairs,
            "compression": len(self.events) / pairs,
            "keys_per_sample": keys / len(self.rows),
            "compression_at_sample_time": ratio(sum(map(len, self.visible)), keys),
        }

    def fill(self, partition_of, partitions):
        """Each partition's share of keys and of samples, in turn. `partition_of` takes a key's age and category."""
        keys, samples = Counter(), Counter()
        for row, history in zip(self.rows, self.visible, strict=True):
            newest = {item: partition_of(row[2] - time, category) for time, item, category in history}
            keys.update(newest.values())
            samples.update(set(newest.values()))
        shares = (
            (keys[number] / max(keys.total(), 1), samples[number] / len(self.rows)) for number in range(partitions)
        )
        return [share for pair in shares for share in pair]

    def frequent_categories(self):
        counts = Counter(row[3] for row in self.events)
        return sorted(counts, key=lambda category: (-counts[category], category))[: min(15, len(counts) - 1)]

    def repeated(self, *columns):
        return len(self.rows) - len({tuple(row[column] for column in columns) for row in self.rows})
