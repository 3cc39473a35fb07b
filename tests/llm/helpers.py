"""A tiny model and engine, and what the model says without an engine."""

import jax
import numpy as np
from flax import nnx

from mojax import LLM, SamplingParams
from mojax.models import Config, Decoder

PAGE = 4
MAX_LEN = 64
CONFIG = Config(
    vocab_size=260,  # more than the tokenizer's 256
    hidden_size=32,
    num_layers=2,
    num_heads=4,
    num_kv_heads=2,
    head_dim=8,
    max_length=256,
    num_experts=4,
    experts_per_token=2,
    expert_size=16,
)


def random_model():
    """Its weights are large enough for each token to depend on all before it."""
    rng = np.random.default_rng(0)

    def draw(leaf):
        values = rng.normal(0, 0.25, leaf.shape) + (leaf.ndim == 1)
        return jax.device_put(values.astype(np.float32))

    return jax.tree.map(draw, nnx.eval_shape(lambda: Decoder(CONFIG, rngs=nnx.Rngs(0))))


def make_llm(model, **options):
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 8, "kv_cache_tokens": MAX_LEN}
    return LLM(model, block_size=PAGE, **sizes | options)


def greedy(max_tokens, **params):
    return SamplingParams(max_tokens=max_tokens, **{"temperature": 0, "ignore_eos": True} | params)


def tokens_of(results):
    return [output.token_ids for result in results for output in result.outputs]


@jax.jit
def _log_softmax(model, tokens):
    return jax.nn.log_softmax(model(tokens)[0])


def plain_logprobs(model, tokens):
    """Log-probs [len(tokens), V] from the model's own call, which has no cache."""
    padded = np.pad(tokens, (0, MAX_LEN - len(tokens)))
    return np.asarray(_log_softmax(model, padded[None]))[: len(tokens)]


def plain_greedy(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(plain_logprobs(model, tokens)[-1].argmax()))
    return tokens[len(prompt) :]
