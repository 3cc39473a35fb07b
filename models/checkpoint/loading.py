"""From a checkpoint to a decoder whose weights are on the device."""

import functools
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, Sharding
from jax.typing import DTypeLike

from pallas_kernels import Implementation

from ..config import Config
from ..decoder import Decoder
from ..sharding import variables_and_specs
from .dummy import draw_weights
from .hub import Progress, download_weights, resolve
from .memory import check_fits
from .metadata import CONFIG, read_config, read_family, stated_dtype
from .names import match_tensors
from .shards import place, read_shard
from .tensors import find_tensors

DTYPES = ("bfloat16", "float16", "float32")
DTYPE_ALIASES = {"half": "float16", "float": "float32"}  # vLLM's


def load(
    name_or_folder: str | os.PathLike[str],
    *,
    mesh: Mesh | None = None,
    enable_expert_parallel: bool = False,
    fully_sharded: bool = False,
    dtype: DTypeLike = "auto",
    revision: str | None = None,
    implementation: Implementation = "auto",
    load_format: Literal["auto", "dummy"] = "auto",
    progress: Progress | None = None,
    download_progress: Progress | None = None,
) -> Decoder:
    """Load a model from the Hub or from a folder.

    `dtype="auto"` is the one that the checkpoint states, or bfloat16. `load_format="dummy"`
    needs only config.json, and draws random weights. Both callbacks get bytes done and in all.
    A model that is unsupported or too large is refused before its weights are downloaded, and a
    faulty checkpoint before they are loaded.
    """
    if load_format not in ("auto", "dummy"):
        raise ValueError(f"load_format must be 'auto' or 'dummy', got {load_format!r}")
    folder = resolve(name_or_folder, revision=revision, weights=False)
    config = read_config(folder)
    chosen = _choose_dtype(dtype, folder)
    model: Decoder = nnx.eval_shape(
        lambda: Decoder(
            config,
            mesh=mesh, enable_expert_parallel=enable_expert_parallel, fully_sharded=fully_sharded,
            dtype=chosen, implementation=implementation, rngs=nnx.Rngs(0),
        )
    )  # fmt: skip
    parameters = {".".join(map(str, p)): x for p, x in nnx.to_flat_state(nnx.state(model))}
    shardings = _shardings(model, parameters)
    stored = {path: _stored_shape(path, x.shape, config) for path, x in parameters.items()}
    check_fits(
        str(name_or_folder), [(x.shape, shardings[p]) for p, x in parameters.items()], chosen
    )
    total = sum(math.prod(x.shape) for x in parameters.values()) * chosen.itemsize

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        readers: Iterator[tuple[str, Callable[..., Any]]]
        if load_format == "dummy":
            readers = ((path, x.__getitem__) for path, x in draw_weights(stored, chosen))
        else:
            download_weights(name_or_folder, folder, download_progress)
            found = match_tensors(stored, find_tensors(folder), config, read_family(folder), folder)
            read = functools.partial(read_shard, dtype=chosen, pool=pool)
            readers = ((p, functools.partial(read, found[p], stored[p])) for p in found)
        done = 0
        for path, reader in readers:
            weight = place(reader, parameters[path].shape, shardings[path])
            parameters[path].set_value(weight)
            done += weight.nbytes
            if progress:
                progress(done, total)
    model.source = str(folder)
    return model


def _shardings(model: Decoder, parameters: dict[str, nnx.Param]) -> dict[str, Sharding | None]:
    """Where each parameter goes. None is the default device."""
    mesh = model.layout.mesh
    specs = {id(variable): spec for variable, spec in zip(*variables_and_specs(model))}
    return {p: NamedSharding(mesh, specs[id(x)]) if mesh else None for p, x in parameters.items()}


def _stored_shape(path: str, shape: tuple[int, ...], config: Config) -> tuple[int, ...]:
    """A parameter's shape without the rows that pad a vocabulary."""
    return (config.vocab_size, *shape[1:]) if path in ("embedding.weight", "head.weight") else shape


def _choose_dtype(dtype: DTypeLike, folder: Path) -> np.dtype:
    automatic = isinstance(dtype, str) and dtype == "auto"
    wanted = stated_dtype(folder).removeprefix("torch.") if automatic else dtype
    try:
        name = jnp.dtype(DTYPE_ALIASES.get(str(wanted), wanted)).name
    except TypeError:
        name = None
    if name not in DTYPES:
        origin = f" from {folder / CONFIG}" if automatic else ""
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, got {wanted!r}{origin}")
    return jnp.dtype(name)
