"""One layer of the decoder."""

import jax
from flax import nnx
from jax.typing import DTypeLike

from pallas_kernels import ClampedSwiglu, Implementation

from .attention import Attention, Context
from .config import Config
from .layers import MLP, AddNorm
from .moe import MoE
from .routing import Routed


def add_norm(config: Config, dtype: DTypeLike, implementation: Implementation) -> AddNorm:
    return AddNorm(
        config.hidden_size,
        eps=config.norm_eps,
        scale=config.residual_scale,
        dtype=dtype,
        implementation=implementation,
    )


class Layer(nnx.Module):
    """Attention, then experts (`moe`) or a dense `mlp`; the other of the two is None."""

    def __init__(
        self,
        config: Config,
        index: int,
        *,
        padded_expert_size: int | None = None,
        dtype: DTypeLike,
        implementation: Implementation,
        rngs: nnx.Rngs,
    ) -> None:
        c = config
        self.attention_norm = add_norm(c, dtype, implementation)
        self.attention = Attention(
            c.hidden_size, c.num_heads, c.num_kv_heads, c.head_dim,
            rope=c.rope, scale=c.attention_scale, window=c.window(index),
            bias=c.attention_bias, qkv_bias=c.qkv_bias, sinks=c.attention_sinks,
            qk_norm=c.qk_norm, qk_norm_across_heads=c.qk_norm_across_heads, norm_eps=c.norm_eps,
            clip_qkv=c.clip_qkv,
            dtype=dtype, implementation=implementation, rngs=rngs,
        )  # fmt: skip
        self.mlp_norm = add_norm(c, dtype, implementation)
        moe = mlp = None
        if c.is_sparse(index):
            clamped = ClampedSwiglu(c.swiglu_limit, c.swiglu_alpha) if c.swiglu_limit else None
            moe = MoE(
                c.hidden_size, c.expert_size, c.num_experts, c.experts_per_token,
                normalize=c.normalize_routing, shared_expert_size=c.shared_expert_size,
                router_bias=c.router_bias, bias=c.expert_bias, activation=clamped,
                padded_size=padded_expert_size,
                dtype=dtype, implementation=implementation, rngs=rngs,
            )  # fmt: skip
        else:
            mlp = MLP(
                c.hidden_size, c.mlp_size,
                bias=c.mlp_bias, dtype=dtype, implementation=implementation, rngs=rngs,
            )  # fmt: skip
        self.moe, self.mlp = moe, mlp

    def __call__(
        self,
        stream: jax.Array,
        x: jax.Array,
        next_norm: AddNorm,
        positions: jax.Array,
        context: Context,
        pages: jax.Array | None,
        replay: jax.Array | None,
    ) -> tuple[jax.Array, jax.Array, jax.Array | None, Routed | None]:
        """Return the residual stream, its `next_norm`, the pages and the routing.

        `x` is `attention_norm` of the stream. The layer before applies it, in the same pass that
        adds its own output to the stream.
        """
        with jax.named_scope("attention"):
            branch, pages = self.attention.forward(x, positions, context, pages)
        if self.moe is None:
            assert self.mlp is not None
            with jax.named_scope("mlp"):
                stream, x = self.mlp_norm(stream, branch)
                return *next_norm(stream, self.mlp(x)), pages, None
        with jax.named_scope("moe"):
            norms = self.mlp_norm, next_norm
            stream, x, routed = self.moe.forward(stream, branch, *norms, context, replay)
        return stream, x, pages, routed
