"""A decoder before it has weights: the shape, the format and the place of each."""

import dataclasses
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

from ..changes import Frozen, variables
from ..config import Config
from ..decoder import Decoder
from ..families.naming import Shape
from ..mesh import TILE, check_layout
from ..moe import moe_in
from ..offload import host_sharding
from ..quantized import QuantizedWeight
from ..sharding import variables_and_specs
from .formats import Formats

type Parameter = Any  # an `nnx.Param` or a `Frozen`, or a `QuantizedWeight` in its place
type Outliner = Callable[..., Decoder]  # the outline of a load, with any changes to its arguments


def outline(
    config: Config,
    formats: Formats = lambda path, shape: None,
    cpu_offload_gb: float = 0,
    rounds_rows: Callable[[str, Shape], bool] = lambda path, shape: True,
    **options: Any,
) -> Decoder:
    """`Decoder(config, **options)` with `ShapeDtypeStruct`s, which have shardings, for arrays."""
    model: Decoder = nnx.eval_shape(lambda: Decoder(config, rngs=nnx.Rngs(0), **options))
    stored = stored_shapes(model)
    chosen = {path: formats(path, shape) for path, shape in stored.items()}
    for used in filter(None, set(chosen.values())):
        _check_layout(model, used)
    for path, (owner, name) in _owners(model).items():
        if format := chosen[path]:
            shapes = _quantized_shapes(getattr(owner, name).shape, format)
            shapes = dataclasses.replace(shapes, rounds_rows=rounds_rows(path, stored[path]))
            weight = QuantizedWeight(shapes, owner.roles[name], model.dtype)
            weight.layout = model.layout
            setattr(owner, name, weight)
    mesh = model.layout.mesh
    for variable, spec in zip(*variables_and_specs(model), strict=True):
        _set_sharding(variable, NamedSharding(mesh, spec) if mesh else None)
    for layer, moves in zip(expert_matrices(model), offloaded_layers(model, cpu_offload_gb)):
        for variable in variables(layer) if moves else []:
            where = variable.get_value().sharding or make_single_device_sharding(default_device())
            _set_sharding(variable, host_sharding(where))
    return model


def parameters_of(model: nnx.Module) -> dict[str, Parameter]:
    """Each parameter, trained or `Frozen`, by its path, such as `layers.0.moe.down`."""
    return {path: getattr(*owner) for path, owner in _owners(model).items()}


def formats_of(model: Decoder) -> dict[str, Format]:
    """The format of each parameter that is quantized."""
    return {p: x.format for p, x in parameters_of(model).items() if isinstance(x, QuantizedWeight)}


def stored_shapes(model: Decoder) -> dict[str, Shape]:
    """The shape that each parameter has in a checkpoint."""
    return {p: _stored_shape(p, x.shape, model.config) for p, x in parameters_of(model).items()}


def expert_matrices(model: Decoder) -> list[tuple[Parameter, Parameter]]:
    """What can be offloaded, for each sparse layer."""
    return [(moe.gate_up, moe.down) for moe in map(moe_in, model.layers) if moe is not None]


def offloaded_layers(model: Decoder, gb: float) -> list[bool]:
    """Which sparse layers hold `gb`. They are evenly spaced, so that the others hide transfers."""
    if isinstance(gb, bool) or not isinstance(gb, Real) or not float(gb) >= 0:
        raise ValueError(f"cpu_offload_gb must be a number of at least 0, got {gb!r}")
    sizes = [share_bytes(layer) for layer in expert_matrices(model)]
    if gb and model.layout.fully_sharded and model.layout.data:
        raise ValueError("cpu_offload_gb cannot be combined with fully_sharded")
    if gb and not sizes:
        raise ValueError(f"cpu_offload_gb={gb} offloads experts, but the model has none")
    for count in range(len(sizes) + 1):
        chosen = {len(sizes) * (i + 1) // count - 1 for i in range(count)}
        if sum(sizes[i] for i in chosen) >= gb * 1e9:
            break
    return [i in chosen for i in range(len(sizes))]


def total_bytes(tree: Any) -> int:
    """The bytes of these arrays, whole."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def share_bytes(tree: Any) -> int:
    """The bytes that one device has of these arrays."""
    return sum(math.prod(shard_shape(x)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def shard_shape(x: Any) -> Shape:
    sharding = getattr(x, "sharding", None)  # a NumPy array has none
    return sharding.shard_shape(x.shape) if sharding else x.shape


def default_device() -> Any:
    """Where new arrays go, which `jax.default_device` can change."""
    [device] = jax.device_put(np.float32(0)).devices()
    return device


def _stored_shape(path: str, shape: Shape, config: Config) -> Shape:
    """A parameter's shape without the zeros that let devices share it."""
    if path in ("embedding.weight", "head.weight"):
        return config.vocab_size, *shape[1:]
    if path.endswith(("moe.gate_up", "moe.gate_up_bias", "moe.down")):
        return *shape[:2], config.expert_size, *shape[3:]
    return shape


def _owners(model: nnx.Module) -> dict[str, tuple[Any, str]]:
    found = {
        (*path, name): (module, name)
        for path, module in nnx.iter_modules(model)
        if not isinstance(module, QuantizedWeight)
        for name, value in vars(module).items()
        # A checkpoint may or may not have the cache's scales, and a new model has none.
        if isinstance(value, nnx.Param | Frozen | QuantizedWeight) and name != "cache_scales"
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


def _set_sharding(variable: Any, sharding: Any) -> None:
    variable.set_value(jax.ShapeDtypeStruct(variable.shape, variable.dtype, sharding=sharding))
