"""Tile shapes of the dense projections."""

import math
from typing import NamedTuple

MAX_TOKENS = 32  # beyond this, cuBLAS is as fast; and FP8 rows are rounded by a kernel before
MAX_ROUNDED_COLUMNS = 2048  # that one block rounds itself
MAX_SPLIT_FP8_TOKENS = 512  # beyond this, FP8 goes to the grouped matmul, with its larger tiles


class Tiles(NamedTuple):
    rows: int  # of the weights; a multiple of 64
    tokens: int
    splits: int  # blocks that share the input width
    depth: int  # input columns a stage
    stages: int


def choose_tiles(
    tokens: int, depth: int, rows: int = 64, slice_size: int = 64 * 512, fp8: bool = False
) -> Tiles:
    """Slices of about `slice_size` weights, in flight whole where a cluster of 8 allows it."""
    wanted = 1 << max(0, (rows * depth // slice_size).bit_length() - 1)
    splits = math.gcd(depth // (math.gcd(depth, 128) if fp8 else 64), 8, wanted)
    if depth % 128 and not fp8 and min(8, wanted) > 1:  # the slices differ by a step
        splits = min(8, wanted, 1 << (depth // 64).bit_length() - 1)
        return Tiles(rows, math.gcd(tokens, 64), splits, 64, min(depth // splits // 64, 5))
    step = math.gcd(depth // splits, 256 if rows == 64 else 128)
    stages = min(depth // splits // step, 4 if fp8 else 3 if rows == 64 else 2)
    return Tiles(rows, math.gcd(tokens, 64), splits, step, stages)


def one_wave_tiles(tokens: int, depth: int, widths: list[int], multiprocessors: int) -> Tiles:
    """For 16-bit rows of a multiple of 256: split only while each block has a multiprocessor."""
    height = math.gcd(tokens, 64)
    clusters = sum(widths) // 64 * (tokens // height)
    most = min(multiprocessors // max(1, clusters), depth // 256)  # slices may differ by a step
    splits = next((s for s in (8, 4, 2) if s <= most), 1)
    # About 8 MB in flight keep the memory busy, and more only delay the first stage.
    wanted = 2 if clusters * splits >= 0.9 * multiprocessors else 4
    fitting = 3 if height == 64 else 4
    return Tiles(64, height, splits, 256, min(wanted, fitting, depth // splits // 256))


def rounded_tiles(tokens: int, depth: int, widths: list[int], multiprocessors: int) -> Tiles:
    """For FP8 rows: split until each multiprocessor has about the two blocks that it can hold."""
    rows = math.gcd(128, *widths)
    clusters = sum(widths) // rows * -(-tokens // 64)
    slice_size = -(-rows * depth // max(1, 2 * multiprocessors // clusters))
    tiles = choose_tiles(tokens, depth, rows, slice_size, fp8=True)
    return tiles._replace(stages=min(tiles.stages, 3))
