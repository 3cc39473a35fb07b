"""Kernels for Mixture-of-Experts transformers: Mosaic GPU on Hopper, XLA everywhere else."""

from .attention import flash_attention, paged_attention
from .dispatch import Implementation
from .grouped_matmul import grouped_matmul
from .kv_cache import write_kv
from .moe import fused_moe
from .route import route
from .softmax import softmax

__all__ = [
    "Implementation",
    "flash_attention",
    "fused_moe",
    "grouped_matmul",
    "paged_attention",
    "route",
    "softmax",
    "write_kv",
]
