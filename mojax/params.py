"""What a request asks of the sampler, and its encoding as one row of a step's input."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from numbers import Integral, Real
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from mojax.structured import StructuredOutputsParams

MAX_LOGPROBS = 20
MAX_LOGIT_BIAS = 1024  # entries
MAX_STOP_TOKEN_IDS = 256  # only with min_tokens, which keeps them on the device
MAX_BAD_WORDS = 1024
GREEDY_BELOW = 1e-5  # temperature

_INT32_MAX = 2**31 - 1

LogprobsMode = Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]


class RequestOutputKind(IntEnum):
    """What each output of `AsyncLLM` holds: all so far, what is new, or all and only at the end."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass(kw_only=True, slots=True, weakref_slot=True)
class SamplingParams:
    """How to choose tokens and when to stop, with vLLM's names and defaults.

    The logits go through the masks, `logit_bias`, `min_tokens`, the penalties, `temperature`,
    `min_p`, `top_k` and `top_p`, in that order. Tokens with equal logits are kept or cut together.
    Fields may be changed; a call checks them again, and works from a copy.

    Attributes:
        n: Answers for each prompt.
        temperature: Divides the logits. Below 1e-5 the most likely token is taken.
        top_k: Keep this many of the most likely tokens. 0 and -1 keep all.
        top_p: Keep the fewest most likely tokens whose probabilities reach this sum.
        min_p: Keep the tokens at least this likely, relative to the most likely one.
        seed: Fixes the request's random numbers. None and -1 leave them to the engine.
        max_tokens: The longest answer. None allows whatever fits the model's length.
        min_tokens: Until the answer is this long, nothing stops it.
        stop: A string, or several, that ends the answer and is left out of its text.
        stop_token_ids: Tokens that end the answer, besides the model's own.
        include_stop_str_in_output: Keep the stop string or token in the text.
        ignore_eos: Carry on past the model's end-of-sequence tokens.
        repetition_penalty: Divides the positive and multiplies the negative logits of tokens in
            the prompt or the answer.
        presence_penalty: Subtracted from the logits of tokens in the answer; -2 to 2.
        frequency_penalty: The same, once for each occurrence; -2 to 2.
        logit_bias: Token id to a number added to its logit, for up to 1,024 tokens. Minus
            infinity bans a token.
        structured_outputs: A schema, pattern or grammar that the answer must meet.
        allowed_token_ids: The only tokens that may be chosen.
        bad_words: Words whose usual tokens may not appear in a row, with or without a space first.
        logprobs: Report each token's log-probability and this many (up to 20) of the highest,
            as the model gave them, before any option here.
        prompt_logprobs: The same for the prompt's tokens.
        detokenize: Turn the answer into text.
        skip_special_tokens: Leave special tokens out of that text.
        output_kind: What `AsyncLLM` yields.
    """

    n: int = 1
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] = ()
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {
            "n": _integer("n", self.n, 1),
            "temperature": _number("temperature", self.temperature, 0),
            "top_k": _integer("top_k", self.top_k, -1),
            "top_p": _number("top_p", self.top_p, 0, 1, exclude_low=True),
            "min_p": _number("min_p", self.min_p, 0, 1),
            "min_tokens": _integer("min_tokens", self.min_tokens, 0),
            "stop": _strings("stop", [self.stop] if isinstance(self.stop, str) else self.stop),
            "stop_token_ids": _token_ids("stop_token_ids", self.stop_token_ids),
            "bad_words": _strings("bad_words", self.bad_words),
            "repetition_penalty": _number(
                "repetition_penalty", self.repetition_penalty, 0, exclude_low=True
            ),
            "presence_penalty": _number("presence_penalty", self.presence_penalty, -2, 2),
            "frequency_penalty": _number("frequency_penalty", self.frequency_penalty, -2, 2),
            "logit_bias": _logit_bias(self.logit_bias),
        }
        if self.allowed_token_ids is not None:
            checked["allowed_token_ids"] = _token_ids("allowed_token_ids", self.allowed_token_ids)
        if not isinstance(structured := self.structured_outputs, StructuredOutputsParams | None):
            raise ValueError(
                f"structured_outputs must be a StructuredOutputsParams, got {structured!r:.80}"
            )
        if self.output_kind not in RequestOutputKind:
            raise ValueError(f"output_kind must be a RequestOutputKind, got {self.output_kind!r}")
        if self.seed is not None:
            seed = _integer("seed", self.seed, -(2**63), 2**64 - 1)
            checked["seed"] = None if seed == -1 else seed
        if self.max_tokens is not None:
            checked["max_tokens"] = _integer("max_tokens", self.max_tokens, 1)
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(self, name)) is not None:
                checked[name] = _integer(name, 1 if count is True else count, 0, MAX_LOGPROBS)
        for name in "ignore_eos", "detokenize", "skip_special_tokens", "include_stop_str_in_output":
            if not isinstance(flag := getattr(self, name), bool | np.bool_):
                raise ValueError(f"{name} must be True or False, got {flag!r}")
        for name, value in checked.items():
            setattr(self, name, value)
        self._check_combinations()

    @property
    def has_mask(self) -> bool:
        """Whether the host limits the choice of each token."""
        return bool(self.structured_outputs or self.allowed_token_ids or self.bad_words)

    def clone(self) -> Self:
        """A checked copy, which shares no list or dict with this one."""
        return replace(self)

    def _check_combinations(self) -> None:
        if self.allowed_token_ids == []:
            raise ValueError("allowed_token_ids is empty: None allows all tokens")
        if (count := len(self.bad_words)) > MAX_BAD_WORDS:
            raise ValueError(f"bad_words may have at most {MAX_BAD_WORDS} entries, got {count}")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(
                f"min_tokens must be at most max_tokens ({self.max_tokens}), got {self.min_tokens}"
            )
        if self.min_tokens and len(self.stop_token_ids) > MAX_STOP_TOKEN_IDS:
            raise ValueError(
                f"with min_tokens, stop_token_ids may have at most {MAX_STOP_TOKEN_IDS} entries, "
                f"got {len(self.stop_token_ids)}"
            )
        if self.stop and not self.detokenize:
            raise ValueError(f"stop={self.stop!r} needs detokenize=True")

    def check_vocabulary(self, vocab_size: int) -> None:
        """Refuse options that name tokens which the model lacks."""
        for name in ("stop_token_ids", "logit_bias", "allowed_token_ids"):
            if (token := max(getattr(self, name) or (), default=0)) >= vocab_size:
                raise ValueError(
                    f"{name} has token id {token}, but the vocabulary ends at {vocab_size - 1}"
                )
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(self, name) or 0) > vocab_size:
                raise ValueError(
                    f"{name} must be at most the vocabulary's size ({vocab_size}), got {count}"
                )


def _integer(name: str, value: Any, low: int, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        limit = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be an integer {limit}, got {value!r}")
    return int(value)


def _number(
    name: str, value: Any, low: float, high: float = math.inf, *, exclude_low: bool = False
) -> float:
    number = _as_float(value)
    if not (math.isfinite(number) and low <= number <= high) or (exclude_low and number == low):
        limit = f"above {low}" if exclude_low else f"at least {low}"
        limit += "" if high == math.inf else f" and at most {high}"
        raise ValueError(f"{name} must be a finite number, {limit}, got {value!r}")
    return number


def _as_float(value: Any) -> float:
    """NaN, which fails every range check, for whatever a float cannot hold."""
    try:
        return float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    except OverflowError:
        return math.nan


def _items(name: str, values: Any) -> list[Any]:
    if values is None:
        return []
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise ValueError(f"{name} must be a list, got {values!r}")
    return list(values)


def _token_ids(name: str, values: Any) -> list[int]:
    return [_integer(f"each of {name}", token, 0) for token in _items(name, values)]


def _strings(name: str, values: Any) -> list[str]:
    for string in (strings := _items(name, values)):
        if not isinstance(string, str) or not string:
            raise ValueError(f"each of {name} must be a non-empty string, got {string!r}")
    return strings


def _logit_bias(bias: Any) -> dict[int, float] | None:
    if bias is None:
        return None
    if not isinstance(bias, Mapping):
        raise ValueError(f"logit_bias must be a dict from token id to number, got {bias!r}")
    if len(bias) > MAX_LOGIT_BIAS:
        raise ValueError(f"logit_bias may have at most {MAX_LOGIT_BIAS} entries, got {len(bias)}")
    checked = {}
    for key, value in bias.items():
        # JSON has only strings as keys.
        token = int(key) if isinstance(key, str) and key.isdecimal() else key
        if not (number := _as_float(value)) < math.inf:
            raise ValueError(f"logit_bias[{key!r}] must be a finite number or -inf, got {value!r}")
        checked[_integer("each key of logit_bias", token, 0)] = number
    return checked


class Word(IntEnum):
    """The columns of a packed row. Those from INVERSE_TEMPERATURE on hold float32 bits."""

    ADJUST = 0  # the request's slot was installed
    LOGPROBS = 1
    SEED_LOW = 2
    SEED_HIGH = 3
    PROMPT_LENGTH = 4
    MIN_TOKENS = 5
    TOP_K = 6  # 0 keeps all
    INVERSE_TEMPERATURE = 7  # 0 is greedy
    TOP_P = 8
    MIN_P_GAP = 9  # how far below the highest logit min_p cuts
    REPETITION = 10
    PRESENCE = 11
    FREQUENCY = 12


OPTION_WORDS = len(Word)


def needs_install(params: SamplingParams) -> bool:
    """Whether the sampler needs this request's tokens, biases or stop ids on the device."""
    penalties = (params.repetition_penalty != 1, params.presence_penalty, params.frequency_penalty)
    return bool(any(penalties) or params.logit_bias or params.min_tokens)


def pack_options(params: SamplingParams, *, seed: int, prompt_length: int) -> NDArray[np.int32]:
    """Encode a request's options as `OPTION_WORDS` words. All zeros mean plain greedy."""
    row = np.zeros(OPTION_WORDS, np.int32)
    unsigned, floats = row.view(np.uint32), row.view(np.float32)
    row[Word.LOGPROBS] = params.logprobs is not None
    if needs_install(params):
        row[Word.ADJUST] = 1
        row[Word.PROMPT_LENGTH] = prompt_length
        row[Word.MIN_TOKENS] = min(params.min_tokens, _INT32_MAX)
        floats[Word.REPETITION] = _normal(params.repetition_penalty)
        floats[Word.PRESENCE] = params.presence_penalty
        floats[Word.FREQUENCY] = params.frequency_penalty
    if params.temperature >= GREEDY_BELOW:
        temperature = _normal(params.temperature)
        unsigned[Word.SEED_HIGH], unsigned[Word.SEED_LOW] = divmod(int(seed) % 2**64, 2**32)
        row[Word.TOP_K] = min(max(params.top_k, 0), _INT32_MAX)
        floats[Word.INVERSE_TEMPERATURE] = 1 / temperature
        floats[Word.TOP_P] = _normal(params.top_p)
        floats[Word.MIN_P_GAP] = -temperature * math.log(params.min_p) if params.min_p else math.inf
    return row


def _normal(positive: float) -> float:
    """Keep a number, and its reciprocal, from becoming zero or infinite in float32."""
    return min(max(positive, 1e-30), 1e30)
