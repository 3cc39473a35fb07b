"""The endpoints that need only the tokenizer."""

from typing import Any, ClassVar

from pydantic import Field

from mojax.server.errors import ApiError
from mojax.server.fields import Json, RequestBody, need
from mojax.server.messages_api import CountBody
from mojax.server.protocol import ChatBody
from mojax.server.worker import Worker
from mojax.text.prompts import refuse_huge

# Clients count a text to learn that it is too long, so any model takes about twice this many.
_COUNTED_TOKENS = 2**18


class Query:
    """Answers one request, on a thread."""

    BODY: ClassVar[type[RequestBody]]

    def __init__(self, worker: Worker) -> None:
        self._tokenizer = need(worker.engine.tokenizer, "this endpoint")
        self._vocab_size = worker.vocab_size
        self._max_model_len = worker.engine.limits.max_model_len
        self._longest = max(self._max_model_len, _COUNTED_TOKENS)

    def answer(self, body: Any) -> Json:
        raise NotImplementedError


class CountTokens(Query):
    """Anthropic's `POST /v1/messages/count_tokens`."""

    BODY = CountBody

    def answer(self, body: CountBody) -> Json:
        [prompt] = body.prompts(self._tokenizer, self._longest)
        return {"input_tokens": len(prompt.token_ids)}


class _TokenizeBody(ChatBody):
    prompt: str | None = None
    messages: list[Any] = Field([])
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class Tokenize(Query):
    """vLLM's `POST /tokenize`, of a text or a chat."""

    BODY = _TokenizeBody

    def answer(self, body: _TokenizeBody) -> Json:
        tokenizer = self._tokenizer
        if (body.prompt is None) != bool(body.messages):
            raise ApiError(400, "give either prompt or messages", param="prompt")
        if body.prompt is not None:
            refuse_huge(body.prompt, tokenizer, self._longest)
            ids = tokenizer.encode(body.prompt, body.add_special_tokens is not False)
        elif body.add_special_tokens:
            message = "add_special_tokens is for a prompt: a chat's template adds its own"
            raise ApiError(400, message, param="add_special_tokens")
        else:
            ids = body.prompts(tokenizer, self._longest)[0].token_ids
        spell = tokenizer.pretrained.backend_tokenizer.id_to_token
        return {
            "count": len(ids),
            "max_model_len": self._max_model_len,
            "tokens": ids,
            "token_strs": list(map(spell, ids)) if body.return_token_strs else None,
        }


class _DetokenizeBody(RequestBody):
    tokens: list[int] = Field(fail_fast=True)


class Detokenize(Query):
    """vLLM's `POST /detokenize`."""

    BODY = _DetokenizeBody

    def answer(self, body: _DetokenizeBody) -> Json:
        ids, most = body.tokens, 2 * self._longest
        if len(ids) > most:
            raise ApiError(400, f"tokens may have at most {most:,} entries", param="tokens")
        if ids and not 0 <= min(ids) <= max(ids) < self._vocab_size:
            message = f"tokens must be from 0 to {self._vocab_size - 1}"
            raise ApiError(400, message, param="tokens")
        return {"prompt": self._tokenizer.decode(ids)}
