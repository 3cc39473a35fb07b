"""One layer of the decoder."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from pallas_kernels import ClampedSwiglu, Implementation

from .basic import MLP, RMSNorm, add
from .config import Config
from .context import Context
from .mixers import Attention, DeltaNet
from .moe import MoE, call_and_report
from .routing import Routed


def rms_norm(config: Config, dtype: DTypeLike, implementation: Implementation) -> RMSNorm:
    size, eps = config.hidden_size, config.norm_eps
    return RMSNorm(size, eps=eps, dtype=_norm_dtype(config, dtype), implementation=implementation)


def _norm_dtype(config: Config, dtype: DTypeLike) -> DTypeLike:
    return jnp.float32 if config.float32_norms else dtype


def _mixer(c: Config, index: int, **options: Any) -> Any:
    if index in c.delta_layers:
        return DeltaNet(
            c.hidden_size, c.delta_key_heads, c.delta_value_heads, c.delta_key_dim,
            c.delta_value_dim, conv_width=c.delta_conv_width, norm_eps=c.norm_eps, **options,
        )  # fmt: skip
    return Attention(
        c.hidden_size, c.num_heads, c.num_kv_heads, c.head_dim,
        rope=c.rope, scale=c.attention_scale, window=c.window(index),
        bias=c.attention_bias, qkv_bias=c.qkv_bias, sinks=c.attention_sinks, gate=c.attention_gate,
        qk_norm=c.qk_norm, qk_norm_across_heads=c.qk_norm_across_heads, clip_qkv=c.clip_qkv,
        norm_eps=c.norm_eps, norm_dtype=_norm_dtype(c, options["dtype"]), **options,
    )  # fmt: skip


class Layer(nnx.Module):
    """A mixer (`attention`), then experts (`moe`) or a dense `mlp`; the other of the two is None.

    `fused.call_layer` computes the same in fewer launches.
    """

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
        self.residual_scale = c.residual_scale
        self.attention_norm = rms_norm(c, dtype, implementation)
        self.attention = _mixer(c, index, dtype=dtype, implementation=implementation, rngs=rngs)
        self.mlp_norm = rms_norm(c, dtype, implementation)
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
        self, x: jax.Array, context: Context, cache: Any
    ) -> tuple[jax.Array, Any, Routed | None]:
        """Map flat tokens `x` [T, hidden_size] to the same, the layer's cache and its routing."""
        branch, cache = self.attention(self.attention_norm(x).astype(x.dtype), context, cache)
        x = add(x, branch, self.residual_scale)
        branch, routed = self.feed_forward(self.mlp_norm(x).astype(x.dtype), context)
        return add(x, branch, self.residual_scale), cache, routed

    def feed_forward(self, x: jax.Array, context: Context) -> tuple[jax.Array, Routed | None]:
        """`moe(x)` or `mlp(x)`, and the routing if there are experts in it."""
        return call_and_report(self.mlp if self.moe is None else self.moe, x, context)
