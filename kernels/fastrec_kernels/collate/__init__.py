"""Numba routines that turn packed histories into what a model reads, so that its step has nothing to search for."""

from fastrec_kernels.collate.bins import age_bins, table_bins
from fastrec_kernels.collate.distinct import distinct_keys
from fastrec_kernels.collate.matches import find_matches

__all__ = ["age_bins", "distinct_keys", "find_matches", "table_bins"]
