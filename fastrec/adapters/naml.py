"""Adapters for the additive attention and the CNN text encoders of four NAML code bases."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastrec.adapters.adapter import (
    Adapter,
    as_bool,
    example_masks,
    having,
    require,
    require_sequences,
    weight_and_bias,
)
from fastrec.adapters.encoder import Attention, encode
from fastrec.nn.costs import HOST_ENCODER, HOST_POOLING
from fastrec.nn.functional import attention_pooling


def _yusanshi_weights(layer: Any) -> Attention:
    require(getattr(layer, "writer", None) is None, "it logs its attention weights to a writer")
    return Attention(*weight_and_bias(layer.linear), layer.attention_query_vector)


def _newsreclib_weights(layer: Any) -> Attention:
    return Attention(*weight_and_bias(layer.linear), layer.query)


def _unmasked(name: str, query: str, weights: Callable[[Any], Attention]) -> Adapter:
    def matches(layer: Any) -> bool:
        # Reading the weights refuses a writer before the probe would try to copy it.
        return hasattr(layer, "linear") and isinstance(getattr(layer, query, None), Tensor) and bool(weights(layer))

    def forward(layer: Any, x: Tensor) -> Tensor:
        require_sequences(x)
        return attention_pooling(x, *weights(layer))

    def examples(layer: Any) -> Iterator[tuple[Any, ...]]:
        for x, mask in _sequences(layer.linear):
            yield (x,)
            yield (x * mask[:, :, None],)  # an edited copy may take rows of zeros for padding

    return Adapter(name, matches, forward, examples, HOST_POOLING)


def _pool_with_epsilon(x: Tensor, mask: Tensor | None, first: Any, second: Any, epsilon: float) -> Tensor:
    """Weights of exp(score) / (sum + epsilon): the softmax times sum / (sum + epsilon), which is a sigmoid."""
    require_sequences(x)
    (weight, bias), (query, offset) = weight_and_bias(first), weight_and_bias(second)
    require(query.shape[0] == 1, "it has several attention heads")
    pooled, lse = attention_pooling(x, weight, bias, query[0], as_bool(mask, x), log_sum_exp=True)
    return (pooled * (lse + (offset - math.log(epsilon))).sigmoid().unsqueeze(1)).type_as(pooled)


def _legommenders(layer: Any, x: Tensor, mask: Tensor | None = None) -> Tensor:
    require(len(layer.encoder) == 3 and type(layer.encoder[1]) is nn.Tanh, "its scorer is not Linear, Tanh, Linear")
    return _pool_with_epsilon(x, mask, layer.encoder[0], layer.encoder[2], 2.0**-23).to(x.dtype)


def _is_legommenders(layer: Any) -> bool:
    return having("encoder", "embed_dim", "hidden_size")(layer) and isinstance(layer.encoder, nn.Sequential)


def _yflyl613(layer: Any, x: Tensor, mask: Tensor | None = None) -> Tensor:
    return _pool_with_epsilon(x, mask, layer.att_fc1, layer.att_fc2, 1e-8)


def _masked_examples(first: Any) -> list[tuple[Any, ...]]:
    (short, short_mask), (long, long_mask) = _sequences(first)
    return [(short,), (short, short_mask), (long, long_mask.long())]


def _sequences(first: Any) -> list[tuple[Tensor, Tensor]]:
    return [(torch.randn(*mask.shape, first.in_features), mask) for mask in example_masks()]


def _yusanshi_encoder(layer: Any, text: Tensor) -> Tensor:
    rate = layer.dropout_probability if layer.training else 0.0
    return encode(text, layer.word_embedding, layer.CNN, _yusanshi_weights(layer.additive_attention), rate)


def _newsreclib_encoder(layer: Any, text: Tensor) -> Tensor:
    require(type(layer.dropout) is nn.Dropout, "its dropout is not a plain Dropout")
    rate = layer.dropout.p if layer.dropout.training else 0.0
    return encode(text, layer.embedding_layer, layer.cnn, _newsreclib_weights(layer.additive_attention), rate)


def _texts(embedding: Any) -> Iterator[tuple[Any, ...]]:
    for mask in example_masks():
        tokens = torch.randint(embedding.num_embeddings, mask.shape)
        yield (tokens * mask,)


ADAPTERS = (
    _unmasked("yusanshi additive attention", "attention_query_vector", _yusanshi_weights),
    _unmasked("NewsRecLib additive attention", "query", _newsreclib_weights),
    Adapter(
        "Legommenders additive attention",
        _is_legommenders,
        _legommenders,
        lambda layer: _masked_examples(layer.encoder[0]),
        HOST_POOLING,
    ),
    Adapter(
        "yflyl613 additive attention",
        having("att_fc1", "att_fc2"),
        _yflyl613,
        lambda layer: _masked_examples(layer.att_fc1),
        HOST_POOLING,
    ),
    Adapter(
        "yusanshi text encoder",
        having("word_embedding", "CNN", "dropout_probability", "additive_attention.attention_query_vector"),
        _yusanshi_encoder,
        lambda layer: _texts(layer.word_embedding),
        HOST_ENCODER,
    ),
    Adapter(
        "NewsRecLib text encoder",
        having("embedding_layer", "cnn", "dropout", "additive_attention.query"),
        _newsreclib_encoder,
        lambda layer: _texts(layer.embedding_layer),
        HOST_ENCODER,
    ),
)
