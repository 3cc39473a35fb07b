"""From a checkpoint to a decoder whose weights are on the device."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from pallas_kernels import Implementation

from .. import hosts
from ..changes import Frozen
from ..decoder import Decoder
from ..families.naming import Shape
from ..mesh import DATA, TENSOR, check_layout
from ..offload import on_host
from ..quantized import QuantizedWeight
from .dummy import draw_weights
from .formats import Coding, can_take, choose_scheme, formats_under, rounding_under
from .hub import Progress, download_weights, keep_for_offline, resolve
from .matching import Matched, Stored, match_tensors
from .metadata import CONFIG, read_config, read_family, read_scheme, stated_dtype
from .outline import (
    Outliner,
    Parameter,
    coding_of,
    codings_of,
    formats_of,
    outline,
    parameters_of,
    stored_shapes,
    total_bytes,
)
from .overrides import overridden
from .readers import dequantizing, from_files, quantizing
from .repacking import exact_form, repacking
from .shards import Reader, close_gap, place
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
    quantization: str | None = None,
    cpu_offload_gb: float = 0,
    revision: str | None = None,
    download_dir: str | os.PathLike[str] | None = None,
    hf_overrides: dict[str, Any] | None = None,
    implementation: Implementation = "auto",
    load_format: Literal["auto", "dummy"] = "auto",
    progress: Progress | None = None,
    download_progress: Progress | None = None,
    admit: Callable[[str, Outliner], Decoder] = lambda name, outline_with: outline_with(),
) -> Decoder:
    """Load a model from the Hub or from a folder.

    `dtype="auto"` is the one that the checkpoint states, or bfloat16. `load_format="dummy"`
    needs only config.json, and draws random weights. Both callbacks get bytes done and in all.
    An unsupported model is refused before its weights are downloaded, and a faulty checkpoint
    before they are loaded. `admit` gives the outline to fill, or refuses one that is too large.
    On a mesh of several hosts, all call this, and what one refuses is raised on all.
    """
    # Each block ends before a longer one, so that no host reads on after another has given up.
    together = functools.partial(hosts.agreeing, "checkpoints", hosts.are_several(mesh))
    name = str(name_or_folder)
    with together() as alike:
        if load_format not in ("auto", "dummy"):
            raise ValueError(f"load_format must be 'auto' or 'dummy', got {load_format!r}")
        snapshot = resolve(
            name_or_folder, revision=revision, weights=False, download_dir=download_dir
        )
        folder = overridden(snapshot, hf_overrides)
        options: dict[str, Any] = {
            "mesh": mesh,
            "enable_expert_parallel": enable_expert_parallel,
            "fully_sharded": fully_sharded,
            "dtype": choose_dtype(dtype, folder),
            "quantization": quantization,
            "cpu_offload_gb": cpu_offload_gb,
            "implementation": implementation,
        }
        model = admit(name, functools.partial(read_outline, folder, **options))
        alike += model.config, options["dtype"], bool(enable_expert_parallel), bool(fully_sharded)

    with together() as alike:
        found, formats = Matched({}, {}), {}
        if load_format == "auto":
            download_weights(name_or_folder, snapshot, download_progress)
            overridden(snapshot, hf_overrides)  # which links the new files
            scheme, family, tensors = read_scheme(folder), read_family(folder), find_tensors(folder)
            shapes = stored_shapes(model)
            found = match_tensors(shapes, tensors, model.config, family, scheme, folder)
            stored = found.parameters.items()
            formats = {p: c for p, x in stored if (c := x.coding) and can_take(p, c.format)}
            stated = formats_under(scheme, family)
            is_as_stated = all(formats.get(p) == stated(p, shape) for p, shape in shapes.items())
            if scheme and not (formats and is_as_stated):  # the tensors know better
                model = admit(name, functools.partial(_as_stored, folder, formats, **options))
        alike += codings_of(model), {i: x.tolist() for i, x in found.cache_scales.items()}

    with together():
        readers = _read(model, found.parameters) if load_format == "auto" else _drawn(model)
        _fill(model, readers, progress, formats)
        for layer, scales in found.cache_scales.items():
            model.layers[layer].attention.cache_scales = _replicated(scales, model)
    if load_format == "auto":
        keep_for_offline(name_or_folder, revision, snapshot)
    model.source = str(folder)
    return model


def read_outline(
    folder: Path, *, dtype: DTypeLike = "auto", quantization: str | None = None, **options: Any
) -> Decoder:
    """The `outline` of what `load` gives with these options, from config.json alone."""
    config, scheme = read_config(folder), choose_scheme(read_scheme(folder), quantization)
    if scheme and isinstance(mesh := options.get("mesh"), Mesh):
        # The decoder's own refusal would list layouts that only plain weights can take.
        sizes = mesh.shape.get(DATA, 1), mesh.shape.get(TENSOR, 1)
        check_layout(config, *sizes, bool(options.get("enable_expert_parallel")), scheme.format)
    family, dtype = read_family(folder), choose_dtype(dtype, folder)
    formats, rounding = formats_under(scheme, family), rounding_under(scheme, family)
    model = outline(config, formats, rounds_rows=rounding, dtype=dtype, **options)
    if scheme and scheme.method == "int4" and not model.quantization:
        raise ValueError(
            "quantization='int4' takes experts whose rows are a multiple of 32 long on each "
            "device, and this model has none; 'fp8' takes dense projections too"
        )
    return model


def _as_stored(
    folder: Path, formats: dict[str, Coding], *, quantization: str | None, **options: Any
) -> Decoder:
    """The `outline` of tensors in these formats. With none, `quantization` acts while loading."""
    config = read_config(folder)
    scheme = choose_scheme(read_scheme(folder), quantization)  # which refuses a conflict
    if formats:
        rounding = rounding_under(scheme, read_family(folder))
        return outline(config, lambda path, _: formats.get(path), rounds_rows=rounding, **options)
    return outline(config, formats_under(choose_scheme(None, quantization)), **options)


def _replicated(values: np.ndarray, model: Decoder) -> Frozen:
    like = jax.ShapeDtypeStruct(values.shape, values.dtype, sharding=model.layout.sharding())
    return Frozen(place(lambda index, device: values, like, values.shape))


def _drawn(model: Decoder) -> Iterator[tuple[str, Reader]]:
    parameters = parameters_of(model)

    def reader(path: str, weight: jax.Array) -> tuple[str, Reader]:
        like = parameters[path]
        return path, _from_plain(lambda index, device: weight[index].astype(like.dtype), like)

    # A generator would keep each weight alive while `_fill` closes its gap.
    return itertools.starmap(reader, draw_weights(stored_shapes(model), model.dtype))


def _read(model: Decoder, found: dict[str, Stored]) -> Iterator[tuple[str, Reader]]:
    shapes = stored_shapes(model)
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        for path, parameter in parameters_of(model).items():
            yield path, _reader(found[path], shapes[path], parameter, pool)


def _reader(stored: Stored, shape: Shape, parameter: Parameter, pool: ThreadPoolExecutor) -> Reader:
    dtype, is_kept = jnp.dtype(parameter.dtype), isinstance(parameter, QuantizedWeight)
    if stored.packed:
        kept = (coding_of(parameter), parameter.shape) if is_kept else None
        coding, padded = kept or exact_form(stored, shape)
        read = repacking(stored.packed, shape, coding, padded, pool)
    else:
        read = from_files(stored, shape, dtype, pool)
    if not stored.format:
        return _from_plain(read, parameter)
    return read if is_kept else dequantizing(read, shape, dtype)


def _from_plain(read: Reader, parameter: Parameter) -> Reader:
    if isinstance(parameter, QuantizedWeight):
        return quantizing(read, coding_of(parameter), parameter.shape)
    return read


def _fill(
    model: Decoder,
    readers: Iterator[tuple[str, Reader]],
    progress: Progress | None,
    stored: Mapping[str, Coding],
) -> None:
    parameters, shapes = parameters_of(model), stored_shapes(model)
    # Of the quantized weights, only those that are stored in FP8 reach the device as they are.
    in_fp8 = {path for path, coding in stored.items() if coding.format.startswith("fp8")}
    converted = formats_of(model).keys() - in_fp8
    done, total = 0, total_bytes(model)
    for path, read in readers:
        parameter = parameters[path]
        parameter.set_value(place(read, parameter.get_value(), shapes[path]))
        del read  # and with it, what the weight was converted from
        if path in converted and not on_host(parameter):
            parameter.set_value(jax.tree.map(close_gap, parameter.get_value()))
        done += total_bytes(parameter)
        if progress:
            progress(done, total)


def choose_dtype(dtype: DTypeLike, folder: Path) -> np.dtype:
    """The dtype that `load` takes `dtype` to mean."""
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
