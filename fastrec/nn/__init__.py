"""Layers that run on fused kernels. Each takes padded input with a mask, packed input with offsets, or `Rows`."""

from fastrec.nn import functional
from fastrec.nn.dice import Dice
from fastrec.nn.target import PartitionedAttention, TargetAttention
from fastrec.nn.text import AttentionPooling, TextCNN, TextEncoder
from fastrec_kernels.rows import Rows

__all__ = [
    "AttentionPooling",
    "Dice",
    "PartitionedAttention",
    "Rows",
    "TargetAttention",
    "TextCNN",
    "TextEncoder",
    "functional",
]
