"""The loop that joins scheduler and runner, with the host one step ahead of the device."""

from __future__ import annotations

import logging
import sys
import threading
import traceback
from collections import deque
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mojax.engine.outputs import FinishReason
from mojax.engine.params import needs_install
from mojax.engine.plan import SCORED_ROWS, make_plan, unpack_scores
from mojax.engine.request import Chunk, Request
from mojax.engine.scheduler import Batch, Scheduler

if TYPE_CHECKING:
    from mojax.engine.runner import Runner

logger = logging.getLogger("mojax")


class Delta(NamedTuple):
    """What a step added to a request: a token with its text, or the failure that ended it."""

    request: Request
    text: str
    finish_reason: FinishReason | None


@dataclass(slots=True)
class Totals:
    """Counts since the engine started."""

    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    experts_touched: int = 0


class _Launched(NamedTuple):
    chunks: list[Chunk]
    rows: int
    result: Any
    prompt_scores: list[tuple[Request, int, Any]]  # a request, how many rows, their result


class Engine:
    """Add requests, and step until they finish. Any thread may call any method.

    An exception, and above all Ctrl-C, can cut a method short at any line. The next call then
    trusts only the tokens that each request has been given, and rebuilds the rest from those.
    """

    def __init__(self, runner: Runner, *, prefix_caching: bool) -> None:
        self.runner = runner
        self.scheduler = Scheduler(runner.limits, prefix_caching=prefix_caching)
        self._prefix_caching = prefix_caching
        self._totals = Totals()
        self._requests: dict[Request, None] = {}  # in order of arrival
        self._aborted: deque[Request] = deque()
        self._in_flight: _Launched | None = None
        self._cut_short = False
        self._lock = threading.RLock()

    def add(self, request: Request) -> None:
        """Queue a request."""
        with self._lock:
            self._begin()
            self._requests[request] = None
            self.scheduler.add(request)
            self._cut_short = False

    def abort(self, request: Request) -> None:
        """End a request if it is unfinished. Its pages are free by the next call.

        This only leaves a note: the garbage collector may close a stream in the middle of a step.
        """
        if request.answer.finish_reason is None:
            self._aborted.append(request)

    def step(self) -> list[Delta]:
        """Launch the next step, then wait for the one before it and return what that added."""
        with self._lock:
            self._begin()
            previous, self._in_flight = self._in_flight, None
            # Tokens that are ready do not wait for the next step's compilation.
            if not (previous and self._decoding_is_uncompiled()):
                batch = self.scheduler.schedule()
                self._totals.preemptions += len(batch.preempted)
                self._in_flight = self._launch(batch) if batch.chunks else None
            deltas = self._commit(previous) if previous else []
            self._cut_short = False
            return deltas

    def is_finished(self, request: Request) -> bool:
        """Whether a request that was added has left, with its answer complete."""
        return request not in self._requests

    def warmup(self) -> None:
        """Compile all that any request can need."""
        with self._lock:
            self._begin()
            self.runner.warmup()
            self._cut_short = False

    def stats(self) -> dict[str, int]:
        """The limits, the present load, and the totals."""
        with self._lock:
            if not self._is_nested():
                self._begin()
                self._cut_short = False
            limits = self.runner.limits
            return {
                "kv_cache_tokens": limits.num_pages * limits.page_size,
                "block_size": limits.page_size,
                "max_num_seqs": limits.max_num_seqs,
                "max_num_batched_tokens": limits.max_num_batched_tokens,
                "max_model_len": limits.max_model_len,
                "total_pages": limits.num_pages,
                "free_pages": self.scheduler.pool.num_free,
                "running": len(self.scheduler.running),
                "waiting": len(self.scheduler.waiting),
                "compilations": self.runner.compilations,
                **asdict(self._totals),
            }

    def close(self) -> None:
        """Free the cache."""
        with self._lock:
            self.runner.free()

    def _begin(self) -> None:
        """Catch up on interruptions and aborts. The caller clears `_cut_short` when it is done."""
        if self._is_nested():
            raise RuntimeError("the engine is in the middle of a call: only stats() works there")
        if self._cut_short:
            self._rebuild()
        self._cut_short = True
        while self._aborted:
            request = self._aborted[0]
            request.answer.finish_reason = request.answer.finish_reason or "abort"
            self._retire(request)
            self._aborted.popleft()

    def _is_nested(self) -> bool:
        """Whether the last call is not cut short but still under way, and has called back.

        A progress callback or a signal handler does that. Only the stack can tell: Ctrl-C could
        keep a flag from being cleared.
        """
        if not self._cut_short:
            return False
        entries = {call.__code__ for call in (Engine.add, Engine.step, Engine.warmup, Engine.stats)}
        stack = traceback.walk_stack(sys._getframe())
        return sum(f.f_code in entries and f.f_locals["self"] is self for f, _ in stack) > 1

    def _rebuild(self) -> None:
        self._in_flight = None
        self.runner.recover()
        self.scheduler = Scheduler(self.runner.limits, prefix_caching=self._prefix_caching)
        for request in list(self._requests):
            request.answer.repair()
            request.restart()
            if request.answer.finish_reason is None:
                self.scheduler.add(request)
            else:
                del self._requests[request]

    def _retire(self, request: Request) -> None:
        if request in self._requests:
            self.scheduler.remove(request)
            del self._requests[request]

    def _decoding_is_uncompiled(self) -> bool:
        """Whether all requests are running, and a step of one token each has yet to be compiled."""
        bucket = self.runner.limits.bucket_for(len(self.scheduler.running))
        return not (self.scheduler.waiting or self.runner.is_compiled(bucket))

    def _launch(self, batch: Batch) -> _Launched:
        starts = {chunk.request: chunk.start for chunk in batch.chunks} if batch.admitted else {}
        for request in batch.admitted:
            answer = request.answer
            if needs_install(answer.params):
                self.runner.install(request.slot, request.token_ids, answer.params, answer.stop_ids)
            if request.num_cached is None:
                request.num_cached = starts[request]
                self._totals.prompt_tokens += request.prompt_length
                self._totals.cached_tokens += request.num_cached
        limits = self.runner.limits
        plan = make_plan(batch.chunks, self.scheduler.page_table, limits)
        result, hidden = self.runner.run(plan)
        self._totals.steps += 1
        prompt_scores = self._score_prompts(batch.chunks, hidden)
        return _Launched(batch.chunks, limits.rows(plan.bucket), result, prompt_scores)

    def _score_prompts(self, chunks: list[Chunk], hidden: Any) -> list[tuple[Request, int, Any]]:
        """Launch the scoring of the prompt tokens that follow this step's, where it is wanted."""
        launched, row = [], 0
        for request, start, stop, _ in chunks:
            if start < request.prompt_length and (first := request.first_unscored) is not None:
                end = min(stop, request.prompt_length - 1)
                for position in range(max(start, first), end, SCORED_ROWS):
                    tokens = request.token_ids[position + 1 : min(position + SCORED_ROWS, end) + 1]
                    result = self.runner.score(hidden, row + position - start, tokens)
                    launched.append((request, len(tokens), result))
            row += stop - start
        return launched

    def _commit(self, step: _Launched) -> list[Delta]:
        packed = np.asarray(step.result)
        scores = unpack_scores(packed, step.rows)
        self._totals.experts_touched += int(packed[-1])
        for request, rows, result in step.prompt_scores:
            prompt_scores = unpack_scores(np.asarray(result), SCORED_ROWS)
            request.answer.append_prompt_scores(prompt_scores, rows)
        deltas = []
        for row, (chunk, token) in enumerate(zip(step.chunks, scores.token.tolist())):
            request, answer = chunk.request, chunk.request.answer
            if answer.finish_reason is not None:
                continue  # it ended while this step was in flight
            if token < 0:
                logger.warning("A request failed: no usable logits after %d tokens", chunk.stop)
                answer.finish_reason = "error"
                deltas.append(Delta(request, "", "error"))
            else:
                self.scheduler.commit(chunk, token)
                if chunk.samples:
                    text = answer.append(token, scores, row)
                    self._totals.generated_tokens += 1
                    deltas.append(Delta(request, text, answer.finish_reason))
            if answer.finish_reason is not None:
                self._retire(request)
        return deltas
