"""Serving in Numba.

Blocks here have a row for each unit and a column for each candidate, so a vector holds one unit of several
candidates. No layer then wastes lanes, whatever its width, and weights need no packing.
"""

from fastrec_kernels.serving.cpu_head import find_logits
from fastrec_kernels.serving.cpu_scores import find_scores

__all__ = ["find_logits", "find_scores"]
