"""Ctrl-C at a chosen line of mojax."""

import contextlib
import os
import signal
import sys

import mojax

_SOURCE = os.path.dirname(mojax.__file__)


@contextlib.contextmanager
def interrupt_at(count, presses=1):
    """Press Ctrl-C before the `count`-th line runs. Yields the lines run so far."""
    lines = []

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(_SOURCE):
            return None
        if event == "line":
            if len(lines) == count:
                for _ in range(presses):
                    signal.raise_signal(signal.SIGINT)
            lines.append((frame.f_code.co_filename, frame.f_lineno))
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(before)
