"""Collapsing runs in plain PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastrec_kernels.rows import Rows
from fastrec_kernels.rows.reference import running_total


class Collapsed(NamedTuple):
    """Sequences whose longer end run of equal rows is cut to one row.

    Gradients are right for a caller that treats all positions alike and weighs that row by the length of its run.
    """

    rows: Rows
    copies: Tensor  # [N] how many valid positions each row stands for; 0 under the mask
    repeated: Tensor  # [B, D] each run's row
    dropped: Tensor  # [B] how many rows of the run were left out


def collapse_runs(x: Tensor, mask: Tensor | None) -> Collapsed:
    """x [B, L, D]. A run ends where the mask changes. Its row is the mean, so its positions share the gradient."""
    length, valid = x.shape[1], x.new_ones(x.shape[:2], dtype=torch.bool) if mask is None else mask
    same = (x[:, 1:] == x[:, :-1]).all(2) & (valid[:, 1:] == valid[:, :-1])
    leading, trailing = (1 + each.cumprod(1).sum(1, keepdim=True) for each in (same, same.flip(1)))
    count, start = torch.maximum(leading, trailing), torch.where(leading > trailing, 0, length - trailing)
    place = torch.arange(length, device=x.device) - start
    in_run, first = (place >= 0) & (place < count), place == 0
    repeated = torch.where(in_run[..., None], x, 0).sum(1) / count
    kept = first | ~in_run
    rows = Rows(torch.where(first[..., None], repeated[:, None], x)[kept], None, running_total(kept.sum(1)))
    return Collapsed(rows, (torch.where(first, count, 1) * valid)[kept].float(), repeated, count[:, 0] - 1.0)
