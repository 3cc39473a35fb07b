"""Options that several commands share, each declared once.

A command takes a whole group as one parameter, such as `engine: EngineFlags`. An option that
is left out is None, so that the library's default applies.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from mojax.options import EngineOptions, flag_of

if TYPE_CHECKING:
    from mojax import SamplingParams

Model = Annotated[str, Argument(help="A name on the Hugging Face Hub, or a folder.")]
System = Annotated[str | None, Option(help="A system message to open the conversation.")]


class OptionGroup:
    """The base of dataclasses whose fields are command-line options."""

    def given(self) -> dict[str, Any]:
        """The options that have a value."""
        return {name: value for name, value in vars(self).items() if value is not None}


def engine_flags(title: str, names: Iterable[str]) -> Any:
    """A group of these fields of `EngineOptions`."""
    fields = []
    for name in names:
        kind, text = flag_of(EngineOptions.__annotations__[name])
        fields.append((name, Annotated[kind | None, Option(help=text)], None))
    return dataclasses.make_dataclass(title, fields, bases=(OptionGroup,), frozen=True)


if TYPE_CHECKING:

    class EngineFlags(EngineOptions, OptionGroup): ...

else:
    # Only `serve` can do without a tokenizer, and it has that flag itself.
    _NAMES = [name for name in EngineOptions.__annotations__ if name != "skip_tokenizer_init"]
    EngineFlags = engine_flags("EngineFlags", _NAMES)


@dataclass(frozen=True)
class SamplingFlags(OptionGroup):
    """The arguments of `SamplingParams` that shape one answer."""

    max_tokens: Annotated[int | None, Option(help="Most tokens in an answer (512).")] = None
    min_tokens: Annotated[int | None, Option(help="Fewest tokens before it may stop.")] = None
    temperature: Annotated[float | None, Option(help="0 takes the likeliest token (0.7).")] = None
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

    def params(self, defaults: Mapping[str, Any], **more: Any) -> "SamplingParams":
        """These options, then the model's `defaults`, then ones that are fit for reading."""
        from mojax import SamplingParams

        options = {"max_tokens": 512, "temperature": 0.7, **defaults, **self.given(), **more}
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
