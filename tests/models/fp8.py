"""FP8 checkpoints in each published spelling, made in NumPy from one plain model."""

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

from tests.models.helpers import tensors_of, write_config

FP8 = jnp.float8_e4m3fn
# A dense layer of 576 rows has a partial block; two devices cannot share 3 blocks of an expert.
SIZES = {
    "hidden_size": 128,
    "head_dim": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 2,
    "intermediate_size": 576,
    "moe_intermediate_size": 384,
}


def _compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, **weights}}
    group["input_activations"] = {"type": "float", "num_bits": 8, "dynamic": True}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


# The section of config.json, the rows and columns of a block, and the scale's suffix.
SCHEMES = {
    "blocks": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, (128, 128), "_scale_inv"),
    "one scale": ({"quant_method": "fp8", "activation_scheme": "static"}, None, "_scale"),
    "tensor": (_compressed(strategy="tensor"), None, "_scale"),
    "channel": (_compressed(strategy="channel"), (1, 10**6), "_scale"),
    "block": (_compressed(strategy="block", block_structure=[128, 128]), (128, 128), "_scale"),
}


def is_projection(name):
    return name.endswith("_proj.weight")


def write_fp8(folder, scheme, quantizes=is_projection, sizes=SIZES, **section):
    """Write a Qwen3-MoE in FP8 to `folder`, and return the tensors that it stands for.

    Every scale differs, those of up are four times those of gate, and one block is all zeros.
    """
    stated, block, suffix = SCHEMES[scheme]
    write_config(folder, "qwen3_moe", **sizes, quantization_config=stated | section)
    rng, stored, meant = np.random.default_rng(0), {}, {}
    for name, shape in _shapes(sizes).items():
        if not quantizes(name):
            values = rng.normal(len(shape) == 1, shape[-1] ** -0.5, shape)
            stored[name] = meant[name] = np.float32(values)
            continue
        rows, columns = block or shape
        grid = -(-shape[0] // rows), -(-shape[1] // columns)
        scales = np.float32(
            rng.uniform(1, 2, grid) / 200 / shape[1] ** 0.5 * (1 + 3 * ("up_" in name))
        )
        stored[name] = rng.normal(0, 60, shape).astype(FP8)
        stored[name][:128, :128] *= "experts.0.gate" not in name
        each = scales[np.arange(shape[0]) // rows][:, np.arange(shape[1]) // columns]
        meant[name] = np.float32(stored[name]) * each
        stored[name + suffix] = scales if block else scales.reshape([1] * (scheme == "tensor"))
        if not block:
            stored[name.replace("weight", "input_scale")] = np.ones(1, np.float32)
    save_file(stored, folder / "model.safetensors")
    return meant


def _shapes(sizes):
    hidden, dim = sizes["hidden_size"], sizes["head_dim"]
    heads = {"q": sizes["num_attention_heads"], "k": 1, "v": 1}
    shapes = {}
    for name, tensor in tensors_of("qwen3_moe").items():
        module = name.split(".")[-2]
        width = sizes["moe_intermediate_size" if "experts" in name else "intermediate_size"]
        shapes[name] = {
            **{f"{letter}_proj": (count * dim, hidden) for letter, count in heads.items()},
            "o_proj": (hidden, heads["q"] * dim),
            **dict.fromkeys(["gate_proj", "up_proj"], (width, hidden)),
            "down_proj": (hidden, width),
            **dict.fromkeys(["q_norm", "k_norm"], (dim,)),
        }.get(module, (*tensor.shape[:-1], hidden))
    return {name: shape for name, shape in shapes.items() if "layers.2." not in name}
