"""From a checkpoint to a decoder whose weights are on the device."""

import math
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from pallas_kernels import Implementation

from ..decoder import Decoder
from .dummy import draw_weights
from .hub import Progress, download_weights, resolve
from .memory import check_fits
from .metadata import CONFIG, read_config, read_family, stated_dtype
from .names import match_tensors
from .tensors import Tensor, find_tensors

DTYPES = ("bfloat16", "float16", "float32")
DTYPE_ALIASES = {"half": "float16", "float": "float32"}  # vLLM's
COPY_BLOCK = 1 << 24  # values that a thread copies at a time


def load(
    name_or_folder: str | os.PathLike[str],
    *,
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
    abstract = nnx.eval_shape(
        lambda: Decoder(config, dtype=chosen, implementation=implementation, rngs=nnx.Rngs(0))
    )
    structure, state = nnx.split(abstract)
    parameters = {".".join(map(str, path)): param for path, param in nnx.to_flat_state(state)}
    shapes = {path: param.shape for path, param in parameters.items()}
    total = sum(map(math.prod, shapes.values())) * chosen.itemsize
    check_fits(str(name_or_folder), total, chosen)

    if load_format == "dummy":
        weights = draw_weights(shapes, chosen)
    else:
        download_weights(name_or_folder, folder, download_progress)
        sources = match_tensors(shapes, find_tensors(folder), config, read_family(folder), folder)
        weights = _read_weights(sources, shapes, chosen)
    done = 0
    for path, weight in weights:
        parameters[path].set_value(weight)
        done += weight.nbytes
        if progress:
            progress(done, total)

    model: Decoder = nnx.merge(structure, jax.block_until_ready(state))
    model.source = str(folder)
    return model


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


def _read_weights(
    sources: Mapping[str, list[Tensor]], shapes: Mapping[str, tuple[int, ...]], dtype: np.dtype
) -> Iterator[tuple[str, jax.Array]]:
    """Each parameter with its values. The host holds one parameter at a time.

    A memory map is never handed to JAX: on a CPU the model could then share the file's pages,
    and would change or crash when the file is overwritten.
    """
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        for path, tensors in sources.items():
            weight = jax.device_put(_join(tensors, dtype, pool).reshape(shapes[path]))
            yield path, weight.block_until_ready()


def _join(tensors: list[Tensor], dtype: np.dtype, pool: ThreadPoolExecutor) -> np.ndarray:
    """The tensors' values end to end, cast to `dtype`."""
    joined = np.empty(sum(tensor.size for tensor in tensors), dtype)
    copies, offset = [], 0
    for tensor in tensors:
        target = joined[offset : offset + tensor.size]
        for start in range(0, tensor.size, COPY_BLOCK):
            copies.append(pool.submit(_copy, tensor, slice(start, start + COPY_BLOCK), target))
        offset += tensor.size
    for copy in copies:
        copy.result()
    return joined


def _copy(tensor: Tensor, block: slice, target: np.ndarray) -> None:
    source, target = tensor.map()[block], target[block]
    if source.dtype == target.dtype:
        # NumPy holds the GIL while it copies bfloat16, but not while it copies bytes.
        source, target = source.view(np.uint8), target.view(np.uint8)
    np.copyto(target, source, casting="unsafe")
