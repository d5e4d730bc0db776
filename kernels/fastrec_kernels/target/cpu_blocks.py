"""The small matrices that a task keeps in its cache. Their rows are padded to whole vectors."""

import numpy as np

from fastrec_kernels.cpu.host import LANES
from fastrec_kernels.cpu.jit import helper, routine
from fastrec_kernels.cpu.matmul import LINE, _multiply
from fastrec_kernels.cpu.tile import transpose_square
from fastrec_kernels.cpu.vector import load, load_whole, store_whole

NOTHING = (0, 0)  # the `start` of a product that is added to nothing

multiply = _multiply


@helper
def whole(width: int) -> int:
    """`width`, rounded up to whole vectors."""
    return (width + LANES - 1) // LANES * LANES


@routine
def new_block(rows: int, width: int) -> np.ndarray:
    """Uninitialised, and aligned with the cache's lines. Long rows get a gap, which spreads them over its sets."""
    step = whole(width) + (LINE if whole(width) % (8 * LINE) == 0 else 0)
    raw = np.empty(rows * step + LINE, np.float32)
    skip = -np.intp(raw.ctypes.data) // 4 % LINE
    return raw[skip : skip + rows * step].reshape(rows, step)


@routine
def both_ways(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Blocks that hold `weight` and its transpose, padded with zeros."""
    height, width = weight.shape
    plain, transposed, square = new_block(height, width), new_block(whole(width), height), new_block(LANES, LANES)
    for i in range(height):
        for j in range(0, width, LANES):
            store_whole(plain, (i, j), load(weight, (i, j)))
    for j in range(0, width, LANES):
        for i in range(0, height, LANES):
            transpose_square(weight, i, j, square)
            for k in range(LANES):
                store_whole(transposed, (j + k, i), load_whole(square, (k, 0)))
    return plain, transposed


@helper
def rows_from(block: np.ndarray, row: int) -> tuple[int, int]:
    """`block[row:]`, as the right factor, the result or the start of `multiply`."""
    return np.intp(block.ctypes.data) + row * block.strides[0], block.strides[0]


@helper
def by_rows(block: np.ndarray, row: int) -> tuple[int, int, int]:
    """`block[row:]`, as the left factor of `multiply`."""
    return np.intp(block.ctypes.data) + row * block.strides[0], block.strides[0], 4


@helper
def by_columns(block: np.ndarray, row: int) -> tuple[int, int, int]:
    """`block[row:].T`, as the left factor of `multiply`."""
    return np.intp(block.ctypes.data) + row * block.strides[0], 4, block.strides[0]
