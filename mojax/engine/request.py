"""One sequence on its way through the engine."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from mojax.params import pack_options

if TYPE_CHECKING:
    from mojax.engine.answer import Answer


class Request:
    """An answer in the making, and the scheduler's view of it."""

    def __init__(self, answer: Answer, *, seed: int, cache_salt: str = "") -> None:
        self.answer = answer
        self.cache_salt = cache_salt
        self.has_left = False  # the engine, with its answer complete
        self.prompt_length = len(answer.prompt_ids)
        self.max_length = self.prompt_length + answer.max_tokens
        self.options = pack_options(answer.params, seed=seed, prompt_length=self.prompt_length)
        self.num_cached: int | None = None  # the prefix hit at its first admission
        self.replica = 0
        self.restart()

    def restart(self) -> None:
        """Forget all but the answer so far."""
        self.token_ids = [*self.answer.prompt_ids, *self.answer.token_ids]
        self.num_pending = 0  # tokens that follow `token_ids` and are still on the device
        self.num_computed = 0  # tokens in the cache once the steps in flight are done
        self.slot = -1
        self.pages: list[int] = []
        self.num_published = 0  # leading pages that were offered to the prefix cache
        self.page_keys: list[bytes] = []

    @property
    def first_unscored(self) -> int | None:
        """The first position whose logits are still needed for prompt log-probs, if any."""
        position = len(self.answer.prompt_logprobs) - 1
        if self.answer.params.prompt_logprobs is None or position == self.prompt_length - 1:
            return None
        return position


class Chunk(NamedTuple):
    """A request's positions `start:stop` in one step. If it `samples`, they are its last."""

    request: Request
    start: int
    stop: int
    samples: bool

    @property
    def decodes(self) -> bool:
        """Whether this is just the answer's latest token."""
        return self.samples and self.request.prompt_length <= self.start == self.stop - 1
