"""The experts' gradients on Hopper.

Of the activations, the forward pass saves only the gate and up projections. The tokens are copied
to their experts' rows again, and the experts' outputs are not needed: a routing weight's gradient
is `<dy, down @ active>`, which equals `<down.T @ dy, active>`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..dispatch import Gradient
from ..grouped_matmul.hopper import Epilogue, Groups, multiply_groups
from ..grouped_matmul.hopper_backward import sum_outer_products
from ..grouped_matmul.hopper_tiles import Tiles, choose_tiles
from ..mosaic import Ref, load, rows_layout, spread, store
from ..norm.reference import rms_norm
from .hopper import combine
from .hopper_permute import copy_to_rows, scatter

CHUNK = 32  # rows that a warpgroup differentiates at once, while it fetches the next


class Saved(NamedTuple):
    x: jax.Array
    gate_up: jax.Array
    down: jax.Array
    weights: jax.Array
    num_tokens: jax.Array
    places: jax.Array  # [T, k]: each choice's row, or -1
    table: jax.Array  # each expert's first row, and its size
    projected: jax.Array  # [rows, 2 * I]: gate, then up


def gradient(*, fill: float, eps: float = 0.0, scale: float = 1.0) -> Gradient:
    """For `hopper.fused_moe` with plain SwiGLU experts."""
    options = {"fill": fill, "eps": eps, "scale": scale}
    return Gradient(functools.partial(_forward, **options), functools.partial(_backward, **options))


def _tiles(experts: int, choices: float, width: int, depth: int, gated: bool = False) -> Tiles:
    """The forward pass's tiles, but none lower than a chunk."""
    return choose_tiles(experts, max(choices / experts, CHUNK), width, depth, gated=gated)


def _activate_and_save(
    products: list[jax.Array], row: jax.Array, columns: list[jax.Array], staging: Ref, *outs: Ref
) -> None:
    (gate, up), (active, projected) = products, outs

    def save(values: jax.Array, out: Ref, column: jax.Array) -> None:
        values = values.astype(out.dtype)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        staging.transpose((1, 0))[...] = values
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staging, out.at[pl.ds(row, staging.shape[0]), pl.ds(column, 64)])

    save(gate, projected, columns[0])
    half_gate = 0.5 * gate
    silu = half_gate * jnp.tanh(half_gate) + half_gate
    save(up, projected, columns[1])
    save(silu * up, active, columns[0])


def _differentiate(
    products: list[jax.Array], row: jax.Array, columns: list[jax.Array], staging: Ref, *refs: Ref
) -> None:
    """Turn `down.T @ dy` into the gradients of projections and weights; write `weight * active`.

    The weights' gradient comes in parts, one for each 64 columns.
    """
    projected, row_weights, d_projected, weighted, d_weights = refs
    height, width, layout = staging.shape[0], weighted.shape[1], rows_layout(CHUNK, 64, width=8)

    def offset(chunk: Any) -> jax.Array:
        """The last chunk may overlap the one before."""
        return pl.multiple_of(jnp.minimum(chunk * CHUNK, height - CHUNK), 8)

    def fetch(column: jax.Array, chunk: Any) -> list[jax.Array]:
        rows = pl.ds(row + offset(chunk), CHUNK)
        halves = [load(projected.at[rows, pl.ds(column + at, 64)], layout) for at in (0, width)]
        return [*halves, load(row_weights.at[rows], layout.reduce(1))]

    def step(column: jax.Array, chunk: jax.Array, fetched: list[jax.Array]) -> list[jax.Array]:
        following = fetch(column, chunk + 1)
        gate, up, weight = (value.astype(jnp.float32) for value in fetched)
        weight = spread(weight, gate, 0, layout)
        d_active = load(staging.at[pl.ds(offset(chunk), CHUNK)], layout).astype(jnp.float32)
        sigmoid = 0.5 * jnp.tanh(0.5 * gate) + 0.5
        silu, scaled = gate * sigmoid, weight * d_active
        active, rows = silu * up, pl.ds(row + offset(chunk), CHUNK)
        for out, at, values in (
            (d_projected, 0, scaled * up * (sigmoid + silu * (1 - sigmoid))),
            (d_projected, width, scaled * silu),
            (weighted, 0, weight * active),
        ):
            store(out.at[rows, pl.ds(column + at, 64)], values.astype(out.dtype))
        store(d_weights.at[column >> 6, rows], (d_active * active).sum(axis=1))
        return following

    products = [product.astype(staging.dtype) for product in products]
    firsts = [fetch(columns[0], 0)]
    for slab, column in enumerate(columns):
        staging.transpose((1, 0))[...] = products[slab]
        firsts += [fetch(following, 0) for following in columns[slab + 1 : slab + 2]]
        lax.fori_loop(0, pl.cdiv(height, CHUNK), functools.partial(step, column), firsts[slab])


@functools.partial(jax.jit, static_argnames=("fill", "eps", "scale", "interpret"))
def _forward(
    x: jax.Array,
    gate_up: jax.Array,
    down: jax.Array,
    weights: jax.Array,
    expert_ids: jax.Array,
    num_tokens: jax.Array,
    no_biases: tuple[None, None],
    no_shared: None,
    nothing_upcoming: tuple[()],
    *stream_and_gain: jax.Array,
    fill: float,
    eps: float,
    scale: float,
    interpret: bool,
) -> tuple[Any, tuple[Saved, tuple[jax.Array, ...]]]:
    experts, hidden, width = down.shape
    choose = functools.partial(_tiles, experts, fill * expert_ids.size)
    up_tiles, down_tiles = choose(width, hidden, gated=True), choose(hidden, width)
    rows, places, table = scatter(x, expert_ids, num_tokens, experts, up_tiles.rows, interpret)
    multiply = functools.partial(
        multiply_groups, groups=Groups.listed(table), spaced=True, interpret=interpret
    )
    outs = tuple(jax.ShapeDtypeStruct((len(rows), n), x.dtype) for n in (width, 2 * width))
    active, projected = multiply(
        rows, gate_up.reshape(experts, 2 * width, hidden), tiles=up_tiles,
        name="experts_gate_up_saved", gated=True, epilogue=Epilogue((), outs, _activate_and_save),
    )  # fmt: skip
    rows = multiply(active, down, tiles=down_tiles, name="experts_down")
    result = combine(
        rows, places, num_tokens, weights, *stream_and_gain,
        eps=eps, scale=scale, interpret=interpret,
    )  # fmt: skip
    saved = Saved(x, gate_up, down, weights, num_tokens, places, table, projected)
    return result, (saved, (result[0], stream_and_gain[1]) if stream_and_gain else ())


@functools.partial(jax.jit, static_argnames=("fill", "eps", "scale", "interpret"))
def _backward(
    kept: tuple[Saved, tuple[jax.Array, ...]],
    dy: Any,
    *,
    fill: float,
    eps: float,
    scale: float,
    interpret: bool,
) -> tuple[Any, ...]:
    saved, total_and_gain = kept
    d_stream_and_gain: tuple[jax.Array, ...] = ()
    if total_and_gain:
        d_total, d_gain = jax.vjp(functools.partial(rms_norm, eps=eps), *total_and_gain)[1](dy[1])
        d_total += dy[0]
        d_stream_and_gain = d_total, d_gain
        dy = (scale * d_total.astype(jnp.float32)).astype(saved.x.dtype)
    gradients = _experts_backward(saved, dy, fill, interpret)
    return *gradients, None, None, (None, None), None, (), *d_stream_and_gain


def _experts_backward(
    saved: Saved, dy: jax.Array, fill: float, interpret: bool
) -> tuple[jax.Array, ...]:
    x, gate_up, down, weights, num_tokens, places, table, projected = saved
    (experts, hidden, width), size = down.shape, len(projected)
    choose = functools.partial(_tiles, experts, fill * places.size)
    multiply = functools.partial(
        multiply_groups, groups=Groups.listed(table), spaced=True, transposed=False,
        interpret=interpret,
    )  # fmt: skip
    starts, sizes = table[:, :experts]
    outer = functools.partial(sum_outer_products, starts=starts, sizes=sizes, interpret=interpret)

    rows_or_none = jnp.where(places >= 0, places, size)
    row_weights = jnp.zeros(size, jnp.float32).at[rows_or_none].set(weights, mode="drop")
    dy_rows = copy_to_rows(dy, places, size, interpret)
    outs = (
        *(jax.ShapeDtypeStruct((size, n), x.dtype) for n in (2 * width, width)),
        jax.ShapeDtypeStruct((width // 64, size), jnp.float32),
    )
    d_projected, weighted, parts = multiply(
        dy_rows, down, tiles=choose(width, hidden), name="experts_d_projected",
        epilogue=Epilogue((projected, row_weights), outs, _differentiate),
    )  # fmt: skip
    d_weights = parts.sum(axis=0).at[rows_or_none].get(mode="fill", fill_value=0)
    d_down = outer(dy_rows, weighted, name="experts_d_down")
    x_rows = copy_to_rows(x, places, size, interpret)
    d_gate_up = outer(d_projected, x_rows, name="experts_d_gate_up").reshape(gate_up.shape)
    dx_rows = multiply(
        d_projected, gate_up.reshape(experts, 2 * width, hidden),
        tiles=choose(hidden, 2 * width), name="experts_d_x",
    )  # fmt: skip
    dx = combine(dx_rows, places, num_tokens, jnp.ones_like(weights), interpret=interpret)
    return dx, d_gate_up, d_down, d_weights
