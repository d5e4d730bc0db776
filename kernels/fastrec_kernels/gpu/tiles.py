"""Loading, storing and multiplying tiles. Element addresses are 64-bit throughout."""

import triton
import triton.language as tl


@triton.jit
def own_tile(WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows and columns. Programs that share rows run together, and find them in the cache."""
    parts: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    rows = tl.program_id(0) // parts * ROWS + tl.arange(0, ROWS)
    return rows, tl.program_id(0) % parts * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def own_columns(WIDTH: tl.constexpr, COLUMNS: tl.constexpr, SIDE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Whether SIDE, one of `Tile.sides`, is the width of this program's tile, and its columns if so."""
    first = tl.program_id(0) % ((WIDTH + COLUMNS - 1) // COLUMNS) * COLUMNS
    narrow = (WIDTH - first <= COLUMNS // 2) & (COLUMNS > 16)
    return narrow == (SIDE < COLUMNS), first + tl.arange(0, SIDE)


@triton.jit
def afresh(indices: tl.tensor, row: tl.tensor) -> tl.tensor:
    """The same indices, as no row is negative. The compiler cannot tell, so keeps no addresses from turn to turn."""
    return indices + (row >> 31) * 16


@triton.jit
def places(index_ptr: tl.tensor, rows: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """Where rows lie in their values."""
    if index_ptr is not None:
        rows = tl.load(index_ptr + rows, mask=valid, other=0)
    return rows


@triton.jit
def load_tile(
    ptr: tl.tensor, rows: tl.tensor, valid: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, STRIDE: tl.constexpr = 0
) -> tl.tensor:
    """Of a matrix with WIDTH columns, whose rows may lie a larger STRIDE apart; zeros outside it."""
    inside, stride = valid[:, None] & (columns < WIDTH)[None, :], STRIDE if STRIDE else WIDTH
    return tl.load(ptr + rows.to(tl.int64)[:, None] * stride + columns[None, :], mask=inside, other=0.0)


@triton.jit
def store_tile(
    ptr: tl.tensor, rows: tl.tensor, valid: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, tile: tl.tensor
) -> None:
    inside = valid[:, None] & (columns < WIDTH)[None, :]
    tl.store(ptr + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :], tile.to(ptr.dtype.element_ty), mask=inside)


@triton.jit
def add_tile(
    ptr: tl.tensor, rows: tl.tensor, valid: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, tile: tl.tensor
) -> None:
    inside = valid[:, None] & (columns < WIDTH)[None, :]
    tl.atomic_add(ptr + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :], tile, mask=inside, sem="relaxed")


@triton.jit
def load_vector(ptr: tl.tensor, at: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(ptr + at, mask=at < SIZE, other=0.0).to(tl.float32)


@triton.jit
def exp_below(x: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """exp(x − peak), and 0 where both are -inf."""
    return tl.exp(x - tl.where(peak == -float("inf"), 0.0, peak))


@triton.jit
def reciprocal(total: tl.tensor) -> tl.tensor:
    """Of a sum of weights. An empty sum gives 1, which leaves its zeros alone."""
    return 1.0 / tl.where(total == 0.0, 1.0, total)


@triton.jit
def sequence_of(offsets_ptr: tl.tensor, batch: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """The sequence of each row, by bisection."""
    low, width = tl.zeros_like(rows), batch
    while width > 1:
        half = width // 2
        low = tl.where(tl.load(offsets_ptr + low + half) <= rows, low + half, low)
        width -= half
    return low
