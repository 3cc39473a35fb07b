"""The type of a quantized weight, and the ways to it and from it."""

import dataclasses
import math
from collections.abc import Hashable, Mapping
from typing import Any, Literal, TypeGuard, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from . import int4, mxfp4, nvfp4
from .four_bits import BLOCK, by_tile, in_groups, per_block, to_words

type Format = Literal["fp8", "fp8_block", "mxfp4", "nvfp4", "int4"]

FOUR_BITS = "mxfp4", "nvfp4", "int4"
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
    "mxfp4", "nvfp4" and "int4": what `pack_mxfp4`, `pack_nvfp4` and `pack_int4` return.

    FP8 weights multiply rows that are rounded to FP8, unless `rounds_rows` is false: a checkpoint
    that quantizes only its weights keeps 16-bit activations. Four bits never round them.
    """

    values: Any
    scales: Any
    format: Format = dataclasses.field(default="fp8", metadata={"static": True})
    rounds_rows: bool = dataclasses.field(default=True, metadata={"static": True})
    zeros: Any = None  # of int4 that is not symmetric, in the shape of its scales
    global_scales: Any = None  # of NVFP4: float32 [..., tiles of rows, 1]

    @property
    def shape(self) -> tuple[int, ...]:
        if self.format not in FOUR_BITS:
            return tuple(self.values.shape)
        *leading, tiles, blocks, words = self.values.shape
        return *leading, tiles * words // 4, blocks * BLOCK

    @property
    def group_size(self) -> int:
        """How many 4-bit weights of a row share a scale."""
        if self.format == "int4" and self.scales.shape[-2]:
            return int(self.shape[-1] // self.scales.shape[-2])
        return nvfp4.GROUP if self.format == "nvfp4" else BLOCK

    @property
    def leaves(self) -> dict[str, Any]:
        """The arrays by their names."""
        names = "values", "scales", "zeros", "global_scales"
        return {name: leaf for name in names if (leaf := getattr(self, name)) is not None}

    def leaf_axes(self, axes: tuple[Any, ...]) -> dict[str, tuple[Any, ...]]:
        """What the leading axes of each leaf stand for, if the weight's stand for `axes`."""
        whole_rows = "scales" if self.format == "fp8" else "global_scales"
        return {name: (*axes[:-1], None) if name == whole_rows else axes for name in self.leaves}

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> "Quantized":
        """Index the axes before `out`, such as the experts."""
        return dataclasses.replace(self, **{name: x[index] for name, x in self.leaves.items()})

    def partition(self, spec: jax.P, mesh_shape: Mapping[str, int]) -> "Quantized":
        """The leaves' `PartitionSpec`s, for a weight that is split by `spec`."""
        axes = (*spec, *[None] * (self.ndim - len(spec)))
        if self.format in FOUR_BITS:
            units = self.scales.shape[-1], max(BLOCK, self.group_size)
        else:
            units = (1, 1) if self.format == "fp8" else (FP8_BLOCK, FP8_BLOCK)
        for size, names, unit in zip(self.shape[-2:], axes[-2:], units, strict=True):
            names = (names,) if isinstance(names, str) else names or ()
            shards = math.prod(mesh_shape[name] for name in names)
            if shards > 1 and size % (shards * unit):
                raise ValueError(
                    f"an {self.format} weight of shape {list(self.shape)} cannot be split {shards} "
                    f"ways along its axis of {size}: each shard must be a multiple of {unit}"
                )
        specs: dict[str, Any] = {name: jax.P(*own) for name, own in self.leaf_axes(axes).items()}
        return dataclasses.replace(self, **specs)

    def check(self, name: str) -> None:
        """Refuse leaves that do not belong together."""
        if self.format not in get_args(Format.__value__):
            raise ValueError(f"{name}: {_unknown(self.format)}")
        types = self._leaf_types()
        for field in types | self.leaves:
            leaf = getattr(self, field)
            got = None if leaf is None else _described(leaf.dtype, leaf.shape)
            wanted = _described(*types[field]) if field in types else None
            if got != wanted:
                raise ValueError(
                    f"{name}: the {field} of this {self.format} weight must be {wanted}; got {got}"
                )

    def _leaf_types(self) -> dict[str, tuple[DTypeLike, tuple[int, ...]]]:
        *leading, out, depth = self.shape
        if self.format not in FOUR_BITS:
            blocks = -(-out // FP8_BLOCK), -(-depth // FP8_BLOCK)
            each = (out, 1) if self.format == "fp8" else blocks
            return {"values": (FP8, self.shape), "scales": (jnp.float32, (*leading, *each))}
        *tiles, _, words = self.values.shape
        size = self.group_size
        if self.format == "int4":
            size = math.gcd(size, depth, int4.GROUPS[-1]) if size % BLOCK == 0 else BLOCK
        groups = *tiles, depth // size, words // 4
        types: Any = {"values": (jnp.uint32, self.values.shape), "scales": (jnp.uint8, groups)}
        if self.format == "nvfp4":
            types["global_scales"] = jnp.float32, (*tiles, 1)
        if self.format == "int4":
            own = self.scales.dtype
            types["scales"] = own if own in int4.SCALE_TYPES else jnp.bfloat16, groups
            if self.zeros is not None:
                types["zeros"] = jnp.uint16, groups
        return dict(types)


type Weight = jax.Array | Quantized


def format_of(w: Weight) -> Format | None:
    return w.format if isinstance(w, Quantized) else None


def is_four_bits(w: Weight) -> TypeGuard[Quantized]:
    return format_of(w) in FOUR_BITS


def kind_of(w: Weight) -> Hashable:
    """What the weights of one launch must have in common."""
    if is_four_bits(w):
        return w.format, w.group_size, w.scales.dtype, w.zeros is None
    return (w.format, w.rounds_rows) if isinstance(w, Quantized) else None


def _unknown(format: str) -> str:
    return f"format must be one of {', '.join(get_args(Format.__value__))}; got {format!r}"


def _described(dtype: DTypeLike, shape: tuple[int, ...]) -> str:
    return f"{np.dtype(dtype)}{list(shape)}"


@jax.jit(static_argnames=("format", "group_size", "symmetric", "scale_dtype"))
def quantize(
    w: jax.Array,
    format: Format = "fp8",
    *,
    group_size: int = 32,
    symmetric: bool = True,
    scale_dtype: DTypeLike = jnp.bfloat16,
) -> Quantized:
    """Round `w` [..., out, in] to a format, with scales that about hold its largest entries.

    Each row of "fp8", and each group of "int4", takes the one of several such scales that leaves it
    the least squared error. The options are those of "int4".
    """
    w = w.astype(jnp.float32)
    *leading, out, depth = w.shape
    if format == "int4" and (group_size < 1 or group_size % BLOCK):
        raise ValueError(f"int4 needs a group_size that is a multiple of 32; got {group_size}")
    if format in FOUR_BITS and depth % (unit := group_size if format == "int4" else BLOCK):
        raise ValueError(f"{format} needs rows of a multiple of {unit} entries; got {depth}")
    match format:
        case "fp8":
            largest = jnp.abs(w).max(axis=-1, keepdims=True, initial=0)
        case "fp8_block":
            edges = [(0, 0)] * len(leading) + [(0, -size % FP8_BLOCK) for size in (out, depth)]
            rows, columns = (-(-size // FP8_BLOCK) for size in (out, depth))
            blocks = jnp.pad(w, edges).reshape(*leading, rows, FP8_BLOCK, columns, FP8_BLOCK)
            largest = jnp.abs(blocks).max(axis=(-3, -1))
        case "mxfp4":
            return pack_mxfp4(*mxfp4.encode(w))
        case "nvfp4":
            return pack_nvfp4(*nvfp4.encode(w))
        case "int4":
            return pack_int4(*int4.encode(w, group_size, symmetric, scale_dtype))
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
    return Quantized(by_tile(to_words(blocks, mxfp4.place), 4), by_tile(scales), "mxfp4")


def pack_nvfp4(codes: Any, scales: Any, global_scales: Any) -> Quantized:
    """Reorder a checkpoint's NVFP4 for the kernel. NumPy arrays stay on the host.

    `codes` is uint8 [..., out, in / 2], low nibble first, and `scales` float8_e4m3fn [..., out,
    in / 16]. Each matrix is multiplied by its entry in `global_scales` [...], or all by one number.
    """
    _check_codes("nvfp4", codes)
    shape = *codes.shape[:-1], 2 * codes.shape[-1] // nvfp4.GROUP
    if (scales.dtype, scales.shape) != (FP8, shape):
        got = _described(scales.dtype, scales.shape)
        raise ValueError(f"these nvfp4 codes need scales of {_described(FP8, shape)}; got {got}")
    xp = codes.__array_namespace__()
    codes, scales = nvfp4.recode(codes, scales)
    values = by_tile(to_words(in_groups(codes, BLOCK // 2), mxfp4.place), 4)
    each = xp.broadcast_to(xp.asarray(global_scales, dtype=np.float32), codes.shape[:-2])
    tiles = each[..., None, None].repeat(values.shape[-3], axis=-2)
    return Quantized(values, by_tile(scales), "nvfp4", global_scales=tiles)


def pack_int4(codes: Any, scales: Any, zeros: Any = None) -> Quantized:
    """Reorder weights of `(code - zero) * scale` for the kernel. NumPy arrays stay on the host.

    `codes` is uint8 [..., out, in / 2], low nibble first. `scales` [..., out, groups] keep their
    type, which for the kernels has 16 bits. `zeros` is uint8 in their shape, from 0 to 16; without
    it, all are 8. A group is a multiple of 32 weights. It is stored as groups of 128, 64 or 32.
    """
    _check_codes("int4", codes)
    depth, groups = 2 * codes.shape[-1], max(scales.shape[-1], 1)
    fits = scales.shape[:-1] == codes.shape[:-1] and depth % (groups * BLOCK) == 0
    if not fits or scales.dtype not in int4.SCALE_TYPES:
        raise ValueError(
            f"int4 codes of shape {list(codes.shape)} need a float scale of 16 or 32 bits for each "
            f"group of a multiple of 32 weights; got {_described(scales.dtype, scales.shape)}"
        )
    if zeros is not None and (zeros.dtype, zeros.shape) != (np.uint8, scales.shape):
        wanted, got = _described(np.uint8, scales.shape), _described(zeros.dtype, zeros.shape)
        raise ValueError(f"these int4 scales need zeros of {wanted}; got {got}")
    if zeros is not None:  # A copy moves a multiple of 128 bytes, and may hold only 64 of them.
        zeros = zeros.astype(np.uint16)
    repeats = depth // groups // math.gcd(depth // groups, int4.GROUPS[-1])
    scales, zeros = jax.tree.map(lambda x: by_tile(x.repeat(repeats, axis=-1)), (scales, zeros))
    values = by_tile(to_words(in_groups(codes, BLOCK // 2), int4.place), 4)
    return Quantized(values, scales, "int4", zeros=zeros)


def _check_codes(format: Format, codes: Any) -> None:
    if codes.dtype != np.uint8 or codes.ndim < 2 or 2 * codes.shape[-1] % BLOCK:
        raise ValueError(
            f"{format} needs uint8 codes [..., out, in / 2], with rows of a multiple of 32 "
            f"weights; got {_described(codes.dtype, codes.shape)}"
        )


def dequantize(w: Weight, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """The numbers that `w` stands for."""
    if not isinstance(w, Quantized):
        return w.astype(dtype)
    if w.format == "fp8_block":
        return (w.values.astype(jnp.float32) * _per_entry(w.scales, w.format, w.shape)).astype(
            dtype
        )
    numbers, scales = split_row_scales(w)
    return (numbers if scales is None else numbers * scales).astype(dtype)


def split_row_scales(w: Quantized) -> tuple[jax.Array, jax.Array | None]:
    """`w`, which is not in blocks of FP8, as float32 numbers and any scales [..., out, 1]."""
    if w.format == "fp8":
        return w.values.astype(jnp.float32), w.scales
    words, blocks = in_groups(w.values, 4), w.values.shape[-2]
    coding: Any = int4 if w.format == "int4" else mxfp4
    numbers = coding.decode_pairs(jnp.concatenate(coding.to_pairs(words), axis=-1))
    if w.format == "int4":
        numbers -= int4.MIDDLE if w.zeros is None else per_block(w.zeros, blocks)
        scales = w.scales.astype(jnp.float32)
    else:
        scales = (nvfp4 if w.format == "nvfp4" else mxfp4).decode_scales(w.scales)
    numbers = in_groups(numbers, min(w.group_size, BLOCK)) * per_block(scales, blocks)[..., None]
    numbers = numbers.swapaxes(-3, -4).reshape(w.shape)
    if w.global_scales is None:
        return numbers, None
    return numbers, w.global_scales.repeat(w.scales.shape[-1], axis=-2)


def widen_fp8(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """FP8 as `dtype`, exactly. Hopper has no instruction that casts it straight to bfloat16."""
    return (x.astype(jnp.float32) if dtype == jnp.bfloat16 else x).astype(dtype)


def _per_entry(scales: jax.Array, format: Format, shape: tuple[int, ...]) -> jax.Array:
    if format == "fp8":
        return scales
    scales = jnp.repeat(scales, FP8_BLOCK, axis=-2)[..., : shape[-2], :]
    return jnp.repeat(scales, FP8_BLOCK, axis=-1)[..., : shape[-1]]
