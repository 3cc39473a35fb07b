"""What `LLM.generate` returns."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

FinishReason = Literal["stop", "length", "error", "abort"]


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability before temperature and penalties. The likeliest has rank 1."""

    logprob: float
    rank: int
    decoded_token: str | None


TokenLogprobs = dict[int, Logprob]


@dataclass(frozen=True)
class ToolCall:
    """A model's call of a tool. Its result goes into the chat with `tool_call_id=id`."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass
class CompletionOutput:
    """One answer to a prompt.

    `stop_reason` is the stop string or stop token that ended it, or None after an end-of-sequence
    token. `finish_reason` is "error" if the model's logits were NaN, or every token was banned.
    `routed_experts` is [tokens, sparse layers, k], for the prompt and all but the answer's last.
    A chat's `text` is also split into `reasoning`, `content` and `tool_calls`.
    """

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None
    cumulative_logprob: float | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    routed_experts: np.ndarray | None = field(default=None, compare=False)
    reasoning: str | None = None
    content: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)

    def finished(self) -> bool:
        """Whether the answer has ended."""
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    """A prompt and its `n` answers. `num_cached_tokens` came from the prefix cache."""

    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[TokenLogprobs | None] | None
    num_cached_tokens: int
    outputs: list[CompletionOutput]
    request_id: str = field(default="", compare=False)
    finished: bool = True
