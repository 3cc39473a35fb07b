"""Tile shapes of the grouped matmul, by a rule on the problem's shape."""

import functools
import math
from typing import NamedTuple

SHARED_MEMORY = 227 * 1024
MXFP4_BYTES = 17 / 32  # a weight, with its share of a scale


class Tiles(NamedTuple):
    heights: tuple[int, ...]  # rows of x in a tile; each group takes the least that serves it
    consumers: int  # warpgroups that multiply
    slabs: int  # 64-row pieces of the weights for each of them
    depth: int  # input columns a stage
    stages: int

    @property
    def rows(self) -> int:
        return self.heights[-1]

    @property
    def stored(self) -> int:
        """Slabs of the result that leave at once. Large tiles have no room for that."""
        return self.slabs if self.rows <= FEW_ROWS and self.consumers == 1 else 1


# Tile heights, by the most rows that a group is likely to have. Each height is a branch of the
# kernel: more of them waste fewer rows, and take longer to compile.
HEIGHTS = {
    8: (8,),
    16: (8, 16),
    32: (8, 16, 24, 32),
    64: (32, 48, 64),
    128: (64, 96, 128),
    math.inf: (128, 160, 176, 192),
}


# Up to this height, reading the weights is the limit, and the kernel can round rows to FP8 itself.
FEW_ROWS = 32


def choose_tiles(
    groups: int,
    rows_per_group: float,
    width: int,
    depth: int,
    *,
    gated: bool,
    format: str | None = None,
    widened: bool = False,
) -> Tiles:
    """Tiles for `groups` of about `rows_per_group` rows, and matrices of `width` by `depth`."""
    likely_most = rows_per_group + 3 * math.sqrt(rows_per_group)
    heights = next(heights for most, heights in HEIGHTS.items() if likely_most <= most)
    if format == "mxfp4":
        return _mxfp4_tiles(groups, heights, width, depth, gated)
    staged = functools.partial(_staged, groups)
    slabs = 2 if gated or width % 128 == 0 else 1
    consumers = 2 if width % (128 if gated else 128 * slabs) == 0 else 1
    if format is None:
        if heights[-1] <= FEW_ROWS:
            return _streamed(staged(heights, 1, slabs, math.gcd(depth, 128), 2, 2), 2)
        return staged(heights, consumers, slabs, 64, 2, 2)
    if widened and rows_per_group:  # like unpacking, widening gains from a second warpgroup
        return _widened_tiles(groups, heights, consumers, slabs, depth, format)
    if heights[-1] <= FEW_ROWS:
        # Long rows make few tiles, and one token's experts would leave multiprocessors idle.
        if not gated and depth > width:
            slabs = 1
        if widened:
            return _widened_tiles(groups, heights, 1, slabs, depth, format)
        step = math.gcd(depth, 512 if gated or slabs == 1 else 256)
        row_bytes = 1 if gated and rows_per_group else 2  # the scatter rounds what it moves
        t = _streamed(staged(heights, 1, slabs, step, 1, row_bytes), 1)
        # Tiles of few steps are fastest with half as much in flight.
        return t._replace(stages=2) if (slabs, step) == (2, 256) and not gated else t
    if format == "fp8_block" and heights[-1] > 128:  # a step's own sums need registers too
        heights = HEIGHTS[128]
    return staged(heights, consumers, slabs, math.gcd(depth, 128), 1, 1)


def _streamed(t: Tiles, weight_bytes: int) -> Tiles:
    """More than about 128 KiB in flight from each block only delays the first stage."""
    return t._replace(stages=min(t.stages, 2**17 // (64 * t.slabs * t.depth * weight_bytes)))


def _mxfp4_tiles(
    groups: int, heights: tuple[int, ...], width: int, depth: int, gated: bool
) -> Tiles:
    """Unpacking takes more than one warpgroup to keep up with memory."""
    consumers = next(count for count in (3, 2, 1) if width % (64 * count) == 0)
    slabs = 2 if gated else 1
    if gated and heights[-1] > 80:  # the unpacked weights need registers too
        heights = 64, 80
    size = (consumers * slabs * 64 * MXFP4_BYTES + heights[-1] * 2) * 64
    step = max(64 * n for n in range(1, 6) if depth % (64 * n) == 0 and n * size <= 54 * 1024)
    return _staged(groups, heights, consumers, slabs, step, MXFP4_BYTES, 2)


def _widened_tiles(
    groups: int, heights: tuple[int, ...], consumers: int, slabs: int, depth: int, format: str
) -> Tiles:
    """For FP8 weights and 16-bit rows. The widened weights take registers from the sums."""
    tallest = (64, 96) if format == "fp8_block" else HEIGHTS[128]
    if heights[-1] > tallest[-1]:
        heights = tallest[-len(heights) :]
    least = 128 if format == "fp8_block" else 64  # tall tiles have room for few longer stages
    step = 256 // consumers if heights[-1] <= FEW_ROWS else least
    t = _staged(groups, heights, consumers, slabs, math.gcd(depth, step), 1, 2)
    return _streamed(t, consumers)  # each consumer has its own 64 rows of a slab


def dense_tiles(
    rows: int, width: int, depth: int, format: str, blocks: int, widened: bool = False
) -> Tiles:
    """For one FP8 matrix: the tiles with which the busiest of the `blocks` fetches least."""
    options = [
        _widened_tiles(1, (height,), consumers, slabs, depth, format)
        if widened
        else _staged(1, (height,), consumers, slabs, math.gcd(depth, 128), 1, 1)
        for height in ((192, 128) if format == "fp8" else (128,))
        for consumers, slabs in ((2, 2), (2, 1), (1, 1))
        if width % (64 * consumers * slabs) == 0
    ]

    def cost(t: Tiles) -> int:
        columns = 64 * t.consumers * t.slabs
        return math.ceil(math.ceil(rows / t.rows) * width // columns / blocks) * (t.rows + columns)

    return min(options, key=cost)


def _staged(
    groups: int,
    heights: tuple[int, ...],
    consumers: int,
    slabs: int,
    step: int,
    weight_bytes: float,
    row_bytes: int,
) -> Tiles:
    """With as many stages as fit, up to 6."""
    t = Tiles(heights, consumers, slabs, step, 0)
    rows = t.rows
    stage = int(consumers * slabs * 64 * weight_bytes + rows * row_bytes) * step
    staging = consumers * t.stored * rows * 64 * 2
    rounded = rows * step if (weight_bytes, row_bytes) == (1, 2) else 0
    scales = 0 if weight_bytes == 2 else consumers * 1024
    tables = 4096 if groups <= 256 else 16 * groups + 5120  # with the barriers, and padding
    room = SHARED_MEMORY - staging - rounded - scales - tables
    return t._replace(stages=min(6, room // stage))
