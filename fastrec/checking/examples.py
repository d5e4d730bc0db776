"""Calls of the layers that between them reach every kernel."""

from typing import NamedTuple

import torch
from torch import nn

from fastrec.checking.accuracy import Call
from fastrec.nn import AttentionPooling, PartitionedAttention, Rows, TargetAttention, TextCNN, TextEncoder
from fastrec_kernels.rows.reference import pack
from fastrec_kernels.target.op import FUSED_SIZES, MAX_GPU_WIDTH


class Sizes(NamedTuple):
    word: int
    filters: int
    hidden: int
    key: int
    mlp: tuple[int, ...]
    layered_key: int
    layered_mlp: tuple[int, ...]
    partitions: int


DEFAULT = Sizes(300, 400, 200, 64, (80, 40), 64, (80, 40), 24)
SMALL = Sizes(17, 24, 10, 12, (20, 9), 12, (20, 9), 5)
# Past these, a kernel either loops over more tiles of the same shape or is not chosen.
LARGEST = Sizes(1024, 1024, 1024, FUSED_SIZES["triton"][0], FUSED_SIZES["triton"][1:], 1024, (MAX_GPU_WIDTH, 256), 256)


def randomised(layer: nn.Module) -> nn.Module:
    """Initial values such as 0 and 1 would hide mistakes."""
    with torch.no_grad():
        for tensor in layer.state_dict().values():
            if tensor.is_floating_point() and tensor.dim() == 1:
                tensor.add_(torch.rand_like(tensor) * 0.4 - 0.2)
    return layer


def examples(sizes: Sizes, batch: int = 12, length: int = 90) -> dict[str, Call]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        mask = torch.rand(batch, length) < torch.linspace(0, 1, batch)[:, None]  # from empty to full, with holes
        offsets = pack(mask)[1]
        size, words = int(offsets[-1]), max(int(offsets[-1]) // 8, 2)
        tokens = torch.randint(1, words, mask.shape) * mask

        def padded(name: str, dim: int) -> dict:
            return {name: torch.randn(batch, length, dim), "mask": mask}

        def gathered(dim: int) -> Rows:
            return Rows(torch.randn(words, dim), tokens[mask], offsets)

        def target(dim: int, hidden: tuple[int, ...], activation: str) -> Call:
            return Call(
                TargetAttention(dim, hidden, activation), {"query": torch.randn(batch, dim)} | padded("keys", dim)
            )

        partitioned = {
            "query": torch.randn(batch, 2, sizes.key),
            "keys": gathered(sizes.key),
            "partition": torch.randint(sizes.partitions, (size, 2)),
            "bias": torch.randn(size, 2),
        }
        encoder = TextEncoder(words, sizes.word, sizes.filters, 3, sizes.hidden, dropout=0)
        calls = {
            "AttentionPooling": Call(AttentionPooling(sizes.filters, sizes.hidden), padded("x", sizes.filters)),
            "TextCNN": Call(TextCNN(sizes.word, sizes.filters), padded("x", sizes.word)),
            "TextCNN, max over time": Call(TextCNN(sizes.word, sizes.filters, 4, "max"), padded("x", sizes.word)),
            "TextEncoder, word table": Call(encoder, {"tokens": tokens[mask], "offsets": offsets}),
            "TargetAttention, fused": target(sizes.key, sizes.mlp, "prelu"),
            "TargetAttention, Dice": target(sizes.layered_key, sizes.layered_mlp, "dice"),
            "PartitionedAttention": Call(PartitionedAttention(sizes.key, sizes.partitions, sizes.mlp), partitioned),
        }
        return {name: Call(randomised(layer), arguments) for name, (layer, arguments) in calls.items()}
