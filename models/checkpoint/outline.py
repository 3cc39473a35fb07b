"""A decoder before it has weights: the shape, the format and the place of each."""

import functools
import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, make_single_device_sharding

from pallas_kernels.quantized import quantize
from pallas_kernels.quantized.weight import FP8_BLOCK, Format

from ..config import Config
from ..decoder import Decoder
from ..mesh import TILE, check_layout
from ..quantized import QuantizedWeight
from ..sharding import variables_and_specs
from ..state import variables
from .names import Shape, stored_shape

type Parameter = Any  # an `nnx.Param`, or a `QuantizedWeight` in its place
type Formats = Callable[[str, Shape], Format | None]  # from a parameter's path and stored shape


def outline(
    config: Config,
    formats: Formats = lambda path, shape: None,
    cpu_offload_gb: float = 0,
    **options: Any,
) -> Decoder:
    """`Decoder(config, **options)` with `ShapeDtypeStruct`s, which have shardings, for arrays."""
    model: Decoder = nnx.eval_shape(lambda: Decoder(config, rngs=nnx.Rngs(0), **options))
    chosen = {path: formats(path, shape) for path, shape in stored_shapes(model).items()}
    for format in filter(None, set(chosen.values())):
        _check_layout(model, format)
    for path, (owner, name) in _owners(model).items():
        if format := chosen[path]:
            shapes = _quantized_shapes(getattr(owner, name).shape, format)
            weight = QuantizedWeight(shapes, owner.roles[name], model.dtype)
            weight.layout = model.layout
            setattr(owner, name, weight)
    mesh = model.layout.mesh
    for variable, spec in zip(*variables_and_specs(model), strict=True):
        _set_sharding(variable, NamedSharding(mesh, spec) if mesh else None)
    _offload(model, cpu_offload_gb)
    return model


def parameters_of(model: nnx.Module) -> dict[str, Parameter]:
    """Each parameter by its path, such as `layers.0.moe.down`."""
    return {path: getattr(*owner) for path, owner in _owners(model).items()}


def formats_of(model: Decoder) -> dict[str, Format]:
    """The format of each parameter that is quantized."""
    return {p: x.format for p, x in parameters_of(model).items() if isinstance(x, QuantizedWeight)}


def stored_shapes(model: Decoder) -> dict[str, Shape]:
    """The shape that each parameter has in a checkpoint."""
    return {p: stored_shape(p, x.shape, model.config) for p, x in parameters_of(model).items()}


def expert_matrices(model: Decoder) -> list[tuple[Parameter, Parameter]]:
    """What can be offloaded, for each sparse layer."""
    return [(layer.moe.gate_up, layer.moe.down) for layer in model.layers if layer.moe is not None]


def share_bytes(tree: Any) -> int:
    """The bytes that one device has of these arrays."""
    return sum(math.prod(shard_shape(x)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def shard_shape(x: Any) -> Shape:
    return x.sharding.shard_shape(x.shape) if x.sharding else x.shape


def default_device() -> Any:
    """Where new arrays go, which `jax.default_device` can change."""
    [device] = jax.device_put(np.float32(0)).devices()
    return device


def _owners(model: nnx.Module) -> dict[str, tuple[Any, str]]:
    found = {
        (*path, name): (module, name)
        for path, module in nnx.iter_modules(model)
        for name, value in vars(module).items()
        if isinstance(value, nnx.Param | QuantizedWeight)
    }
    return {".".join(map(str, path)): found[path] for path in sorted(found)}


@functools.cache
def _quantized_shapes(shape: Shape, format: Format) -> Any:
    return jax.eval_shape(lambda w: quantize(w, format), jax.ShapeDtypeStruct(shape, np.float32))


def _check_layout(model: Decoder, format: Format) -> None:
    layout, hidden = model.layout, model.config.hidden_size
    data, tensor = layout.size(layout.data), layout.size(layout.tensor)
    check_layout(model.config, data, tensor, bool(layout.experts), format)
    unit = {"fp8": 1, "fp8_block": FP8_BLOCK, "mxfp4": TILE}[format]
    if layout.fully_sharded and data > 1 and hidden % (data * unit):
        raise ValueError(
            f"fully_sharded needs a data axis that leaves whole blocks of {unit} of the hidden "
            f"size of {hidden} for these {format} weights, not one of {data}"
        )


def _offload(model: Decoder, gb: float) -> None:
    """Put whole layers' experts on the host, evenly spaced, so that others hide their transfer."""
    if isinstance(gb, bool) or not isinstance(gb, Real) or not float(gb) >= 0:
        raise ValueError(f"cpu_offload_gb must be a number of at least 0, got {gb!r}")
    if not gb:
        return
    if model.layout.fully_sharded and model.layout.data:
        raise ValueError("cpu_offload_gb cannot be combined with fully_sharded")
    if not (layers := expert_matrices(model)):
        raise ValueError(f"cpu_offload_gb={gb} offloads experts, but the model has none")
    sizes = [share_bytes(layer) for layer in layers]
    for count in range(1, len(layers) + 1):
        chosen = [len(layers) * (i + 1) // count - 1 for i in range(count)]
        if sum(sizes[i] for i in chosen) >= gb * 1e9:
            break
    own = None if model.layout.mesh else make_single_device_sharding(default_device())
    for variable in variables([layers[i] for i in chosen]):
        sharding = own or variable.get_value().sharding
        _set_sharding(variable, sharding.with_memory_kind("pinned_host"))


def _set_sharding(variable: Any, sharding: Any) -> None:
    variable.set_value(jax.ShapeDtypeStruct(variable.shape, variable.dtype, sharding=sharding))
