"""Holding Ctrl-C off while the engine's state changes."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any


class _Hold:
    """Stands in for the handler of SIGINT. A second Ctrl-C gets through, in case a step hangs."""

    def __init__(self, handler: Callable[[int, FrameType | None], Any]) -> None:
        self.handler = handler
        self.is_pending = False
        self.is_open = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.is_pending = not (self.is_pending or self.is_open)
        if not self.is_pending:
            self.handler(number, frame)

    def deliver(self) -> None:
        if self.is_pending:
            self(signal.SIGINT, None)


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Put off a Ctrl-C until the block ends."""
    handler = _handler()
    if not callable(handler) or (isinstance(handler, _Hold) and not handler.is_open):
        yield
        return
    hold = _Hold(handler)
    try:
        signal.signal(signal.SIGINT, hold)
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        hold.deliver()


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    """Let Ctrl-C into a long wait inside `held`."""
    if not isinstance(hold := _handler(), _Hold):
        yield
        return
    try:
        hold.is_open = True
        hold.deliver()
        yield
    finally:
        hold.is_open = False


def _handler() -> object:
    """Python runs handlers only on the main thread."""
    is_main = threading.current_thread() is threading.main_thread()
    return signal.getsignal(signal.SIGINT) if is_main else None
