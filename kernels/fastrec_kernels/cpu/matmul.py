"""Matrix products of any size inside a kernel, on one thread."""

import numpy as np

from fastrec_kernels.cpu.calls import PAIR, TRIPLE, linked
from fastrec_kernels.cpu.host import LANES, LINE
from fastrec_kernels.cpu.jit import helper
from fastrec_kernels.cpu.tile import MAX_VECTORS, multiply_panel
from fastrec_kernels.cpu.vector import load, store

DEPTH_BLOCK = 512  # keeps a panel of B in the second-level cache


def product_nanoseconds(rows: int, depth: int, columns: int) -> float:
    """A guess at one core's time for a product and a pass over its operands, for `task_count`."""
    return rows * (depth * columns / (8 * LANES) + (depth + columns) / 8 + 8)


@helper
def row_step(width: int) -> int:
    """A width for a scratch `b`: an odd number of cache lines, so that its rows spread over all the cache's sets."""
    return (-(-width // LINE) | 1) * LINE


@helper
def panel_count(columns: int) -> int:
    return (columns + MAX_VECTORS * LANES - 1) // (MAX_VECTORS * LANES)


@helper
def panel_edge(columns: int, panel: int) -> int:
    """Panels are of nearly equal width, because a narrow one would leave most registers idle."""
    return (columns + LANES - 1) // LANES * panel // panel_count(columns) * LANES


@linked(TRIPLE, PAIR, PAIR, PAIR, TRIPLE)
def multiply(a: tuple, b: tuple, c: tuple, start: tuple, shape: tuple) -> None:
    """The operands are an address and byte steps. A step of 0 for `b` means that it is packed."""
    rows, depth, columns = shape
    blocks = max(1, (depth + DEPTH_BLOCK - 1) // DEPTH_BLOCK)
    for block in range(blocks):
        low, high = depth * block // blocks, depth * (block + 1) // blocks
        for panel in range(panel_count(columns)):
            left, right = panel_edge(columns, panel), panel_edge(columns, panel + 1)
            b_step = b[1] if b[1] else 4 * (right - left)
            b_at = b[0] + 4 * left * (1 if b[1] else depth) + low * b_step
            added = start[0] + 4 * left if start[0] else 0, start[1]
            factors = (a[0] + low * a[2], a[1], a[2]), (b_at, b_step)
            multiply_panel((*factors, (c[0] + 4 * left, c[1]), added, (rows, high - low, min(right, columns) - left)))
        start = c


@helper
def _rows_of(array: np.ndarray | None) -> tuple:
    if array is None:
        return 0, 0
    return np.intp(array.ctypes.data), array.strides[0] if array.ndim == 2 else 0


@helper
def matmul(a: np.ndarray, b: np.ndarray, c: np.ndarray, start: np.ndarray | None) -> None:
    """`c[M, N] = start + a[M, K] @ b`, where `start` is None, a bias [N], or [M, N] (`c` itself, to accumulate).

    `a` may have any strides, so `a.T` gives a weight's gradient. `b` is either what `panels.pack` made of a [K, N]
    matrix, or has K rows of at least `padded(N)` floats.
    """
    a_steps = np.intp(a.ctypes.data), a.strides[0], a.strides[1]
    multiply((a_steps, _rows_of(b), _rows_of(c), _rows_of(start), (c.shape[0], a.shape[1], c.shape[1])))


@helper
def accumulate(a: np.ndarray, b: np.ndarray, c: np.ndarray, begun: bool) -> None:
    """`c += a @ b`. Until the sum has `begun`, what `c` holds is ignored, so it need not be cleared."""
    a_steps, start = (np.intp(a.ctypes.data), a.strides[0], a.strides[1]), _rows_of(c) if begun else (0, 0)
    multiply((a_steps, _rows_of(b), _rows_of(c), start, (c.shape[0], a.shape[1], c.shape[1])))


@helper
def gather_rows(values: np.ndarray, index: np.ndarray, start: int, stop: int, buffer: np.ndarray) -> np.ndarray:
    """Rows `start:stop` of `values[index]`, copied into `buffer`; or of `values`, in place, if `index` is empty."""
    if len(index) == 0:
        return values[start:stop]
    for i in range(stop - start):
        row = index[start + i]
        for j in range(0, values.shape[1], LANES):
            store(buffer, (i, j), load(values, (row, j)))
    return buffer[: stop - start]
