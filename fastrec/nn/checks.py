"""Checks on shapes and sizes."""

import torch
from torch import Tensor

from fastrec_kernels.backends import is_recording


def check_shape(name: str, tensor: Tensor, *shape: int | str) -> None:
    """A name in `shape` stands for any size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if is_recording():  # comparing sizes would fix them in the graph
        return
    found = tensor.shape
    if not torch.compiler.is_compiling() and found == shape:
        return
    fits = len(found) == len(shape)
    for size, want in zip(found, shape, strict=False):
        fits = fits and (isinstance(want, str) or size == want)
    if not fits:
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(tensor.shape)}")


def check_positive(**sizes: int) -> None:
    if is_recording():
        return
    for name, size in sizes.items():
        if size < 1:
            raise ValueError(f"{name} must be at least 1, got {size}")


def check_rate(rate: float) -> None:
    if not 0 <= rate <= 1:
        raise ValueError(f"dropout must lie between 0 and 1, got {rate}")


def check_pool(pool: str | None) -> None:
    if pool not in (None, "max"):
        raise ValueError(f'pool must be None or "max", got {pool!r}')
