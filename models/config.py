"""The sizes and options that define a decoder, whatever its family."""

import math
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, Self, get_args

from pallas_kernels import RoutingRule

RopeKind = Literal["default", "linear", "llama3", "yarn", "proportional"]
_LAYER_LISTS = ("dense_layers", "full_attention_layers", "delta_layers")
_DELTA_SIZES = (
    *("delta_key_heads", "delta_value_heads"),
    *("delta_key_dim", "delta_value_dim", "delta_conv_width"),
)
_LATENT_SIZES = ("q_rank", "rotary_dim", "value_dim")
_NOT_WITH_LATENTS = (
    *("sliding_window", "full_kv_heads", "full_head_dim", "full_rope", "full_shared_kv"),
    *("value_norm", "qk_norm", "clip_qkv", "attention_sinks", "attention_gate"),
    *("attention_bias", "qkv_bias"),
)
_EXPERT_OPTIONS = (
    *("expert_size", "shared_expert_size", "normalize_routing", "router_bias", "expert_bias"),
    *("swiglu_limit", "router_score", "selection_bias", "expert_groups", "kept_groups"),
    *("routing_scale", "expert_scale"),
)


@dataclass(frozen=True, kw_only=True)
class Rope:
    """Rotary position embedding. Each `kind` reads only its own fields."""

    theta: float = 10_000.0
    kind: RopeKind = "default"
    factor: float = 1.0
    original_length: int = 0  # llama3, yarn
    low_freq_factor: float = 1.0  # llama3
    high_freq_factor: float = 4.0  # llama3
    beta_fast: float = 32.0  # yarn
    beta_slow: float = 1.0  # yarn
    truncate: bool = True  # yarn
    amplitude: float = 1.0  # yarn: multiplies cos and sin
    fraction: float = 1.0  # that is turned of each head, from its start; proportional: of its pairs

    def __post_init__(self) -> None:
        if self.kind not in get_args(RopeKind):
            known = ", ".join(get_args(RopeKind))
            raise ValueError(f"RoPE type {self.kind!r} is not supported; the types are {known}")
        _check_numbers(self, "theta", above=1)
        _check_numbers(self, "factor", "amplitude", "low_freq_factor", "beta_fast", "beta_slow")
        _check_numbers(self, "fraction")
        if self.kind in ("llama3", "yarn"):
            _check_integers(self, "original_length")
        if self.kind == "llama3":
            _check_numbers(self, "high_freq_factor", above=self.low_freq_factor)

    def width(self, head_dim: int) -> int:
        """How many of a head's channels are paired, as two halves."""
        return head_dim if self.kind == "proportional" else int(head_dim * self.fraction)


class Heads(NamedTuple):
    """What may differ between the attention of two layers."""

    num_kv_heads: int
    head_dim: int
    rope: Rope
    shared_kv: bool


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
    router_score: Literal["softmax", "sigmoid"] = "softmax"
    selection_bias: bool = False  # an untrained bias moves the choice of experts, not their weights
    expert_groups: int = 1
    kept_groups: int = 1  # a token's experts come from so many groups
    routing_scale: float = 1.0  # multiplies the chosen experts' weights
    expert_scale: bool = False  # so does a learned number for each expert
    dense_layers: tuple[int, ...] = ()  # layers that stay dense in a model with experts
    shared_expert_size: int = 0  # width of an expert that every token visits
    shared_expert_gate: bool = True  # a sigmoid weighs that expert's output
    activation: str = "silu"  # of the gates of MLPs and routed experts, by transformers' name
    router_bias: bool = False
    expert_bias: bool = False
    swiglu_limit: float | None = None  # if given, the experts' activation is `ClampedSwiglu`
    swiglu_alpha: float = 1.702  # read only with `swiglu_limit`

    rope: Rope = field(default_factory=Rope)
    sliding_window: int | None = None  # counts the current token
    full_attention_layers: tuple[int, ...] = ()  # layers that ignore `sliding_window`
    full_kv_heads: int | None = None  # layers without a window have these three, where given
    full_head_dim: int | None = None
    full_rope: Rope | None = None
    full_shared_kv: bool = False  # and their values come from the keys' projection
    value_norm: bool = False  # each head's values take a norm without a weight
    qk_norm: bool = False
    qk_norm_across_heads: bool = False  # `qk_norm` takes a whole projection, not each head
    clip_qkv: float | None = None  # after the norm
    attention_sinks: bool = False
    attention_gate: bool = False  # the sigmoid of one more projection multiplies the heads' results
    attention_bias: bool = False
    qkv_bias: bool = False  # as `attention_bias`, but not on the output
    mlp_bias: bool = False
    norm_eps: float = 1e-6
    float32_norms: bool = False  # for checkpoints that store w of 1 + w, which 16 bits would round
    tie_embeddings: bool = False
    sandwich_layers: bool = False  # the layers are `SandwichLayer`s

    kv_rank: int | None = None  # if given, attention is `LatentAttention`, with a latent this wide
    q_rank: int | None = None  # of its queries' latent, if they have one
    rotary_dim: int = 64  # of its `head_dim`, from the end, that is turned
    value_dim: int = 128  # of a head's values

    delta_layers: tuple[int, ...] = ()  # layers that have a `DeltaNet` in the place of attention
    delta_key_heads: int = 16
    delta_value_heads: int = 32
    delta_key_dim: int = 128
    delta_value_dim: int = 128
    delta_conv_width: int = 4

    attention_scale: float | None = None  # None: head_dim ** -0.5
    embedding_scale: float = 1.0
    round_embedding_scale: bool = False  # to the model's dtype, before it multiplies
    residual_scale: float = 1.0
    logit_scale: float = 1.0  # multiplies the logits
    logit_cap: float | None = None  # c: they then become c * tanh(logits / c)

    def __post_init__(self) -> None:
        _check_integers(self, "vocab_size", "hidden_size", "num_layers", "max_length")
        _check_numbers(self, "norm_eps", "embedding_scale", "residual_scale", "logit_scale")
        for name in _LAYER_LISTS:
            layers = tuple(getattr(self, name))
            if any(layer not in range(self.num_layers) for layer in layers):
                last = self.num_layers - 1
                raise ValueError(f"{name} must hold layers from 0 to {last}, got {layers}")
            object.__setattr__(self, name, layers)  # `jit` hashes the config, so no lists
        if self.logit_cap is not None:
            _check_numbers(self, "logit_cap")
        if self.sandwich_layers and self.residual_scale != 1:
            raise ValueError("sandwich_layers cannot have a residual_scale")
        self._check_attention()
        self._check_latents()
        self._check_delta()
        self._check_mlp()

    def _check_attention(self) -> None:
        _check_integers(self, "num_heads", "num_kv_heads", "head_dim")
        for name in ("sliding_window", "full_kv_heads", "full_head_dim"):
            if getattr(self, name) is not None:
                _check_integers(self, name)
        for layer in range(self.num_layers):
            self._check_heads(self.heads(layer))
        if self.attention_scale is not None:
            _check_numbers(self, "attention_scale")
        if self.qk_norm_across_heads and not self.qk_norm:
            raise ValueError("qk_norm_across_heads needs qk_norm=True")
        if self.clip_qkv is not None:
            _check_numbers(self, "clip_qkv")
            if self.qk_norm and not self.qk_norm_across_heads:
                raise ValueError("clip_qkv cannot follow a qk_norm of each head")

    def _check_heads(self, heads: Heads) -> None:
        kv_heads, head_dim, rope, _ = heads
        if self.num_heads % kv_heads:
            raise ValueError(
                f"num_heads ({self.num_heads}) must be a multiple of num_kv_heads ({kv_heads})"
            )
        if head_dim % 2:
            raise ValueError(f"head_dim must be even, as RoPE turns pairs, got {head_dim}")
        if not isinstance(rope, Rope):
            raise ValueError(f"rope must be a Rope, such as Rope(theta=1e6), got {rope!r}")
        if rope.fraction > 1 or rope.width(head_dim) not in range(2, head_dim + 1, 2):
            raise ValueError(
                f"RoPE turns pairs within a head, so it cannot turn {rope.fraction} "
                f"(partial_rotary_factor) of a head_dim of {head_dim}"
            )

    def _check_latents(self) -> None:
        if self.kv_rank is None:
            return
        _check_integers(self, "kv_rank", *_LATENT_SIZES[self.q_rank is None :])
        if self.rotary_dim not in range(2, self.head_dim, 2):
            raise ValueError(
                f"rotary_dim must be even, and less than head_dim ({self.head_dim}), "
                f"got {self.rotary_dim}"
            )
        if self.num_kv_heads != self.num_heads or self.rope.fraction != 1:
            raise ValueError("with kv_rank, num_kv_heads must be num_heads, and rope.fraction 1")
        if names := [name for name in _NOT_WITH_LATENTS if getattr(self, name)]:
            raise ValueError(f"latent attention (kv_rank) cannot have {', '.join(names)}")

    def _check_delta(self) -> None:
        _check_integers(self, *_DELTA_SIZES)
        if self.delta_value_heads % self.delta_key_heads:
            raise ValueError(
                f"delta_value_heads ({self.delta_value_heads}) must be a multiple of "
                f"delta_key_heads ({self.delta_key_heads})"
            )

    def _check_mlp(self) -> None:
        _check_integers(self, "num_experts", "experts_per_token", "shared_expert_size", least=0)
        if self.swiglu_limit is not None:
            _check_numbers(self, "swiglu_limit", "swiglu_alpha")
        if self.experts_per_token > self.num_experts:
            raise ValueError(
                f"experts_per_token ({self.experts_per_token}) must be at most "
                f"num_experts ({self.num_experts})"
            )
        if self.num_experts:
            _check_integers(self, "experts_per_token", "expert_size", "expert_groups")
            _check_integers(self, "kept_groups")
            _check_numbers(self, "routing_scale")
            rule = RoutingRule(self.router_score, self.expert_groups, self.kept_groups)
            rule.check(self.num_experts, self.experts_per_token)
        if self.num_mlps:
            _check_integers(self, "mlp_size")

    def is_sparse(self, layer: int) -> bool:
        """Whether this layer has experts."""
        return self.num_experts > 0 and layer not in self.dense_layers

    @property
    def num_mlps(self) -> int:
        """How many layers have a dense MLP, in the place of experts or beside them."""
        return sum(self.sandwich_layers or not self.is_sparse(i) for i in range(self.num_layers))

    def heads(self, layer: int) -> Heads:
        """The heads of this layer's attention."""
        if self.window(layer):
            return Heads(self.num_kv_heads, self.head_dim, self.rope, False)
        return Heads(
            self.full_kv_heads or self.num_kv_heads, self.full_head_dim or self.head_dim,
            self.full_rope or self.rope, self.full_shared_kv,
        )  # fmt: skip

    def window(self, layer: int) -> int | None:
        """How many tokens this layer's attention sees, or None for all."""
        return None if layer in self.full_attention_layers else self.sliding_window

    def first_layers(self, count: int) -> Self:
        """The model without its layers from `count` on."""
        lists: dict[str, Any] = {
            name: tuple(layer for layer in getattr(self, name) if layer < count)
            for name in _LAYER_LISTS
        }
        return replace(self, num_layers=count, **lists)

    def normalized(self) -> Self:
        """The same model, with one value for each field that makes no difference to it."""
        full = tuple(layer for layer in range(self.num_layers) if not self.window(layer))
        changes: dict[str, Any] = {
            "attention_scale": self.attention_scale or self.head_dim**-0.5,
            "dense_layers": tuple(sorted(set(self.dense_layers))) if self.num_experts else (),
            "full_attention_layers": full,
            "sliding_window": self.sliding_window if len(full) < self.num_layers else None,
            "qkv_bias": self.qkv_bias and not self.attention_bias,
            "delta_layers": tuple(sorted(set(self.delta_layers))),
        }
        if self.full_head_dim not in (None, self.head_dim):  # each size has its own default
            changes["attention_scale"] = self.attention_scale
        unread = {
            _DELTA_SIZES: not self.delta_layers,
            _LATENT_SIZES: not self.kv_rank,
            _EXPERT_OPTIONS: not self.num_experts,
            ("mlp_size", "mlp_bias"): not self.num_mlps,
            ("swiglu_alpha",): not (self.num_experts and self.swiglu_limit),
            ("shared_expert_gate",): not (self.num_experts and self.shared_expert_size),
            ("full_kv_heads",): self.full_kv_heads == self.num_kv_heads,
            ("full_head_dim",): self.full_head_dim == self.head_dim,
            ("full_rope",): self.full_rope == self.rope,
        }
        for names in filter(unread.get, unread):
            changes |= {name: getattr(Config, name) for name in names}
        return replace(self, **changes)


def _check_integers(owner: object, *names: str, least: int = 1) -> None:
    for name in names:
        value = getattr(owner, name)
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
            raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")


def _check_numbers(owner: object, *names: str, above: float = 0) -> None:
    for name in names:
        value = getattr(owner, name)
        if not isinstance(value, Real) or not above < float(value) < math.inf:
            raise ValueError(f"{name} must be a finite number above {above}, got {value!r}")
