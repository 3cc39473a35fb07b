"""Every private name of JAX that the kernels use."""

from typing import Any

from jax.experimental.mosaic.gpu.utils import inline_ptx
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

__all__ = ["arith", "inline_ptx", "ir", "tiled_layout"]


def tiled_layout(tiles: tuple[tuple[int, ...], ...], warps: Any, lanes: Any) -> Any:
    """`plgpu.Layout.TILED`, which takes only the canonical one of a layout's spellings."""
    layout: Any = plgpu.Layout.TILED(plgpu.Tiling(tiles), warps, lanes, -1, _check_canonical=False)
    canonical = layout.to_mgpu().canonicalize()
    return plgpu.Layout.TILED(
        canonical.tiling, canonical.warp_dims, canonical.lane_dims, canonical.vector_dim
    )
