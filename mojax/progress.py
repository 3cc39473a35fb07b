"""The progress bar of `LLM.generate`."""

import contextlib
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from mojax.engine.launch import Delta
from mojax.engine.request import Request


@contextlib.contextmanager
def answers_bar(
    requests: list[Request], *, enabled: bool
) -> Iterator[Callable[[list[Delta]], None]]:
    """Yield a function to call with each step's deltas. Logs and pipes get no bar.

    Nor does a notebook without ipywidgets, where rich would only print a warning.
    """
    console = Console(stderr=True) if enabled else None
    if console is None or not (
        console.is_terminal or (console.is_jupyter and find_spec("ipywidgets"))
    ):
        yield lambda deltas: None
        return
    columns = (
        "Answers",
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        "{task.description}",
    )
    with Progress(*columns, console=console, refresh_per_second=4, redirect_stdout=False) as bar:
        task = bar.add_task("", total=len(requests))
        own, tokens, start = set(requests), 0, time.perf_counter()

        def show(deltas: list[Delta]) -> None:
            nonlocal tokens
            ends = [delta.finish_reason for delta in deltas if delta.request in own]
            tokens += len(ends)
            rate = f"{tokens / (time.perf_counter() - start):,.1f} tok/s"
            bar.update(task, advance=len(ends) - ends.count(None), description=rate)

        yield show
