"""The names and shapes under which a checkpoint holds each parameter of the decoder."""

import math
from typing import NamedTuple

from ..config import Config
from ..families.family import ExpertNames

Shape = tuple[int, ...]

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

# Below `layers.N.` in the decoder, and `model.layers.N.` in the checkpoint.
LAYER_NAMES = {
    "attention_norm.weight": ["input_layernorm.weight"],
    "attention.qkv.q": ["self_attn.q_proj.weight"],
    "attention.qkv.k": ["self_attn.k_proj.weight"],
    "attention.qkv.v": ["self_attn.v_proj.weight"],
    "attention.qkv.q_bias": ["self_attn.q_proj.bias"],
    "attention.qkv.k_bias": ["self_attn.k_proj.bias"],
    "attention.qkv.v_bias": ["self_attn.v_proj.bias"],
    "attention.q_norm": ["self_attn.q_norm.weight"],
    "attention.k_norm": ["self_attn.k_norm.weight"],
    "attention.sinks": ["self_attn.sinks"],
    "attention.out.weight": ["self_attn.o_proj.weight"],
    "attention.out.bias": ["self_attn.o_proj.bias"],
    "mlp_norm.weight": ["post_attention_layernorm.weight"],
    "mlp.gate_up.weight": ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
    "mlp.gate_up.bias": ["mlp.gate_proj.bias", "mlp.up_proj.bias"],
    "mlp.down.weight": ["mlp.down_proj.weight"],
    "mlp.down.bias": ["mlp.down_proj.bias"],
    "moe.shared.gate": ["mlp.shared_expert_gate.weight"],
    "moe.shared.gate_up.weight": [
        "mlp.shared_expert.gate_proj.weight",
        "mlp.shared_expert.up_proj.weight",
    ],
    "moe.shared.down.weight": ["mlp.shared_expert.down_proj.weight"],
}
OUTER_NAMES = {
    "embedding.weight": EMBEDDING,
    "norm.weight": "model.norm.weight",
    "head.weight": HEAD,
}


class Parts(NamedTuple):
    """Tensors of one `shape` whose values, laid end to end, are those of a parameter.

    With an `order`, they are those of `parameter.transpose(order)`.
    """

    names: list[str]
    shape: Shape
    order: tuple[int, ...] | None = None


def stored_shape(path: str, shape: Shape, config: Config) -> Shape:
    """A parameter's shape without the zeros that let devices share it."""
    if path in ("embedding.weight", "head.weight"):
        return config.vocab_size, *shape[1:]
    if path.endswith(("moe.gate_up", "moe.gate_up_bias", "moe.down")):
        return *shape[:2], config.expert_size, *shape[3:]
    return shape


def parts_of(path: str, shape: Shape, experts: ExpertNames | None) -> Parts:
    """The tensors of the parameter at `path`, whose `stored_shape` is `shape`."""
    if path in OUTER_NAMES:
        return Parts([OUTER_NAMES[path]], shape)
    _, layer, inner = path.split(".", 2)
    if experts and inner not in LAYER_NAMES:
        parts = _expert_parts(inner, shape, experts)
    else:
        names = LAYER_NAMES[inner]
        parts = Parts(names, shape[1:] if len(names) > 1 else shape)
    return parts._replace(names=[f"model.layers.{layer}.{name}" for name in parts.names])


def _expert_parts(path: str, shape: Shape, experts: ExpertNames) -> Parts:
    if path.startswith("moe.router."):
        return Parts([experts.router.removesuffix("weight") + path.split(".")[-1]], shape)
    names, count = experts.gate_up if "gate_up" in path else (experts.down,), shape[0]
    order = (0, *range(len(shape) - 1, 0, -1)) if experts.interleaved else None
    if path.endswith("_bias"):
        return Parts([f"{names[0]}_bias"], (count, math.prod(shape[1:])), order)
    matrix = math.prod(shape[1:-1]) // len(names), shape[-1]
    if "{expert}" in names[0]:
        return Parts([name.format(expert=e) for e in range(count) for name in names], matrix)
    return Parts(list(names), (count, *(matrix[::-1] if order else matrix)), order)
