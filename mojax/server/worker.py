"""The engine's thread, and the event loop's side of it.

The engine holds a lock throughout a step, so the event loop only submits and aborts, which take
no lock. Other orders wait in an inbox. It gets one callback a step with all of that step's tokens.
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from mojax.engine.engine import Engine
from mojax.engine.launch import Delta
from mojax.engine.request import Request
from mojax.params import SamplingParams
from mojax.server.errors import ApiError
from mojax.server.jobs import Choice, Job
from mojax.server.metrics import Metrics
from mojax.server.pacing import Pacer
from mojax.server.server_options import ServerOptions
from mojax.text.prompts import Prompt

if TYPE_CHECKING:
    from mojax.llm import LLM

_STATS_SECONDS = 1  # how long a reader of the stats waits for a step to end
_SNAPSHOT_SECONDS = 0.1  # how much older than a step that hangs the stats may be


class Worker:
    """Loads a model and warms it up, then steps its engine for as long as there are requests."""

    engine: Engine
    _loop: asyncio.AbstractEventLoop
    vocab_size: int
    sampling_defaults: dict[str, Any]

    def __init__(
        self,
        load: Callable[[], LLM],
        metrics: Metrics,
        options: ServerOptions,
        *,
        caps_answers: bool = False,
    ) -> None:
        self.ready = False
        self.failure: BaseException | None = None
        self.stats: dict[str, Any] = {}
        self.longest_answer: int | None = None
        self._load = load
        self._metrics = metrics
        self._max_queue = options.max_queue
        self._stall_seconds = options.stall_seconds
        self._caps_answers = caps_answers
        self._step_began: float | None = None
        self._stats_read = 0.0
        self._refusal: ApiError | None = ApiError(503, "the model is loading", code="loading")
        self._preparing = 0
        self._pacer = Pacer()
        self._open: dict[Request, tuple[Job, Choice]] = {}  # the event loop's
        self._inbox: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()

    # The event loop calls these.

    def start(self, on_ready: Callable[[], None], on_failure: Callable[[], None]) -> None:
        """Start the thread. The two functions are called on the running loop."""
        self._loop = asyncio.get_running_loop()
        self._thread = threading.Thread(
            target=self._run, args=(on_ready, on_failure), name="mojax-engine", daemon=True
        )
        self._thread.start()

    def stop(self, seconds: float) -> bool:
        """End the thread after its present step, and return whether it ended in time."""
        self._inbox.put(None)
        self._thread.join(seconds)
        return not self._thread.is_alive()

    @property
    def is_stalled(self) -> bool:
        """Whether the present step seems to hang. It may only be slow, so its requests stay."""
        return self._step_seconds() > self._stall_seconds

    def check_ready(self) -> None:
        """Refuse while the model is loading or a step hangs, and once the engine is closed."""
        if self._refusal:
            raise ApiError(503, str(self._refusal), code=self._refusal.code)
        if self.is_stalled:
            message = f"the engine has been in one step for over {self._stall_seconds} s"
            raise ApiError(503, f"{message} (stall_seconds)", code="engine_stalled")

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        """Hold a place in the queue while a request is parsed and tokenized."""
        self._check_room(1)
        self._preparing += 1
        try:
            yield
        finally:
            self._preparing -= 1

    @contextlib.contextmanager
    def running(
        self, prompts: list[Prompt], params: SamplingParams, *, streamed: bool, arrival: float
    ) -> Iterator[Job]:
        """Submit checked prompts, and on leaving abort the answers that are unfinished."""
        self._check_room(len(prompts) * params.n)
        groups = self.engine.submit_all([(prompt, params) for prompt in prompts])
        job = Job(prompts, groups, streamed=streamed, arrival=arrival)
        self._open.update({choice.request: (job, choice) for choice in job.choices})
        self._inbox.put(lambda: None)  # which wakes the thread
        try:
            yield job
        finally:
            self._withdraw(job)

    def close(self, error: ApiError) -> None:
        """End every open job with this error, and take no more."""
        self._refusal = error
        for job in {job for job, _ in self._open.values()}:
            self._fail(job, error)

    async def read_stats(self) -> dict[str, Any]:
        """The engine's stats. In a long step they date from its start, but for the load."""
        if not self.ready:
            return {}
        if not self._refusal and self._step_seconds() < _STATS_SECONDS:
            done = asyncio.Event()
            self._inbox.put(partial(self._read_stats, done))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(done.wait(), _STATS_SECONDS)
                return self.stats | {"step_seconds": self._step_seconds()}
        running = sum(request.slot >= 0 for request in self._open)
        load = {"running": running, "waiting": len(self._open) - running}
        return self.stats | load | {"step_seconds": self._step_seconds()}

    def _step_seconds(self) -> float:
        began = self._step_began
        return 0.0 if began is None else time.monotonic() - began

    def _check_room(self, count: int) -> None:
        self.check_ready()
        seqs = self.stats["max_num_seqs"]
        capacity = seqs + self._max_queue
        limit = f"it holds {capacity} (max_num_seqs {seqs} and max_queue {self._max_queue})"
        if count > capacity:
            raise ApiError(400, f"{count} answers are too many for this server: {limit}", param="n")
        if len(self._open) + self._preparing + count > capacity:
            message = f"the server has no room for {count} more answer(s): {limit}"
            raise ApiError(429, message, code="queue_full")

    def _deliver(self, deltas: list[Delta], now: float) -> None:
        metrics, left = self._metrics, Counter(delta.request for delta in deltas)
        for request, _, finish_reason in deltas:
            if not (entry := self._open.get(request)):
                continue
            job, choice = entry
            if finish_reason == "error":
                message = (
                    f"the model gave no usable logits after {choice.count} tokens: they were NaN, "
                    "or every token was banned"
                )
                self._fail(job, ApiError(500, message, code="invalid_logits"))
                continue
            if choice.count:
                # A launch may bring an answer several tokens. They share its time.
                gap = (now - choice.latest) / left[request]
                metrics.between_tokens.observe(gap)
                choice.latest += gap
            else:
                metrics.first_token.observe(now - job.arrival)
                choice.latest = now
            left[request] -= 1
            choice.count += 1
            if finish_reason:
                choice.finish_reason = finish_reason
                job.unfinished -= 1
                del self._open[request]
                metrics.whole_answer.observe(now - job.arrival)
            if not job.unfinished or (job.streamed and choice.count == 1):
                job.changed.set()
            elif job.streamed:
                self._pacer.wake(job.changed)

    def _fail(self, job: Job, error: ApiError) -> None:
        job.error = error
        job.changed.set()
        self._withdraw(job)

    def _withdraw(self, job: Job) -> None:
        for choice in job.choices:
            if self._open.pop(choice.request, None):
                self.engine.abort(choice.request)

    def _opened(self) -> None:
        self.ready, self._refusal = True, None

    # The rest runs on the engine's thread.

    def _run(self, on_ready: Callable[[], None], on_failure: Callable[[], None]) -> None:
        try:
            llm = self._load()
            llm.warmup()
            self.engine, self.vocab_size = llm.engine, llm.model.config.vocab_size
            self.sampling_defaults = llm.sampling_defaults
            if self._caps_answers:
                self.longest_answer = self.sampling_defaults.get("max_tokens")
            self._read_stats()
            # A full collection stops every thread, and need not walk all that JAX has made.
            gc.collect()
            gc.freeze()
            self._tell(self._opened)
            self._tell(on_ready)
            while self._obey():
                self._step()
        except BaseException as error:
            self.failure = error
            self._tell(on_failure)

    def _obey(self) -> bool:
        """Carry out the orders that have come, or wait for some if idle. False means stop."""
        while not (self.engine.has_work and self._inbox.empty()):
            if (order := self._inbox.get()) is None:
                return False
            order()
        return True

    def _step(self) -> None:
        self._step_began = time.monotonic()
        if self._step_began - self._stats_read > _SNAPSHOT_SECONDS:
            self._read_stats()
        deltas = self.engine.step()
        self._step_began = None
        if deltas:
            self._tell(self._deliver, deltas, time.perf_counter())

    def _read_stats(self, done: asyncio.Event | None = None) -> None:
        self.stats, self._stats_read = self.engine.stats(), time.monotonic()
        if done:
            self._tell(done.set)

    def _tell(self, callback: Callable[..., object], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(callback, *arguments)
