"""Tile shapes of the grouped matmul, by a rule on the problem's shape."""

import math
from typing import NamedTuple

SHARED_MEMORY = 227 * 1024


class Tiles(NamedTuple):
    heights: tuple[int, ...]  # rows of x in a tile; each group takes the least that serves it
    consumers: int  # warpgroups that multiply
    slabs: int  # 64-row pieces of the weights for each of them
    depth: int  # input columns a stage
    stages: int

    @property
    def rows(self) -> int:
        return self.heights[-1]


# Tile heights, by the most rows that a group is likely to have. Each height is a branch of the
# kernel: more of them waste fewer rows, and take longer to compile.
HEIGHTS = {
    8: (8,),
    16: (8, 16),
    32: (8, 16, 32),
    64: (32, 48, 64),
    128: (64, 96, 128),
    math.inf: (128, 160, 176, 192),
}


def choose_tiles(rows_per_group: float, width: int, depth: int, *, gated: bool) -> Tiles:
    """Tiles for groups of about `rows_per_group` rows, and matrices of `width` by `depth`."""
    likely_most = rows_per_group + 3 * math.sqrt(rows_per_group)
    heights = next(heights for most, heights in HEIGHTS.items() if likely_most <= most)
    slabs = 2 if gated or width % 128 == 0 else 1
    if heights[-1] <= 32:  # reading the weights is the limit
        consumers, step = 1, math.gcd(depth, 128)
    else:
        consumers, step = 2 if width % (128 if gated else 128 * slabs) == 0 else 1, 64
    staging = consumers * heights[-1] * 64 * 2
    stage = (consumers * slabs * 64 + heights[-1]) * step * 2
    return Tiles(heights, consumers, slabs, step, min(6, (SHARED_MEMORY - staging - 4096) // stage))
