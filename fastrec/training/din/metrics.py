"""AUC, per-user AUC and log loss."""

import math

import numpy as np


def click_metrics(logits: np.ndarray, labels: np.ndarray, users: np.ndarray) -> dict[str, float]:
    """One entry of each array per scored candidate. An AUC is NaN where there are not both labels to compare.

    `user_auc` is the mean of the users' own AUCs, weighted by their numbers of candidates, as in the DIN paper.
    """
    by_score = np.argsort(logits)
    logits, labels, users = logits[by_score], labels[by_score], users[by_score]
    by_user = np.argsort(users, kind="stable")
    return {
        "auc": _mean_auc(logits, labels, np.zeros_like(users)),
        "user_auc": _mean_auc(logits[by_user], labels[by_user], users[by_user]),
        "log_loss": float(np.logaddexp(0, np.where(labels, -logits, logits), dtype=np.float64).mean()),
    }


def _mean_auc(scores: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> float:
    """The arrays are sorted by group, then by score. Equal scores share their mean rank."""
    opens_group = np.r_[True, groups[1:] != groups[:-1]]
    group_starts, group_sizes = _runs(opens_group)
    tie_starts, tie_sizes = _runs(opens_group | np.r_[True, scores[1:] != scores[:-1]])
    rank = np.repeat(tie_starts + (tie_sizes + 1) / 2, tie_sizes) - np.repeat(group_starts, group_sizes)
    positives = np.add.reduceat(labels, group_starts, dtype=np.float64)
    wins = np.add.reduceat(rank * labels, group_starts) - positives * (positives + 1) / 2
    pairs = positives * (group_sizes - positives)
    mixed = pairs > 0
    return float(np.average(wins[mixed] / pairs[mixed], weights=group_sizes[mixed])) if mixed.any() else math.nan


def _runs(opens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    starts = np.flatnonzero(opens)
    return starts, np.diff(starts, append=len(opens))
