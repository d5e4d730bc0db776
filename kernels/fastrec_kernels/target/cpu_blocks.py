"""The small matrices that a task keeps in its cache. Their rows are padded to whole vectors."""

import numpy as np
from numba import types

from fastrec_kernels.cpu.calls import PAIR, TRIPLE, linked
from fastrec_kernels.cpu.host import LANES, LINE, VECTOR_BYTES
from fastrec_kernels.cpu.jit import helper, routine
from fastrec_kernels.cpu.tile import TILE_ROWS, transpose_square
from fastrec_kernels.cpu.vector import Vector, buffer, load, load_whole, padded, splat, store_whole
from fastrec_kernels.target.cpu_ahead import claim
from fastrec_kernels.target.cpu_tile import multiply_tiles

NOTHING = np.intp(0), np.intp(0)  # for a product with no `start` or no `slope`


@helper
def new_block(rows: int, width: int) -> np.ndarray:
    """Uninitialised. Rows of an even number of cache lines get a gap, which spreads a column over the cache's sets."""
    return buffer(rows, padded(width) + (LINE if padded(width) % (4 * LINE) == 0 else 0))


@routine
def zero_block(rows: int, width: int) -> np.ndarray:
    block = new_block(rows, width)
    for i in range(rows):
        for j in range(0, width, LANES):
            store_whole(block, (i, j), 0.0)
    return block


@routine
def copied(matrix: np.ndarray) -> np.ndarray:
    block = new_block(len(matrix), matrix.shape[1])
    for i in range(len(matrix)):
        for j in range(0, matrix.shape[1], LANES):
            store_whole(block, (i, j), load(matrix, (i, j)))
    return block


@routine
def transposed(matrix: np.ndarray, width: int) -> np.ndarray:
    """A block of `matrix[:, :width].T`."""
    block, square = new_block(padded(width), len(matrix)), buffer(LANES, LANES)
    for i in range(0, len(matrix), LANES):
        for j in range(0, width, LANES):
            transpose_square(matrix, i, j, square)
            for k in range(LANES):
                store_whole(block, (j + k, i), load_whole(square, (k, 0)))
    return block


@helper
def rows_from(block: np.ndarray, row: int) -> tuple:
    """`block[row:]`, as the right factor, the result or the start of `multiply`."""
    return np.intp(block.ctypes.data) + row * block.strides[0], block.strides[0]


@helper
def one_row(block: np.ndarray, row: int) -> tuple:
    """`block[row]`, as the start or the slope of every row of a product."""
    return np.intp(block.ctypes.data) + row * block.strides[0], np.intp(0)


@helper
def by_rows(block: np.ndarray, row: int) -> tuple:
    """`block[row:]`, as the left factor of `multiply`."""
    return np.intp(block.ctypes.data) + row * block.strides[0], block.strides[0], block.strides[1]


@helper
def by_columns(block: np.ndarray, row: int) -> tuple:
    """`block[row:].T`, as the left factor of `multiply`."""
    return np.intp(block.ctypes.data) + row * block.strides[0], block.strides[1], block.strides[0]


@helper
def _right(operand: tuple[int, int], vectors: int) -> tuple[int, int]:
    return operand[0] + vectors * VECTOR_BYTES if operand[0] else 0, operand[1]


@linked(TRIPLE, PAIR, PAIR, PAIR, PAIR, TRIPLE, types.int64[::1])
def _multiply(a: tuple, b: tuple, c: tuple, start: tuple, slope: tuple, shape: tuple, ahead: np.ndarray) -> None:
    rows, depth, columns = shape
    vectors, left = (columns + LANES - 1) // LANES, 0
    for panels in range((vectors + len(TILE_ROWS) - 1) // len(TILE_ROWS), 0, -1):
        wide = (vectors - left) // panels if panels > 1 else vectors - left  # a narrow panel would idle registers
        tall = TILE_ROWS[wide - 1]
        ticket = claim(ahead, (rows + tall - 1) // tall * depth, tall * wide // 2)
        moved = _right(b, left), _right(c, left), _right(start, left), _right(slope, left)
        multiply_tiles((a, *moved, (rows, depth, wide), ticket))
        left += wide


@helper
def multiply(a: tuple, b: tuple, c: tuple, start: tuple, slope: tuple, shape: tuple, ahead: np.ndarray) -> None:
    """c = start + a @ b, through a leaky activation if it has a `slope`. `shape` is rows, depth and columns."""
    _multiply((a, b, c, start, slope, shape, ahead))


@helper
def column_sums(block: np.ndarray, start: int, stop: int, j: int) -> Vector:
    sums = splat(0.0)
    for i in range(start, stop):
        sums += load_whole(block, (i, j))
    return sums
