"""The layers of the decoder."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from pallas_kernels import ClampedSwiglu, Implementation

from .basic import MLP, RMSNorm, add
from .changes import Frozen
from .config import Config
from .context import Context
from .mixers import Attention, DeltaNet, LatentAttention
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
    if c.kv_rank:  # its two norms keep their own eps, whatever the model's is
        return LatentAttention(
            c.hidden_size, c.num_heads, q_rank=c.q_rank, kv_rank=c.kv_rank,
            plain_dim=c.head_dim - c.rotary_dim, rotary_dim=c.rotary_dim, value_dim=c.value_dim,
            rope=c.rope, scale=c.attention_scale, **options,
        )  # fmt: skip
    kv_heads, head_dim, rope, shared_kv = c.heads(index)
    return Attention(
        c.hidden_size, c.num_heads, kv_heads, head_dim, shared_kv=shared_kv,
        rope=rope, scale=c.attention_scale, window=c.window(index), value_norm=c.value_norm,
        bias=c.attention_bias, qkv_bias=c.qkv_bias, sinks=c.attention_sinks, gate=c.attention_gate,
        qk_norm=c.qk_norm, qk_norm_across_heads=c.qk_norm_across_heads, clip_qkv=c.clip_qkv,
        norm_eps=c.norm_eps, norm_dtype=_norm_dtype(c, options["dtype"]), **options,
    )  # fmt: skip


def _moe(c: Config, padded_size: int | None, **options: Any) -> MoE:
    clamped = ClampedSwiglu(c.swiglu_limit, c.swiglu_alpha) if c.swiglu_limit else None
    return MoE(
        c.hidden_size, c.expert_size, c.num_experts, c.experts_per_token,
        bias=c.expert_bias, activation=clamped or c.activation, padded_size=padded_size,
        shared_expert_size=c.shared_expert_size, shared_gate=c.shared_expert_gate,
        normalize=c.normalize_routing, router_bias=c.router_bias, score=c.router_score,
        selection_bias=c.selection_bias, groups=c.expert_groups, kept_groups=c.kept_groups,
        routing_scale=c.routing_scale, expert_scale=c.expert_scale, **options,
    )  # fmt: skip


def _mlp(c: Config, **options: Any) -> MLP:
    return MLP(c.hidden_size, c.mlp_size, bias=c.mlp_bias, activation=c.activation, **options)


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
        options: dict[str, Any] = {"dtype": dtype, "implementation": implementation, "rngs": rngs}
        is_sparse = config.is_sparse(index)
        self.residual_scale = config.residual_scale
        self.attention_norm = rms_norm(config, dtype, implementation)
        self.attention = _mixer(config, index, **options)
        self.mlp_norm = rms_norm(config, dtype, implementation)
        self.moe = _moe(config, padded_expert_size, **options) if is_sparse else None
        self.mlp = None if is_sparse else _mlp(config, **options)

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


class SandwichLayer(nnx.Module):
    """Gemma 4's layer: each branch lies between two norms, and an untrained number scales the sum.

    Experts (`moe`, or None) run beside the dense `mlp`, and each of the two has its own norms.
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
        options: dict[str, Any] = {"dtype": dtype, "implementation": implementation, "rngs": rngs}
        is_sparse = config.is_sparse(index)

        def norm(is_there: bool = True) -> Any:
            return rms_norm(config, dtype, implementation) if is_there else None

        self.attention = _mixer(config, index, **options)
        self.attention_norm, self.post_attention_norm = norm(), norm()
        self.mlp = _mlp(config, **options)
        self.mlp_norm, self.post_mlp_norm = norm(), norm(is_sparse)
        self.moe = _moe(config, padded_expert_size, **options) if is_sparse else None
        self.moe_norm, self.post_moe_norm = norm(is_sparse), norm(is_sparse)
        self.router_norm = norm(is_sparse)
        self.post_feed_forward_norm = norm()
        self.output_scale = Frozen(jnp.ones(1, jnp.float32))

    def __call__(
        self, x: jax.Array, context: Context, cache: Any
    ) -> tuple[jax.Array, Any, Routed | None]:
        """As `Layer`."""
        branch, cache = self.attention(self.attention_norm(x).astype(x.dtype), context, cache)
        x = add(x, self.post_attention_norm(branch))
        branch, routed = self.feed_forward(x, context)
        x = add(x, self.post_feed_forward_norm(branch))
        return (x * jax.lax.stop_gradient(self.output_scale[...])).astype(x.dtype), cache, routed

    def feed_forward(self, x: jax.Array, context: Context) -> tuple[jax.Array, Routed | None]:
        """From the stream itself, which the MLP, the experts and the router each norm."""
        dense, routed = call_and_report(self.mlp, self.mlp_norm(x).astype(x.dtype), context)
        if self.moe is None:
            return dense, routed
        router_input = self.router_norm(x).astype(jnp.float32) * x.shape[1] ** -0.5
        rows = self.moe_norm(x).astype(x.dtype)
        sparse, routed = call_and_report(self.moe, rows, context, router_input)
        return add(self.post_mlp_norm(dense), self.post_moe_norm(sparse)), routed
