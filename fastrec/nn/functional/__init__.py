"""The layers as functions. Arguments are checked here, once, and the kernels trust them."""

from fastrec.nn.functional.target import partitioned_attention, target_attention, target_scores, weighted_pooling
from fastrec.nn.functional.text import attention_pooling, text_cnn, text_encoder
from fastrec_kernels.target.mlp import Activation, Layer, Mlp, Moments

__all__ = [
    "Activation",
    "Layer",
    "Mlp",
    "Moments",
    "attention_pooling",
    "partitioned_attention",
    "target_attention",
    "target_scores",
    "text_cnn",
    "text_encoder",
    "weighted_pooling",
]
