"""Checks on ids and offsets, which kernels trust.

On the CPU a bad value raises. On a GPU that would make the host wait for the device, so a device-side assertion
names it instead, as in `nn.Embedding`, before any kernel can use it.
"""

import torch
from torch import Tensor

from fastrec_kernels.backends import check_device, is_recording
from fastrec_kernels.operation import kernels, must_dispatch

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def integers(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    check_device(name, tensor, device)
    if tensor.dtype not in _INTEGERS:
        raise TypeError(f"{name} must be an integer tensor, got {tensor.dtype}")
    return tensor


def checked_ids(name: str, ids: Tensor, limit: int, device: torch.device, backend: str) -> Tensor:
    """`ids` as int64, each of them in [0, limit)."""
    return _checked(name, integers(name, ids, device).long().contiguous(), limit, False, backend)


def checked_offsets(offsets: Tensor, size: int, device: torch.device, backend: str) -> Tensor:
    """`offsets` as int64, rising from 0 to `size`."""
    integers("offsets", offsets, device)
    if offsets.dim() != 1 or offsets.shape[0] == 0:
        raise ValueError(f"offsets must have shape [B + 1], got {list(offsets.shape)}")
    return _checked("offsets", offsets.long().contiguous(), size, True, backend)


def _checked(name: str, tensor: Tensor, limit: int, rising: bool, backend: str) -> Tensor:
    if is_recording():
        return tensor
    if must_dispatch():
        return _checked_copy(name, tensor, limit, rising, backend)
    _check(name, tensor, limit, rising, backend)
    return tensor


@torch.library.custom_op("fastrec::checked", mutates_args=())
def _checked_copy(name: str, tensor: Tensor, limit: int, rising: bool, backend: str) -> Tensor:
    """Later operations read the copy, so a compiler can neither drop the check nor move it after them."""
    _check(name, tensor, limit, rising, backend)
    return tensor.clone()


_checked_copy.register_fake(lambda name, tensor, limit, rising, backend: torch.empty_like(tensor))


def _check(name: str, tensor: Tensor, limit: int, rising: bool, backend: str) -> None:
    if tensor.numel() == 0 or tensor.is_meta:
        return
    if tensor.is_cuda and backend == "triton":
        kernels("rows", backend).assert_valid(name, tensor, limit, rising)
    elif rising:
        first, last = int(tensor[0]), int(tensor[-1])
        if first != 0 or last != limit:
            raise ValueError(f"offsets must run from 0 to the number of rows, {limit}, but run from {first} to {last}")
        falls = tensor[1:] < tensor[:-1]
        if falls.any():
            at = int(falls.nonzero()[0])
            raise ValueError(f"offsets must not fall, but offsets[{at}:{at + 2}] is {tensor[at : at + 2].tolist()}")
    else:
        check_range(name, tensor, limit)


def check_range(name: str, ids: Tensor, limit: int) -> None:
    """Raise on the host, on any device."""
    lowest, highest = map(int, torch.aminmax(ids))
    if lowest < 0 or highest >= limit:
        raise IndexError(f"{name} must lie in [0, {limit}), got {lowest if lowest < 0 else highest}")
