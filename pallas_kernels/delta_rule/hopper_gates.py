"""The projection of b and a for the chunk kernels. Unlike cuBLAS's, a step may skip it."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..mosaic import Ref, launch, operand, store
from .hopper_chunks import CHUNK, Chunks, transposed

DEPTH = 128
MAX_HEADS = 128  # for more, shared memory runs out
_STAGES = 4


def project_gates(
    rows: tuple[jax.Array, ...], weights: tuple[jax.Array, ...], chunks: Chunks, interpret: bool
) -> list[jax.Array]:
    """b and a for the tokens of `chunks`. They have a chunk of spare rows."""
    (tokens, _), heads, dtype = rows[0].shape, len(weights[0]), rows[0].dtype

    def project(x: Ref, w: Ref, out: Ref, x_smem: Ref, w_smem: Ref, ready: Ref) -> None:
        steps, own = w.shape[1] // DEPTH, pl.ds(lax.axis_index("tile") * CHUNK, CHUNK)

        def fetch(step: jax.Array) -> None:
            stage, columns = lax.rem(step, _STAGES), pl.ds(step * DEPTH, DEPTH)
            plgpu.copy_gmem_to_smem(x.at[own, columns], x_smem.at[stage], ready.at[stage])
            plgpu.copy_gmem_to_smem(w.at[:, columns], w_smem.at[stage], ready.at[stage])

        def accumulate(acc: Ref) -> jax.Array:
            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                stage = lax.rem(step, _STAGES)
                plgpu.barrier_wait(ready.at[stage])
                plgpu.wgmma(acc, x_smem.at[stage], transposed(w_smem.at[stage]))
                plgpu.wgmma_wait(0)
                pl.when(step + _STAGES < steps)(lambda: fetch(step + _STAGES))

            return acc[...]

        pl.loop(0, min(_STAGES, steps))(fetch)
        store(out.at[own], pl.run_scoped(accumulate, plgpu.ACC((CHUNK, heads))).astype(dtype))

    def body(rows: Ref, weights: Ref, chunks: Chunks, *refs: Ref) -> None:
        start, total = lax.axis_index("tile") * CHUNK, chunks.total
        begin, end = chunks(jnp.int32(0)).first, chunks(jnp.maximum(total - 1, 0)).end
        is_needed = (total > 0) & (begin < start + CHUNK) & (start < end)
        for i in range(2):

            @pl.when(is_needed & (lax.axis_index("gate") == i))
            def _(i: int = i) -> None:
                project(rows[i], weights[i], refs[i], *refs[2:])

    return launch(
        body,
        "delta_rule_gates",
        interpret=interpret,
        out_type=[jax.ShapeDtypeStruct((tokens + CHUNK, heads), dtype)] * 2,
        scratch_types=[
            operand((_STAGES, CHUNK, DEPTH), dtype),
            operand((_STAGES, heads, DEPTH), dtype),
            plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
        ],
        grid=(tokens // CHUNK, 2),
        grid_names=("tile", "gate"),
    )(rows, weights, chunks)
