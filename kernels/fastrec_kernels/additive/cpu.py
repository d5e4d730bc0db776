"""Additive attention pooling on the CPU."""

from fastrec_kernels.additive.cpu_backward import additive_pool_backward
from fastrec_kernels.additive.cpu_forward import additive_pool

__all__ = ["additive_pool", "additive_pool_backward"]
