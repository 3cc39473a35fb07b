"""A sparse layer: a router and its experts."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from pallas_kernels import ClampedSwiglu, Implementation, fused_moe
from pallas_kernels.moe import moe_add_rms_norm
from pallas_kernels.quantized import Weight
from pallas_kernels.route import norm_and_route

from . import offload, sharding
from .attention import Context
from .expert_parallel import send_to_experts
from .layers import MLP, AddNorm, normal, zeros
from .router import Router, settle
from .routing import Routed
from .sharding import Layout, Roles, Sharded
from .state import apply_changes, with_changes


class SharedExpert(MLP):
    """An expert for every token, which weighs its own output."""

    def __init__(self, hidden_size: int, width: int, **options: Any) -> None:
        super().__init__(hidden_size, width, bias=False, **options)
        self.gate = normal((1, hidden_size), options["dtype"], options["rngs"])

    def __call__(self, x: jax.Array, *, summed: bool = True) -> jax.Array:
        """The output in float32: whole, or this device's part of the sum."""
        logit = (x.astype(jnp.float32) * self.gate[...]).sum(1, keepdims=True)
        down = self.down if summed else self.down.product
        return jax.nn.sigmoid(logit) * down(self.activate(x))


class MoE(Sharded):
    """Top-k SwiGLU experts. No token is dropped.

    With a `mesh` and its `expert_axis`, each device along that axis owns whole experts.
    Zeros widen the experts to `padded_size`, which changes no result.
    """

    def __init__(
        self,
        hidden_size: int,
        expert_size: int,
        num_experts: int,
        experts_per_token: int,
        *,
        normalize: bool = True,
        router_bias: bool = False,
        bias: bool = False,
        activation: ClampedSwiglu | None = None,
        shared_expert_size: int = 0,
        padded_size: int | None = None,
        mesh: Mesh | None = None,
        expert_axis: str | tuple[str, ...] | None = None,
        dtype: DTypeLike = jnp.float32,
        implementation: Implementation = "auto",
        rngs: nnx.Rngs,
    ) -> None:
        layout = _own_layout(mesh, expert_axis, num_experts)
        self.implementation = implementation
        self.activation = activation
        options: dict[str, Any] = {"dtype": dtype, "implementation": implementation, "rngs": rngs}
        self.router = Router(
            hidden_size, num_experts, experts_per_token,
            normalize=normalize, bias=router_bias, **options,
        )  # fmt: skip
        self.gate_up = normal((num_experts, 2, expert_size, hidden_size), dtype, rngs)
        self.down = normal((num_experts, hidden_size, expert_size), dtype, rngs)
        width = padded_size or expert_size
        if width > expert_size:
            widths = (0, 0), (0, 0), (0, width - expert_size)
            self.gate_up.set_value(jnp.pad(self.gate_up[...], (*widths, (0, 0))))
            self.down.set_value(jnp.pad(self.down[...], widths))
        self.gate_up_bias = zeros((num_experts, 2, width), dtype) if bias else None
        self.down_bias = zeros((num_experts, hidden_size), dtype) if bias else None
        self.shared = (
            SharedExpert(hidden_size, shared_expert_size, **options) if shared_expert_size else None
        )
        layout.apply(self)

    @property
    def roles(self) -> Mapping[str, Roles]:
        return {
            "gate_up": ("experts", None, "expert_width", "hidden"),
            "down": ("experts", "hidden", "expert_width"),
            "gate_up_bias": ("experts", None, "expert_width"),
            "down_bias": ("experts", None),
        }

    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        """Map `x` [..., hidden_size] to the same shape, in the experts' dtype.

        Where `mask` [...] is false, a token is padding: it may hold anything, and gives zeros.
        """
        if mask is not None and jnp.shape(mask) != x.shape[:-1]:
            raise ValueError(f"mask must be {list(x.shape[:-1])}; got {list(jnp.shape(mask))}")
        # Inside a caller's `shard_map`, only the axes that it leaves out can be Explicit.
        context = jax.sharding.get_abstract_mesh()
        mesh = context if context.manual_axes else self.layout.mesh
        if mesh is None or not mesh.explicit_axes:
            return self._flattened(x, mask)
        # On such a mesh, shardings are part of the types. The result keeps that of `x`.
        like = (
            NamedSharding(mesh, jax.typeof(x).sharding.spec),
            NamedSharding(mesh, PartitionSpec()),
        )
        flattened = partial(with_changes, MoE._flattened)
        auto = jax.sharding.auto_axes(flattened, axes=mesh.explicit_axes, out_sharding=like)
        # `shard_map` gives the wrong type to a scalar that `auto_axes` saves for the backward pass.
        y, changes = (jax.checkpoint(auto) if mesh.manual_axes else auto)(self, x, mask)
        apply_changes(self, changes)
        return y

    def _flattened(self, x: jax.Array, mask: jax.Array | None) -> jax.Array:
        layout, rows = self.layout, x.reshape(-1, x.shape[-1])
        is_live = jnp.ones(len(rows), bool) if mask is None else jnp.ravel(mask).astype(bool)
        arrays = layout.pad_batch(rows), layout.pad_batch(is_live)
        y = layout.call(MoE._on_device, self, *arrays, specs=(layout.batch, layout.batch))
        return y[: len(rows)].reshape(x.shape)

    def _on_device(self, x: jax.Array, is_live: jax.Array) -> jax.Array:
        whole = sharding.gather_weights(self, self.layout)
        x = jnp.where(is_live[:, None], x, 0).astype(self.down.dtype)
        weights, routed = settle(whole.router, whole.router(x), is_live, None)
        return whole._experts(x, weights, routed.ids, None)

    def forward(
        self,
        stream: jax.Array,
        branch: jax.Array,
        own_norm: AddNorm,
        norm: AddNorm,
        context: Context,
        replay: jax.Array | None,
    ) -> tuple[jax.Array, jax.Array, Routed]:
        """With `stream, x = own_norm(stream, branch)`: `norm(stream, self(x))`, and the routing.

        Padding touches no expert. The rows of `replay` [T, k] that start with an id of 0 or more
        take the place of the router's choices.
        """
        count, router = context.num_tokens, self.router
        is_plain = type(own_norm) is AddNorm and type(router) is Router
        is_whole = not (self.layout.tensor or self.layout.experts)
        if count is not None and is_plain and own_norm.implementation == router.implementation:
            gate_up = self.gate_up[...]
            stream, x, *chosen = norm_and_route(
                stream, branch, own_norm.weight[...], router.weight[...],
                gate_up=gate_up if is_whole and not offload.on_host(gate_up) else None,
                eps=own_norm.eps, scale=own_norm.scale, **router.options(),
            )  # fmt: skip
        else:
            stream, x = own_norm(stream, branch)
            chosen = list(router(x))
        weights, routed = settle(router, chosen, context.is_live, replay)
        if type(norm) is AddNorm and is_whole:
            stream, x = moe_add_rms_norm(
                x, *self._matrices(routed.ids, count), weights, routed.ids,
                self._add_shared(stream, x, norm.scale), norm.weight[...],
                eps=norm.eps, scale=norm.scale, num_tokens=count, **self._options(),
            )  # fmt: skip
        else:
            stream, x = norm(stream, self._experts(x, weights, routed.ids, count))
        return stream, x, routed._replace(ids=_without_padding(routed.ids, count))

    def _experts(
        self, x: jax.Array, weights: jax.Array, ids: jax.Array, count: jax.Array | None
    ) -> jax.Array:
        """The weighted sum of the chosen experts, wherever those are, and the shared one."""
        tensor, spread = self.layout.tensor, sharding.live(self.layout.experts)

        def local(x: jax.Array, weights: jax.Array, ids: jax.Array, rows: Any) -> jax.Array:
            return fused_moe(
                x, *self._matrices(ids, None if count is None else rows), weights, ids,
                num_tokens=rows, fill=self.layout.size(spread) ** -1.0, **self._options(),
            )  # fmt: skip

        if not spread:
            y = local(x, weights, ids, count)
            if type(self.shared) is SharedExpert and self.shared.down.layout.tensor == tensor:
                both = y + self.shared(x, summed=False)  # so that one all-reduce serves both
                return sharding.psum(both.astype(y.dtype), tensor)
            return self._add_shared(sharding.psum(y, tensor), x)
        # The devices of a replica hold the same tokens, so each sends a part of them.
        own = sharding.share(x, tensor), sharding.share(weights, tensor)
        ids = sharding.share(_without_padding(ids, count), tensor, fill=-1)
        y = send_to_experts(local, *own, ids, spread, per_device=self.down.shape[0])
        return self._add_shared(sharding.all_gather(y, tensor)[: len(x)], x)

    def _matrices(self, ids: jax.Array, count: jax.Array | None) -> tuple[Weight, Weight]:
        """The experts' weights on the device. Generation, which has a `count`, may fetch fewer."""
        matrices = self.gate_up[...], self.down[...]
        if count is None or not offload.on_host(matrices):
            return offload.fetch(matrices)
        return offload.fetch_chosen(matrices, _without_padding(ids, count))

    def _options(self) -> dict[str, Any]:
        options = {"activation": self.activation, "implementation": self.implementation}
        if self.gate_up_bias is None or self.down_bias is None:
            return options
        # The devices that share an expert's width sum their outputs, so only one adds the bias.
        is_first = sharding.index(() if self.layout.experts else self.layout.tensor) == 0
        down_bias = self.down_bias[...] if is_first is True else self.down_bias[...] * is_first
        return options | {"biases": (self.gate_up_bias[...], down_bias)}

    def _add_shared(self, y: jax.Array, x: jax.Array, scale: float = 1.0) -> jax.Array:
        return y if self.shared is None else (y + scale * self.shared(x)).astype(y.dtype)


def _without_padding(ids: jax.Array, count: jax.Array | None) -> jax.Array:
    return ids if count is None else jnp.where(jnp.arange(len(ids))[:, None] < count, ids, -1)


def _own_layout(mesh: Mesh | None, axis: str | tuple[str, ...] | None, experts: int) -> Layout:
    """In someone else's mesh, the tokens are split over all axes, and the experts over `axis`."""
    if mesh is None and axis is None:
        return Layout()
    axes = (axis,) if isinstance(axis, str) else tuple(axis or ())
    if mesh is None or not axes or not set(axes) <= set(mesh.axis_names):
        raise ValueError(f"expert_axis must name an axis of the mesh; got {axis!r} and {mesh}")
    layout = Layout(mesh=mesh, data=tuple(mesh.axis_names), experts=axes)
    if experts % layout.size(axes):
        raise ValueError(
            f"the {experts} experts cannot be shared by the {layout.size(axes)} devices of {axis!r}"
        )
    return layout
