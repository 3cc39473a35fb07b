"""`mojax.load`, and what an engine reads from a model's folder besides its weights."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import jax.numpy as jnp
from jax.sharding import Mesh

from mojax.engine import backend
from mojax.engine.options import check_flag, check_integer
from mojax.models import Config, Decoder, checkpoint
from mojax.models.checkpoint.memory import offloaded_bytes
from mojax.models.checkpoint.outline import expert_matrices, offloaded_layers
from mojax.models.mesh import check_layout, make_mesh
from mojax.models.offload import on_host
from mojax.text import Tokenizer
from pallas_kernels import Implementation

Folder = str | os.PathLike[str]


@backend.without_users_mesh()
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
    backend.prepare()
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


@dataclass(frozen=True)
class Parallelism:
    """`LLM`'s arguments of the same names. None is a loaded model's own, or else one device."""

    tensor_parallel_size: int | None
    data_parallel_size: int | None
    enable_expert_parallel: bool | None

    def __post_init__(self) -> None:
        for name in ("tensor_parallel_size", "data_parallel_size"):
            if (size := getattr(self, name)) is not None:
                check_integer(name, size, 1)
        if self.enable_expert_parallel is not None:
            check_flag("enable_expert_parallel", self.enable_expert_parallel)

    def load_options(self, config: Config) -> dict[str, Any]:
        """What to pass to `load`. A layout that does not divide the model is refused."""
        data, tensor = int(self.data_parallel_size or 1), int(self.tensor_parallel_size or 1)
        check_layout(config, data, tensor, spread := bool(self.enable_expert_parallel))
        mesh = make_mesh(data, tensor) if data * tensor > 1 else None
        return {"mesh": mesh, "enable_expert_parallel": spread}

    def check_agrees(self, model: Decoder) -> None:
        """Refuse a layout other than that of a model already in memory."""
        layout = model.layout
        own = {
            "tensor_parallel_size": layout.size(layout.tensor),
            "data_parallel_size": layout.size(layout.data),
        }
        if layout.data or layout.tensor:  # a single device owns whole experts either way
            own["enable_expert_parallel"] = bool(layout.experts)
        for name, value in own.items():
            if (given := getattr(self, name)) not in (None, value):
                raise ValueError(
                    f"{name}={given} cannot be applied to a loaded model (this one has {value}): "
                    "pass mesh= and enable_expert_parallel= to mojax.load"
                )


def check_agrees(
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


def find_tokenizer(given: Folder | Tokenizer | None, folder: Folder | None) -> Tokenizer | None:
    """The tokenizer that was asked for, or else the one in the model's folder, if any."""
    if isinstance(given, Tokenizer):
        return given
    if isinstance(given, str | os.PathLike):
        return Tokenizer.from_folder(checkpoint.resolve(given, weights=False))
    if given is not None:
        raise ValueError(f"tokenizer must be a Hub name or a folder, not {type(given)}")
    return Tokenizer.from_folder(folder) if folder and Tokenizer.exists(folder) else None


def find_eos_ids(tokenizer: Tokenizer | None, folder: Folder | None, vocab_size: int) -> set[int]:
    """Every token that the model's files or its tokenizer call the end of a sequence."""
    ids = set(checkpoint.eos_token_ids(Path(folder))) if folder else set()
    if tokenizer and tokenizer.eos_token_id is not None:
        ids.add(tokenizer.eos_token_id)
    return {token for token in ids if 0 <= token < vocab_size}
