"""From scores to ranks, and from ranks to MIND's metrics and prediction file."""

import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastrec.data.mind.packed import Packed
from fastrec.data.mind.split import Impressions, Split
from fastrec.files import atomic_file

IMPRESSIONS_PER_CHUNK = 4096  # a number within a chunk must fit in 16 bits
NDCG_DEPTHS = (5, 10)


def rank_candidates(split: Split, scores: np.ndarray) -> Packed:
    """Each candidate's rank in its impression, from 1, with the highest score first.

    Equal scores, as a user with no history has, are ordered by a hash of the article's id. Going by position would
    flatter a file that lists the clicked article first.
    """
    candidates = split.impressions.candidates
    tiebreak = np.array([zlib.crc32(article.encode()) >> 16 for article in split.articles.ids], np.uint64)
    ranks = np.empty(len(scores), np.int32)
    for first in range(0, len(candidates), IMPRESSIONS_PER_CHUNK):
        offsets = candidates.offsets[first : first + IMPRESSIONS_PER_CHUNK + 1]
        chunk, lengths = slice(offsets[0], offsets[-1]), np.diff(offsets)
        # One sort of (impression, score, tiebreak) packed into 64 bits is much quicker than `np.lexsort`.
        impression = np.arange(len(lengths), dtype=np.uint64).repeat(lengths)
        keys = impression << 48 | _falling_order(scores[chunk]) << 16 | tiebreak[candidates.values[chunk]]
        ranks[chunk][keys.argsort()] = np.arange(chunk.start, chunk.stop) - offsets[:-1].repeat(lengths) + 1
    return Packed(ranks, candidates.offsets)


def _falling_order(scores: np.ndarray) -> np.ndarray:
    """Integers below 2**32 that rise as the float32 scores fall."""
    bits = (scores.astype(np.float32) + np.float32(0)).view(np.uint32)  # adding zero turns -0.0 into 0.0
    return np.where(bits >> 31, bits, bits ^ 0x7FFFFFFF).astype(np.uint64)


def ranking_metrics(ranks: Packed, clicked: np.ndarray) -> dict[str, float]:
    """AUC, MRR and nDCG as MIND's scorer defines them: from ranks, for each impression, then averaged.

    An impression in which everything or nothing was clicked has no AUC. It is left out, and counted.
    """
    positions = np.flatnonzero(clicked)
    impression, rank = ranks.row_of(positions), ranks.values[positions].astype(np.float64)
    clicks = np.bincount(impression, minlength=len(ranks))
    scored = (clicks > 0) & (clicks < ranks.lengths)
    counts: dict[str, float] = {"impressions": int(scored.sum())}
    if not scored.all():
        counts["left_out"] = int((~scored).sum())
    if not scored.any():
        return counts
    clicks, others = clicks[scored], (ranks.lengths - clicks)[scored]

    def sum_over_clicks(values: np.ndarray) -> np.ndarray:
        return np.bincount(impression, values, len(ranks))[scored]

    others_above = sum_over_clicks(rank) - clicks * (clicks + 1) / 2
    metrics = {"auc": 1 - others_above / (clicks * others), "mrr": sum_over_clicks(1 / rank) / clicks}
    for depth in NDCG_DEPTHS:
        ideal = np.cumsum(1 / np.log2(np.arange(depth) + 2))[np.minimum(clicks, depth) - 1]
        metrics[f"ndcg@{depth}"] = sum_over_clicks((rank <= depth) / np.log2(rank + 1)) / ideal
    return {name: float(values.mean()) for name, values in metrics.items()} | counts


def write_predictions(path: Path, impressions: Impressions, ranks: Packed) -> None:
    """The leaderboard's format: `impression_id [3,1,2]`, in the order of the file."""
    lists = pa.LargeListArray.from_arrays(ranks.offsets, ranks.values)
    numerals = pa.array(map(str, range(ranks.values.max(initial=0) + 1)), pa.string())
    with atomic_file(path) as draft, draft.open("w", encoding="utf-8", newline="\n") as file:
        for first in range(0, len(ranks), IMPRESSIONS_PER_CHUNK):
            chunk = lists.slice(first, IMPRESSIONS_PER_CHUNK)
            starts = chunk.offsets.to_numpy() - ranks.offsets[first]
            texts = pc.binary_join(pa.LargeListArray.from_arrays(starts, numerals.take(chunk.flatten())), ",")
            ids = impressions.ids[first : first + IMPRESSIONS_PER_CHUNK]
            file.writelines(f"{name} [{text}]\n" for name, text in zip(ids, texts.to_pylist(), strict=True))
