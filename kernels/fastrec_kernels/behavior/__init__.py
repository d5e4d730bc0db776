"""Routines over behaviour logs: NumPy arrays in, NumPy arrays out.

Events are flat arrays sorted by (user, time, item), and user u owns `offsets[u]:offsets[u + 1]`. Nothing here checks
that codes and offsets are in range: `fastrec.EventLog` does, where they enter.
"""

from fastrec_kernels.behavior.ids import find_sorted
from fastrec_kernels.behavior.index import NEVER, first_categories, group_by_user, index_events, sort_histories
from fastrec_kernels.behavior.key_vectors import Events, find_cuts, key_vectors, last_events, offsets_of, pad
from fastrec_kernels.behavior.negatives import draw_negatives
from fastrec_kernels.behavior.partitions import frequent_groups, time_partition, time_windows
from fastrec_kernels.behavior.search import scramble

__all__ = [
    "NEVER",
    "Events",
    "draw_negatives",
    "find_cuts",
    "find_sorted",
    "first_categories",
    "frequent_groups",
    "group_by_user",
    "index_events",
    "key_vectors",
    "last_events",
    "offsets_of",
    "pad",
    "scramble",
    "sort_histories",
    "time_partition",
    "time_windows",
]
