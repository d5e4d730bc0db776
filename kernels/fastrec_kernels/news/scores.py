"""Impressions' scores from articles that are already encoded."""

import numpy as np

from fastrec_kernels.cpu.jit import jit, parallel, share_segments, task_count


def score_impressions(
    vectors: np.ndarray,
    attention: np.ndarray,
    history: np.ndarray,
    history_offsets: np.ndarray,
    candidates: np.ndarray,
    offsets: np.ndarray,
) -> np.ndarray:
    """Each candidate's `vector · Σ softmax(attention) vector` over its history, or 0 where that is empty."""
    scores = np.empty(len(candidates), np.float32)
    tasks = task_count(nanoseconds=(len(history) + len(candidates)) * vectors.shape[1] / 8)
    parallel(_score, tasks, vectors, attention, history, history_offsets, candidates, offsets, scores)
    return scores


@jit
def _score(
    task: int,
    tasks: int,
    vectors: np.ndarray,
    attention: np.ndarray,
    history: np.ndarray,
    history_offsets: np.ndarray,
    candidates: np.ndarray,
    offsets: np.ndarray,
    scores: np.ndarray,
) -> None:
    width = vectors.shape[1]
    user = np.empty(width, np.float32)
    first, last = share_segments(offsets, task, tasks)
    for impression in range(first, last):
        read = history[history_offsets[impression] : history_offsets[impression + 1]]
        peak, total = np.float32(-np.inf), np.float32(0)
        for article in read:
            peak = max(peak, attention[article])
        for column in range(width):
            user[column] = 0
        for article in read:
            weight, vector = np.exp(attention[article] - peak), vectors[article]
            total += weight
            for column in range(width):
                user[column] += weight * vector[column]
        for position in range(offsets[impression], offsets[impression + 1]):
            dot, vector = np.float32(0), vectors[candidates[position]]
            for column in range(width):
                dot += user[column] * vector[column]
            scores[position] = dot / total if len(read) else 0
