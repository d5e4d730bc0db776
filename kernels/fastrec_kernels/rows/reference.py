"""Rows in plain PyTorch."""

import torch
from torch import Tensor

from fastrec_kernels.rows import Rows


def pack(mask: Tensor) -> tuple[Tensor, Tensor]:
    """For a bool mask [B, L]: the flat positions that are valid [N], and each sequence's share of them [B + 1]."""
    offsets = running_total(mask.sum(1))  # first, since a GPU stands idle from `nonzero` until the next launch
    return mask.flatten().nonzero()[:, 0], offsets


def running_total(counts: Tensor) -> Tensor:
    return torch.cat([counts.new_zeros(1), counts.cumsum(0)])


def gather(rows: Rows) -> Tensor:
    return rows.values if rows.index is None else rows.values.index_select(0, rows.index)


def sequence_of(offsets: Tensor, size: int) -> Tensor:
    """Each row's sequence [N], from operations that ONNX has too."""
    ends = offsets.new_zeros(size + 1).scatter_add(0, offsets[1:], torch.ones_like(offsets[1:]))
    return ends.cumsum(0)[:-1]
