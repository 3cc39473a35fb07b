"""Keeps streaming from crowding out the engine, with which it shares the GIL."""

import asyncio
import time

_REST = 2  # times the length of the last round
_LONGEST_REST = 0.2  # seconds


class Pacer:
    """Wakes streams in rounds, and rests after each, so that writing takes a third of the time.

    Usually the rest is over before the next step. With many streams or a slow host it is not, and
    chunks hold more tokens while the device stays busy.
    """

    def __init__(self) -> None:
        self._due: list[asyncio.Event] = []
        self._active = False

    def wake(self, event: asyncio.Event) -> None:
        """Set the event in the next round."""
        self._due.append(event)
        if not self._active:
            self._active = True
            asyncio.get_running_loop().call_soon(self._round)

    def _round(self) -> None:
        due, self._due = self._due, []
        self._active = bool(due)
        if due:
            start = time.perf_counter()
            for event in due:
                event.set()
            asyncio.get_running_loop().call_soon(self._rest, start)  # after the tasks just woken

    def _rest(self, start: float) -> None:
        seconds = min(_REST * (time.perf_counter() - start), _LONGEST_REST)
        asyncio.get_running_loop().call_later(seconds, self._round)
