"""The layers of NAML."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastrec.nn import routes
from fastrec.nn.checks import check_pool, check_positive, check_rate
from fastrec.nn.functional import attention_pooling, text_cnn, text_encoder
from fastrec.nn.scorer import weight_and_bias
from fastrec_kernels.rows import Rows


class AttentionPooling(nn.Module):
    """The sum over valid i of softmax_i(query · tanh(proj(x_i))) x_i."""

    def __init__(self, dim: int, hidden: int = 200) -> None:
        super().__init__()
        check_positive(dim=dim, hidden=hidden)
        self.proj = nn.Linear(dim, hidden)
        self.query = nn.Parameter(torch.empty(hidden))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.query, -0.1, 0.1)

    def forward(
        self, x: Tensor | Rows, mask: Tensor | None = None, *, offsets: Tensor | None = None, need_weights: bool = False
    ) -> Any:
        """x [..., L, D] -> [..., D], or x [N, D] with offsets [B + 1] -> [B, D]."""
        if offsets is None and not need_weights and (out := routes.attention_pooling(self, x, mask)) is not None:
            return out
        weight, bias = weight_and_bias(self.proj)
        return attention_pooling(x, weight, bias, self.query, mask, offsets=offsets, need_weights=need_weights)


class TextCNN(nn.Module):
    """A convolution with ReLU for each window, side by side. A masked position reads as zeros and yields zeros."""

    def __init__(self, dim: int, filters: int, windows: int | Sequence[int] = 3, pool: str | None = None) -> None:
        super().__init__()
        windows = [windows] if isinstance(windows, int) else list(windows)
        check_positive(dim=dim, filters=filters, windows=min(windows, default=0))
        check_pool(pool)
        self.convs = nn.ModuleList(nn.Conv1d(dim, filters, window, padding="same") for window in windows)
        self.pool = pool

    def forward(self, x: Tensor | Rows, mask: Tensor | None = None, *, offsets: Tensor | None = None) -> Tensor:
        """x [..., L, E] -> [..., L, filters * windows], or [..., filters * windows] with `pool="max"`."""
        convs: list[Any] = list(self.convs)
        if offsets is None and (out := routes.text_cnn(convs, self.pool, x, mask)) is not None:
            return out
        pairs = [weight_and_bias(conv) for conv in convs]
        weights, biases = [weight for weight, _ in pairs], [bias for _, bias in pairs]
        return text_cnn(x, weights, biases, mask, offsets=offsets, pool=self.pool)


class TextEncoder(nn.Module):
    """Embedding, dropout, TextCNN, dropout and attention pooling. Id 0 is padding.

    Pass `embedding` to share one table among several encoders.
    """

    def __init__(
        self,
        vocab_size: int,
        dim: int = 300,
        filters: int = 400,
        window: int = 3,
        hidden: int = 200,
        dropout: float = 0.2,
        embedding: nn.Embedding | None = None,
    ) -> None:
        super().__init__()
        check_positive(vocab_size=vocab_size, dim=dim)
        check_rate(dropout)
        if embedding is not None and embedding.weight.shape != (vocab_size, dim):
            raise ValueError(f"embedding must have shape {[vocab_size, dim]}, got {list(embedding.weight.shape)}")
        self.embedding = nn.Embedding(vocab_size, dim, padding_idx=0) if embedding is None else embedding
        self.cnn = TextCNN(dim, filters, window)
        self.pool = AttentionPooling(filters, hidden)
        self.dropout = dropout

    def forward(self, tokens: Tensor, *, offsets: Tensor | None = None, need_weights: bool = False) -> Any:
        """tokens [..., L] -> [..., filters], or tokens [N] with offsets [B + 1] -> [B, filters]."""
        embedding = self.embedding
        if embedding.sparse or embedding.max_norm is not None or embedding.scale_grad_by_freq:
            raise ValueError(
                "the fused lookup has no sparse, max_norm or scale_grad_by_freq: "
                "embed the distinct words yourself, and pass them to `encode`"
            )
        if offsets is None and not need_weights and (out := routes.text_encoder(self, tokens)) is not None:
            return out
        return self._run(tokens, embedding.weight, offsets, need_weights)

    def encode(self, words: Rows, *, need_weights: bool = False) -> Any:
        """Encode words that are already embedded. Only the dropout after the convolution is applied."""
        return self._run(words, None, None, need_weights)

    def _run(self, tokens: Tensor | Rows, embedding: Tensor | None, offsets: Tensor | None, need_weights: bool) -> Any:
        (conv, *_), pool = self.cnn.convs, self.pool
        weights = *weight_and_bias(conv), *weight_and_bias(pool.proj), pool.query
        dropout = self.dropout if self.training else 0.0
        return text_encoder(tokens, embedding, *weights, offsets=offsets, dropout=dropout, need_weights=need_weights)
