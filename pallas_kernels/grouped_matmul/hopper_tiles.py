"""Tile shapes of the grouped matmul, by a rule on the problem's shape."""

import math
from typing import NamedTuple

SHARED_MEMORY = 226 * 1024
# Under half of it, so that the next kernel can move in and fetch weights while this one runs.
STREAMING_SHARED_MEMORY = 112 * 1024


class Tiles(NamedTuple):
    heights: tuple[int, ...]  # rows of x in a tile; each group takes the least that serves it
    consumers: int  # warpgroups that multiply
    slabs: int  # 64-row pieces of the weights for each of them
    depth: int  # input columns a stage
    stages: int

    @property
    def rows(self) -> int:
        return self.heights[-1]


def choose_tiles(rows_per_group: float, width: int, depth: int, *, gated: bool) -> Tiles:
    """Tiles for groups of about `rows_per_group` rows, and matrices of `width` by `depth`."""
    likely_most = rows_per_group + 3 * math.sqrt(rows_per_group)
    slabs = 2 if gated or width % 128 == 0 else 1
    columns = 64 if gated else 64 * slabs
    if likely_most <= 32:  # bound by reading the weights
        heights: tuple[int, ...] = (16,) if likely_most <= 16 else (32,)
        consumers, step, budget = 1, math.gcd(depth, 128 if heights == (16,) else 64), STREAMING_SHARED_MEMORY
    else:
        heights = (64,) if likely_most <= 64 else (64, 128) if likely_most <= 128 else (128, 160, 176, 192)
        consumers, step, budget = 2 if width % (2 * columns) == 0 else 1, 64, SHARED_MEMORY
    staging = consumers * heights[-1] * 64 * 2
    stage = (consumers * slabs * 64 + heights[-1]) * step * 2
    return Tiles(heights, consumers, slabs, step, min(8, (budget - staging - 2048) // stage))
