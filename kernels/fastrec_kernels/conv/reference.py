"""TextCNN in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import dropout, linear

from fastrec_kernels.rows import Rows
from fastrec_kernels.rows.reference import gather, sequence_of


def neighbours(offsets: Tensor, positions: Tensor | None, keep: Tensor | None, size: int, reach: int) -> Tensor:
    """[N, 2 * reach + 1]: column `reach + d` is the row that lies d positions on in the same sequence, or -1.

    positions [N] rise, with a jump at each hole; None stands for no holes. A row that is not in `keep` [N] has no
    neighbours and is nobody's, not even its own.
    """
    row = torch.arange(size, device=offsets.device)
    steps = torch.arange(-reach, reach + 1, device=offsets.device)
    positions = row if positions is None else positions
    sequence = sequence_of(offsets, size)
    table = torch.full_like(row[:, None] + steps, -1)
    for step in range(-reach, reach + 1):  # a row d positions on is at most d rows on
        other = torch.where((row + step >= 0) & (row + step < size), row + step, row)
        linked = sequence[other] == sequence
        if keep is not None:
            linked = linked & keep & keep[other]
        found = linked[:, None] & ((positions[other] - positions)[:, None] == steps)
        table = torch.where(found, other[:, None], table)
    return table


def conv(rows: Rows, neighbours: Tensor, weight: Tensor, bias: Tensor, before: float, after: float) -> Tensor:
    """dropout(relu(bias + the sum over taps t of weight[:, :, t] @ dropout(x)[neighbour t])) -> [N, F]"""
    window = int(weight.shape[2])
    first = (int(neighbours.shape[1]) - 1) // 2 - (window - 1) // 2  # as nn.Conv1d(padding="same") aligns it
    x = gather(rows)
    x = torch.cat([x.new_zeros(1, rows.dim), dropout(x, before) if before else x])
    taps = torch.cat([x.index_select(0, neighbours[:, first + tap] + 1) for tap in range(window)], 1)
    out = linear(taps, weight.transpose(1, 2).flatten(1), bias).relu()
    return dropout(out, after) if after else out


def max_over_time(x: Tensor, offsets: Tensor) -> Tensor:
    """The largest of x [N, F] >= 0 in each sequence -> [B, F]. Of equal ones, the first takes the gradient."""
    sequence = sequence_of(offsets, x.shape[0])[:, None].expand_as(x)
    peak = x.new_zeros(offsets.shape[0] - 1, x.shape[1]).scatter_reduce(0, sequence, x.detach(), "amax")
    row = torch.arange(x.shape[0], device=x.device)[:, None].expand_as(x)
    reached = torch.where((x == peak.gather(0, sequence)) | x.isnan(), row, x.shape[0])
    first = (torch.zeros_like(peak, dtype=torch.int64) + x.shape[0]).scatter_reduce(0, sequence, reached, "amin")
    return torch.cat([x, x.new_zeros(1, x.shape[1])]).gather(0, first)
