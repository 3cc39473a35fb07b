"""`fused_moe` on Hopper: sort the rows by expert, two grouped matmuls, and the weighted sum."""

import functools

import jax

from ..grouped_matmul.hopper import multiply_groups
from ..grouped_matmul.hopper_tiles import Tiles, choose_tiles
from .hopper_permute import combine, scatter


@functools.partial(jax.jit, static_argnames=("frozen_weights", "interpret", "tiles"))
def fused_moe(
    x: jax.Array,
    gate_up: jax.Array,
    down: jax.Array,
    weights: jax.Array,
    expert_ids: jax.Array,
    num_tokens: jax.Array,
    *,
    frozen_weights: bool,
    interpret: bool,
    tiles: tuple[Tiles, Tiles] | None = None,
) -> jax.Array:
    experts, hidden, width = down.shape
    up_tiles, down_tiles = tiles or (
        choose_tiles(expert_ids.size / experts, width, hidden, gated=True),
        choose_tiles(expert_ids.size / experts, hidden, width, gated=False),
    )
    gap = max(up_tiles.rows, down_tiles.rows)
    rows, places, table = scatter(x, expert_ids, num_tokens, experts, gap, interpret)
    rows = multiply_groups(
        rows, gate_up.reshape(experts, 2 * width, hidden), table, up_tiles,
        name="experts_gate_up", spaced=True, gated=True, interpret=interpret,
    )  # fmt: skip
    rows = multiply_groups(
        rows, down, table, down_tiles,
        name="experts_down", spaced=True, early=frozen_weights, interpret=interpret,
    )  # fmt: skip
    return combine(rows, places, weights, interpret)
