"""Numba routines over news impressions: packed sequences, negatives and scores. NumPy arrays in and out."""

from fastrec_kernels.news.negatives import choose_negatives
from fastrec_kernels.news.scores import score_impressions
from fastrec_kernels.news.sequences import distinct, take_spans

__all__ = ["choose_negatives", "distinct", "score_impressions", "take_spans"]
