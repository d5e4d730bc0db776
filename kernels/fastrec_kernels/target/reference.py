"""Target attention's scores in plain PyTorch."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear

from fastrec_kernels.rows import Rows
from fastrec_kernels.rows.reference import gather, sequence_of
from fastrec_kernels.target.mlp import ROW_GATE_EPSILON, Activation, Mlp, Moments


def scores(rows: Rows, query: Tensor, mlp: Mlp) -> Tensor:
    """query [B, C, D] -> a score for each key and candidate [N, C]."""
    q = query.index_select(0, sequence_of(rows.offsets, rows.size))
    k = gather(rows)[:, None].expand_as(q)
    z = linear(torch.cat([q, k, q - k, q * k], -1), mlp.weight, mlp.bias)
    for activation, weight, bias in mlp.layers:
        if isinstance(activation, Activation):
            active = activate(z, activation)
        else:
            active = activate_by_batch(z, activation, rows.offsets[-1] * query.shape[1])
        z = linear(active.to(z.dtype), weight, bias)
    return z[:, :, 0]


def activate(z: Tensor, activation: Activation) -> Tensor:
    kind, alpha, scale, shift = activation
    if kind == "sigmoid":
        return z.sigmoid()
    if kind == "leaky":
        return z.relu() if alpha is None else torch.where(z > 0, z, alpha * z)
    u = z if scale is None else z * scale
    u = u if shift is None else u + shift
    if kind == "row_gate":  # the gate opens by the size of a unit among those of its own row
        z, centred = u, u - u.mean(-1, keepdim=True)
        u = centred * (centred.square() + ROW_GATE_EPSILON).sum(-1, keepdim=True).rsqrt()
    gate = u.sigmoid()
    return z * (gate if alpha is None else gate + alpha - alpha * gate)


def activate_by_batch(z: Tensor, from_moments: Callable[[Moments], Activation], pairs: Tensor) -> Tensor:
    """`z` is widened once, for both uses: their gradients nearly cancel, so they must not be rounded apart."""
    z = z.to(torch.promote_types(z.dtype, torch.float32))
    flat, count = z.reshape(-1, z.shape[-1]), pairs.clamp(min=1)
    mean = flat.sum(0) / count
    return activate(z, from_moments(Moments(mean, (flat - mean).square().sum(0) / count, pairs)))
