"""A model folder with a config and a tokenizer but no weights, for `load_format="dummy"`."""

import json

from tests.text.tiny import EOS, write_tokenizer

CONFIG = {
    "model_type": "qwen3_moe",
    "vocab_size": 256,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "intermediate_size": 32,
    "moe_intermediate_size": 16,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 128,
    "eos_token_id": EOS,
}
# Engines with equal limits find each other's steps in the compilation cache.
LIMITS = {"max_num_seqs": 4, "max_num_batched_tokens": 8, "kv_cache_tokens": 512}
LIMIT_OPTIONS = [f"--{name.replace('_', '-')}={value}" for name, value in LIMITS.items()]


def write_model(folder, **tokenizer_options):
    folder = write_tokenizer(folder, **tokenizer_options)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder
