"""What a config.json says about quantization, and which weights a load keeps quantized."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from pallas_kernels.quantized.weight import FP8_BLOCK, Format

from ..families import Family, Naming, Settings, family_of
from ..families.naming import Shape

type Formats = Callable[[str, Shape], Format | None]  # from a parameter's path and stored shape

SECTIONS = ("quantization_config", "compression_config")  # the second is the older name
METHODS = ("fp8", "compressed-tensors", "mxfp4")

EXPERTS = ("moe.gate_up", "moe.down")
# Routers, norms, biases, the embedding and the head keep their precision.
_PROJECTIONS = (
    *("qkv.q", "qkv.k", "qkv.v", "qkv.gate", "out.weight", "gate_up.weight", "down.weight"),
    *("attention.q", "attention.k", "attention.v", "attention.z"),  # of a DeltaNet
    *("attention.q_down", "attention.q_up", "attention.kv_down"),  # of latent attention
)


@dataclass(frozen=True)
class Group:
    """Modules, by name or by class, and whether the checkpoint has their inputs in FP8."""

    targets: tuple[str, ...] = ("Linear",)
    rounds_rows: bool = True


@dataclass(frozen=True)
class Scheme:
    """A format for all weights that can take it, except those of the `skipped` modules."""

    method: str
    format: Format
    skipped: tuple[str, ...] = ()
    groups: tuple[Group, ...] = (Group(),)

    def skips(self, tensor: str) -> bool:
        """Whether the tensor of this name belongs to a skipped module."""
        return _covers(self.skipped, tensor)

    def rounds_rows(self, tensors: Iterable[str]) -> bool:
        """Whether the inputs of all these tensors are in FP8. A name outranks a class."""
        if len({group.rounds_rows for group in self.groups}) == 1:
            return self.groups[0].rounds_rows
        chosen = [g for name in tensors for g in self.groups if _covers(g.targets, name)]
        by_class = [g for g in self.groups if any(target[:1].isupper() for target in g.targets)]
        return {group.rounds_rows for group in chosen or by_class} == {True}


def can_take(path: str, format: Format) -> bool:
    """Whether the kernels read the parameter at `path` in this format."""
    return path.endswith(EXPERTS if format == "mxfp4" else EXPERTS + _PROJECTIONS)


def formats_under(scheme: Scheme | None, naming: Naming | None = None) -> Formats:
    """The formats that a scheme gives. Its skip list needs the checkpoint's `naming`."""

    def format_of(path: str, shape: Shape) -> Format | None:
        if not scheme or not can_take(path, scheme.format):
            return None
        namings = naming.with_each_prefix if naming and scheme.skipped else []
        is_skipped = any(scheme.skips(each.parts(path, shape).names[0]) for each in namings)
        return None if is_skipped else scheme.format

    return format_of


def rounding_under(scheme: Scheme | None, family: Family) -> Callable[[str, Shape], bool]:
    """Whether the activations that a quantized parameter multiplies are rounded to FP8."""
    namings = family.namings  # a group's targets may be in any spelling

    def rounds_rows(path: str, shape: Shape) -> bool:
        names = (name for naming in namings for name in naming.parts(path, shape).names)
        return not scheme or scheme.rounds_rows(names)

    return rounds_rows


def choose_scheme(stated: Scheme | None, quantization: str | None) -> Scheme | None:
    """The checkpoint's scheme, which `quantization` may only confirm, or else the one asked for."""
    if quantization is not None and quantization not in METHODS:
        raise ValueError(f"quantization must be 'fp8' or None, got {quantization!r}")
    if stated is None and quantization in (None, "fp8"):
        return Scheme("fp8", "fp8") if quantization else None
    if stated is None:
        raise ValueError(
            f"quantization={quantization!r} needs a checkpoint in that format; "
            "only 'fp8' can be applied while loading"
        )
    if quantization not in (None, stated.method, stated.format.removesuffix("_block")):
        raise ValueError(
            f"quantization={quantization!r} cannot be applied to a checkpoint that is already "
            f"quantized with {stated.method!r}; leave it out"
        )
    return stated


def stated_scheme(settings: Settings) -> Scheme | None:
    """The scheme of a config.json."""
    scheme = _scheme_of(settings.section(next(filter(settings.has, SECTIONS), SECTIONS[0])))
    if scheme and not _can_read(scheme, family_of(settings).published):
        raise ValueError(
            f"{settings.text('model_type')} checkpoints in {scheme.format.removesuffix('_block')} "
            "are not supported; use an unquantized one, to which quantization='fp8' can be applied"
        )
    return scheme


def _can_read(scheme: Scheme, naming: Naming) -> bool:
    """Interleaved experts are read in MXFP4 or plain, and nothing else is read in MXFP4."""
    if (experts := naming.experts) is None or not experts.interleaved:
        return scheme.format != "mxfp4"
    return scheme.format == "mxfp4" or scheme.skips(naming.in_layer(0, experts.down))


def _scheme_of(section: Settings) -> Scheme | None:
    if not section.values:
        return None
    method = section.text("quant_method")
    skipped = _modules(section, "modules_to_not_convert", "ignored_layers", "ignore")
    match method:
        case "mxfp4":
            return Scheme(method, "mxfp4", skipped)
        case "fp8":
            rounds = section.values.get("activation_scheme", "dynamic") in ("dynamic", "static")
            format = _fp8_format(section, "weight_block_size")
            return Scheme(method, format, skipped, (Group(rounds_rows=rounds),))
        case "compressed-tensors":
            listed = section.section("config_groups")
            # A group without weights quantizes only activations or the cache.
            groups = [g for g in map(listed.section, listed.values) if g.has("weights")]
            format = max(map(_group_format, groups), default="fp8")
            return Scheme(method, format, skipped, tuple(map(_group, groups))) if groups else None
    known = ", ".join(METHODS)
    raise ValueError(f"quantization {method!r} is not supported; the methods are {known}")


def _modules(section: Settings, *keys: str) -> tuple[str, ...]:
    entries = tuple(entry for key in keys for entry in section.texts(key))
    for entry in entries:
        _matches(entry, "")  # which refuses a bad pattern
    return entries


def _group(group: Settings) -> Group:
    inputs = group.section("input_activations")
    is_fp8 = (inputs.values.get("type"), inputs.values.get("num_bits")) == ("float", 8)
    return Group(_modules(group, "targets"), is_fp8)


def _group_format(group: Settings) -> Format:
    weights = group.section("weights")
    kind, strategy = (
        f"{weights.text('type')}{weights.integer('num_bits')}",
        weights.text("strategy"),
    )
    if kind != "float8" or strategy not in ("tensor", "channel", "block"):
        raise ValueError(
            f"compressed-tensors weights of {kind} by {strategy} are not supported; "
            "only float8 by tensor, channel or block"
        )
    return _fp8_format(weights, "block_structure") if strategy == "block" else "fp8"


def _fp8_format(settings: Settings, key: str) -> Format:
    block = list(settings.indices(key))
    if block not in ([], [FP8_BLOCK, FP8_BLOCK]):
        raise ValueError(f"{key} {block} is not supported; only [{FP8_BLOCK}, {FP8_BLOCK}] is")
    return "fp8_block" if block else "fp8"


def _covers(entries: tuple[str, ...], tensor: str) -> bool:
    parents = [tensor[: dot.start()] for dot in re.finditer(r"\.|$", tensor)]
    return any(_matches(entry, parent) for entry in entries for parent in parents)


def _matches(entry: str, module: str) -> bool:
    """A name counts only whole: `mlp.gate`, the router, is not `mlp.gate_proj`."""
    if not entry.startswith("re:"):
        return module.endswith(f".{entry}") or module == entry or _globs(entry, module)
    try:
        return re.match(entry.removeprefix("re:"), module) is not None
    except re.error as error:
        raise ValueError(f"the module {entry!r} is no regular expression: {error}") from None


def _globs(entry: str, module: str) -> bool:
    return "*" in entry and fnmatch.fnmatchcase(module, entry)
