"""The loop that joins scheduler and runner, with the host one launch ahead of the device."""

from __future__ import annotations

import logging
import sys
import threading
import traceback
from collections import deque
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mojax.engine.experts import ExpertLog
from mojax.engine.outputs import FinishReason
from mojax.engine.params import needs_install
from mojax.engine.plan import (
    SCORED_ROWS,
    Plan,
    Scores,
    Work,
    make_plan,
    scores_size,
    unpack_inputs,
    unpack_scores,
)
from mojax.engine.request import Chunk, Request
from mojax.engine.scheduler import Batch, Scheduler

if TYPE_CHECKING:
    from mojax.engine.runner import Runner
    from mojax.models import Decoder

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


class _Launched(NamedTuple):
    steps: list[Work]
    plan: Plan
    result: Any
    prompt_scores: list[tuple[Request, int, Any]]  # a request, how many rows, their result


class Engine:
    """Add requests, and step until they finish. Any thread may call any method.

    Each replica has a scheduler of its own, and all take their steps together.

    An exception, and above all Ctrl-C, can cut a method short at any line. The next call then
    trusts only the tokens that each request has been given, and rebuilds the rest from those.
    """

    def __init__(self, runner: Runner, *, prefix_caching: bool) -> None:
        self.runner = runner
        self._prefix_caching = prefix_caching
        self.schedulers = self._new_schedulers()
        self._totals = Totals()
        self._experts = ExpertLog(runner.experts, runner.limits)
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
            self._assign(request)
            self._cut_short = False

    def abort(self, request: Request) -> None:
        """End a request if it is unfinished. Its pages are free by the next call.

        This only leaves a note: the garbage collector may close a stream in the middle of a step.
        """
        if request.answer.finish_reason is None:
            self._aborted.append(request)

    def step(self) -> list[Delta]:
        """Launch the next steps, then wait for the launch before and return what that added."""
        with self._lock:
            self._begin()
            previous, self._in_flight = self._in_flight, None
            # Tokens that are ready do not wait for the next step's compilation.
            if not (previous and self._decoding_is_uncompiled()):
                batches = [scheduler.schedule() for scheduler in self.schedulers]
                self._totals.preemptions += sum(len(batch.preempted) for batch in batches)
                if any(batch.chunks for batch in batches):
                    self._in_flight = self._launch(batches)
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

    def update_weights(self, model: Decoder) -> None:
        """Take a model's arrays. All that the old ones computed is dropped, or computed again."""
        with self._lock:
            self._begin()
            try:
                self.runner.load(model)
            except ValueError:
                self._cut_short = False
                raise
            self._rebuild()
            self._cut_short = False

    def sleep(self) -> None:
        """Let go of the cache and the weights. Open requests keep their tokens."""
        with self._lock:
            self._begin()
            self.runner.sleep()
            self._rebuild()
            self._cut_short = False

    def wake_up(self) -> None:
        """Allocate the cache again."""
        with self._lock:
            self._begin()
            self.runner.wake_up()
            self._cut_short = False

    def stats(self) -> dict[str, Any]:
        """The limits, the present load, and the totals."""
        with self._lock:
            if not self._is_nested():
                self._begin()
                self._cut_short = False
            limits = self.runner.limits
            return {
                "kv_cache_tokens": limits.num_pages * limits.page_size,
                "kv_cache_dtype": limits.kv_cache_dtype,
                "block_size": limits.page_size,
                "max_num_seqs": limits.max_num_seqs,
                "max_num_batched_tokens": limits.max_num_batched_tokens,
                "max_model_len": limits.max_model_len,
                "total_pages": limits.num_pages * limits.replicas,
                "free_pages": sum(scheduler.pool.num_free for scheduler in self.schedulers),
                "running": sum(len(scheduler.running) for scheduler in self.schedulers),
                "waiting": sum(len(scheduler.waiting) for scheduler in self.schedulers),
                "compilations": self.runner.compilations,
                **asdict(self._totals),
                **self._experts.stats(),
            }

    def close(self) -> None:
        """Free the cache and let go of the weights."""
        with self._lock:
            self.runner.sleep()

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
        names = "add", "step", "warmup", "update_weights", "sleep", "wake_up", "stats"
        entries = {getattr(Engine, name).__code__ for name in names}
        stack = traceback.walk_stack(sys._getframe())
        return sum(f.f_code in entries and f.f_locals["self"] is self for f, _ in stack) > 1

    def _rebuild(self) -> None:
        self._in_flight = None
        self.runner.recover()
        self.schedulers = self._new_schedulers()
        for request in list(self._requests):
            request.answer.repair()
            request.restart()
            if request.answer.finish_reason is None:
                self._assign(request)
            else:
                del self._requests[request]

    def _new_schedulers(self) -> list[Scheduler]:
        limits, caching = self.runner.limits, self._prefix_caching
        return [Scheduler(limits, prefix_caching=caching) for _ in range(limits.replicas)]

    def _assign(self, request: Request) -> None:
        if len(self.schedulers) > 1:
            costs = [scheduler.cost(request) for scheduler in self.schedulers]
            request.replica = costs.index(min(costs))
        self.schedulers[request.replica].add(request)

    def _retire(self, request: Request) -> None:
        if request in self._requests:
            self.schedulers[request.replica].remove(request)
            del self._requests[request]

    def _decoding_is_uncompiled(self) -> bool:
        """Whether all requests are running, and a step of one token each has yet to be compiled."""
        running = max(len(scheduler.running) for scheduler in self.schedulers)
        is_ready = self.runner.is_compiled(self.runner.limits.bucket_for(running))
        return not (is_ready or any(scheduler.waiting for scheduler in self.schedulers))

    def _launch(self, batches: list[Batch]) -> _Launched:
        for batch in batches:
            if batch.admitted:
                self._start(batch)
        work = [batch.chunks for batch in batches]
        steps = [work, *([chunks] for chunks in self.schedulers[0].follow(work[0]))]
        plan = make_plan(steps, [s.page_table for s in self.schedulers], self.runner.limits)
        result, hidden = self.runner.run(plan)
        self._totals.steps += len(steps)
        prompt_scores = [
            launched
            for replica, chunks in enumerate(work)
            for launched in self._score_prompts(chunks, hidden, replica * plan.bucket)
        ]
        return _Launched(steps, plan, result, prompt_scores)

    def _start(self, batch: Batch) -> None:
        """Set up the requests that a batch admits."""
        starts = {chunk.request: chunk.start for chunk in batch.chunks}
        for request in batch.admitted:
            answer = request.answer
            if needs_install(answer.params):
                slot = request.replica * self.runner.limits.max_num_seqs + request.slot
                self.runner.install(slot, request.token_ids, answer.params, answer.stop_ids)
            self._experts.recall(request, starts[request])
            if request.num_cached is None:
                request.num_cached = starts[request]
                self._totals.prompt_tokens += request.prompt_length
                self._totals.cached_tokens += request.num_cached

    def _score_prompts(
        self, chunks: list[Chunk], hidden: Any, row: int
    ) -> list[tuple[Request, int, Any]]:
        """Launch the scoring of the prompt tokens that follow this step's, where it is wanted."""
        launched = []
        for request, start, stop, _ in chunks:
            if start < request.prompt_length and (first := request.first_unscored) is not None:
                end = min(stop, request.prompt_length - 1)
                for position in range(max(start, first), end, SCORED_ROWS):
                    tokens = request.token_ids[position + 1 : min(position + SCORED_ROWS, end) + 1]
                    result = self.runner.score(hidden, row + position - start, tokens)
                    launched.append((request, len(tokens), result))
            row += stop - start
        return launched

    def _commit(self, launched: _Launched) -> list[Delta]:
        limits, bucket = self.runner.limits, launched.plan.bucket
        shape = limits.most_steps(bucket), limits.replicas, -1
        results, plans = np.asarray(launched.result).reshape(shape), launched.plan.packed
        for request, rows, result in launched.prompt_scores:
            prompt_scores = unpack_scores(np.asarray(result), SCORED_ROWS)
            request.answer.append_prompt_scores(prompt_scores, rows)
        steps = zip(launched.steps, plans.reshape(shape), results)
        return [delta for step in steps for delta in self._commit_step(bucket, *step)]

    def _commit_step(
        self, bucket: int, work: Work, plans: np.ndarray, results: np.ndarray
    ) -> list[Delta]:
        limits = self.runner.limits
        routing = results[:, scores_size(limits.rows(bucket)) :]
        self._experts.count(routing)
        if limits.returns_experts:
            for chunks, plan, words in zip(work, plans, routing):
                self._experts.record(chunks, unpack_inputs(plan, limits, bucket).cache_slots, words)
        deltas = []
        for chunks, result in zip(work, results):
            deltas += self._append(chunks, unpack_scores(result, limits.rows(bucket)))
        return deltas

    def _append(self, chunks: list[Chunk], scores: Scores) -> list[Delta]:
        deltas = []
        for row, (chunk, token) in enumerate(zip(chunks, scores.token.tolist())):
            request, answer = chunk.request, chunk.request.answer
            if answer.finish_reason is not None:
                continue  # it ended while this step was in flight
            if token < 0:
                logger.warning("A request failed: no usable logits after %d tokens", chunk.stop)
                answer.finish_reason = "error"
                deltas.append(Delta(request, "", "error"))
            else:
                self.schedulers[request.replica].commit(chunk, token)
                if chunk.samples:
                    text = answer.append(token, scores, row)
                    self._totals.generated_tokens += 1
                    deltas.append(Delta(request, text, answer.finish_reason))
            if answer.finish_reason is not None:
                self._retire(request)
        return deltas
