"""Where a host scores its padding, each history's padded keys are equal, and are scored once."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from fastrec.nn.functional import Activation, Mlp, Moments, target_scores, weighted_pooling
from fastrec_kernels.backends import choose
from fastrec_kernels.operation import must_dispatch
from fastrec_kernels.repeats.op import collapse_runs
from fastrec_kernels.repeats.reference import Collapsed
from fastrec_kernels.target.reference import activate

# Collapsing costs a copy of the keys and some small operations, so it must remove this many rows and this share.
LEAST_ROWS, LEAST_SHARE = 10_000, 0.25


def collapse_padding(keys: Tensor, mask: Tensor | None) -> Collapsed | None:
    """None where it would not pay, or cannot be done."""
    if must_dispatch() or keys.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return None
    size = keys.shape[0] * keys.shape[1]
    if size <= LEAST_ROWS or choose(keys.device, keys.dtype) != "numba":
        return None
    return collapse_runs(keys, mask, max(LEAST_ROWS, LEAST_SHARE * size))


def pool_collapsed(query: Tensor, keys: Collapsed, mlp: Mlp, softmax: bool) -> Tensor:
    """Target attention in which every position counts in the batch statistics, and every valid one in the sum."""
    scores = target_scores(query, keys.rows, _counting_dropped_rows(query, keys, mlp))
    return weighted_pooling(keys.rows, scores + keys.copies.log() if softmax else scores * keys.copies, softmax=softmax)


def _counting_dropped_rows(query: Tensor, keys: Collapsed, mlp: Mlp) -> Mlp:
    """The repeated keys, one a history, pass through the MLP in PyTorch, in step with the kernels' layers."""
    settled: list[Any] = [layer.activation for layer in mlp.layers]
    hidden: list[Tensor] = []

    def hidden_layer(depth: int) -> Tensor:
        if not hidden:
            key = keys.repeated
            hidden.append(linear(torch.cat([query, key, query - key, query * key], 1), mlp.weight, mlp.bias))
        for i in range(len(hidden) - 1, depth):
            hidden.append(linear(activate(hidden[i], settled[i]), mlp.layers[i].weight, mlp.layers[i].bias))
        return hidden[depth]

    def counting(depth: int) -> Any:
        def settle(moments: Moments) -> Activation:
            from_batch: Any = mlp.layers[depth].activation
            settled[depth] = from_batch(_with_copies(moments, hidden_layer(depth), keys.dropped))
            return settled[depth]

        return settled[depth] if isinstance(settled[depth], Activation) else settle

    return mlp._replace(layers=tuple(layer._replace(activation=counting(i)) for i, layer in enumerate(mlp.layers)))


def _with_copies(moments: Moments, z: Tensor, copies: Tensor) -> Moments:
    """The moments after adding `copies[b]` times the row `z[b]`."""
    pairs = int(moments.pairs) + int(copies.sum(dtype=torch.float64))
    shares, deviation = copies / pairs, z - moments.mean
    shift = shares @ deviation
    variance = (
        torch.add(shares @ deviation.square(), moments.variance, alpha=int(moments.pairs) / pairs) - shift.square()
    )
    return Moments(moments.mean + shift, variance, pairs)
