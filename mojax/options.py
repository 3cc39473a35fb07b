"""The options of `LLM`, declared once. The command line's flags are made from these fields."""

import os
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Annotated, Any, Literal

DEFAULT_MEMORY_SHARE = 0.92
_LEAST = {
    "seed": 0,
    "max_model_len": 2,
    "max_num_seqs": 1,
    "max_num_batched_tokens": 1,
    "kv_cache_tokens": 2,
    "block_size": 1,
    "tensor_parallel_size": 1,
    "data_parallel_size": 1,
}


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """None leaves the choice to the engine. A flag takes the first of its field's types."""

    tokenizer: Annotated[str | Any, "Another name or folder for the tokenizer."] = None
    skip_tokenizer_init: Annotated[bool, "Take and give only token ids."] = False
    generation_config: Annotated[
        str | os.PathLike[str],
        "Where sampling defaults come from: auto (the model's), vllm (neutral ones) or a folder.",
    ] = "auto"
    seed: Annotated[int | None, "Seeds the requests that have no seed of their own."] = 0

    revision: Annotated[str | None, "A branch, tag or commit on the Hub."] = None
    dtype: Annotated[str | Any, "Such as bfloat16 or float32, or auto."] = "auto"
    quantization: Annotated[
        str | None, "fp8: quantize while loading. A quantized model needs none."
    ] = None
    cpu_offload_gb: Annotated[float, "GB of each device's experts to keep in host memory."] = 0
    load_format: Annotated[Literal["auto", "dummy"], "dummy: random weights."] = "auto"
    implementation: Annotated[
        Literal["auto", "mosaic", "xla", "interpret"], "Which kernels run."
    ] = "auto"

    tensor_parallel_size: Annotated[int | None, "Devices that share each layer."] = None
    data_parallel_size: Annotated[int | None, "Replicas, each with requests of its own."] = None
    enable_expert_parallel: Annotated[bool | None, "Give each device whole experts."] = None

    max_model_len: Annotated[int | None, "Most tokens in prompt plus answer."] = None
    max_num_seqs: Annotated[int | None, "Most requests in a step."] = None
    max_num_batched_tokens: Annotated[int | None, "Most tokens in a step."] = None
    gpu_memory_utilization: Annotated[float, "The share of the card's memory to use."] = (
        DEFAULT_MEMORY_SHARE
    )
    kv_cache_tokens: Annotated[int | None, "The size of the KV cache."] = None
    kv_cache_dtype: Annotated[str, "fp8 halves the KV cache."] = "auto"
    block_size: Annotated[int | None, "Tokens in a page of the KV cache."] = None
    enable_prefix_caching: Annotated[bool, "Reuse the cached start of an earlier prompt."] = True
    enable_return_routed_experts: Annotated[bool, "Give each token's experts."] = False

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            if (value := getattr(self, name)) is not None:
                check_integer(name, value, least)
        if self.block_size and self.block_size & (self.block_size - 1):
            raise ValueError(f"block_size must be a power of two, not {self.block_size}")
        share = self.gpu_memory_utilization
        if isinstance(share, bool) or not isinstance(share, Real) or not 0 < share <= 1:
            raise ValueError(f"gpu_memory_utilization must be above 0 and at most 1, not {share!r}")
        for name in "skip_tokenizer_init", "enable_prefix_caching", "enable_return_routed_experts":
            _check_flag(name, getattr(self, name))
        if self.enable_expert_parallel is not None:
            _check_flag("enable_expert_parallel", self.enable_expert_parallel)
        if not isinstance(self.generation_config, str | os.PathLike):
            raise ValueError(
                "generation_config must be 'auto', 'vllm' or a folder, "
                f"not {self.generation_config!r}"
            )

    def for_loading(self) -> dict[str, Any]:
        """Those that `mojax.load` takes as they are."""
        names = "revision", "dtype", "quantization", "cpu_offload_gb", "load_format"
        return {name: getattr(self, name) for name in (*names, "implementation")}


def _check_flag(name: str, value: object) -> None:
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False, not {value!r}")


def check_integer(name: str, value: object, least: int) -> None:
    """Refuse all but an integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
