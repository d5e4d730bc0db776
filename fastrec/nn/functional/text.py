"""Additive attention pooling, TextCNN, and the text encoder made of the two."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastrec.nn.checks import check_pool, check_positive, check_rate, check_shape
from fastrec_kernels.additive.op import additive_pool
from fastrec_kernels.backends import Plan, plan
from fastrec_kernels.conv.op import conv, conv_peaks, neighbours
from fastrec_kernels.pool.reference import softmax_weights
from fastrec_kernels.rows import Rows
from fastrec_kernels.rows.checks import checked_ids, integers
from fastrec_kernels.rows.op import Layout, as_rows, lay_out, values_of


def attention_pooling(
    x: Tensor | Rows,
    weight: Tensor,
    bias: Tensor,
    query: Tensor,
    mask: Tensor | None = None,
    *,
    offsets: Tensor | None = None,
    need_weights: bool = False,
    log_sum_exp: bool = False,
) -> Any:
    """The sum over valid i of softmax_i(query · tanh(weight @ x_i + bias)) x_i: x [..., L, D] -> [..., D].

    With `need_weights`, also the softmax [..., L]. With `log_sum_exp`, last also that of the scores [...], which is
    at least float32.
    """
    _check_attention(weight, bias, query, "D")
    how = plan(values_of(x), weight=weight, bias=bias, query=query)
    rows, layout = as_rows(x, mask, offsets, weight.shape[1], how)
    return _pool(rows, layout, weight, bias, query, None, how, need_weights, log_sum_exp)


def text_cnn(
    x: Tensor | Rows,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    mask: Tensor | None = None,
    *,
    offsets: Tensor | None = None,
    pool: str | None = None,
) -> Tensor:
    """relu(conv1d(x, padding="same")) for each weight [F, E, window], side by side: x [..., L, E] -> [..., L, ΣF].

    With `pool="max"`, the largest of each sequence: [..., ΣF].
    """
    check_pool(pool)
    if len(weights) == 0 or len(weights) != len(biases):
        raise ValueError(f"give one bias for each weight, and at least one: got {len(biases)} for {len(weights)}")
    for i, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        _check_filters(weight, bias, weights[0].shape[1] if i else "E")
        how = plan(values_of(x), weight=weight, bias=bias)
    rows, layout = as_rows(x, mask, offsets, weights[0].shape[1], how)
    table = neighbours(layout, None, rows.size, max([int(weight.shape[2]) for weight in weights]), how.backend)
    parts = []
    for weight, bias in zip(weights, biases, strict=True):
        if pool:
            out = conv_peaks(rows, table, weight, bias, how).reshape(*layout.batch, weight.shape[0])
        else:
            out = conv(rows, table, weight, bias, how, spread=layout)
        parts.append(out if out.dtype == how.result else out.to(how.result))
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def text_encoder(
    tokens: Tensor | Rows,
    embedding: Tensor | None,
    conv_weight: Tensor,
    conv_bias: Tensor,
    weight: Tensor,
    bias: Tensor,
    query: Tensor,
    *,
    offsets: Tensor | None = None,
    dropout: float = 0.0,
    padding: int | None = 0,
    need_weights: bool = False,
) -> Any:
    """Embedding, dropout, convolution, ReLU, dropout, attention pooling: tokens [..., L] -> [..., F].

    Positions that hold the id `padding` are masked. Words that are already embedded can be given as `Rows`, with
    `embedding=None`; they get only the second dropout.
    """
    check_rate(dropout)
    _check_filters(conv_weight, conv_bias, "E")
    _check_attention(weight, bias, query, conv_weight.shape[0])
    if isinstance(tokens, Rows) != (embedding is None):
        raise ValueError("give token ids with an embedding, or Rows of word vectors without one")
    words = values_of(tokens if embedding is None else embedding)
    how = plan(words, conv_weight=conv_weight, conv_bias=conv_bias, weight=weight, bias=bias, query=query)
    if isinstance(tokens, Rows):
        (rows, layout), keep, before = as_rows(tokens, None, offsets, conv_weight.shape[1], how), None, 0.0
    else:
        check_shape("embedding", words, "V", conv_weight.shape[1])
        (rows, layout, keep), before = _look_up(tokens, words, offsets, padding, how), dropout
    table = neighbours(layout, keep, rows.size, int(conv_weight.shape[2]), how.backend)
    features = conv(rows, table, conv_weight, conv_bias, how, before=before, after=dropout)
    return _pool(Rows(features, None, rows.offsets), layout, weight, bias, query, keep, how, need_weights)


def _look_up(
    tokens: Tensor, embedding: Tensor, offsets: Tensor | None, padding: int | None, how: Plan
) -> tuple[Rows, Layout, Tensor | None]:
    integers("tokens", tokens, embedding.device)
    if tokens.dim() == 0 or (offsets is not None and tokens.dim() != 1):
        expected = "[..., L]" if offsets is None else "[N] when packed"
        raise ValueError(f"tokens must have shape {expected}, got {list(tokens.shape)}")
    tokens = checked_ids("token ids", tokens, embedding.shape[0], embedding.device, how.backend)
    valid = None if padding is None else tokens != padding
    # Packed tokens stay where they are, padding too: counting the others would make the host wait for a GPU.
    mask, keep = (valid, None) if offsets is None else (None, valid)
    layout = lay_out(tuple(tokens.shape), mask, offsets, tokens.device, how.backend)
    return Rows(embedding, layout.select(tokens), layout.offsets), layout, keep


def _pool(
    rows: Rows,
    layout: Layout,
    weight: Tensor,
    bias: Tensor,
    query: Tensor,
    keep: Tensor | None,
    how: Plan,
    need_weights: bool,
    log_sum_exp: bool = False,
) -> Any:
    pooled, lse, scores = additive_pool(rows, weight, bias, query, keep, how.backend)
    results = [how.hand_over(pooled, *layout.batch, rows.dim)]
    if need_weights:
        weights = softmax_weights(rows.offsets, scores[:, None], lse[:, None, None], None)
        results.append(layout.spread(weights[:, 0, 0].to(how.result)))
    if log_sum_exp:
        results.append(lse if len(layout.batch) == 1 else lse.reshape(layout.batch))
    return tuple(results) if len(results) > 1 else results[0]


def _check_attention(weight: Tensor, bias: Tensor, query: Tensor, dim: int | str) -> None:
    check_shape("weight", weight, "hidden", dim)
    check_shape("bias", bias, weight.shape[0])
    check_shape("query", query, weight.shape[0])
    check_positive(hidden=weight.shape[0], dim=weight.shape[1])


def _check_filters(weight: Tensor, bias: Tensor, dim: int | str) -> None:
    check_shape("the convolution's weight", weight, "F", dim, "window")
    check_shape("the convolution's bias", bias, weight.shape[0])
    check_positive(filters=weight.shape[0], dim=weight.shape[1], window=weight.shape[2])
