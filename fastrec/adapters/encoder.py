"""The CNN text encoder as its hosts compute it: padding is a word like any other, and gets attention."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastrec.adapters.adapter import require, require_sequences, weight_and_bias
from fastrec.adapters.lookup import look_up
from fastrec.nn import costs, routes
from fastrec.nn.functional import text_encoder
from fastrec_kernels.rows.checks import check_range

# Nanoseconds of work that a job must have before repeated texts are looked for, and that cutting out padding costs.
HASHING, CUTTING, CUTTING_PER_TOKEN = 500e3, 200e3, 30


class Attention(NamedTuple):
    weight: Tensor
    bias: Tensor
    query: Tensor


def encode(tokens: Tensor, embedding: Any, conv: Any, attention: Attention, dropout: float) -> Tensor:
    """tokens [B, L] -> [B, F], through an `nn.Embedding` and an `nn.Conv2d` whose filters are [F, 1, window, E]."""
    require_sequences(tokens, 2)
    require(tokens.dtype in (torch.int64, torch.int32), "the tokens are not integers")
    require(type(embedding) is nn.Embedding, "its embedding is not a plain Embedding")
    filters, bias = weight_and_bias(conv, nn.Conv2d)
    require(filters.shape[2] % 2 == 1, "its window is even, so its convolution shortens the text")
    weights = (filters[:, 0].transpose(1, 2), bias, *attention)
    special = embedding.sparse or embedding.scale_grad_by_freq or embedding.max_norm is not None
    # Finding what repeats gives sizes that depend on the data: a graph cannot hold them, and a GPU would wait.
    if special or torch.compiler.is_compiling() or tokens.device.type != "cpu":
        words = embedding(tokens.flatten()) if special else look_up(embedding, tokens.flatten())
        positions = torch.arange(tokens.numel(), device=tokens.device).view(tokens.shape)
        return text_encoder(positions, words, *weights, dropout=dropout, padding=None)
    check_range("token ids", tokens, embedding.weight.shape[0])
    if dropout > 0:
        return _encode_all(tokens, embedding, weights, dropout)
    # The word table makes a repeated word's convolution cheap, which leaves its pooling.
    row = costs.balance(costs.POOLING, (attention.weight.shape,), False, False).row
    row *= costs.TRAINING_PASSES if torch.is_grad_enabled() else 1
    texts, text_of_row = _distinct_texts(tokens) if _pays(tokens.numel() * row, HASHING) else (tokens, None)
    blanks = int((texts == (embedding.padding_idx or 0)).count_nonzero())
    if _pays(blanks * row, CUTTING + CUTTING_PER_TOKEN * texts.numel()):
        encoded = _encode_without_blanks(texts, embedding, weights)
    else:
        encoded = _encode_all(texts, embedding, weights, 0.0)
    return encoded if text_of_row is None else encoded.index_select(0, text_of_row)


def _pays(saved: float, spent: float) -> bool:
    return saved > spent or not routes.is_automatic()


def _encode_all(tokens: Tensor, embedding: Any, weights: tuple[Any, ...], dropout: float) -> Tensor:
    words, ids = _distinct_words(embedding, tokens)
    return text_encoder(ids, words, *weights, dropout=dropout, padding=None)


def _distinct_words(embedding: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """A table of word vectors and the tokens' rows in it. Where it needs a gradient, it holds only the words in use."""
    if not (torch.is_grad_enabled() and embedding.weight.requires_grad):
        return embedding.weight, tokens
    distinct, ids = tokens.unique(return_inverse=True)
    return look_up(embedding, distinct), ids


def _distinct_texts(tokens: Tensor) -> tuple[Tensor, Tensor | None]:
    """`tokens.unique(dim=0, return_inverse=True)` through a hash, which is many times faster; None without repeats."""
    multipliers = torch.randint(2**62, tokens.shape[1:], generator=torch.Generator().manual_seed(0), device="cpu")
    hashes, text_of_row = (tokens * multipliers).sum(1).unique(return_inverse=True)
    if len(hashes) == len(tokens):
        return tokens, None
    rows = torch.arange(len(tokens), device="cpu")
    texts = tokens[torch.zeros_like(hashes).scatter_reduce_(0, text_of_row, rows, "amax")]
    return (texts, text_of_row) if torch.equal(texts[text_of_row], tokens) else (tokens, None)


def _encode_without_blanks(tokens: Tensor, embedding: Any, weights: tuple[Any, ...]) -> Tensor:
    """Windows that hold only padding all give the same features, so a text keeps one, which stands for the others."""
    filters, bias = weights[:2]
    window, padding = filters.shape[2], embedding.padding_idx or 0
    blank = nn.functional.pad(tokens == padding, (window // 2, window // 2)).unfold(1, window, 1).all(2)
    blanks = blank.cumsum(1)
    kept = ~blank | (blanks == 1)
    offsets = nn.functional.pad(kept.sum(1).cumsum(0), (1, 0))
    words, ids = _distinct_words(embedding, tokens.masked_select(kept))
    pooled, shares = text_encoder(ids, words, *weights, offsets=offsets, padding=None, need_weights=True)

    padding_word = look_up(embedding, tokens.new_full((1,), padding))
    features = nn.functional.linear(padding_word.repeat_interleave(window, 1), filters.flatten(1), bias).relu()
    first_blank = offsets[:-1] + (blanks == 0).sum(1).clamp(max=tokens.shape[1] - 1)
    left_out = (shares[first_blank] * (blanks[:, -1] - 1).clamp(min=0))[:, None]
    return torch.lerp(pooled, features.to(pooled.dtype), (left_out / (1 + left_out)).to(pooled.dtype))
