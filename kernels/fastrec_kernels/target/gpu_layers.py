"""`act_linear` and batch statistics on the GPU: Triton for what is elementwise, cuBLAS for the products."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import linear

from fastrec_kernels.gpu.launch import blocks, card, cover, launch
from fastrec_kernels.gpu.tiles import load_tile, load_vector, store_tile
from fastrec_kernels.target import gpu_activation
from fastrec_kernels.target.gpu_activation import activate, activate_backward, load_parameters, new_sums, store_sums
from fastrec_kernels.target.mlp import Dense, DenseGradient, Drift


@triton.jit(do_not_specialize=["size"])
def _activate(
    z_ptr: tl.tensor,
    out_ptr: tl.tensor,
    d_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    alpha_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    KIND: tl.constexpr,
    SHARED: tl.constexpr,
    size: tl.tensor,
    H: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    """out = activate(z). Given `d`, the gradient of out, also turns that into the gradient of z."""
    units, sums = tl.arange(0, UNITS), new_sums(UNITS)
    parameters = load_parameters(alpha_ptr, scale_ptr, shift_ptr, SHARED, units, H)
    for block in range(tl.program_id(0), tl.cdiv(size, ROWS), tl.num_programs(0)):
        rows = block * ROWS + tl.arange(0, ROWS).to(tl.int64)
        z = tl.trans(load_tile(z_ptr, rows, rows < size, units, H)).to(tl.float32)
        store_tile(out_ptr, rows, rows < size, units, H, tl.trans(activate(z, parameters, KIND, H)))
        if d_ptr is not None:
            d_out = tl.trans(load_tile(d_ptr, rows, rows < size, units, H)).to(tl.float32)
            d_z, sums = activate_backward(z, d_out, parameters, sums, KIND, H)
            store_tile(d_ptr, rows, rows < size, units, H, tl.trans(d_z))
    if d_ptr is not None:
        store_sums(sums_ptr + tl.program_id(0) * 3 * H, sums, units, H)


@triton.jit(do_not_specialize=["size"])
def _moments(
    z_ptr: tl.tensor, sums_ptr: tl.tensor, size: tl.tensor, H: tl.constexpr, ROWS: tl.constexpr, UNITS: tl.constexpr
) -> None:
    """Sums of the distance from the first row, and of its square, which do not cancel where the mean is large."""
    units = tl.arange(0, UNITS)
    origin = load_vector(z_ptr, units, H)[None, :]
    total, squares = tl.zeros([ROWS, UNITS], tl.float32), tl.zeros([ROWS, UNITS], tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(size, ROWS), tl.num_programs(0)):
        rows = block * ROWS + tl.arange(0, ROWS).to(tl.int64)
        z = tl.where((rows < size)[:, None], load_tile(z_ptr, rows, rows < size, units, H).to(tl.float32) - origin, 0.0)
        total, squares = total + z, squares + z * z
    sums_ptr += tl.program_id(0) * 2 * H
    tl.store(sums_ptr + units, tl.sum(total, 0), mask=units < H)
    tl.store(sums_ptr + H + units, tl.sum(squares, 0), mask=units < H)


@triton.jit(do_not_specialize=["size"])
def _add_drift(
    d_ptr: tl.tensor,
    z_ptr: tl.tensor,
    constant_ptr: tl.tensor,
    slope_ptr: tl.tensor,
    out_ptr: tl.tensor,
    size: tl.tensor,
    H: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    units = tl.arange(0, UNITS)
    constant, slope = load_vector(constant_ptr, units, H)[None, :], load_vector(slope_ptr, units, H)[None, :]
    for block in range(tl.program_id(0), tl.cdiv(size, ROWS), tl.num_programs(0)):
        rows = block * ROWS + tl.arange(0, ROWS).to(tl.int64)
        drift = constant + slope * load_tile(z_ptr, rows, rows < size, units, H).to(tl.float32)
        d_z = load_tile(d_ptr, rows, rows < size, units, H).to(tl.float32)
        store_tile(out_ptr, rows, rows < size, units, H, d_z + drift)


def _sweep(z: Tensor) -> tuple[int, dict[str, int]]:
    """How many programs stride over z's rows, and the arguments that the kernels end with."""
    (size, width), units = z.shape, cover(z.shape[1])
    rows = max(2048 // units, 1)
    programs = min(blocks(size, rows), 8 * card(z.device).processors)
    return programs, {"size": size, "H": width, "ROWS": rows, "UNITS": units, "num_warps": 4 if units <= 1024 else 16}


def moments(z: Tensor) -> tuple[Tensor, Tensor]:
    programs, ending = _sweep(z)
    sums = z.new_empty(programs, 2, z.shape[1], dtype=torch.float32)
    launch(_moments, (programs,), z, sums, **ending)
    distance, square = sums.sum(0) / max(z.shape[0], 1)
    return distance + z[:1].sum(0), torch.addcmul(square, distance, distance, value=-1).clamp_(min=0)


def with_drift(d_z: Tensor, drift: Drift | None) -> Tensor:
    if drift is None:
        return d_z
    (programs, ending), out = _sweep(d_z), torch.empty_like(d_z)
    launch(_add_drift, (programs,), d_z, *drift, out, **ending)
    return out


def act_linear(z: Tensor, layer: Dense, statistics: bool) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
    (programs, ending), hidden = _sweep(z), torch.empty_like(z)
    launch(_activate, (programs,), z, hidden, None, None, *gpu_activation.arguments(layer.activation), **ending)
    out = linear(hidden, layer.weight.to(z.dtype), layer.bias.to(z.dtype))
    return out, moments(out) if statistics else None


def act_linear_backward(z: Tensor, layer: Dense, d_out: Tensor, drift: Drift | None) -> tuple[Tensor, DenseGradient]:
    (programs, ending), hidden, d_out = _sweep(z), torch.empty_like(z), with_drift(d_out, drift)
    d_z, sums = d_out @ layer.weight.to(z.dtype), z.new_empty(programs, 3, z.shape[1], dtype=torch.float32)
    launch(_activate, (programs,), z, hidden, d_z, sums, *gpu_activation.arguments(layer.activation), **ending)
    return d_z, DenseGradient(sums.sum(0), d_out.T @ hidden, d_out.sum(0, dtype=torch.float32))
