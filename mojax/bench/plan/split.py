"""A model's outline under a layout, on devices that need not exist."""

from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.sharding import AbstractMesh

from mojax.models import Decoder
from mojax.models.checkpoint.outline import formats_of, outline, parameters_of, shard_shape
from mojax.models.mesh import DATA, TENSOR, obstacle
from pallas_kernels import moe
from pallas_kernels.attention import hopper as attention
from pallas_kernels.dispatch import needs_half_precision


class Split(NamedTuple):
    """A layout, in the words of `LLM`'s arguments."""

    tensor_parallel_size: int
    data_parallel_size: int
    enable_expert_parallel: bool

    @classmethod
    def of(cls, model: Decoder) -> "Split":
        layout = model.layout
        return cls(layout.size(layout.tensor), layout.size(layout.data), bool(layout.experts))


class Splitter:
    """Lays one outline out in many ways. Building layers is slow, so those alike become one."""

    def __init__(self, model: Decoder) -> None:
        self._model, self._formats = model, formats_of(model)
        self._parameters = parameters_of(model)
        first: dict[Any, int] = {}
        self._twins = [
            first.setdefault((jax.tree.structure(layer), *jax.tree.leaves(layer)), index)
            for index, layer in enumerate(model.layers)
        ]

    def obstacle(self, split: Split) -> str | None:
        """Why the engine would refuse this layout, if it would."""
        (tensor, data, spread), formats = split, sorted(set(self._formats.values()))
        reasons = (obstacle(self._model.config, data, tensor, spread, f) for f in (None, *formats))
        return next(filter(None, reasons), None)

    def outline(self, split: Split) -> Decoder:
        """The outline as `load` would make it for this layout."""
        (tensor, data, spread), config, count = split, self._model.config, max(self._twins) + 1
        model = outline(
            config.first_layers(count),
            lambda path, _: self._formats.get(path),
            rounds_rows=lambda path, _: self._parameters[path].rounds_rows,
            mesh=AbstractMesh((data, tensor), (DATA, TENSOR)),
            enable_expert_parallel=spread,
            dtype=self._model.dtype,
        )
        model.config, model.layers = config, nnx.List(model.layers[i] for i in self._twins)
        return model


def off_kernels(model: Decoder, page_size: int) -> dict[str, str]:
    """Whether attention or the experts would leave the Mosaic kernels, and why."""
    config, layout = model.config, model.layout
    heads = config.num_heads // layout.size(layout.tensor)
    kv_heads = config.num_kv_heads // layout.size(layout.kv)
    x: Any = jax.ShapeDtypeStruct((1, config.hidden_size), model.dtype)
    shapes = attention.lacks(config.head_dim, 1.0, page_size, heads // kv_heads)
    reasons = {"paged_attention": needs_half_precision(x) or shapes}
    for layer in dict.fromkeys(model.layers):
        if layer.moe is not None:
            whole = layer.moe.gate_up.get_value(), layer.moe.down.get_value()
            own = jax.tree.map(lambda w: jax.ShapeDtypeStruct(shard_shape(w), w.dtype), whole)
            reasons["fused_moe"] = reasons.get("fused_moe") or moe.lacks(x, *own)
    return {operation: reason for operation, reason in reasons.items() if reason}
