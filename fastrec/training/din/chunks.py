"""Bounds the memory of a batch, however long its histories are."""

import numpy as np

from fastrec.models.din import DinOptions
from fastrec.training.runtime import Runtime
from fastrec_kernels.backends import choose
from fastrec_kernels.target.op import fits_in_registers

BYTES_PER_CHUNK = 2**31


def key_budget(options: DinOptions, candidates: int, runtime: Runtime) -> int:
    """How many keys one forward and backward pass may read."""
    backend, per_pair = choose(runtime.device, runtime.dtype), 32
    if options.activation == "dice" or not fits_in_registers(options.dim, options.hidden, backend, runtime.dtype):
        per_pair += 8 * sum(options.hidden)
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
