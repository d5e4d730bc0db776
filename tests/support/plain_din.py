"""The DIN family as its definition reads: one sample at a time, from raw events, sharing only the weights."""

import math
from bisect import bisect_left

import torch
from torch.nn.functional import softplus

MINUTE = 60_000_000


def history(events, user, time, options):
    """events: (user, item, time, category) tuples -> a dict for each key."""
    own = sorted((at, item, category) for who, item, at, category in events if who == user and at < time)
    keys = {}
    for position, (at, item, category) in enumerate(own):
        column, value = (1, item) if options.key == "item" else (2, category)
        count = sum(event[column] == value for event in own[: position + 1])
        keys[position if options.last else value] = {"item": item, "category": category, "age": time - at, "n": count}
    return list(keys.values())[-options.last :]


def logit(model, tables, events, user, time, item, category, features=()):
    options = model.options
    items, categories = (vocabulary.ids.to_pylist() for vocabulary in (tables.items, tables.categories))

    def row(ids, value):
        return ids.index(value) + 1 if value in ids else 0

    def embed(item, category):
        return torch.cat([model.item.weight[row(items, item)], model.category.weight[row(categories, category)]])

    def score(key):
        e = embed(key["item"], key["category"])
        total = model.attention.mlp(torch.cat([q, e, q - e, q * e])[None])[0, 0]
        if options.model != "din":
            context, theta = model.context, model.context.theta(e)
            total = total + theta @ context.count[bisect_left([1, 2, 3, 4, 6, 8, 16, 32, 64], key["n"])]
            if options.form != "count":
                total = total + theta @ context.age[min(max(math.ceil(math.log2(key["age"] / MINUTE)), 0), 21)]
            if options.form == "full":
                total = total + theta @ context.category[row(categories, key["category"])]
        if options.match:
            total = total + model.match[0] * (key["item"] == item)
            total = total + model.match[1] * (key["category"] == category != "unknown")
        return total

    def pool(members):
        if not members:
            return torch.zeros_like(q), q.new_tensor(-math.inf)
        scores, values = (torch.stack([key[name] for key in members]) for name in ("score", "embedding"))
        if options.softmax:
            return scores.softmax(0) @ values, scores.logsumexp(0)
        return scores @ values, q.new_tensor(math.log(len(members)))

    q = embed(item, category)
    keys = history(events, user, time, options)
    for key in keys:
        key["score"], key["embedding"] = score(key), embed(key["item"], key["category"])
        key["group"] = tables.group[row(categories, key["category"])]
    partitions = partition(keys, options) if options.model == "dinmp" else [keys]
    pooled, lse = (torch.stack(column) for column in zip(*map(pool, partitions), strict=True))
    if options.model == "dinmp" and options.weighted and options.softmax and keys:
        pooled = pooled * (lse - pool(keys)[1]).exp()[:, None]
    if options.model == "dinmp" and options.combine == "attention":
        pooled = self_attention(model.mixer, pooled, [number for number, members in enumerate(partitions) if members])
    inputs = [q, pooled.flatten(), (pooled * q).flatten(), *([softplus(lse)] if options.mass else [])]
    for table, values, value in zip(model.features, tables.features.values(), features, strict=True):
        inputs.append(table.weight[row(values.ids.to_pylist(), value)])
    return model.mlp(torch.cat(inputs))[0]


def partition(keys, options):
    highs = [*options.time_edges, math.inf]
    lows = [0] * len(highs) if options.windows == "nested" else [0, *options.time_edges]
    windows = [[key for key in keys if low < key["age"] <= high] for low, high in zip(lows, highs, strict=True)]
    whole = [keys] if options.whole and options.windows == "disjoint" and options.time_edges else []
    groups = [[key for key in keys if key["group"] == group] for group in range(options.category_partitions)]
    return whole + windows + groups


def self_attention(mixer, pooled, present):
    mixed = torch.zeros_like(pooled)
    if present:
        query, key, value = mixer.project((pooled + mixer.position)[present]).chunk(3, -1)
        mixed[present] = pooled[present] + (query @ key.T / math.sqrt(pooled.shape[1])).softmax(1) @ value
    return mixed
