"""`mojax info`."""

import contextlib
import os
import platform
from importlib import metadata
from typing import TYPE_CHECKING, Annotated, Any, Literal

from rich import box
from rich.console import Console
from rich.table import Table
from typer import Argument, Option

import mojax

if TYPE_CHECKING:
    import jax

    from pallas_kernels.dispatch import Choice

PACKAGES = (
    "jax",
    "jaxlib",
    "jax-cuda13-plugin",
    "jax-cuda12-plugin",
    "nvidia-cudnn-cu13",
    "nvidia-cudnn-cu12",
    "flax",
    "huggingface_hub",
    "tokenizers",
)


def info(
    model: Annotated[
        str | None, Argument(help="A name on the Hub, or a folder. No weights are read.")
    ] = None,
    *,
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the Hub.")] = None,
    dtype: Annotated[
        Literal["bfloat16", "float16", "float32"], Option(help="The dtype to choose kernels for.")
    ] = "bfloat16",
    quantization: Annotated[
        str | None, Option(help="fp8 or int4: as if quantized while loading.")
    ] = None,
    kv_cache_dtype: Annotated[str, Option(help="fp8: as with an FP8 cache.")] = "auto",
    cpu_offload_gb: Annotated[float, Option(help="GB of experts in host memory.")] = 0,
) -> None:
    """Show the devices, the versions, and which implementation each operation gets, and why.

    The choices depend on shapes: a model's if one is named, else Qwen3-30B-A3B's.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the card may be in use
    import jax

    from mojax.bench.choices import QWEN3_30B_A3B, find_choices
    from mojax.memory import offloaded_bytes
    from mojax.models import checkpoint
    from mojax.models.checkpoint.formats import choose_scheme, formats_under
    from mojax.models.checkpoint.outline import outline, share_bytes

    options: dict[str, Any] = {"dtype": dtype, "cpu_offload_gb": cpu_offload_gb}
    if model is None:
        shapes = outline(QWEN3_30B_A3B, formats_under(choose_scheme(None, quantization)), **options)
    else:
        folder = checkpoint.resolve(model, revision=revision, weights=False)
        shapes = checkpoint.read_outline(folder, quantization=quantization, **options)
    choices = find_choices(shapes, kv_cache_dtype)
    for device in jax.devices():
        print(describe(device))
    known = {"mojax": mojax.__version__, "python": platform.python_version()} | versions(*PACKAGES)
    print(", ".join(f"{name} {version}" for name, version in known.items()))
    formats = f"{dtype} and {shapes.quantization}" if shapes.quantization else dtype
    size, offloaded = share_bytes(shapes) / 1e9, offloaded_bytes(shapes) / 1e9
    weights = f"{size:.1f} GB of weights" + (f", {offloaded:.1f} on the host" if offloaded else "")
    print(f"\nAt the shapes of {model or 'Qwen3-30B-A3B'}, in {formats} ({weights}):")
    Console(width=110, markup=False).print(_table(choices))


def versions(*packages: str) -> dict[str, str]:
    """The versions of those packages that are installed."""
    found = {}
    for name in packages:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def describe(device: "jax.Device") -> str:
    import psutil

    from mojax.memory import Room

    facts = [device.device_kind]
    if capability := getattr(device, "compute_capability", None):
        facts.append(f"compute capability {capability}")
    if multiprocessors := getattr(device, "core_count", None):
        facts.append(f"{multiprocessors} SMs")
    if device.platform == "cpu":
        memory = psutil.virtual_memory().total
        facts += [f"{psutil.cpu_count()} cores", f"{memory / 2**30:.1f} GiB"]
    elif card := Room.of([device]).card:
        facts.append(f"{card / 2**30:.1f} GiB")
    return f"{device.platform}:{device.id}  {', '.join(facts)}"


def _table(found: "dict[Choice, list[int]]") -> Table:
    table = Table(
        "operation",
        "implementation",
        "why",
        "engine steps, tokens",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
    )
    for choice, buckets in sorted(found.items()):
        table.add_row(*choice, ", ".join(map(str, buckets)))
    return table
