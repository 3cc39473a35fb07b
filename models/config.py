"""The sizes and options that define a decoder, whatever its family."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Rope:
    """Rotary position embedding. Each `kind` reads only its own fields."""

    theta: float = 10_000.0
    kind: Literal["default", "linear", "llama3", "yarn"] = "default"
    factor: float = 1.0
    original_length: int = 0  # llama3, yarn
    low_freq_factor: float = 1.0  # llama3
    high_freq_factor: float = 4.0  # llama3
    beta_fast: float = 32.0  # yarn
    beta_slow: float = 1.0  # yarn
    truncate: bool = True  # yarn
    amplitude: float = 1.0  # yarn: multiplies cos and sin


@dataclass(frozen=True, kw_only=True)
class Config:
    """A decoder's architecture. With `num_experts=0` every layer is dense."""

    vocab_size: int
    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_length: int = 4096

    mlp_size: int = 0  # width of the dense layers
    num_experts: int = 0
    experts_per_token: int = 0
    expert_size: int = 0
    normalize_routing: bool = True  # the chosen experts' weights sum to 1
    dense_layers: tuple[int, ...] = ()  # layers that stay dense in a model with experts

    rope: Rope = field(default_factory=Rope)
    sliding_window: int | None = None  # counts the current token
    full_attention_layers: tuple[int, ...] = ()  # layers that ignore `sliding_window`
    qk_norm: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    norm_eps: float = 1e-6
    tie_embeddings: bool = False

    attention_scale: float | None = None  # None: head_dim ** -0.5
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0  # multiplies the logits

    def is_sparse(self, layer: int) -> bool:
        """Whether this layer has experts."""
        return self.num_experts > 0 and layer not in self.dense_layers

    def window(self, layer: int) -> int | None:
        """How many tokens this layer's attention sees, or None for all."""
        return None if layer in self.full_attention_layers else self.sliding_window
