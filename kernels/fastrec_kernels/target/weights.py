"""Between the MLP's parameters and the forms that kernels take and return."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from fastrec_kernels.operation import Gradients
from fastrec_kernels.target.mlp import Dense, DenseGradient, First, Folded


def fold(query: Tensor, weight: Tensor, bias: Tensor, backend: str) -> First | Folded:
    """W [q, k, q − k, q ⊙ k] + b = (W_q + W_d) q + b + (W_k − W_d + W_m diag(q)) k"""
    if backend == "numba":
        return First(query, weight, bias)
    w_q, w_k, w_d, w_m = weight.float().chunk(4, 1)
    query = query.float()
    return Folded(query, linear(query, w_q + w_d, bias.float()), w_k - w_d, w_m.contiguous())


def unfold(query: Tensor, weight: Tensor, d_folded: First | Folded) -> Gradients:
    """The gradients of `fold`'s arguments."""
    if isinstance(d_folded, First):
        return d_folded._asdict()
    w_q, _, w_d, _ = weight.float().chunk(4, 1)
    d_base = d_folded.base.flatten(0, 1)
    d_w_q = d_base.T @ query.flatten(0, 1).float()
    return {
        "query": d_folded.query + d_folded.base @ (w_q + w_d),
        "weight": torch.cat([d_w_q, d_folded.key, d_w_q - d_folded.key, d_folded.product], 1),
        "bias": d_base.sum(0),
    }


def name_gradients(layer: Dense, d_layer: DenseGradient, suffix: str = "") -> Gradients:
    found = {f"weight{suffix}": d_layer.weight, f"bias{suffix}": d_layer.bias}
    for row, name in enumerate(("alpha", "scale", "shift")):
        parameter = getattr(layer.activation, name)
        if parameter is not None:
            found[name + suffix] = d_layer.activation[row].sum_to_size(parameter.shape)
    return found
