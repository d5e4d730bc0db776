"""From a layer's arguments to `Rows` and back."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastrec_kernels.backends import Plan, check_device, is_recording
from fastrec_kernels.cpu.pages import on_huge_pages
from fastrec_kernels.operation import kernels, must_dispatch
from fastrec_kernels.rows import Rows, reference
from fastrec_kernels.rows.checks import checked_ids, checked_offsets

MAX_ROWS = 2**31 - 2**16  # kernels number rows in 32 bits, and address elements in 64


class Layout(NamedTuple):
    """Where the rows lie among the caller's positions."""

    shape: tuple[int, ...]  # of the positions: [..., L], or [N] for packed input
    batch: tuple[int, ...]  # of the sequences
    valid: Tensor | None  # the flat positions that hold rows; None for all
    offsets: Tensor

    def select(self, tensor: Tensor) -> Tensor:
        """[*shape, ...] -> [N, ...]"""
        flat = tensor.flatten(0, len(self.shape) - 1)
        return flat if self.valid is None else flat.index_select(0, self.valid)

    def spread(self, packed: Tensor) -> Tensor:
        """[N, ...] -> [*shape, ...], with zeros under the mask."""
        if self.valid is not None:
            flat = packed.new_zeros(*self.shape, *packed.shape[1:]).flatten(0, len(self.shape) - 1)
            packed = flat.index_put((self.valid,), packed)
        return packed.reshape(*self.shape, *packed.shape[1:])


def values_of(x: Tensor | Rows) -> Tensor:
    values = x.values if isinstance(x, Rows) else x
    if not isinstance(values, Tensor):
        raise TypeError(f"the input must be a tensor or Rows, got {type(values).__name__}")
    return values


def as_rows(x: Tensor | Rows, mask: Tensor | None, offsets: Tensor | None, dim: int, plan: Plan) -> tuple[Rows, Layout]:
    """Check padded, packed or gathered input of width `dim`, and bring it to the one form."""
    values = values_of(x)
    packed = offsets is not None or isinstance(x, Rows)
    if values.dim() < 2 or (packed and values.dim() != 2) or (not is_recording() and values.shape[-1] != dim):
        expected = f"[N, {dim}] when packed" if packed else f"[..., L, {dim}]"
        raise ValueError(f"the input must have shape {expected}, got {list(values.shape)}")
    if not isinstance(x, Rows):
        layout = lay_out(tuple(x.shape[:-1]), mask, offsets, x.device, plan.backend)
        flat = x.flatten(0, -2)
        flat = (flat if flat.dtype == plan.dtype else flat.to(plan.dtype)).contiguous()
        return Rows(flat, layout.valid, layout.offsets, layout.valid is not None), layout
    if mask is not None or offsets is not None:
        raise ValueError("Rows hold their own offsets and no padding: pass neither mask nor offsets beside them")
    index = x.index
    if index is not None:
        index = checked_ids("index", index, values.shape[0], values.device, plan.backend)
        if index.dim() != 1:
            raise ValueError(f"index must have shape [N], got {list(index.shape)}")
    layout = lay_out((x.size,), None, x.offsets, values.device, plan.backend)
    return Rows(values.to(plan.dtype).contiguous(), index, layout.offsets), layout


def lay_out(
    shape: tuple[int, ...], mask: Tensor | None, offsets: Tensor | None, device: torch.device, backend: str
) -> Layout:
    """Find the rows among positions of this shape: [..., L], or [N] with offsets."""
    batch, count = shape[:-1], 1
    for size in batch:
        count = count * size
    if not is_recording() and count * shape[-1] > MAX_ROWS:
        raise ValueError(f"one call takes at most {MAX_ROWS:,} positions, got {count * shape[-1]:,}")
    if mask is not None:
        check_device("mask", mask, device)
        if not is_recording() and tuple(mask.shape) != shape:
            raise ValueError(f"mask must have shape {list(shape)}, got {list(mask.shape)}")
        mask = mask if mask.dtype == torch.bool else mask != 0
    if offsets is not None:
        offsets = checked_offsets(offsets, shape[0], device, backend)
        batch = (offsets.shape[0] - 1,)
        if mask is None:
            return Layout(shape, batch, None, offsets)
        return Layout(shape, batch, pack(mask[None], backend)[0], reference.running_total(mask.long())[offsets])
    if mask is None:
        return Layout(shape, batch, None, torch.arange(count + 1, device=device) * shape[-1])
    return Layout(shape, batch, *pack(mask if len(shape) == 2 else mask.reshape(count, shape[-1]), backend))


def pack(mask: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    if backend == "reference":
        return reference.pack(mask)
    return (_registered_pack if must_dispatch() else _pack)(mask, backend)


def _pack(mask: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    return kernels("rows", backend).pack(mask.contiguous())


def _allocate_pack(mask: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    size = torch.library.get_ctx().new_dynamic_size()
    return mask.new_empty(size, dtype=torch.int64), mask.new_empty(mask.shape[0] + 1, dtype=torch.int64)


_registered_pack = torch.library.custom_op("fastrec::pack", _pack, mutates_args=())
_registered_pack.register_fake(_allocate_pack)


def new_gradient(rows: Rows, backend: str, dtype: torch.dtype | None = None) -> Rows:
    """Where a kernel puts the gradient of each row. No two rows share a place, and the places are uninitialised."""
    if rows.masked:
        values = on_huge_pages(torch.empty_like(rows.values, dtype=dtype))
        return zero_under_mask(Rows(values, *rows[1:]), backend)
    return Rows(rows.values.new_empty(rows.size, rows.dim, dtype=dtype), None, rows.offsets)


def zero_under_mask(rows: Rows, backend: str) -> Rows:
    """Zero the values that no row holds. The rows themselves are left for the next kernel to write."""
    kernels("rows", backend).zero_under_mask(rows)
    return rows


def collect_gradient(rows: Rows, d_rows: Rows, backend: str) -> Tensor:
    """The gradient of `rows.values`, from a filled `new_gradient`."""
    if rows.index is None or rows.masked:
        return d_rows.values
    return kernels("rows", backend).scatter_sum(d_rows.values, rows.index, rows.values.shape[0])
