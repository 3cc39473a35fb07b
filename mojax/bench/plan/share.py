"""What one device holds under a layout, read from the real model's shapes and shardings."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, NamedSharding

from mojax.engine import memory, sampling
from mojax.engine.limits import Limits
from mojax.models import Config, Decoder, checkpoint
from mojax.models.cache import cache_dtype
from mojax.models.checkpoint.outline import formats_of, outline, shard_shape, share_bytes
from mojax.models.layer import Layer
from mojax.models.mesh import DATA, TENSOR, obstacle
from mojax.models.quantized import QuantizedWeight
from pallas_kernels import moe
from pallas_kernels.attention import hopper as attention
from pallas_kernels.dispatch import needs_half_precision
from pallas_kernels.quantized.weight import Format


class Split(NamedTuple):
    """A layout, in the words of `LLM`'s arguments."""

    tensor_parallel_size: int
    data_parallel_size: int
    enable_expert_parallel: bool


class Matrix(NamedTuple):
    """A device's part of a weight."""

    shape: tuple[int, ...]
    bytes: int
    is_fp8: bool


class Cache(NamedTuple):
    """A device's memory, in bytes, and the pages that fit in what is left of it."""

    weights: int
    working: int  # a step's temporary arrays and the sampler's state
    left: int  # negative if those two do not fit
    page: int
    pages: int


class Blueprint:
    """A model as `load` would give it, with layers that are alike counted instead of repeated."""

    def __init__(self, model: Decoder) -> None:
        self.config, self.dtype, self.quantization = model.config, model.dtype, model.quantization
        formats: list[list[tuple[str, Format]]] = [[] for _ in model.layers]
        for path, format in formats_of(model).items():
            _, index, name = path.split(".", 2)  # only layers have quantized weights
            formats[int(index)].append((name, format))
        self._kinds = Counter(
            (layer.moe is None, tuple(own)) for layer, own in zip(model.layers, formats)
        )

    @classmethod
    def read(cls, folder: Path, **options: Any) -> "Blueprint":
        """From a folder's config.json, with `load`'s `dtype` and `quantization`."""
        return cls(checkpoint.read_outline(folder, **options))

    def obstacle(self, split: Split) -> str | None:
        """Why the engine would refuse this layout, if it would."""
        tensor, data, spread = split
        formats = sorted({format for _, stored in self._kinds for _, format in stored})
        reasons = (obstacle(self.config, data, tensor, spread, f) for f in (None, *formats))
        return next(filter(None, reasons), None)

    def share(self, split: Split) -> "Share":
        """One device's part of the model."""
        kinds, (tensor, data, spread) = list(self._kinds), split
        config = replace(
            self.config,
            num_layers=len(kinds),
            dense_layers=tuple(i for i, (is_dense, _) in enumerate(kinds) if is_dense),
            full_attention_layers=(),
        )
        formats = {f"layers.{i}.{path}": f for i, kind in enumerate(kinds) for path, f in kind[1]}
        model = outline(
            config,
            lambda path, shape: formats.get(path),
            mesh=AbstractMesh((data, tensor), (DATA, TENSOR)),
            enable_expert_parallel=spread,
            dtype=self.dtype,
        )
        return Share(self.config, split, model, tuple(self._kinds.values()))


@dataclass(frozen=True)
class Share:
    """`model` has one layer of each kind, and `counts` says how many of them `config` has."""

    config: Config
    split: Split
    model: Decoder
    counts: tuple[int, ...]

    @property
    def layers(self) -> list[tuple[int, Layer]]:
        return list(zip(self.counts, self.model.layers, strict=True))

    @property
    def heads(self) -> tuple[int, int]:
        """The device's query heads and KV heads."""
        config, layout = self.config, self.model.layout
        return (
            config.num_heads // layout.size(layout.tensor),
            config.num_kv_heads // layout.size(layout.kv),
        )

    def matrix(self, owner: Any, name: str = "weight") -> Matrix:
        """The device's part of a parameter of one of `model`'s modules."""
        weight, layout = getattr(owner, name), self.model.layout
        assert layout.mesh
        sharding = NamedSharding(layout.mesh, layout.spec(owner.roles[name]))
        is_fp8 = isinstance(weight, QuantizedWeight) and weight.format.startswith("fp8")
        return Matrix(sharding.shard_shape(weight.shape), share_bytes(weight), is_fp8)

    def page(self, limits: Limits) -> jax.ShapeDtypeStruct:
        """The device's part of one page of one layer."""
        dtype = cache_dtype(limits.kv_cache_dtype, self.model.dtype)
        whole = self.model.cache_plan().shapes(1, limits.page_size, dtype, 0)[0]
        return jax.ShapeDtypeStruct((1, self.heads[1], *whole.shape[2:]), whole.dtype)

    def cache(self, limits: Limits, allowed_bytes: int) -> Cache:
        """The engine's own account of the memory, for an engine that may use this much."""
        repeats = sum((count - 1) * share_bytes(layer) for count, layer in self.layers)
        weights = share_bytes(self.model) + repeats
        sizes = limits.max_model_len, self.config.vocab_size
        slot = jax.eval_shape(lambda: sampling.init_state(1, *sizes))
        sampler = limits.max_num_seqs * share_bytes(slot)
        working = memory.working_bytes(self.model, limits) + sampler + memory.SLACK_BYTES
        left, page = allowed_bytes - weights - working, self.page(limits)
        page_bytes = share_bytes(page) * self.config.num_layers
        pages = min(max(left, 0) // page_bytes, memory.MAX_ELEMENTS // math.prod(page.shape))
        return Cache(weights, working, left, page_bytes, pages)

    def off_kernels(self, limits: Limits) -> dict[str, str]:
        """Whether attention or the experts would leave the Mosaic kernels, and why."""
        config, (heads, kv_heads) = self.config, self.heads
        x: Any = jax.ShapeDtypeStruct((1, config.hidden_size), self.model.dtype)
        shapes = attention.lacks(config.head_dim, 1.0, limits.page_size, heads // kv_heads)
        reasons = {"paged_attention": needs_half_precision(x) or shapes}
        for _, layer in self.layers:
            if layer.moe is not None:
                whole = layer.moe.gate_up.get_value(), layer.moe.down.get_value()
                own = jax.tree.map(lambda w: jax.ShapeDtypeStruct(shard_shape(w), w.dtype), whole)
                reasons["fused_moe"] = reasons.get("fused_moe") or moe.lacks(x, *own)
        return {operation: reason for operation, reason in reasons.items() if reason}
