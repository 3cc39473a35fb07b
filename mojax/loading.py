"""`mojax.load`, and what an engine reads from a model's folder besides its weights."""

import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import jax.numpy as jnp
from jax.sharding import Mesh

from mojax import compat
from mojax.engine import sizing
from mojax.models import Config, Decoder, checkpoint, hosts
from mojax.models.checkpoint.memory import (
    Budget,
    Foreseen,
    NoRoomError,
    Outliner,
    offloaded_bytes,
    size_text,
)
from mojax.models.checkpoint.metadata import GENERATION_CONFIG, read_scheme, sampling_defaults
from mojax.models.checkpoint.outline import expert_matrices, offloaded_layers, share_bytes
from mojax.models.mesh import TENSOR, check_layout, make_mesh
from mojax.models.offload import on_host
from mojax.options import DEFAULT_MEMORY_SHARE, EngineOptions
from mojax.params import SamplingParams
from mojax.text import Tokenizer
from pallas_kernels import Implementation

Folder = str | os.PathLike[str]

_SHORTEST_ADVICE = 1024  # tokens of a request or a cache
_SMALL_STEP = 2048  # tokens


@hosts.without_users_mesh()
def load(
    name_or_folder: Folder,
    *,
    mesh: Mesh | None = None,
    enable_expert_parallel: bool = False,
    fully_sharded: bool = False,
    dtype: Any = "auto",
    quantization: str | None = None,
    cpu_offload_gb: float = 0,
    revision: str | None = None,
    implementation: Implementation = "auto",
    load_format: Literal["auto", "dummy"] = "auto",
    progress: Callable[[int, int], None] | None = None,
) -> Decoder:
    """Load a model from the Hugging Face Hub or a folder.

    On a `mesh`, each tensor goes straight to its shards, in the layout that `Decoder` describes.
    `quantization="fp8"` quantizes while loading; a quantized checkpoint needs no argument.
    `cpu_offload_gb` of each device's expert weights, in whole layers, stay in pinned host memory.
    With `load_format="dummy"` only config.json is read, and the weights are random.
    `progress` is called with the bytes loaded and the total.
    """
    compat.prepare()
    return checkpoint.load(
        name_or_folder,
        mesh=mesh,
        enable_expert_parallel=enable_expert_parallel,
        fully_sharded=fully_sharded,
        dtype=dtype,
        quantization=quantization,
        cpu_offload_gb=cpu_offload_gb,
        revision=revision,
        implementation=implementation,
        load_format=load_format,
        progress=progress,
    )


def inspect_model(model: object, options: EngineOptions) -> tuple[Folder | None, Config]:
    """A model's folder and config. It refuses options that do not fit, and reads no weights."""
    folder: Folder | None
    if isinstance(model, Decoder):
        compat.check_can_run(model.implementation)
        _check_agrees(model, **options.for_loading())
        _check_layout_agrees(options, model)
        folder, config, dtype = model.source, model.config, model.dtype
    elif isinstance(model, str | os.PathLike):
        compat.check_can_run(options.implementation)
        folder = checkpoint.resolve(model, revision=options.revision, weights=False)
        config = checkpoint.read_config(folder)
        dtype = checkpoint.choose_dtype(options.dtype, folder)
    else:
        raise ValueError(f"model must be a Hub name, a folder or a Decoder, not {type(model)}")
    sizing.check_model(options, config, dtype)
    return folder, config


def layout_options(options: EngineOptions, config: Config, folder: Folder) -> dict[str, Any]:
    """What to pass to `load`. A layout that does not divide the model is refused."""
    data, tensor = int(options.data_parallel_size or 1), int(options.tensor_parallel_size or 1)
    spread, scheme = bool(options.enable_expert_parallel), read_scheme(Path(folder))
    check_layout(config, data, tensor, spread, scheme.format if scheme else None)
    mesh = make_mesh(data, tensor) if data * tensor > 1 else None
    return {"mesh": mesh, "enable_expert_parallel": spread}


def _check_layout_agrees(options: EngineOptions, model: Decoder) -> None:
    """Refuse a layout other than that of a model already in memory."""
    layout = model.layout
    own = {
        "tensor_parallel_size": layout.size(layout.tensor),
        "data_parallel_size": layout.size(layout.data),
    }
    if layout.data or layout.tensor:  # a single device owns whole experts either way
        own["enable_expert_parallel"] = bool(layout.experts)
    for name, value in own.items():
        if (given := getattr(options, name)) not in (None, value):
            raise ValueError(
                f"{name}={given} cannot be applied to a loaded model (this one has {value}): "
                "pass mesh= and enable_expert_parallel= to mojax.load"
            )


@dataclass(frozen=True)
class EngineBudget(Budget):
    """Room for the weights and for an engine with these options."""

    options: EngineOptions
    reserve = 0.01

    def check(self, name: str, model: Decoder, device: Any) -> None:
        """Size the engine as it will size itself, on the device as the weights will leave it."""
        super().check(name, model, device)
        if hosts.are_several(
            model.layout.mesh
        ):  # they size it together, and no host may stop alone
            return
        resident = share_bytes(model) - offloaded_bytes(model)
        loaded: Any = Foreseen(device, resident)
        try:
            sizing.fit_limits(self.options, model, loaded)
        except NoRoomError as error:
            message = f"once {size_text(resident)} of the weights of {name} are loaded, {error}"
            raise NoRoomError(message, error.missing) from None

    def remedies(self, model: Decoder, device: Any, outline_with: Outliner) -> Iterator[str]:
        """First the changes to the engine, which leave the weights as they are."""
        options, share = self.options, DEFAULT_MEMORY_SHARE

        def advice(changes: dict[str, Any], device: Any = device) -> str | None:
            try:
                EngineBudget(replace(options, **changes)).check_with_reserve(model, device)
            except ValueError:
                return None
            return " and ".join(f"{option}={value!r}" for option, value in changes.items())

        larger = {"gpu_memory_utilization": share} if options.gpu_memory_utilization < share else {}
        if larger and (found := advice(larger)):
            yield found
        elif (growth := share / compat.pool_share()) > 1:
            found = advice(larger, Foreseen(device, growth=growth))
            if found is not None:
                pool = f"{compat.POOL_VARIABLE}={share} set before JAX starts"
                yield f"{found} and {pool}" if found else pool
        yield from itertools.islice(filter(None, map(advice, self._shorter())), 1)
        for name, value in ("max_num_batched_tokens", _SMALL_STEP), ("kv_cache_dtype", "fp8"):
            if found := advice({name: value}):
                yield found
        yield from super().remedies(model, device, outline_with)

    def mesh_text(self, mesh: Mesh) -> str:
        """A mesh in the words of `LLM`'s arguments."""
        return f"tensor_parallel_size={mesh.shape[TENSOR]}"

    def _shorter(self) -> Iterator[dict[str, int]]:
        """The given lengths, cut to ever smaller powers of two."""
        names = "kv_cache_tokens", "max_model_len"
        given = {name: int(getattr(self.options, name) or 0) for name in names}
        tokens = 1 << (max(given.values()) - 1).bit_length()
        while (tokens := tokens // 2) >= _SHORTEST_ADVICE:
            yield {name: tokens for name in names if given[name] > tokens}


def _check_agrees(
    model: Decoder,
    *,
    dtype: Any,
    quantization: str | None,
    cpu_offload_gb: float,
    revision: str | None,
    implementation: str,
    load_format: str,
) -> None:
    """Refuse loading options that a model already in memory does not meet."""
    own_dtype = jnp.dtype(model.dtype)
    formats = (None, model.quantization, model.quantization == "fp8" and "compressed-tensors")
    conflicts = {
        f"quantization={quantization!r}": quantization not in formats,
        f"cpu_offload_gb={cpu_offload_gb!r}": bool(cpu_offload_gb)
        and [*map(on_host, expert_matrices(model))] != offloaded_layers(model, cpu_offload_gb),
        f"dtype={dtype!r}": dtype not in ("auto", own_dtype.name, own_dtype, model.dtype),
        f"implementation={implementation!r}": implementation not in ("auto", model.implementation),
        f"revision={revision!r}": revision is not None,
        f"load_format={load_format!r}": load_format != "auto",
    }
    for option, conflict in conflicts.items():
        if conflict:
            raise ValueError(
                f"{option} cannot be applied to a loaded model (this one has dtype {own_dtype}, "
                f"quantization {model.quantization!r}, {offloaded_bytes(model) / 1e9:.1f} GB "
                f"offloaded and implementation {model.implementation!r}): pass it to mojax.load"
            )


def find_tokenizer(given: Any, folder: Folder | None) -> Tokenizer | None:
    """The tokenizer that was asked for, or else the one in the model's folder, if any."""
    if isinstance(given, Tokenizer):
        return given
    if hasattr(given, "backend_tokenizer"):  # transformers', which is slow to import
        return Tokenizer(given)
    if isinstance(given, str | os.PathLike):
        return Tokenizer.from_folder(checkpoint.resolve(given, weights=False))
    if given is not None:
        raise ValueError(
            f"tokenizer must be a Hub name, a folder or one of transformers', not {type(given)}"
        )
    return Tokenizer.from_folder(folder) if folder and Tokenizer.exists(folder) else None


def find_eos_ids(tokenizer: Tokenizer | None, folder: Folder | None, vocab_size: int) -> set[int]:
    """The tokens that end a sequence, by the model's files and its tokenizer."""

    def is_special(token: int) -> bool:
        if tokenizer is None or token >= vocab_size:
            return False
        return tokenizer.decode([token]) != tokenizer.decode([token], skip_special_tokens=True)

    own = tokenizer.eos_token_id if tokenizer else None
    ids = checkpoint.eos_token_ids(folder, own, is_special) if folder else [own]
    return {token for token in ids if token is not None and 0 <= token < vocab_size}


def find_sampling_defaults(source: Folder, folder: Folder | None) -> dict[str, Any]:
    """The `SamplingParams` arguments that `generation_config` gives a model from this folder."""
    if source == "vllm" or (source == "auto" and folder is None):
        return {}
    path = Path(str(folder) if source == "auto" else source, GENERATION_CONFIG)
    if source == "auto" and not path.exists():
        return {}
    defaults = sampling_defaults(path.parent)
    try:
        SamplingParams(**defaults)
    except ValueError as error:
        raise ValueError(f"{path}: {error}; generation_config='vllm' ignores that file") from None
    return defaults
