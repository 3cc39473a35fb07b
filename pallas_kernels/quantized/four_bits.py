"""The order in which all 4-bit formats are stored, which is the one that the kernels unpack.

A block is 32 weights of a row. It is stored as 4 words, one for each of the threads that share a
row of the tensor cores' operand. Word `q` holds 4 pairs: pair `j` is columns `8j + 2q` (in the low
half) and `8j + 2q + 1`. Words and scales lie in tiles of 64 rows, block after block.

Arrays may be NumPy's or JAX's, and stay of their kind.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

BLOCK = 32
TILE = 64
# What a weight may take, with its share of a scale and a zero point.
MOST_BYTES = {"mxfp4": 17 / 32, "nvfp4": 9 / 16, "int4": 5 / 8}


def stage_depths(format: str, depth: int) -> list[int]:
    """How many of `depth` columns a kernel may fetch at once, the most first."""
    # A stage holds whole groups of int4, or lies within one.
    steps = (256, 128, 64) if format == "int4" else (320, 256, 192, 128, 64)
    return [step for step in steps if depth % step == 0]


def to_words(codes: Any, place: Callable[[np.ndarray, int], np.ndarray]) -> Any:
    """From bytes [..., 16] of two codes each, low nibble first, to words [..., 4].

    `place(pair, j)` moves the bits of pair `j` from the bottom of each half to where they belong.
    """
    xp, byte = codes.__array_namespace__(), np.arange(256, dtype=np.uint32)
    pairs = (byte & 15) | (byte >> 4 << 16)
    words = 0
    for j in range(4):
        words |= xp.asarray(place(pairs, j))[codes[..., 4 * j : 4 * j + 4]]
    return words


def by_tile(x: Any, each: int = 1) -> Any:
    """From [..., out, n] things of `each` entries to [..., out / 64, n, 64 * each].

    A smaller power of two stands for 64 if that does not divide `out`.
    """
    *leading, out, count = x.shape if each == 1 else x.shape[:-1]
    rows = math.gcd(out, TILE)
    x = x.reshape(*leading, out // rows, rows, count, each).swapaxes(-2, -3)
    return x.reshape(*x.shape[:-2], rows * each)


def in_groups(codes: Any, size: int) -> Any:
    """Split the last axis into groups of `size`."""
    return codes.reshape(*codes.shape[:-1], codes.shape[-1] // size, size)


def to_bytes(codes: Any) -> Any:
    """From codes [..., groups, size] to bytes [..., groups * size / 2]."""
    pairs = (codes[..., ::2] + 16 * codes[..., 1::2]).astype(np.uint8)
    return pairs.reshape(*pairs.shape[:-2], math.prod(pairs.shape[-2:]))


def per_block(tiles: Any, blocks: int) -> Any:
    """From a number a group, [..., groups, rows], to [..., blocks, rows, 1 or 2 parts of each]."""
    *leading, groups, rows = tiles.shape
    if groups > blocks:
        return tiles.reshape(*leading, blocks, groups // blocks, rows).swapaxes(-1, -2)
    return tiles.repeat(blocks // max(groups, 1), axis=-2)[..., None]
