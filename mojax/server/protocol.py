"""The bodies of requests, read into prompts and `SamplingParams`.

Types are checked here, and ranges by `SamplingParams`. A field that is null counts as absent.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from mojax.params import MAX_LOGPROBS, MAX_STOP_TOKEN_IDS, SamplingParams
from mojax.server.errors import ApiError
from mojax.text import Tokenizer
from mojax.text.messages import MAX_DEPTH, MAX_VALUES
from mojax.text.prompts import Prompt, read_conversation, read_prompt, split_prompts

MAX_CHOICES = 128  # prompts times n
MAX_REPLY_LOGPROBS = 1_000_000  # about a gigabyte, while the reply is written
MAX_STOPS = 16
MAX_STOP_LENGTH = 256  # characters

# These change no answer.
_IGNORED = {
    "include_obfuscation",
    "metadata",
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_options",
    "prompt_cache_retention",
    "service_tier",
    "store",
}
# What we lack, with the values that do not ask for it.
_HARMLESS: dict[str, list[Any]] = {
    "annotations": [[]],
    "best_of": [1],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
    "suffix": [""],
    "tool_calls": [[]],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
}
_TopCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
_Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]


class _Object(BaseModel):
    model_config = ConfigDict(strict=True)

    @classmethod
    def read(cls, fields: Any, path: str = "") -> Self:
        """Check a JSON object. `path` says where in the body it is."""
        if not isinstance(fields, dict):
            where = path.rstrip(".") or None
            raise ApiError(400, f"{where or 'the body'} must be a JSON object", param=where)
        known, given = cls.model_fields, {}
        for name, value in fields.items():
            if value is None or name in _IGNORED:
                continue
            if name in known:
                given[name] = value
            elif value not in _HARMLESS.get(name, ()):
                message = f"{path}{name} is not supported by this server"
                raise ApiError(400, message, code="unsupported_parameter", param=path + name)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            name = f"{path}{first['loc'][0]}"
            raise ApiError(400, f"{name}: {first['msg']}", param=name) from None


class _StreamOptions(_Object):
    include_usage: bool = False


class _Message(_Object):
    role: Literal["system", "developer", "user", "assistant"]
    content: Any
    name: str | None = None


class _Sampling(_Object):
    """The fields that `SamplingParams` takes as they are."""

    n: int = 1
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    stop: list[_Stop] = Field([], max_length=MAX_STOPS, fail_fast=True)
    stop_token_ids: list[int] = Field([], max_length=MAX_STOP_TOKEN_IDS, fail_fast=True)
    ignore_eos: bool | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Any = None
    skip_special_tokens: bool = True

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class Body(_Sampling):
    """What both endpoints take."""

    model: str | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    return_token_ids: bool = False
    cache_salt: str | None = Field(None, min_length=1)
    prompt_cache_key: str | int | None = None
    safety_identifier: str | int | None = None
    user: str | int | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Read a request's bytes."""
        try:
            fields = json.loads(data)
            _check_nesting(fields)
        except RecursionError:
            message = f"the body's JSON is nested more than {MAX_DEPTH} deep"
            raise ApiError(400, message) from None
        except ValueError as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None
        return cls.read(fields)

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
        raise NotImplementedError

    def _check_choices(self, prompts: int) -> None:
        if prompts * self.n > MAX_CHOICES:
            raise ApiError(
                400,
                f"n={self.n} for {prompts} prompt(s) asks for {prompts * self.n} answers, "
                f"but a request may have at most {MAX_CHOICES}",
                param="n" if self.n > 1 else "prompt",
            )


class CompletionBody(Body):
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
            _need(tokenizer, "echo" if self.echo else "a text prompt")
        return [read_prompt(prompt, tokenizer, max_model_len) for prompt in prompts]


class ChatBody(Body):
    """`POST /v1/chat/completions`."""

    messages: list[Any] = Field(min_length=1)
    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: _TopCount = 0
    chat_template_kwargs: dict[str, Any] = Field({})

    @property
    def length(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def _scoring(self) -> dict[str, int | None]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs=true", param="top_logprobs")
        return {"logprobs": self.top_logprobs if self.logprobs else None}

    def prompts(self, tokenizer: Tokenizer | None, max_model_len: int) -> list[Prompt]:
        self._check_choices(1)
        _need(tokenizer, "a chat")
        messages = []
        for index, fields in enumerate(self.messages):
            given = _Message.read(fields, f"messages[{index}].")
            # Many templates print any role as it is, for a model that knows only the older name.
            role = "system" if given.role == "developer" else given.role
            named = {} if given.name is None else {"name": given.name}
            messages.append({"role": role, "content": given.content, **named})
        return [read_conversation(messages, tokenizer, self.chat_template_kwargs, max_model_len)]


def _check_nesting(fields: Any) -> None:
    """Refuse more than a chat may hold. If too deep, raise as the parser does at its own limit."""
    level: list[Any] = [[fields]]
    room = MAX_VALUES
    for _ in range(MAX_DEPTH + 1):
        level = [
            value
            for outer in level
            for value in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(value, (list, dict))
        ]
        if (room := room - len(level)) < 0:
            message = f"the body has too many values: more than {MAX_VALUES:,} lists and objects"
            raise ApiError(400, message)
    if level:
        raise RecursionError


def _need(tokenizer: Tokenizer | None, purpose: str) -> None:
    if tokenizer is None:
        raise ApiError(400, f"{purpose} needs a tokenizer, and this server takes only token ids")
