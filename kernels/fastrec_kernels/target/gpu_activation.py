"""The activations in Triton, on tiles of [units, rows]."""

import triton
import triton.language as tl

from fastrec_kernels.gpu.launch import settle_keys
from fastrec_kernels.gpu.tiles import load_vector
from fastrec_kernels.target import mlp

ROW_GATE_EPSILON = tl.constexpr(mlp.ROW_GATE_EPSILON)


def arguments(activation: mlp.Activation) -> tuple:
    """alpha_ptr, scale_ptr, shift_ptr, KIND and SHARED: whether one alpha serves all units."""
    kind, alpha, scale, shift = activation
    return alpha, scale, shift, kind, alpha is not None and alpha.shape[0] == 1


@triton.jit
def load_parameters(
    alpha_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    SHARED: tl.constexpr,
    units: tl.tensor,
    H: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    alpha = tl.zeros(units.shape, tl.float32)
    scale, shift = alpha + 1.0, alpha
    if alpha_ptr is not None:
        alpha = load_vector(alpha_ptr, units * (0 if SHARED else 1), H)
    if scale_ptr is not None:
        scale = load_vector(scale_ptr, units, H)
    if shift_ptr is not None:
        shift = load_vector(shift_ptr, units, H)
    return alpha[:, None], scale[:, None], shift[:, None]


@triton.jit
def _standardise(u: tl.tensor, H: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Over each row's units. Also returns the factor that it scales by."""
    real = (tl.arange(0, u.shape[0]) < H)[:, None]
    centred = tl.where(real, u - tl.sum(u, 0)[None, :] / H, 0.0)
    factor = tl.rsqrt(tl.sum(centred * centred, 0) + H * ROW_GATE_EPSILON)[None, :]
    return centred * factor, factor


@triton.jit
def activate(z: tl.tensor, parameters: tl.tuple, KIND: tl.constexpr, H: tl.constexpr) -> tl.tensor:
    alpha, scale, shift = parameters
    if KIND == "leaky":
        out = tl.where(z > 0.0, z, alpha * z)
    elif KIND == "sigmoid":
        out = tl.sigmoid(z)
    else:
        u = z * scale + shift
        if KIND == "row_gate":
            z = u
            u, _ = _standardise(u, H)
        out = z * (alpha + (1.0 - alpha) * tl.sigmoid(u))
    return out


@triton.jit
def activate_backward(
    z: tl.tensor, d_out: tl.tensor, parameters: tl.tuple, sums: tl.tuple, KIND: tl.constexpr, H: tl.constexpr
) -> tuple[tl.tensor, tuple]:
    """The gradient of z; and `sums`, the gradients of alpha, scale and shift, with this tile's share added."""
    alpha, scale, shift = parameters
    d_alpha, d_scale, d_shift = sums
    if KIND == "leaky":
        d_z = tl.where(z > 0.0, d_out, alpha * d_out)
        d_alpha += tl.sum(d_out * tl.minimum(z, 0.0), 1)
    elif KIND == "sigmoid":
        gate = tl.sigmoid(z)
        d_z = d_out * gate * (1.0 - gate)
    else:
        u, gated = z * scale + shift, z
        if KIND == "row_gate":
            gated = u
            u, factor = _standardise(u, H)
        gate = tl.sigmoid(u)
        d_closed = d_out * gated * (1.0 - gate)
        d_gated, d_u = d_out * (alpha + (1.0 - alpha) * gate), d_closed * (1.0 - alpha) * gate
        if KIND == "row_gate":
            d_u = d_gated + factor * (d_u - tl.sum(d_u, 0)[None, :] / H - u * tl.sum(d_u * u, 0)[None, :])
            d_z = d_u * scale
        else:
            d_z = d_gated + d_u * scale
        d_alpha, d_scale, d_shift = (
            d_alpha + tl.sum(d_closed, 1),
            d_scale + tl.sum(d_u * z, 1),
            d_shift + tl.sum(d_u, 1),
        )
    return d_z, (d_alpha, d_scale, d_shift)


@triton.jit
def new_sums(UNITS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return tl.zeros([UNITS], tl.float32), tl.zeros([UNITS], tl.float32), tl.zeros([UNITS], tl.float32)


@triton.jit
def store_sums(ptr: tl.tensor, sums: tl.tuple, units: tl.tensor, H: tl.constexpr) -> None:
    for row in tl.static_range(3):
        tl.store(ptr + row * H + units, sums[row], mask=units < H)


settle_keys(_standardise, activate, activate_backward)
