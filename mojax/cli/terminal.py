"""The commands' streams: input, answers on stdout, and progress, speed and errors on stderr."""

import _thread
import contextlib
import dataclasses
import json
import queue
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, TextIO

import rich.progress
from rich.console import Console

if TYPE_CHECKING:
    from mojax import LLM, SamplingParams
    from mojax.text.parsing import ReplyParts

_STAGES = {"download": "Downloading", "load": "Loading", "compile": "Compiling"}
_SIGNAL_CHECK_SECONDS = 0.1


def read_interruptibly(read: Callable[[], str]) -> str:
    """Call `read`, which waits for standard input, so that one Ctrl-C always ends the wait.

    Python acts on a signal that comes just before a blocking read only when the read returns, which
    may be never. So another thread reads. It goes on after Ctrl-C: the command must then exit.
    """
    outcomes: queue.SimpleQueue[str | Exception] = queue.SimpleQueue()

    def work() -> None:
        try:
            outcomes.put(read())
        except Exception as error:
            outcomes.put(error)

    # Not `threading` or a pool: Ctrl-C inside one of their conditions can turn into a RuntimeError.
    _thread.start_new_thread(work, ())
    while True:
        with contextlib.suppress(queue.Empty):
            outcome = outcomes.get(timeout=_SIGNAL_CHECK_SECONDS)
            if isinstance(outcome, Exception):
                raise outcome
            return outcome


def note(text: str) -> None:
    """Say something that is no part of the command's output."""
    print(text, file=sys.stderr, flush=True)


def print_error(error: Exception) -> None:
    """Report an error in one line."""
    note("error: " + " ".join(line.strip() for line in str(error).splitlines() if line.strip()))


class Progress:
    """The `progress=` callback of `LLM`: a bar on a terminal, and one line a stage elsewhere."""

    def __init__(self) -> None:
        self.quiet = False  # Set while an answer is being written, which a bar would overwrite.
        self.busy_seconds = 0.0  # The time spent in stages that have ended.
        self._stage: str | None = None
        self._start = 0.0
        self._bar: rich.progress.Progress | None = None

    def __call__(self, stage: str, done: int, total: int) -> None:
        if stage != self._stage:
            self._end()
            if done >= total:
                return
            self._begin(stage)
        if self._bar and done:  # Until then it pulses: a stage may be one long step.
            self._bar.update(self._bar.task_ids[0], completed=done, total=total)
        if done >= total:
            self._end()

    def _begin(self, stage: str) -> None:
        self._stage, self._start = stage, time.perf_counter()
        console = Console(stderr=True)
        if self.quiet:
            return
        if not console.is_interactive:
            note(f"{_STAGES[stage]}...")
            return
        self._bar = rich.progress.Progress(
            rich.progress.SpinnerColumn(),
            _STAGES[stage],
            rich.progress.BarColumn(),
            rich.progress.TaskProgressColumn(),
            rich.progress.TimeElapsedColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
        )
        self._bar.add_task(stage, total=None)
        self._bar.start()

    def _end(self) -> None:
        if self._bar:
            self._bar.stop()
        if self._stage:
            self.busy_seconds += time.perf_counter() - self._start
        self._stage = self._bar = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._end()  # Gives the cursor back, whatever happened.
        self.quiet = False


def print_answer(
    llm: "LLM", prompt: Any, params: "SamplingParams", progress: Progress, **options: Any
) -> "ReplyParts":
    """Stream the answer to a text, or to a chat with these options, and close with its speed.

    A thought goes to stderr. Words go to stdout, and so do calls, each as a line of JSON.
    """
    from mojax.text.parsing import ReplyParts

    def reading() -> tuple[int, float]:
        """Tokens so far, and a clock that stands still during compilation."""
        return llm.stats()["generated_tokens"], time.perf_counter() - progress.busy_seconds

    seen: list[ReplyParts] = []
    lines = _Lines()
    start = first = reading()
    is_text = isinstance(prompt, str)
    stream = llm.stream(prompt, params) if is_text else llm.stream_parts(prompt, params, **options)
    with contextlib.closing(stream), contextlib.closing(lines):
        for new in stream:
            if not seen:
                first, progress.quiet = reading(), True
            seen.append(parts := ReplyParts(None, new, []) if isinstance(new, str) else new)
            lines.write(sys.stderr, parts.reasoning)
            lines.write(sys.stdout, parts.content)
            for call in parts.tool_calls:
                lines.close()
                print(json.dumps(dataclasses.asdict(call)), flush=True)
    end = reading()

    # The speed is that of decoding, unless the whole answer came at once.
    since = first if end[0] > first[0] else start
    speed = (end[0] - since[0]) / (end[1] - since[1])
    tokens = end[0] - start[0]
    limit = " (the --max-tokens limit)" if tokens >= (params.max_tokens or float("inf")) else ""
    note(f"{tokens} token{'' if tokens == 1 else 's'}{limit}, {speed:.1f} tok/s")
    return ReplyParts(
        "".join(parts.reasoning or "" for parts in seen) or None,
        "".join(parts.content for parts in seen),
        [call for parts in seen for call in parts.tool_calls],
    )


class _Lines:
    """Ends a line before another stream writes, since a terminal shows both."""

    def __init__(self) -> None:
        self._open: TextIO | None = None

    def write(self, stream: TextIO, text: str | None) -> None:
        if text:
            if stream is not self._open:
                self.close()
            self._open = stream
            print(text, end="", file=stream, flush=True)

    def close(self) -> None:
        stream, self._open = self._open, None
        if stream:
            print(file=stream, flush=True)
