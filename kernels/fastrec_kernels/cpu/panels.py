"""Weights laid out in panels, the order in which `matmul` reads them. The public functions are called from Python."""

import numpy as np

from fastrec_kernels.cpu.host import LANES, LINE
from fastrec_kernels.cpu.jit import helper, jit, parallel, routine, share, task_count
from fastrec_kernels.cpu.matmul import DEPTH_BLOCK, multiply, panel_count, panel_edge
from fastrec_kernels.cpu.tile import MAX_VECTORS, transpose_square
from fastrec_kernels.cpu.vector import buffer, load, load_whole, padded, store, store_whole

COPY_NANOSECONDS = 0.1  # for each element
LARGE_WEIGHT = 2**16  # elements. Packing a smaller one costs less than the extra calls that `product` needs


@jit
def _to_next_line(raw: np.ndarray) -> np.intp:
    return -np.intp(raw.ctypes.data) // 4 % LINE


def _aligned(size: int) -> np.ndarray:
    raw = np.empty(size + LINE, np.float32)
    skip = _to_next_line(raw)
    return raw[skip : skip + size]


@routine
def _copy_panel(matrix: np.ndarray, packed: np.ndarray, at: int) -> None:
    """`matrix` [K, n] goes to `packed[at:]`, its rows padded with zeros."""
    width = padded(matrix.shape[1])
    for k in range(len(matrix)):
        for j in range(0, width, LANES):
            store_whole(packed, at + k * width + j, load(matrix, (k, j)))


@routine
def _turn_panel(weight: np.ndarray, taps: int, tap_step: int, packed: np.ndarray, at: int, square: np.ndarray) -> None:
    """The same for the transpose of each tap of `weight` [n, K * taps]. The taps start `tap_step` apart."""
    width = padded(len(weight))
    for j in range(0, width, LANES):
        tap, place = 0, at + j
        for k in range(0, weight.shape[1], LANES):
            transpose_square(weight, j, k, square)
            for i in range(min(LANES, weight.shape[1] - k)):
                store_whole(packed, place + tap * tap_step, load_whole(square, (i, 0)))
                tap, place = (tap + 1, place) if tap + 1 < taps else (0, place + width)


@jit
def _pack(task: int, tasks: int, source: np.ndarray, taps: int, stacked: bool, packed: np.ndarray) -> None:
    """With no taps `source` is [K, N]; otherwise [N, K * taps]."""
    columns, depth = (source.shape[0], source.shape[1] // taps) if taps else source.shape[::-1]
    square = buffer(LANES, LANES)
    first, last = share(panel_count(columns), task, tasks)
    for panel in range(first, last):
        left, right = panel_edge(columns, panel), panel_edge(columns, panel + 1)
        if taps == 0:
            _copy_panel(source[:, left:right], packed, left * depth)
        else:
            tap_step, at = (
                ((right - left) * depth, left * depth * taps) if stacked else (len(packed) // taps, left * depth)
            )
            _turn_panel(source[left:right, :], taps, tap_step, packed, at, square)


def _packed(source: np.ndarray, taps: int, stacked: bool) -> np.ndarray:
    columns, depth = source.shape if taps else source.shape[::-1]
    packed = _aligned(depth * padded(columns))
    parallel(_pack, task_count(source.size * COPY_NANOSECONDS), source, taps, stacked, packed)
    return packed


def pack(matrix: np.ndarray) -> np.ndarray:
    """The `b` of `matmul` for `matrix` [K, N], which is contiguous or the transpose of a contiguous array."""
    return _packed(matrix, 0, True) if matrix.flags.c_contiguous else _packed(matrix.T, 1, True)


def pack_taps(weight: np.ndarray, stacked: bool) -> np.ndarray:
    """Pack `weight[:, :, tap].T` of a convolution's `weight` [N, K, taps]: all on top of each other, or one a row."""
    packed = _packed(weight.reshape(len(weight), -1), weight.shape[2], stacked)
    return packed if stacked else packed.reshape(weight.shape[2], -1)


@jit
def _sum_transposed(task: int, tasks: int, parts: np.ndarray, target: np.ndarray) -> None:
    square = buffer(LANES, LANES)
    first, last = share(padded(len(target)) // LANES, task, tasks)
    for part in range(len(parts)):
        source = parts[part]
        for j in range(first * LANES, last * LANES, LANES):
            for i in range(0, len(source), LANES):
                transpose_square(source, i, j, square)
                for k in range(min(LANES, len(target) - j)):
                    value = load_whole(square, (k, 0))
                    store(target, (j + k, i), value + load(target, (j + k, i)) if part else value)


def sum_transposed(parts: np.ndarray, target: np.ndarray) -> None:
    """`target[:] = parts.sum(0).T`"""
    parallel(_sum_transposed, task_count(parts.size * COPY_NANOSECONDS), parts, target)


@helper
def _address(array: np.ndarray, row: int, column: int) -> int:
    return np.intp(array.ctypes.data) + 4 * (row * array.shape[1] + column)


@jit
def _product(
    task: int, tasks: int, a: np.ndarray, turn_a: bool, b: np.ndarray, turn_b: bool, c: np.ndarray, start: np.ndarray
) -> None:
    depth, columns = b.shape[::-1] if turn_b else b.shape
    first, last = share(padded(columns) // LANES, task, tasks)
    first, own = first * LANES, min(last * LANES, columns) - first * LANES
    packed, square = buffer(1, min(depth, DEPTH_BLOCK) * MAX_VECTORS * LANES)[0], buffer(LANES, LANES)
    a_step, c_step = 4 * a.shape[1], 4 * c.shape[1]
    for panel in range(panel_count(own)):
        left, right = first + panel_edge(own, panel), first + min(panel_edge(own, panel + 1), own)
        result = _address(c, 0, left), c_step
        added = (_address(start, 0, left) if len(start) else 0), (c_step if len(start) > 1 else 0)
        for low in range(0, max(depth, 1), DEPTH_BLOCK):
            high = min(low + DEPTH_BLOCK, depth)
            if turn_b:
                _turn_panel(b[left:right, low:high], 1, 0, packed, 0, square)
            else:
                _copy_panel(b[low:high, left:right], packed, 0)
            a_steps = (_address(a, low, 0), 4, a_step) if turn_a else (_address(a, 0, low), a_step, 4)
            multiply((a_steps, (np.intp(packed.ctypes.data), 0), result, added, (len(c), high - low, right - left)))
            added = result


def product(a: np.ndarray, b: np.ndarray, c: np.ndarray, start: np.ndarray | None = None) -> None:
    """`c[:, :N] = start + a @ b` for a `b` [K, N] that is used once: threads divide its columns, and pack as they go.

    `a` and `b` are contiguous or transposes of contiguous arrays. `start` is a bias [N], or `c` itself.
    """
    turn_a, turn_b = not a.flags.c_contiguous, not b.flags.c_contiguous
    start = c[:0] if start is None else start[None] if start.ndim == 1 else start
    tasks = task_count(b.size * (COPY_NANOSECONDS + len(a) / (8 * LANES)))
    parallel(_product, tasks, a.T if turn_a else a, turn_a, b.T if turn_b else b, turn_b, c, start)
