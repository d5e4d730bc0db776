"""Which of an impression's articles that were not clicked serve as a click's negatives."""

import numpy as np

from fastrec_kernels.behavior import scramble
from fastrec_kernels.cpu.jit import jit


def choose_negatives(samples: np.ndarray, available: np.ndarray, wanted: int, seed: int) -> np.ndarray:
    """[samples, wanted]: numbers below each sample's `available`, all different where there are enough.

    A row depends on the seed and its sample alone, so batch size and the number of ranks do not change it.
    """
    choices = np.empty((len(samples), wanted), np.int64)
    _choose(samples, available, np.uint64(seed), choices)
    return choices


@jit
def _choose(samples: np.ndarray, available: np.ndarray, seed: np.uint64, choices: np.ndarray) -> None:
    wanted = choices.shape[1]
    for row in range(len(samples)):
        state = scramble(scramble(seed) ^ np.uint64(samples[row]))
        chosen = 0
        while chosen < wanted:
            state = scramble(state)
            choices[row, chosen] = state % np.uint64(available[row])
            repeated = False
            for earlier in range(chosen):
                repeated |= choices[row, earlier] == choices[row, chosen]
            if available[row] < wanted or not repeated:
                chosen += 1
