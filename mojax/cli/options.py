"""Options that several commands share, each declared once.

A command takes a whole group as one parameter, such as `engine: EngineOptions`. An option that
is left out is None, so that the library's default applies.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

if TYPE_CHECKING:
    from mojax import SamplingParams

Model = Annotated[str, Argument(help="A name on the Hugging Face Hub, or a folder.")]
System = Annotated[str | None, Option(help="A system message to open the conversation.")]


class OptionGroup:
    """The base of dataclasses whose fields are command-line options."""

    def given(self) -> dict[str, Any]:
        """The options that have a value."""
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class EngineOptions(OptionGroup):
    """The arguments of `LLM`."""

    tokenizer: Annotated[str | None, Option(help="Another name or folder for the tokenizer.")] = (
        None
    )
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the Hub.")] = None
    dtype: Annotated[str | None, Option(help="Such as bfloat16 or float32, or auto.")] = None
    quantization: Annotated[
        str | None, Option(help="fp8: quantize while loading. A quantized model needs none.")
    ] = None
    kv_cache_dtype: Annotated[str | None, Option(help="fp8 halves the KV cache.")] = None
    cpu_offload_gb: Annotated[
        float | None, Option(help="GB of each device's experts to keep in host memory.")
    ] = None
    seed: Annotated[int | None, Option(help="The seed for sampling.")] = None
    max_model_len: Annotated[int | None, Option(help="Most tokens in prompt plus answer.")] = None
    max_num_seqs: Annotated[int | None, Option(help="Most requests in a step.")] = None
    max_num_batched_tokens: Annotated[int | None, Option(help="Most tokens in a step.")] = None
    enable_prefix_caching: Annotated[
        bool | None, Option(help="Reuse the cached start of an earlier prompt.")
    ] = None
    gpu_memory_utilization: Annotated[
        float | None, Option(help="The share of the card's memory to use.")
    ] = None
    kv_cache_tokens: Annotated[int | None, Option(help="The size of the KV cache.")] = None
    block_size: Annotated[int | None, Option(help="Tokens in a page of the KV cache.")] = None
    tensor_parallel_size: Annotated[int | None, Option(help="Devices that share each layer.")] = (
        None
    )
    data_parallel_size: Annotated[
        int | None, Option(help="Replicas, each with requests of its own.")
    ] = None
    enable_expert_parallel: Annotated[
        bool | None, Option(help="Give each device whole experts.")
    ] = None
    enable_return_routed_experts: Annotated[
        bool | None, Option(help="With generate --json: each token's experts.")
    ] = None
    load_format: Annotated[
        Literal["auto", "dummy"] | None, Option(help="dummy: random weights from the config.")
    ] = None
    implementation: Annotated[
        Literal["auto", "mosaic", "xla", "interpret"] | None, Option(help="Which kernels run.")
    ] = None


@dataclass(frozen=True)
class SamplingOptions(OptionGroup):
    """The arguments of `SamplingParams` that shape one answer, with defaults fit for reading."""

    max_tokens: Annotated[int, Option(help="Most tokens in an answer.")] = 512
    min_tokens: Annotated[int | None, Option(help="Fewest tokens before it may stop.")] = None
    temperature: Annotated[float, Option(help="0 always takes the likeliest token.")] = 0.7
    top_k: Annotated[int | None, Option(help="Sample from this many likeliest tokens.")] = None
    top_p: Annotated[float | None, Option(help="Sample from this much probability.")] = None
    min_p: Annotated[
        float | None, Option(help="Drop tokens below this share of the top probability.")
    ] = None
    repetition_penalty: Annotated[float | None, Option(help="Above 1: repeat less.")] = None
    presence_penalty: Annotated[float | None, Option(help="Taken once from a used token.")] = None
    frequency_penalty: Annotated[float | None, Option(help="Taken for each use.")] = None
    logit_bias: Annotated[
        list[str] | None, Option(metavar="ID=BIAS", help="Add to a token's logit. Repeatable.")
    ] = None
    stop: Annotated[list[str] | None, Option(help="End before this text. Repeatable.")] = None
    stop_token_ids: Annotated[list[int] | None, Option(help="End at this id. Repeatable.")] = None
    ignore_eos: Annotated[
        bool | None, Option("--ignore-eos", help="Go on past end-of-sequence tokens.")
    ] = None
    skip_special_tokens: Annotated[
        bool | None, Option(help="Leave special tokens out of the text.")
    ] = None

    def params(self, **more: Any) -> "SamplingParams":
        """These options, checked."""
        from mojax import SamplingParams

        options = self.given() | more
        if self.logit_bias:
            options["logit_bias"] = dict(map(_parse_bias, self.logit_bias))
        return SamplingParams(**options)


def _parse_bias(text: str) -> tuple[int, float]:
    token_id, _, bias = text.partition("=")
    try:
        return int(token_id), float(bias)
    except ValueError:
        raise ValueError(f"--logit-bias takes ID=BIAS, such as 13=-5.0, got {text!r}") from None


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each `OptionGroup` parameter of a command as that group's separate options."""
    groups: dict[str, Any] = {}
    parameters = []
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(parameter.annotation, type) and issubclass(parameter.annotation, OptionGroup):
            groups[name] = parameter.annotation
        else:
            parameters.append(parameter)
    for group in groups.values():
        fields = inspect.signature(group).parameters.values()
        parameters += [field.replace(kind=field.KEYWORD_ONLY) for field in fields]

    @functools.wraps(command)
    def flat(**options: Any) -> None:
        for name, group in groups.items():
            values = {field.name: options.pop(field.name) for field in dataclasses.fields(group)}
            options[name] = group(**values)
        command(**options)

    flat.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flat.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flat
