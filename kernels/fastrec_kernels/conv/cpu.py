"""TextCNN on the CPU: the choice of the convolution's form, the table of neighbours and the maximum over time."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrec_kernels.conv import cpu_backward, cpu_few_rows, cpu_forward, cpu_pairs
from fastrec_kernels.conv.cpu_peaks import peaks_backward as peaks_backward
from fastrec_kernels.conv.dropout import Dropout
from fastrec_kernels.cpu.jit import jit, parallel, share_segments, task_count
from fastrec_kernels.rows import Rows
from fastrec_kernels.rows.cpu import NO_INDEX, NO_MASK, Groups, array_or, source_of


def conv(rows: Rows, neighbours: Tensor, weight: Tensor, bias: Tensor, dropout: Dropout, out: Rows) -> None:
    given = rows, neighbours, weight, bias, dropout, out
    if cpu_few_rows.suits(rows, weight):
        return cpu_few_rows.conv(*given)
    words, pairs = _shortcut(rows, neighbours, weight, dropout)
    return cpu_forward.conv(words, *given) if pairs is None else cpu_pairs.conv(pairs, *given)


def conv_backward(rows: Rows, neighbours: Tensor, weight: Tensor, dropout: Dropout, *rest: Any) -> tuple[Any, ...]:
    given: Any = rows, neighbours, weight, dropout, *rest
    if cpu_few_rows.suits(rows, weight):
        return cpu_few_rows.conv_backward(*given)
    words, pairs = _shortcut(rows, neighbours, weight, dropout)
    return cpu_backward.conv_backward(words, *given) if pairs is None else cpu_pairs.conv_backward(pairs, *given)


def _shortcut(rows: Rows, neighbours: Tensor, weight: Tensor, dropout: Dropout) -> tuple[Groups | None, Any]:
    """The rows grouped by word, or else cut into pairs: whichever leaves fewer products, if either pays."""
    words = cpu_forward.repeated_words(rows, weight, dropout)
    pairs = cpu_pairs.find_pairs(neighbours, weight, rows.size if words is None else len(words.sources))
    return (words, None) if pairs is None else (None, pairs)


@jit
def _link(
    task: int, tasks: int, offsets: np.ndarray, positions: np.ndarray, keep: np.ndarray, table: np.ndarray
) -> None:
    reach = table.shape[1] // 2
    first, last = share_segments(offsets, task, tasks)
    for b in range(first, last):
        for row in range(offsets[b], offsets[b + 1]):
            if len(keep) and not keep[row]:
                continue
            table[row, reach] = row
            for other in range(row + 1, min(row + reach + 1, offsets[b + 1])):
                distance = source_of(positions, other) - source_of(positions, row)
                if distance <= reach and (len(keep) == 0 or keep[other]):
                    table[row, reach + distance], table[other, reach - distance] = other, row


def neighbours(offsets: Tensor, positions: Tensor | None, keep: Tensor | None, size: int, reach: int) -> Tensor:
    table = np.full((size, 2 * reach + 1), -1, np.int32)
    arrays = offsets.numpy(), array_or(positions, NO_INDEX), array_or(keep, NO_MASK)
    parallel(_link, task_count(table.size), *arrays, table)
    return torch.from_numpy(table)


@jit
def _max_over_time(
    task: int, tasks: int, x: np.ndarray, offsets: np.ndarray, peaks: np.ndarray, firsts: np.ndarray
) -> None:
    start, stop = share_segments(offsets, task, tasks)
    for b in range(start, stop):
        for f in range(x.shape[1]):
            peaks[b, f], firsts[b, f] = -1 if offsets[b] < offsets[b + 1] else 0, -1
        for row in range(offsets[b], offsets[b + 1]):
            for f in range(x.shape[1]):
                value, peak, first = x[row, f], peaks[b, f], firsts[b, f]
                wins = (not value <= peak) & (peak == peak)  # the first NaN wins, and stays
                peaks[b, f], firsts[b, f] = value if wins else peak, row if wins else first


def max_over_time(x: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    shape = offsets.shape[0] - 1, x.shape[1]
    peaks, firsts = x.new_empty(shape), offsets.new_empty(shape)
    parallel(_max_over_time, task_count(x.numel() / 4), x.numpy(), offsets.numpy(), peaks.numpy(), firsts.numpy())
    return peaks, firsts
