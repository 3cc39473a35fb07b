"""Which weights a load keeps quantized, and in what format."""

import fnmatch
import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from pallas_kernels.quantized.weight import Format

from ..families import Family
from ..families.naming import Shape

SECTIONS = ("quantization_config", "compression_config")  # the second is the older name
WHILE_LOADING: dict[str, Format] = {"fp8": "fp8", "int4": "int4"}
# The names by which `quantization` may confirm a checkpoint, and the formats that each can mean.
NAMES = {
    **{format: (format,) for format in ("fp8", "int4", "nvfp4", "mxfp4")},
    **dict.fromkeys(("awq", "awq_marlin", "gptq", "gptq_marlin"), ("int4",)),
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed"), ("fp8", "nvfp4")),
    "compressed-tensors": ("fp8", "int4", "nvfp4"),
}

EXPERTS = ("moe.gate_up", "moe.down")
# Routers, norms, biases and the embedding keep their precision, and so does an FP8 model's head.
_PROJECTIONS = (
    *("qkv.q", "qkv.k", "qkv.v", "qkv.gate", "out.weight", "gate_up.weight", "down.weight"),
    *("attention.q", "attention.k", "attention.v", "attention.z"),  # of a DeltaNet
    *("attention.q_down", "attention.q_up", "attention.kv_down"),  # of latent attention
)


class Coding(NamedTuple):
    """A format, and for int4 the options of `quantize`."""

    format: Format
    group_size: int = 32  # 0 for a whole row
    symmetric: bool = True
    scale_dtype: str = "bfloat16"


# From a parameter's path and stored shape. A bare format has the default options.
type Formats = Callable[[str, Shape], Coding | Format | None]


@dataclass(frozen=True)
class Group:
    """Modules, by name or by class, and whether the checkpoint has their inputs in FP8."""

    coding: Coding
    targets: tuple[str, ...] = ("Linear",)
    rounds_rows: bool = True


@dataclass(frozen=True)
class Scheme:
    """The formats of all weights that can take one, except those of the `skipped` modules.

    Without `groups`, all are in `format`. With them, that is the one that most limits a layout.
    """

    method: str
    format: Format
    skipped: tuple[str, ...] = ()
    groups: tuple[Group, ...] = ()

    @property
    def formats(self) -> set[Format]:
        return {self.format, *(group.coding.format for group in self.groups)}

    def skips(self, tensor: str) -> bool:
        """Whether the tensor of this name belongs to a skipped module."""
        return _covers(self.skipped, tensor)

    def coding(self, spellings: list[str]) -> Coding | None:
        """That of a tensor which has one of these names. A name outranks a class."""
        if any(map(self.skips, spellings)):
            return None
        named = [g for g in self.groups if any(_covers(g.targets, x) for x in spellings)]
        chosen = named or [g for g in self.groups if "Linear" in g.targets]
        return chosen[0].coding if chosen else None if self.groups else Coding(self.format)

    def rounds_rows(self, tensors: Iterable[str]) -> bool:
        """Whether the inputs of all these FP8 tensors are in FP8. A name outranks a class."""
        groups = [group for group in self.groups if group.coding.format.startswith("fp8")]
        if len({group.rounds_rows for group in groups}) < 2:
            return all(group.rounds_rows for group in groups)
        chosen = [g for name in tensors for g in groups if _covers(g.targets, name)]
        by_class = [g for g in groups if any(target[:1].isupper() for target in g.targets)]
        return {group.rounds_rows for group in chosen or by_class} == {True}


def can_take(path: str, format: Format) -> bool:
    """Whether the kernels read the parameter at `path` in this format."""
    if path == "head.weight":
        return format in ("int4", "nvfp4")
    return path.endswith(EXPERTS if format == "mxfp4" else EXPERTS + _PROJECTIONS)


def formats_under(
    scheme: Scheme | None, family: Family | None = None
) -> Callable[[str, Shape], Coding | None]:
    """The formats that a scheme gives. Its lists of modules need the checkpoint's `family`."""
    namings = family.namings if family and scheme and (scheme.skipped or scheme.groups) else []

    def coding_of(path: str, shape: Shape) -> Coding | None:
        if not scheme or not any(can_take(path, format) for format in scheme.formats):
            return None
        if scheme.method == "int4" and not path.endswith(EXPERTS):
            return None  # rounded without calibration, the others would cost more than they save
        coding = scheme.coding([naming.parts(path, shape).names[0] for naming in namings])
        return coding if coding and can_take(path, coding.format) else None

    return coding_of


def rounding_under(scheme: Scheme | None, family: Family) -> Callable[[str, Shape], bool]:
    """Whether the activations that a quantized parameter multiplies are rounded to FP8."""
    namings = family.namings  # a group's targets may be in any spelling

    def rounds_rows(path: str, shape: Shape) -> bool:
        names = (name for naming in namings for name in naming.parts(path, shape).names)
        return not scheme or scheme.rounds_rows(names)

    return rounds_rows


def choose_scheme(stated: Scheme | None, quantization: str | None) -> Scheme | None:
    """The checkpoint's scheme, which `quantization` may only confirm, or else the one asked for."""
    if quantization is None:
        return stated
    if not isinstance(quantization, str) or quantization not in NAMES:
        raise ValueError(f"quantization must be 'fp8', 'int4' or None, got {quantization!r}")
    if stated is None and quantization in WHILE_LOADING:
        return Scheme(quantization, WHILE_LOADING[quantization])
    if stated is None:
        raise ValueError(
            f"quantization={quantization!r} needs a checkpoint in that format; "
            "only 'fp8' and 'int4' can be applied while loading"
        )
    if quantization.partition("_")[0] not in (
        x.partition("_")[0] for x in (stated.method, max(stated.formats))
    ):
        raise ValueError(
            f"quantization={quantization!r} cannot be applied to a checkpoint that is already "
            f"quantized with {stated.method!r}; leave it out"
        )
    return stated


@functools.lru_cache(64)
def patterns(entries: tuple[str, ...]) -> tuple[set[str], list[re.Pattern[str]]]:
    """A list of modules as its plain names, and the patterns of its `re:` entries and its globs."""
    names, globs, found = set(), [], []
    for entry in entries:
        if entry.startswith("re:"):
            try:
                found.append(re.compile(entry.removeprefix("re:")))
            except re.error as error:
                raise ValueError(
                    f"the module {entry!r} is no regular expression: {error}"
                ) from None
        elif "*" in entry:
            globs.append(fnmatch.translate(entry))
        else:
            names.add(entry.strip("."))
    return names, [*found, re.compile("|".join(globs))] if globs else found


def _covers(entries: tuple[str, ...], tensor: str) -> bool:
    """A name counts only whole: `mlp.gate`, the router, is not `mlp.gate_proj`."""
    (names, compiled), words = patterns(entries), tensor.split(".")
    for end in range(1, len(words) + 1):
        endings = [".".join(words[start:end]) for start in range(end)]
        if not names.isdisjoint(endings) or any(x.match(endings[0]) for x in compiled):
            return True
    return False
