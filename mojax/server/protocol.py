"""The bodies of requests, read into prompts and `SamplingParams`.

Types are checked here, and ranges by `SamplingParams`. A field that is null counts as absent.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from mojax.params import MAX_BAD_WORDS, MAX_LOGPROBS, MAX_STOP_TOKEN_IDS, SamplingParams
from mojax.server.errors import ApiError
from mojax.server.fields import Fields, Json, RequestBody, need
from mojax.structured import StructuredOutputsParams
from mojax.text import Tokenizer
from mojax.text.messages import function_call
from mojax.text.prompts import Prompt, read_prompt, split_prompts
from mojax.text.turns import Turn, read_turn

MAX_CHOICES = 128  # prompts times n
MAX_REPLY_LOGPROBS = 1_000_000  # about a gigabyte, while the reply is written
MAX_STOPS = 16
MAX_STOP_LENGTH = 256  # characters

_TURN_OPTIONS = (
    "tools", "tool_choice", "parallel_tool_calls", "reasoning_effort", "add_generation_prompt",
    "continue_final_message",
)  # fmt: skip
_TEXT = {"type": "text"}
_TopCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]


class _StreamOptions(Fields):
    include_usage: bool = False


class _Structured(Fields):
    """vLLM's `structured_outputs`."""

    json_: Any = Field(None, alias="json")
    regex: Any = None
    choice: Any = None
    grammar: Any = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: Any = None


class _Format(Fields):
    """`response_format`, whose schema some protocols nest in `json_schema`."""

    IGNORED = Fields.IGNORED | {"name", "description", "strict"}

    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json = Field({})
    schema_: Json | None = Field(None, alias="schema")


class _Function(Fields):
    IGNORED = Fields.IGNORED | {"parsed_arguments"}

    name: str
    arguments: str | Json = ""


class _Call(Fields):
    IGNORED = Fields.IGNORED | {"index"}

    id: str = ""
    type: Literal["function"] = "function"
    function: Json


class _Message(Fields):
    IGNORED = Fields.IGNORED | {"parsed", "provider_specific_fields"}

    role: Literal["system", "developer", "user", "tool"]
    content: Any
    name: str | None = None
    tool_call_id: str | None = None


class _AssistantMessage(_Message):
    role: Literal["assistant"]  # type: ignore[assignment]
    content: Any = ""
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Any] = Field([])


class _Sampling(Fields):
    """The fields that `SamplingParams` takes as they are."""

    n: int = 1
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    stop: list[Stop] = Field([], max_length=MAX_STOPS, fail_fast=True)
    stop_token_ids: list[int] = Field([], max_length=MAX_STOP_TOKEN_IDS, fail_fast=True)
    ignore_eos: bool | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Any = None
    allowed_token_ids: list[int] | None = Field(None, fail_fast=True)
    bad_words: list[Stop] = Field([], max_length=MAX_BAD_WORDS, fail_fast=True)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class Body(_Sampling, RequestBody):
    """What every endpoint that generates takes."""

    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    cache_salt: str | None = Field(None, min_length=1)
    prompt_cache_key: str | int | None = None
    safety_identifier: str | int | None = None
    user: str | int | None = None
    structured_outputs: Json | None = None

    @field_validator("stream_options", mode="before")
    @classmethod
    def _options(cls, options: Any) -> _StreamOptions:
        return _StreamOptions.read(options, "stream_options.")

    @property
    def length(self) -> int | None:
        """The longest answer that the request asks for, if it says."""
        raise NotImplementedError

    def params(self, defaults: Mapping[str, Any], longest: int | None = None) -> SamplingParams:
        """How to answer each prompt: the request's fields, and the model's for the rest."""
        given = self.model_fields_set.intersection(_Sampling.model_fields)
        fields = {**defaults, **{name: getattr(self, name) for name in given}, **self._scoring()}
        if (length := self.length) is None and "max_tokens" in defaults:
            length = max(defaults["max_tokens"], self.min_tokens or 0)
        if length and longest:
            length = min(length, longest)
        fields["max_tokens"] = length
        return SamplingParams(**fields)

    def bind(self, params: SamplingParams) -> SamplingParams:
        """The parameters with the grammar of the whole reply, once `prompts` has been called."""
        structure = self._structure()
        return replace(params, structured_outputs=structure) if structure else params

    def needs_compiling(self, params: SamplingParams) -> bool:
        """Whether the answer has a mask, whose making can be slow."""
        has_format = self._format()[0] not in (None, _TEXT)
        return has_format or self.structured_outputs is not None or params.has_mask

    def salt(self, key: int | None) -> str:
        """Names the prefix cache of a client that bore this key. JSON keeps the parts apart."""
        parts = key, self.cache_salt, self.prompt_cache_key, self.safety_identifier, self.user
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def prompts(self, tokenizer: Tokenizer | None, max_model_len: int) -> list[Prompt]:
        """The prompts, tokenized. That can take seconds."""
        raise NotImplementedError

    def fit_logprobs(
        self, params: SamplingParams, prompts: list[Prompt], max_model_len: int
    ) -> SamplingParams:
        """Refuse a reply of too many log-probs. A chat of no stated length gets one that fits."""
        if params.logprobs is None:
            return params
        each = params.n * (1 + params.logprobs)
        fitting = max(MAX_REPLY_LOGPROBS // each, params.min_tokens)
        most = params.max_tokens or fitting
        if self.length is None:
            most = min(most, fitting)
        lengths = [len(prompt.token_ids) for prompt in prompts]
        tokens = sum(min(most, max_model_len - length) for length in lengths)
        if params.prompt_logprobs is not None:
            tokens += sum(lengths)
        if tokens * each > MAX_REPLY_LOGPROBS:
            raise ApiError(
                400,
                f"n={params.n} for {tokens:,} tokens, each with {params.logprobs} top ones, asks "
                f"for {tokens * each:,} log-probs, but a request may have at most "
                f"{MAX_REPLY_LOGPROBS:,}: ask for fewer tokens, answers or top log-probs",
                param="logprobs",
            )
        return replace(params, max_tokens=most)

    def _scoring(self) -> dict[str, int | None]:
        """The log-probs that it asks for, as `SamplingParams` takes them."""
        return {}

    def _format(self) -> tuple[Any, str]:
        """The protocol's own field for the answer's format, and its name."""
        raise NotImplementedError

    def _structure(self) -> StructuredOutputsParams | None:
        given, name = self._format()
        form = _Format.read(_TEXT if given is None else given, f"{name}.")
        if self.structured_outputs is not None:
            if form.type != "text":
                raise ApiError(400, f"give {name} or structured_outputs, not both", param=name)
            fields = _Structured.read(self.structured_outputs, "structured_outputs.")
            return StructuredOutputsParams(**{k.rstrip("_"): value for k, value in fields})
        if form.type != "json_schema":
            if form.json_schema or form.schema_:
                raise ApiError(400, f"{name} with a schema needs type json_schema", param=name)
            return StructuredOutputsParams(json_object=True) if form.type != "text" else None
        if not isinstance(schema := form.json_schema.get("schema", form.schema_), dict):
            raise ApiError(400, f"{name} needs a schema, as a JSON object", param=name)
        return StructuredOutputsParams(json=schema)

    def _check_choices(self, prompts: int) -> None:
        if prompts * self.n > MAX_CHOICES:
            raise ApiError(
                400,
                f"n={self.n} for {prompts} prompt(s) asks for {prompts * self.n} answers, "
                f"but a request may have at most {MAX_CHOICES}",
                param="n" if self.n > 1 else "prompt",
            )


class _OfCompletions(Body):
    """The fields of OpenAI's two kinds of completions, which the other protocols lack."""

    response_format: Json | None = None
    return_token_ids: bool = False

    def _format(self) -> tuple[Any, str]:
        return self.response_format, "response_format"


class CompletionBody(_OfCompletions):
    """`POST /v1/completions`."""

    prompt: Any
    max_tokens: int = 16  # whatever the model's default, as in vLLM
    logprobs: _TopCount | None = None
    echo: bool = False

    @property
    def length(self) -> int:
        # To score a prompt alone takes one token, which the reply leaves out.
        return 1 if self.echo and self.max_tokens == 0 else self.max_tokens

    def _scoring(self) -> dict[str, int | None]:
        return {"logprobs": self.logprobs, "prompt_logprobs": self.logprobs if self.echo else None}

    def prompts(self, tokenizer: Tokenizer | None, max_model_len: int) -> list[Prompt]:
        prompts = split_prompts(self.prompt)
        self._check_choices(len(prompts))
        if not prompts or not all(isinstance(prompt, str | list) for prompt in prompts):
            message = "prompt must be a string, a list of token ids, or a non-empty list of either"
            raise ApiError(400, message, param="prompt")
        if self.echo or any(isinstance(prompt, str) for prompt in prompts):
            need(tokenizer, "echo" if self.echo else "a text prompt")
        return [read_prompt(prompt, tokenizer, max_model_len) for prompt in prompts]


class TurnBody(Body):
    """A conversation in any protocol. `turn` is there once `prompts` has been called."""

    chat_template_kwargs: Json = Field({})
    _turn: Turn

    @property
    def turn(self) -> Turn:
        return self._turn

    def conversation(self) -> tuple[list[Json], Json]:
        """The messages as `read_turn` takes them, and its options."""
        raise NotImplementedError

    def prompts(self, tokenizer: Tokenizer | None, max_model_len: int) -> list[Prompt]:
        self._check_choices(1)
        need(tokenizer, "a chat")
        messages, options = self.conversation()
        # Many templates print any role as it is, for a model that knows only the older name.
        messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        options |= {"chat_template_kwargs": self.chat_template_kwargs}
        self._turn = read_turn(messages, tokenizer, max_model_len=max_model_len, **options)
        return [self._turn.prompt]

    def bind(self, params: SamplingParams) -> SamplingParams:
        return self._turn.bind(super().bind(params))

    def needs_compiling(self, params: SamplingParams) -> bool:
        return self._turn.binds_calls or super().needs_compiling(params)


class ChatBody(TurnBody, _OfCompletions):
    """`POST /v1/chat/completions`."""

    messages: list[Any] = Field(min_length=1)
    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: _TopCount = 0
    tools: list[Json] = Field([], fail_fast=True)
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @property
    def length(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def _scoring(self) -> dict[str, int | None]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs=true", param="top_logprobs")
        return {"logprobs": self.top_logprobs if self.logprobs else None}

    def conversation(self) -> tuple[list[Json], Json]:
        messages = [_message(each, f"messages[{n}].") for n, each in enumerate(self.messages)]
        return messages, {name: getattr(self, name) for name in _TURN_OPTIONS}


def _message(fields: Any, path: str) -> Json:
    is_answer = isinstance(fields, dict) and fields.get("role") == "assistant"
    message = dict((_AssistantMessage if is_answer else _Message).read(fields, path))
    calls = []
    for index, each in enumerate(message.get("tool_calls", ())):
        call = _Call.read(each, f"{path}tool_calls[{index}].")
        function = _Function.read(call.function, f"{path}tool_calls[{index}].function.")
        calls.append(function_call(call.id, function.name, function.arguments))
    message["tool_calls"] = calls or None
    return {key: value for key, value in message.items() if value is not None}
