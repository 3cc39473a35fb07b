"""What each quantization method's settings say, and the variants that are refused."""

from pallas_kernels.quantized.weight import FP8_BLOCK

from ..families import Naming, Settings, family_of
from .formats import SECTIONS, Coding, Group, Scheme, patterns

# ModelOpt's `quant_algo`: the format, and whether the inputs are in FP8.
_ALGORITHMS = {
    "NVFP4": (Coding("nvfp4"), False),
    "W4A16_NVFP4": (Coding("nvfp4"), False),
    "FP8": (Coding("fp8"), True),
    "FP8_PER_CHANNEL_PER_TOKEN": (Coding("fp8"), True),
    "W8A16_FP8": (Coding("fp8"), False),
}
_MIXED = "MIXED_PRECISION"
_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")


def stated_scheme(settings: Settings, modelopt: Settings) -> Scheme | None:
    """The scheme of a config.json and of the hf_quant_config.json beside it, which may be empty."""
    section = settings.section(next(filter(settings.has, SECTIONS), SECTIONS[0]))
    # compressed-tensors makes its scales in the model's dtype.
    stated = str(settings.values.get("dtype") or settings.values.get("torch_dtype"))
    dtype = next((x for x in ("float16", "float32") if stated in (x, f"torch.{x}")), "bfloat16")
    scheme = _scheme_of(section, modelopt, dtype)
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


def _scheme_of(section: Settings, modelopt: Settings, dtype: str) -> Scheme | None:
    if not section.values and not modelopt.values:
        return None
    may_be_unnamed = not section.values or section.has("quant_algo") or section.has("quantization")
    match method := section.text("quant_method", "modelopt" if may_be_unnamed else None).lower():
        case "mxfp4":
            return Scheme(method, "mxfp4", _skipped(section))
        case "fp8":
            rounds = section.values.get("activation_scheme", "dynamic") in ("dynamic", "static")
            group = Group(_fp8_coding(section, "weight_block_size"), rounds_rows=rounds)
            return _scheme(method, _skipped(section), [group])
        case "compressed-tensors":
            return _compressed_tensors(section, dtype)
        case "modelopt" | "modelopt_fp4" | "modelopt_mixed":
            # Either file may have the settings at its top, or in a section.
            levels = (
                x for file in (modelopt, section) for x in (file, file.section("quantization"))
            )
            return _modelopt(Settings({k: v for level in levels for k, v in level.values.items()}))
        case "awq":
            return _awq(section)
        case "gptq":
            return _gptq(section)
    raise ValueError(
        f"quantization {method!r} is not supported; the methods are fp8, compressed-tensors, "
        "modelopt, awq, gptq and mxfp4"
    )


def _scheme(method: str, skipped: tuple[str, ...], groups: list[Group]) -> Scheme | None:
    formats = {group.coding.format for group in groups}
    if not formats:
        return None
    format = "fp8_block" if "fp8_block" in formats else max(formats)
    return Scheme(method, format, skipped, tuple(groups))


def _skipped(section: Settings) -> tuple[str, ...]:
    return _modules([entry for key in _SKIP_LISTS for entry in section.texts(key)])


def _modules(entries: list[str]) -> tuple[str, ...]:
    patterns(tuple(entries))  # which refuses a bad one
    return tuple(entries)


def _require(name: str, value: object, *supported: object) -> None:
    if value not in supported:
        listed = " or ".join(map(repr, supported))
        raise ValueError(f"{name} {value!r} is not supported; it must be {listed}")


def _fp8_coding(settings: Settings, key: str) -> Coding:
    block = list(settings.indices(key))
    if block not in ([], [FP8_BLOCK, FP8_BLOCK]):
        raise ValueError(f"{key} {block} is not supported; only [{FP8_BLOCK}, {FP8_BLOCK}] is")
    return Coding("fp8_block" if block else "fp8")


def _group_size(settings: Settings, default: int | None = None) -> int:
    """Of int4 weights. It is 0 if a whole row is one group."""
    size = settings.integer("group_size", default, least=-1)
    if size != -1 and (not size or size % 32):
        raise ValueError(f"int4 group_size {size} is not supported; only -1 or a multiple of 32")
    return max(size, 0)


def _refuse_act_order(key: str) -> None:
    raise ValueError(
        f"act-order ({key}) is not supported, as it scatters the weights of a group; use a "
        "checkpoint that was quantized without it, or with static groups"
    )


def _compressed_tensors(section: Settings, dtype: str) -> Scheme | None:
    sparsity = section.section("sparsity_config").text("format", "dense")
    _require("compressed-tensors sparsity_config.format", sparsity, "dense")
    transforms = section.section("transform_config").section("config_groups")
    for transform in map(transforms.section, transforms.values):
        for use in transform.values.get("apply") or ():  # those of the weights are folded in
            location = use.get("location") if isinstance(use, dict) else use
            _require("transform_config location", location, "weight_input", "weight_output")
    listed, groups = section.section("config_groups"), []
    for group in map(listed.section, listed.values):
        if group.has("weights"):  # or else it quantizes only activations or the cache
            format = group.text("format", section.text("format", "mixed-precision"))
            coding = _group_coding(group.section("weights"), format, dtype)
            inputs = group.section("input_activations").values
            is_fp8 = (inputs.get("type"), inputs.get("num_bits")) == ("float", 8)
            groups.append(Group(coding, _modules(group.texts("targets") or ["Linear"]), is_fp8))
    return _scheme("compressed-tensors", _skipped(section), groups)


def _group_coding(weights: Settings, format: str, dtype: str) -> Coding:
    kind, strategy = (
        f"{weights.text('type')}{weights.integer('num_bits')}",
        weights.text("strategy"),
    )
    name = f"for {kind} weights, the compressed-tensors format"
    match kind, strategy:
        case "float8", "tensor" | "channel":
            return Coding("fp8")
        case "float8", "block":
            return _fp8_coding(weights, "block_structure")
        case "float4", "tensor_group":
            _require(name, format, "nvfp4-pack-quantized", "mixed-precision")
            _require("NVFP4 group_size", weights.integer("group_size", 16), 16)
            return Coding("nvfp4")
        case "int4", "group" | "channel":
            _require(name, format, "pack-quantized", "mixed-precision")
            if (order := weights.values.get("actorder")) not in (None, False, "weight", "static"):
                _refuse_act_order(f"actorder {order!r}")
            size = _group_size(weights) if strategy == "group" else 0
            return Coding("int4", size, weights.flag("symmetric", True), dtype)
    raise ValueError(
        f"compressed-tensors weights of {kind} by {strategy} are not supported; only float8 by "
        "tensor, channel or block, int4 by group or channel, and float4 by tensor_group"
    )


def _modelopt(settings: Settings) -> Scheme | None:
    if not settings.has("quant_algo") and any(
        map(settings.has, ("kv_cache_quant_algo", "kv_cache_scheme"))
    ):
        return None
    modules = {"Linear": settings}
    _require("ModelOpt's quant_algo", settings.text("quant_algo").upper(), *_ALGORITHMS, _MIXED)
    if settings.text("quant_algo").upper() == _MIXED:
        listed = settings.section("quantized_layers")
        if not (modules := {name: listed.section(name) for name in listed.values}):
            raise ValueError(f"quantized_layers is missing or empty, but quant_algo is {_MIXED}")
    targets: dict[tuple[Coding, bool], list[str]] = {}
    for name, own in modules.items():
        _require(f"{name}'s quant_algo", algorithm := own.text("quant_algo").upper(), *_ALGORITHMS)
        _require("ModelOpt's pre_quant_scale", own.flag("pre_quant_scale"), False)
        if "NVFP4" in algorithm:
            _require("NVFP4 group_size", own.integer("group_size", 16), 16)
        targets.setdefault(_ALGORITHMS[algorithm], []).append(name)
    groups = [Group(coding, _modules(x), rounds) for (coding, rounds), x in targets.items()]
    return _scheme("modelopt", _skipped(settings), groups)


def _awq(section: Settings) -> Scheme | None:
    _require("AWQ bits", section.integer("bits", 4), 4)
    _require("AWQ version", section.text("version", section.text("format", "gemm")).lower(), "gemm")
    if section.text("backend", "auto") == "llm-awq":
        raise ValueError("AWQ backend 'llm-awq' is not supported; only version 'gemm' is")
    coding = Coding(
        "int4", _group_size(section, 128), not section.flag("zero_point", True), "float16"
    )
    return _scheme("awq", _skipped(section) + _plain_head(section), [Group(coding)])


def _gptq(section: Settings) -> Scheme | None:
    format = section.text("checkpoint_format", section.text("format", "gptq")).lower()
    _require("GPTQ checkpoint_format", format, "gptq", "gptq_v2")
    _require("GPTQ is_marlin_format", section.flag("is_marlin_format"), False)
    skipped, groups, rules = (
        _skipped(section) + _plain_head(section),
        [],
        section.section("dynamic"),
    )
    for rule in rules.values:
        if rule.startswith("-:"):
            skipped += _modules([f"re:{rule[2:]}"])
        else:
            own = rules.section(rule).with_defaults(**section.values)
            groups.append(Group(_gptq_coding(own), _modules([f"re:{rule.removeprefix('+:')}"])))
    blocks = section.values.get(key := "modules_in_block_to_quantize") or []
    names = [name for block in blocks for name in Settings({key: block}).texts(key)]
    targets = _modules([*names, "lm_head"] if names else ["Linear"])
    return _scheme(format, skipped, [*groups, Group(_gptq_coding(section), targets)])


def _gptq_coding(settings: Settings) -> Coding:
    _require("GPTQ bits", settings.integer("bits"), 4)
    _require("GPTQ pack_dtype", settings.text("pack_dtype", "int32"), "int32")
    size = _group_size(settings, 128)
    if size and settings.flag("desc_act") and not settings.flag("static_groups"):
        _refuse_act_order("desc_act true")
    return Coding("int4", size, settings.flag("sym", True), "float16")


def _plain_head(section: Settings) -> tuple[str, ...]:
    return () if section.flag("lm_head") else ("lm_head",)
