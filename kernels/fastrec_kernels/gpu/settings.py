"""Tile sizes, warps and pipeline stages for each kernel. Nothing is tuned at run time; bench/tune.py times others."""

from typing import NamedTuple

import torch

from fastrec_kernels.gpu.launch import blocks, card, cover


class Tile(NamedTuple):
    rows: int
    columns: int  # of the output
    depth: int  # of one step of a product or a sum
    warps: int
    stages: int
    waves: int = 0  # programs for each processor, where a program takes a span of many tiles

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}

    def over(self, size: int, width: int) -> tuple[tuple[int], tuple[int, int]]:
        """The grid, and the rows and columns of a tile, by which `tiles.own_tile` covers [size, width]."""
        columns = cover(width, self.columns)
        return (blocks(size, self.rows) * blocks(width, columns),), (self.rows, columns)

    def sides(self, width: int) -> tuple[int, int]:
        """The columns of a tile, and the fewest that the last tile across can do with."""
        columns = cover(width, self.columns)
        return columns, cover(width % columns or columns)


# Columns: 16-bit on Hopper; 16-bit elsewhere; float32. The last two fit 64 KB of shared memory.
TILES = {
    "additive": (Tile(64, 128, 32, 4, 4), Tile(64, 128, 32, 8, 3), Tile(64, 64, 32, 4, 2)),
    "additive_scores": (Tile(64, 64, 64, 4, 1), Tile(32, 64, 64, 4, 1), Tile(32, 64, 64, 4, 1)),
    "additive_rows": (Tile(128, 64, 32, 4, 3), Tile(64, 64, 32, 4, 3), Tile(64, 64, 32, 4, 2)),
    "tap_matmul": (Tile(128, 128, 64, 8, 3), Tile(128, 64, 32, 4, 3), Tile(64, 64, 32, 4, 2)),
    "tap_sum": (Tile(16, 128, 0, 4, 1),) * 3,
    "copy": (Tile(64, 64, 0, 4, 1), Tile(32, 64, 0, 4, 1), Tile(32, 64, 0, 4, 1)),
    "scatter": (Tile(64, 128, 0, 4, 1), Tile(64, 64, 0, 4, 1), Tile(32, 64, 0, 4, 1)),
    "pool": (Tile(64, 64, 0, 4, 2, 16), Tile(64, 64, 0, 4, 2, 16), Tile(32, 64, 0, 4, 1, 16)),
    "pool_backward": (Tile(64, 64, 0, 4, 1, 32), Tile(32, 64, 0, 4, 1, 32), Tile(32, 64, 0, 4, 1, 32)),
    "mlp": (Tile(64, 0, 0, 4, 2, 12), Tile(32, 0, 0, 4, 1, 12), Tile(16, 0, 0, 8, 1, 12)),
    "mlp_backward": (Tile(16, 0, 0, 4, 3, 6), Tile(16, 0, 0, 8, 1, 4), Tile(16, 0, 0, 8, 1, 4)),
    "folded": (Tile(64, 128, 64, 4, 2, 16), Tile(64, 64, 64, 4, 1, 16), Tile(32, 32, 32, 4, 1, 16)),
    "folded_backward": (Tile(64, 128, 64, 8, 3, 2), Tile(32, 64, 32, 8, 1, 4), Tile(32, 64, 32, 8, 1, 4)),
}


def tile(kernel: str, like: torch.Tensor) -> Tile:
    hopper, other, single = TILES[kernel]
    if like.dtype == torch.float32:
        return single
    return hopper if card(like.device).arch == "sm_90" else other
