"""Huge pages for large temporaries, which NumPy asks for and PyTorch does not.

glibc maps each of them afresh, and faulting it in 4 KB at a time adds half again to a training step of the text layers.
"""

import ctypes
import mmap
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

MIN_BYTES = 4 << 20
MADV_HUGEPAGE = 14  # from mman.h

_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" else None


def on_huge_pages(tensor: "Tensor") -> "Tensor":
    """Advise Linux about a fresh tensor that is about to be filled, and return it. A refusal does no harm."""
    if _madvise and tensor.nbytes >= MIN_BYTES and tensor.is_cpu:
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        length = (tensor.nbytes - skip) // mmap.PAGESIZE * mmap.PAGESIZE
        _madvise(ctypes.c_void_p(tensor.data_ptr() + skip), ctypes.c_size_t(length), MADV_HUGEPAGE)
    return tensor
