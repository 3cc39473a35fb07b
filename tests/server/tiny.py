"""A small float32 checkpoint that reads and writes bytes, and the command that serves it."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.server.process import Server
from tests.text.tiny import CHAT_TEMPLATE, write_tokenizer

NAME = "org/tiny"
VOCAB = 260  # more than the tokenizer's 256
POISON = 259  # its embedding is NaN
PAGE, MAX_LEN = 4, 128
LIMITS = {
    "block_size": PAGE,
    "max_model_len": MAX_LEN,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 8,
    "kv_cache_tokens": 2 * MAX_LEN,
}
_PREAMBLE = "{% if refuse %}{{ raise_exception('Not today') }}{% endif %}"
_PREAMBLE += "{% if tools %}{{ tools | tojson(indent=4) }}{% endif %}"
_PREAMBLE += "{# Calls are <tool_call>, a name and arguments, and </tool_call>. #}"


def write_model(folder):
    source = Path(__file__).parents[1] / "fixtures" / "mixtral"
    write_tokenizer(folder, chat_template=_PREAMBLE + CHAT_TEMPLATE)
    config = json.loads((source / "config.json").read_text())
    config |= {"vocab_size": VOCAB, "sliding_window": None}
    (folder / "config.json").write_text(json.dumps(config))
    weights, rng = load_file(source / "model.safetensors"), np.random.default_rng(0)
    embedding, head = rng.normal(0, 0.3, (2, VOCAB, config["hidden_size"])).astype(np.float32)
    embedding[POISON], head[POISON] = np.nan, 0
    weights |= {"model.embed_tokens.weight": embedding, "lm_head.weight": head}
    save_file(weights, folder / "model.safetensors")
    return folder


def start_server(folder, *more, env=None, **limits):
    options = [f"--{name.replace('_', '-')}={value}" for name, value in (LIMITS | limits).items()]
    options += ["--port=0", f"--served-model-name={NAME}", *more]
    env = {"JAX_LOG_COMPILES": "1"} | (env or {})
    return Server("mojax", "serve", folder, *options, env=env)


def forced(tokens):
    """Options that make these tokens the answer. They must differ, and not be in the prompt."""
    bias = {str(token): 1000 - 100 * index for index, token in enumerate(tokens)}
    return {"logit_bias": bias, "repetition_penalty": 100, "max_tokens": len(tokens)}
