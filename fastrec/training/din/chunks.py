"""Bounds the memory of a batch, however long its histories are."""

import numpy as np

from fastrec.models.din import DinOptions

BYTES_PER_CHUNK = 2**31


def key_budget(options: DinOptions, candidates: int) -> int:
    """How many keys one forward and backward pass may read."""
    stores_layers = options.activation == "dice" or len(options.hidden) > 2
    per_pair = 32 + 8 * sum(options.hidden) * stores_layers
    return max(BYTES_PER_CHUNK // (4 * options.dim + 96 + candidates * per_pair), 1)


def chunks(keys: np.ndarray, budget: int, most_samples: int) -> list[slice]:
    """Cut consecutive samples, with these numbers of keys, into runs within both limits. A history is never cut."""
    total, start, found = np.r_[0, keys.cumsum()], 0, []
    while start < len(keys):
        fitting = int(np.searchsorted(total, total[start] + budget, "right")) - 1
        stop = min(max(fitting, start + 1), start + most_samples)
        found.append(slice(start, stop))
        start = stop
    return found
