"""FP8 on Hopper: rounding activations, widening weights, and products with their own scales."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..mosaic import Ref, block_layout, launch, load, spread, store, tile_layout
from .activations import scale_for
from .weight import FP8, format_of, widen_fp8

SCALE_WINDOW = 256  # a tile reads this many rows' scales, so that many spare ones follow the last
SHORT_ROW = 1024


class Rounded(NamedTuple):
    """Rows [M, K] in FP8 and their scales, as arrays, references or types."""

    values: Any
    scales: Any

    @classmethod
    def types(cls, rows: int, columns: int) -> "Rounded":
        return cls(
            jax.ShapeDtypeStruct((rows, columns), FP8),
            jax.ShapeDtypeStruct((rows + SCALE_WINDOW,), jnp.float32),
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)


def flat_scales(w: Any) -> Any:
    """A weight as the kernels read it: scales per channel are a vector."""
    return dataclasses.replace(w, scales=w.scales.squeeze(-1)) if format_of(w) == "fp8" else w


def round_row(row: jax.Array) -> Rounded:
    wide = row.astype(jnp.float32)
    scale, inverse = scale_for(jnp.abs(wide).max(axis=0))
    return Rounded((wide * inverse).astype(FP8), scale)


def round_tile(rows: Ref, out: Rounded) -> None:
    """Round a multiple of 8 `rows`."""
    layout = tile_layout(rows.shape[1])
    wide = load(rows, layout).astype(jnp.float32)
    scale, inverse = scale_for(jnp.abs(wide).max(axis=1))
    store(out.values, (wide * spread(inverse, wide, 0, layout)).astype(FP8))
    store(out.scales, scale)


def round_rows(x: jax.Array, interpret: bool) -> Rounded:
    """A kernel that rounds all of `x`, which has a multiple of 8 rows."""
    rows, columns = x.shape
    short = columns <= SHORT_ROW

    def body(x: Ref, values: Ref, scales: Ref) -> None:
        block = lax.axis_index("block")
        if short:
            own = pl.ds(block * 8, 8)
            round_tile(x.at[own], Rounded(values.at[own], scales.at[own]))
        else:
            row = round_row(load(x.at[block], block_layout(columns)))
            store(values.at[block], row.values)
            scales[block] = row.scales

    return launch(
        body,
        "round_to_fp8",
        interpret=interpret,
        out_type=Rounded.types(rows, columns),
        grid=(rows // 8 if short else rows,),
        grid_names=("block",),
    )(x)


def left_operand(weights: Ref, rows: Ref) -> Any:
    """FP8 `weights` in shared memory as wgmma takes them: in registers, if `rows` are wider.

    Such loads need a `commit_smem` before the next copy to their stage starts.
    """
    if rows.dtype == FP8:
        return weights
    return widen_fp8(load(weights, plgpu.Layout.WGMMA), rows.dtype)


def pieces_of(depth: int) -> list[Any]:
    """The columns of a stage of FP8 that are widened at once: the width of its swizzle."""
    size = math.gcd(depth, 128)
    return [pl.ds(first, size) for first in range(0, depth, size)]


def products(pairs: Sequence[tuple[Ref, Ref]]) -> list[jax.Array]:
    """`weights @ rows.T` for each pair in shared memory, in flight together but summed apart."""

    def multiply(*accumulators: Ref) -> list[jax.Array]:
        for acc, (weights, rows) in zip(accumulators, pairs, strict=True):
            plgpu.wgmma(acc, left_operand(weights, rows), rows.transpose((1, 0)))
        return [acc[...] for acc in accumulators]

    types = [plgpu.ACC((weights.shape[0], rows.shape[0]), jnp.float32) for weights, rows in pairs]
    return pl.run_scoped(multiply, *types)
