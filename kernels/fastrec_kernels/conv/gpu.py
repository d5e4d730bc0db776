"""TextCNN on the GPU: directly from each row's neighbours, or from a table of each word's taps."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastrec_kernels.conv import gpu_dropout, gpu_taps
from fastrec_kernels.conv.dropout import Dropout, scale
from fastrec_kernels.conv.gpu_sequences import max_over_time, neighbours
from fastrec_kernels.gpu.launch import blocks, cover, launch, precision
from fastrec_kernels.gpu.settings import tile
from fastrec_kernels.rows import Rows
from fastrec_kernels.rows.gpu import sort_rows
from fastrec_kernels.rows.op import collect_gradient, new_gradient

__all__ = ["conv", "conv_backward", "max_over_time", "neighbours"]

ROWS_PER_WORD = 3  # from here on the word table is used; an estimate, not timed
MOST_HELD_TAPS = 5  # whose neighbours stay in registers through a product


def conv(rows: Rows, neighbours: Tensor, weight: Tensor, bias: Tensor, dropout: Dropout, out: Rows) -> None:
    (filters, _, window), dtype = weight.shape, out.values.dtype
    taps, after = _padded(weight.permute(2, 0, 1), dtype), gpu_dropout.arguments(dropout, after=True)
    first = _first_column(neighbours, window)
    if not _uses_table(rows, dropout):
        x = _gather(rows, neighbours, 1, dtype, gpu_dropout.arguments(dropout, after=False))
        _tap_matmul(x, neighbours, first, 1, taps, bias, out, after)
        return
    # In float32: rounding each tap would flip the ReLU of outputs near 0, and with it whole terms of the gradients.
    words = rows.values.new_empty(rows.values.shape[0], window * filters, dtype=torch.float32)
    x = _gather(rows._replace(index=None), None, 1, dtype, gpu_dropout.NONE)
    _tap_matmul(x, None, 0, 1, taps.flatten(0, 1)[None], None, Rows(words, None, rows.offsets), gpu_dropout.NONE)
    shape = tile("tap_sum", out.values)
    grid, sides = shape.over(rows.size, filters)
    arguments = words, rows.index, neighbours, bias, out.values, rows.size, *after
    launch(gpu_taps.tap_sum, grid, *arguments, filters, window, neighbours.shape[1], first, *sides, **shape.options)


def conv_backward(
    rows: Rows,
    neighbours: Tensor,
    weight: Tensor,
    dropout: Dropout,
    out: Rows,
    d_out: Tensor,
    want_values: bool,
    want_weight: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    (filters, dim, window), dtype = weight.shape, d_out.dtype
    d_z, d_bias = _relu_backward(out, d_out, scale(dropout.after))
    mirrored = neighbours.shape[1] - 1 - _first_column(neighbours, window)  # finds the row that reads one as tap 0
    d_values = d_taps = None
    if _uses_table(rows, dropout) and not torch.are_deterministic_algorithms_enabled():
        d_words, used = _tap_sum_backward(rows, neighbours, mirrored, window, d_z)
        if want_values:
            taps = pad(weight.permute(2, 0, 1).to(dtype), (0, -dim % 16, 0, -filters % 16))
            d_values = (d_words @ taps.flatten(0, 1))[:, :dim]
        if want_weight:
            x = _gather(rows._replace(index=None), used, 1, dtype, gpu_dropout.NONE)
            d_taps = (d_words.T @ x).unflatten(0, (window, -1)).permute(1, 2, 0)
    else:
        before = gpu_dropout.arguments(dropout, after=False)
        if want_weight:
            d_taps = (d_z.T @ _gather(rows, neighbours, window, dtype, before)).unflatten(1, (window, -1)).mT
        if want_values:
            d_rows = new_gradient(rows, "triton", dtype)
            _tap_matmul(d_z, neighbours, mirrored, -1, _padded(weight.permute(2, 1, 0), dtype), None, d_rows, before)
            d_values = collect_gradient(rows, d_rows, "triton")
    return d_values, None if d_taps is None else d_taps[:filters, :dim], d_bias


def _uses_table(rows: Rows, dropout: Dropout) -> bool:
    repeats = rows.index is not None and not rows.masked and rows.size >= ROWS_PER_WORD * rows.values.shape[0]
    return repeats and not dropout.before


def _first_column(neighbours: Tensor, window: int) -> int:
    return neighbours.shape[1] // 2 - (window - 1) // 2


def _padded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Rows of whole 16-byte vectors, which both Triton's and cuBLAS's fast paths need."""
    return pad(weight.to(dtype), (0, -weight.shape[-1] % 16)).contiguous()


def _gather(rows: Rows, neighbours: Tensor | None, window: int, dtype: torch.dtype, dropout: tuple) -> Tensor:
    """[N, window * padded E]: each row's taps, side by side."""
    width = blocks(rows.dim, 16) * 16
    out = rows.values.new_empty(rows.size, window * width, dtype=dtype)
    shape = tile("copy", out)
    grid, sides = shape.over(rows.size, width)
    reading = (1, 0) if neighbours is None else (neighbours.shape[1], _first_column(neighbours, window))
    arguments = *rows[:2], neighbours, out, rows.size, *dropout
    launch(gpu_taps.gather_taps, grid, *arguments, rows.dim, width, window, *reading, *sides, **shape.options)
    return out


def _tap_matmul(
    x: Tensor,
    neighbours: Tensor | None,
    first: int,
    step: int,
    taps: Tensor,
    bias: Tensor | None,
    out: Rows,
    dropout: tuple,
) -> None:
    shape, (window, width, depth) = tile("tap_matmul", x), taps.shape
    held = window <= MOST_HELD_TAPS
    launch(
        gpu_taps.tap_matmul,
        shape.over(x.shape[0], width)[0],
        *(x, neighbours, taps, bias, *out[:2], x.shape[0], *dropout),
        *(depth, width, window, 1 if neighbours is None else neighbours.shape[1], first, step),
        *(shape.rows, *shape.sides(width), cover(depth, shape.depth), precision(x), held),
        # Looking a neighbour up is a step of the pipeline too.
        **(shape if held else shape._replace(stages=2 * shape.stages - 1)).options,
    )


def _relu_backward(out: Rows, d_out: Tensor, factor: float) -> tuple[Tensor, Tensor]:
    shape, width = tile("copy", d_out), blocks(out.dim, 16) * 16
    d_z = d_out.new_empty(out.size, width)
    sums = d_out.new_empty(blocks(out.size, shape.rows), out.dim, dtype=torch.float32)
    grid, sides = shape.over(out.size, width)
    arguments = *out[:2], d_out, d_z, sums, out.size, factor
    launch(gpu_taps.relu_backward, grid, *arguments, out.dim, width, *sides, **shape.options)
    return d_z, sums.sum(0)


def _tap_sum_backward(rows: Rows, neighbours: Tensor, first: int, window: int, d_z: Tensor) -> tuple[Tensor, Tensor]:
    """The word table's gradient, and a table of neighbours by which `_gather` reads only the words in use."""
    assert rows.index is not None
    shape, count, width = tile("scatter", d_z), rows.values.shape[0], d_z.shape[1]
    d_words, used = d_z.new_zeros(count, window * width, dtype=torch.float32), neighbours.new_full((count, 1), -1)
    grid, sides = shape.over(rows.size, width)
    launch(
        gpu_taps.tap_sum_backward,
        grid,
        *(d_z, neighbours, *sort_rows(rows.index), d_words, used, rows.size),
        *(width, window, neighbours.shape[1], first, *sides, precision(d_z)),
        **shape.options,
    )
    return d_words.to(d_z.dtype), used
