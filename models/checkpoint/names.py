"""Which tensors of a checkpoint make up each parameter of the decoder."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ..config import Config
from ..families.family import ExpertNames, Family
from .tensors import DTYPES, Tensor

Shape = tuple[int, ...]
# Tensor names and shapes. Laid end to end in this order, their values are one parameter's.
Parts = dict[str, Shape]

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
    "attention.out.weight": ["self_attn.o_proj.weight"],
    "attention.out.bias": ["self_attn.o_proj.bias"],
    "mlp_norm.weight": ["post_attention_layernorm.weight"],
    "mlp.gate_up.weight": ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
    "mlp.gate_up.bias": ["mlp.gate_proj.bias", "mlp.up_proj.bias"],
    "mlp.down.weight": ["mlp.down_proj.weight"],
    "mlp.down.bias": ["mlp.down_proj.bias"],
}
OUTER_NAMES = {
    "embedding.weight": EMBEDDING,
    "norm.weight": "model.norm.weight",
    "head.weight": HEAD,
}


def match_tensors(
    shapes: Mapping[str, Shape],
    tensors: Mapping[str, Tensor],
    config: Config,
    family: Family,
    folder: Path,
) -> dict[str, list[Tensor]]:
    """The tensors of each parameter in `shapes`. Any that is amiss is refused by name."""
    # Old checkpoints store RoPE's frequencies, which follow from the config.
    stored = {n: tensor for n, tensor in tensors.items() if not n.endswith("rotary_emb.inv_freq")}
    head = stored.pop(HEAD, None) if config.tie_embeddings else None
    if head:
        stored.setdefault(EMBEDDING, head)

    spellings = family.spellings or (None,)
    layouts = [{p: _parts(p, s, names) for p, s in shapes.items()} for names in spellings]
    layout = max(layouts, key=lambda layout: len(_all_parts(layout).keys() & stored.keys()))
    if faults := _faults(_all_parts(layout), stored):
        raise ValueError(f"the tensors in {folder} do not match its config.json: {faults}")
    if head and not _same_values(head, stored[EMBEDDING]):
        raise ValueError(
            f"{HEAD} in {folder} differs from {EMBEDDING}, but config.json ties them; "
            "set tie_word_embeddings to false to use both"
        )
    return {path: [stored[name] for name in parts] for path, parts in layout.items()}


def _parts(path: str, shape: Shape, experts: ExpertNames | None) -> Parts:
    if path in OUTER_NAMES:
        return {OUTER_NAMES[path]: shape}
    _, layer, inner = path.split(".", 2)
    if experts and inner.startswith("moe."):
        parts = _expert_parts(inner, shape, experts)
    else:
        names = LAYER_NAMES[inner]
        parts = dict.fromkeys(names, shape[1:] if len(names) > 1 else shape)
    return {f"model.layers.{layer}.{name}": shape for name, shape in parts.items()}


def _expert_parts(path: str, shape: Shape, experts: ExpertNames) -> Parts:
    if path == "moe.router.weight":
        return {experts.router: shape}
    names = {"moe.gate_up": experts.gate_up, "moe.down": (experts.down,)}[path]
    count, columns = shape[0], shape[-1]
    matrix = (int(np.prod(shape[1:-1])) // len(names), columns)
    if "{expert}" in names[0]:
        return {name.format(expert=expert): matrix for expert in range(count) for name in names}
    [stacked] = names
    return {stacked: (count, *matrix)}


def _all_parts(layout: Mapping[str, Parts]) -> Parts:
    return {name: shape for parts in layout.values() for name, shape in parts.items()}


def _faults(wanted: Parts, stored: Mapping[str, Tensor]) -> str:
    both = [(name, shape, stored[name]) for name, shape in wanted.items() if name in stored]
    faults = {
        "missing": [name for name in wanted if name not in stored],
        "unexpected": [name for name in stored if name not in wanted],
        "wrong shape": [
            f"{name} is {list(tensor.shape)} instead of {list(shape)}"
            for name, shape, tensor in both
            if tensor.shape != shape
        ],
        f"dtype not one of {', '.join(DTYPES)}": [
            f"{name} is {tensor.dtype}" for name, _, tensor in both if tensor.dtype not in DTYPES
        ],
    }
    return "; ".join(f"{kind}: {_first_few(found)}" for kind, found in faults.items() if found)


def _first_few(items: list[str], limit: int = 4) -> str:
    rest = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + rest


def _same_values(a: Tensor, b: Tensor) -> bool:
    return a is b or (
        a.shape == b.shape and b.dtype == a.dtype and np.array_equal(a.map(), b.map())
    )
