"""A long sequence is pooled in pieces, which threads can share and float32 can sum, and these are then merged."""

import numpy as np

from fastrec_kernels.cpu.jit import jit


@jit
def _longest(offsets: np.ndarray) -> int:
    longest = 0
    for b in range(len(offsets) - 1):
        longest = max(longest, offsets[b + 1] - offsets[b])
    return longest


def cut(offsets: np.ndarray, limit: int) -> np.ndarray:
    """Offsets with more entries, so that no piece is longer than `limit`; `offsets` itself if none is."""
    if offsets[-1] <= limit or _longest(offsets) <= limit:
        return offsets
    cuts = [np.arange(offsets[b] + limit, offsets[b + 1], limit) for b in np.flatnonzero(np.diff(offsets) > limit)]
    return np.sort(np.concatenate([offsets, *cuts]))


@jit
def merge(
    offsets: np.ndarray,
    cuts: np.ndarray,
    pieces: np.ndarray,
    piece_lse: np.ndarray,
    softmax: bool,
    pooled: np.ndarray,
    lse: np.ndarray,
) -> None:
    """Each sequence's results from those of its pieces, which weigh as much as their share of the log-sum-exp."""
    batch, candidates, partitions, dim = pooled.shape
    sums, high = np.empty(dim, np.float64), 0
    for b in range(batch):
        low, high = high, high + 1
        while cuts[high] < offsets[b + 1]:
            high += 1
        for c in range(candidates):
            for p in range(partitions):
                peak, mass = -np.inf, 0.0
                for piece in range(low, high):
                    peak = max(peak, piece_lse[piece, c, p])
                for j in range(dim):
                    sums[j] = 0.0
                for piece in range(low, high):
                    level = piece_lse[piece, c, p]
                    weight = np.exp(level - peak) if level != -np.inf else 0.0
                    mass += weight
                    for j in range(dim):
                        sums[j] += pieces[piece, c, p, j] * (weight if softmax else 1.0)
                lse[b, c, p] = peak + np.log(mass)
                factor = 1 / mass if softmax and mass != 0 else 1.0
                for j in range(dim):
                    pooled[b, c, p, j] = sums[j] * factor
