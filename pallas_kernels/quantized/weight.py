"""The type of a quantized weight, and the ways to it and from it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from . import mxfp4

type Format = Literal["fp8", "fp8_block", "mxfp4"]

FP8 = jnp.float8_e4m3fn
FP8_MAX = 448.0
FP8_BLOCK = 128
# What a row's least scale may be multiplied by. Doubling a scale repeats its rounding errors.
_STRETCHES = np.exp2(np.arange(16) / 16).astype(np.float32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """A constant weight [..., out, in], stored as `values` that are multiplied by `scales`.

    "fp8": float8_e4m3fn values, and float32 scales [..., out, 1].
    "fp8_block": the same values, and a scale for each 128 x 128 of them. Edge blocks may be less.
    "mxfp4": what `pack_mxfp4` returns.

    FP8 weights multiply rows that are rounded to FP8, unless `rounds_rows` is false: a checkpoint
    that quantizes only its weights keeps 16-bit activations. MXFP4 never rounds them.
    """

    values: Any
    scales: Any
    format: Format = dataclasses.field(default="fp8", metadata={"static": True})
    rounds_rows: bool = dataclasses.field(default=True, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        if self.format != "mxfp4":
            return tuple(self.values.shape)
        *leading, tiles, blocks, rows = self.scales.shape
        return *leading, tiles * rows, blocks * mxfp4.BLOCK

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> "Quantized":
        """Index the axes before `out`, such as the experts."""
        return dataclasses.replace(self, values=self.values[index], scales=self.scales[index])

    def partition(self, spec: jax.P, mesh_shape: Mapping[str, int]) -> "Quantized":
        """The leaves' `PartitionSpec`s, for a weight that is split by `spec`."""
        axes = (*spec, *[None] * (self.ndim - len(spec)))
        units = {"fp8": (1, 1), "fp8_block": (FP8_BLOCK, FP8_BLOCK)}.get(
            self.format, (self.scales.shape[-1], mxfp4.BLOCK)
        )
        for size, names, unit in zip(self.shape[-2:], axes[-2:], units, strict=True):
            names = (names,) if isinstance(names, str) else names or ()
            shards = math.prod(mesh_shape[name] for name in names)
            if shards > 1 and size % (shards * unit):
                raise ValueError(
                    f"an {self.format} weight of shape {list(self.shape)} cannot be split {shards} "
                    f"ways along its axis of {size}: each shard must be a multiple of {unit}"
                )
        scale_axes = (*axes[:-1], None) if self.format == "fp8" else axes
        return dataclasses.replace(self, values=jax.P(*axes), scales=jax.P(*scale_axes))

    def check(self, name: str) -> None:
        """Refuse leaves that do not belong together."""
        *leading, out, depth = self.shape
        match self.format:
            case "fp8":
                shapes = self.shape, (*leading, out, 1)
            case "fp8_block":
                shapes = self.shape, (*leading, -(-out // FP8_BLOCK), -(-depth // FP8_BLOCK))
            case "mxfp4":
                shapes = (*self.scales.shape[:-1], 4 * self.scales.shape[-1]), self.scales.shape
            case _:
                raise ValueError(f"{name}: {_unknown(self.format)}")
        dtypes = (jnp.uint32, jnp.uint8) if self.format == "mxfp4" else (FP8, jnp.float32)
        for field, shape, dtype in zip(("values", "scales"), shapes, dtypes, strict=True):
            leaf = getattr(self, field)
            if (leaf.shape, leaf.dtype) != (shape, dtype):
                raise ValueError(
                    f"{name}: the {field} of this {self.format} weight must be "
                    f"{np.dtype(dtype)}{list(shape)}; got {leaf.dtype}{list(leaf.shape)}"
                )


type Weight = jax.Array | Quantized


def format_of(w: Weight) -> Format | None:
    return w.format if isinstance(w, Quantized) else None


def _unknown(format: str) -> str:
    return f"format must be one of fp8, fp8_block, mxfp4; got {format!r}"


@jax.jit(static_argnames="format")
def quantize(w: jax.Array, format: Format = "fp8") -> Quantized:
    """Round `w` [..., out, in] to a format, with scales that hold its largest entries.

    In "fp8", each row takes the one of 16 such scales that leaves it the least squared error.
    """
    w = w.astype(jnp.float32)
    *leading, out, depth = w.shape
    match format:
        case "fp8":
            largest = jnp.abs(w).max(axis=-1, keepdims=True, initial=0)
        case "fp8_block":
            edges = [(0, 0)] * len(leading) + [(0, -size % FP8_BLOCK) for size in (out, depth)]
            rows, columns = (-(-size // FP8_BLOCK) for size in (out, depth))
            blocks = jnp.pad(w, edges).reshape(*leading, rows, FP8_BLOCK, columns, FP8_BLOCK)
            largest = jnp.abs(blocks).max(axis=(-3, -1))
        case "mxfp4":
            if depth % mxfp4.BLOCK:
                raise ValueError(f"mxfp4 needs rows of a multiple of 32 entries; got {depth}")
            return pack_mxfp4(*mxfp4.encode(w))
        case _:
            raise ValueError(_unknown(format))
    scales = jnp.maximum(largest, 2.0**-100) / FP8_MAX
    if format == "fp8" and depth:
        scales = _best_scales(w, scales)
    values = w / _per_entry(scales, format, w.shape)
    return Quantized(jnp.clip(values, -FP8_MAX, FP8_MAX).astype(FP8), scales, format)


def _best_scales(w: jax.Array, least: jax.Array) -> jax.Array:
    """For each row, the stretch of its `least` scale that rounds it best, in a pass a stretch."""
    # Sums of integers do not depend on their order, so neither does the choice on how devices
    # split the rows. No entry is off by more than 448 / 16, so a row's sum stays under 2**31.
    unit = 2.0**21 / w.shape[-1]

    def squared_error(stretch: jax.Array) -> jax.Array:
        values = w * (1 / (least * stretch))
        # FP8 but for its subnormals, whose errors are too small to count. A cast is slow on a CPU.
        errors = values - lax.reduce_precision(values, exponent_bits=8, mantissa_bits=3)
        terms = (jnp.square(errors) * (jnp.square(stretch) * unit)).astype(jnp.int32)
        # On a CPU, XLA stores the terms of a plain sum first, but fuses a reduction of two arrays.
        total, zero = lax.reduce(
            (terms, jnp.zeros_like(terms)),
            (jnp.int32(0), jnp.int32(0)),
            lambda a, b: (a[0] + b[0], a[1] + b[1]),
            dimensions=(w.ndim - 1,),
        )
        return total + zero

    stretches = jnp.asarray(_STRETCHES)
    return least * stretches[lax.map(squared_error, stretches).argmin(axis=0)][..., None]


def pack_mxfp4(blocks: Any, scales: Any) -> Quantized:
    """Reorder a checkpoint's uint8 `blocks` [..., out, in / 32, 16] and `scales` for the kernel.

    The result's values are [..., out / 64, in / 32, 64 * 4] and its scales [..., out / 64, in / 32,
    64], with a smaller power of two for 64 if that does not divide `out`. NumPy arrays stay on the
    host. Scales above 2**33 are refused there, and give no defined result elsewhere.
    """
    if blocks.shape != (*scales.shape, 16) or {blocks.dtype, scales.dtype} != {np.dtype("uint8")}:
        raise ValueError(
            "mxfp4 needs uint8 blocks [..., out, in / 32, 16] and scales [..., out, in / 32]; got "
            f"{blocks.dtype}{list(blocks.shape)} and {scales.dtype}{list(scales.shape)}"
        )
    if isinstance(scales, np.ndarray) and scales.max(initial=0) > mxfp4.MAX_EXPONENT:
        raise ValueError(f"an mxfp4 scale is 2**{int(scales.max()) - 127}; the limit is 2**33")
    *leading, out, count = scales.shape
    rows = math.gcd(out, 64)

    def by_tile(x: Any, each: int) -> Any:
        x = x.reshape(*leading, out // rows, rows, count, each).swapaxes(-2, -3)
        return x.reshape(*x.shape[:-2], rows * each)

    return Quantized(by_tile(mxfp4.to_words(blocks), 4), by_tile(scales, 1), "mxfp4")


def dequantize(w: Weight, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """The numbers that `w` stands for."""
    if not isinstance(w, Quantized):
        return w.astype(dtype)
    if w.format == "mxfp4":
        numbers = mxfp4.decode(w.values.reshape(*w.scales.shape, 4), w.scales)
        return numbers.swapaxes(-2, -3).reshape(w.shape).astype(dtype)
    return (w.values.astype(jnp.float32) * _per_entry(w.scales, w.format, w.shape)).astype(dtype)


def widen_fp8(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """FP8 as `dtype`, exactly. Hopper has no instruction that casts it straight to bfloat16."""
    return (x.astype(jnp.float32) if dtype == jnp.bfloat16 else x).astype(dtype)


def _per_entry(scales: jax.Array, format: Format, shape: tuple[int, ...]) -> jax.Array:
    if format == "fp8":
        return scales
    scales = jnp.repeat(scales, FP8_BLOCK, axis=-2)[..., : shape[-2], :]
    return jnp.repeat(scales, FP8_BLOCK, axis=-1)[..., : shape[-1]]
