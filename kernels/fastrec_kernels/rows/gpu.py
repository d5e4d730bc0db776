"""Rows on the GPU: packing, checking, and summing the gradients of repeated rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrec_kernels.gpu.launch import blocks, cover, launch, precision
from fastrec_kernels.gpu.settings import tile
from fastrec_kernels.gpu.tiles import add_tile, load_tile, own_tile, sequence_of, store_tile
from fastrec_kernels.rows import Rows
from fastrec_kernels.rows.reference import pack

__all__ = ["assert_valid", "find_runs", "pack", "scatter_sum", "sort_rows", "sum_runs", "zero_under_mask"]


@triton.jit(debug=True, do_not_specialize=["size", "limit"])
def _assert_valid(
    ptr: tl.tensor, size: tl.tensor, limit: tl.tensor, MESSAGE: tl.constexpr, RISING: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(ptr + at, mask=at < size, other=0)
    if RISING:
        following = tl.load(ptr + at + 1, mask=at + 1 < size, other=0)
        good = tl.where(at + 1 < size, value <= following, value == limit) & ((at > 0) | (value == 0))
    else:
        good = (value >= 0) & (value < limit)
    tl.device_assert(good | (at >= size), MESSAGE)


def assert_valid(name: str, tensor: Tensor, limit: int, rising: bool) -> None:
    message = f"fastrec: {name} " + ("must rise from 0 to the number of rows" if rising else "out of range")
    launch(_assert_valid, (blocks(tensor.numel(), 1024),), tensor, tensor.numel(), limit, message, rising, 1024)


@triton.jit(do_not_specialize=["size", "count"])
def _zero_under_mask(
    values_ptr: tl.tensor,
    index_ptr: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    positions = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    held = tl.load(index_ptr + sequence_of(index_ptr, size, positions), mask=size > 0, other=-1) == positions
    zeros = tl.zeros([ROWS, COLUMNS], tl.float32)
    for left in range(0, D, COLUMNS):
        store_tile(values_ptr, positions, (positions < count) & ~held, left + tl.arange(0, COLUMNS), D, zeros)


def zero_under_mask(rows: Rows) -> None:
    count, columns = rows.values.shape[0], cover(rows.dim, 512)  # whole rows are written fastest
    height = min(2**14 // columns, 128)
    launch(_zero_under_mask, (blocks(count, height),), *rows[:2], rows.size, count, rows.dim, height, columns)


@triton.jit
def find_runs(keys_ptr: tl.tensor, at: tl.tensor, valid: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A tile of sorted keys, and which of them are the first of their kind in it."""
    keys = tl.load(keys_ptr + at, mask=valid, other=-1)
    previous = tl.load(keys_ptr + at - 1, mask=valid & (at % at.shape[0] > 0), other=-1)
    return keys, valid & (keys != previous)


@triton.jit
def sum_runs(keys: tl.tensor, values: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """For each row, the sum of the rows with its key. Even the commonest word then costs one atomic add a tile."""
    same = tl.where(keys[:, None] == keys[None, :], 1.0, 0.0).to(values.dtype)
    return tl.dot(same, values, input_precision=PRECISION)


@triton.jit(do_not_specialize=["size"])
def _scatter_sum(
    d_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    order_ptr: tl.tensor,
    out_ptr: tl.tensor,
    size: tl.tensor,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    at, columns = own_tile(D, ROWS, COLUMNS)
    valid = at < size
    rows = tl.load(order_ptr + at, mask=valid, other=0)
    keys, leads = find_runs(keys_ptr, at, valid)
    add_tile(out_ptr, keys, leads, columns, D, sum_runs(keys, load_tile(d_ptr, rows, valid, columns, D), PRECISION))


def sort_rows(index: Tensor) -> tuple[Tensor, Tensor]:
    """The sorted index, and the row of each entry. A radix sort's time follows the width of its keys."""
    return index.int().sort()


def scatter_sum(d: Tensor, index: Tensor, count: int) -> Tensor:
    """[count, D]: the sum of the rows of d [N, D] with each index."""
    out = d.new_zeros(count, d.shape[1], dtype=torch.float32)
    if torch.are_deterministic_algorithms_enabled():
        return out.index_add_(0, index, d.float())
    (size, dim), shape = d.shape, tile("scatter", d)
    grid, sides = shape.over(size, dim)
    launch(_scatter_sum, grid, d, *sort_rows(index), out, size, dim, *sides, precision(d), **shape.options)
    return out
