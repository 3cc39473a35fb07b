"""Bounds on what clients hold while the server waits for them: sockets and memory."""

import asyncio
import resource
import socket
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable
from enum import Enum, auto

from uvicorn.protocols.http.h11_impl import H11Protocol

from mojax.server.metrics import Metrics
from mojax.server.server_options import ServerOptions

_FIRST_HEADER_SECONDS = 20
_STALLED_SECONDS = 1  # until then a connection counts as moving, so that a burst loses none
_MOVING_FACTOR = 4  # with those that move, clients may hold this many times max_unread_bytes
_PIPELINED_BYTES = 2**20
# The kernel would take megabytes of each reply, and hide from us whether it is being read.
_UNSENT_BYTES = 64 * 2**10


class Awaited(Enum):
    """What the server needs from a client."""

    NOTHING = auto()
    HEADER = auto()
    BODY = auto()
    READING = auto()


class ClientConnection(H11Protocol):
    """uvicorn's connection, which also knows when its client last moved and what it holds.

    The application may put the request's `key` and `job` in `scope["state"]`.
    """

    moved = 0.0
    _received = 0  # bytes of the present request
    _pipelined = 0  # bytes that came before their turn
    _written = 0  # the write buffer when it filled: none of it is freed until all is sent
    _unsent = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.moved = time.monotonic()
        transport.set_write_buffer_limits(0)  # so a buffer that has filled only shrinks
        own = transport.get_extra_info("socket")
        own.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)

    def data_received(self, data: bytes) -> None:
        if self.cycle and not (self.cycle.more_body or self.cycle.response_complete):
            self._pipelined += len(data)
            if self._pipelined > _PIPELINED_BYTES:  # uvicorn would buffer them without end
                self.cycle.keep_alive = False
        self._received += len(data)
        super().data_received(data)
        if self.awaited is Awaited.BODY:  # A header that trickles in gains no time.
            self.moved = time.monotonic()

    def on_response_complete(self) -> None:
        self._received, self.moved = 0, time.monotonic()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._written = self._unsent = self.transport.get_write_buffer_size()
        self.moved = time.monotonic()

    def resume_writing(self) -> None:
        self._written, self._unsent, self.moved = 0, 0, time.monotonic()
        super().resume_writing()

    def note_progress(self, now: float) -> None:
        """See whether the client has read any of a long write."""
        if self._unsent and (unsent := self.transport.get_write_buffer_size()) != self._unsent:
            self._unsent, self.moved = unsent, now

    @property
    def awaited(self) -> Awaited:
        if self._written:
            return Awaited.READING
        if not self.cycle or self.cycle.response_complete:
            return Awaited.HEADER
        return Awaited.BODY if self.cycle.more_body else Awaited.NOTHING

    @property
    def owner(self) -> Hashable:
        """The client: its key, or else its address."""
        return self.scope["state"].get("key", self.client and self.client[0])

    @property
    def held_bytes(self) -> int:
        """A part of a body, or an unread reply. The queue already bounds unfinished jobs."""
        job = self.scope["state"].get("job")
        waiting = job.nbytes if job and (job.error or not job.unfinished) else 0
        return self._received + self._written + waiting


def sweep(
    connections: Collection[ClientConnection], options: ServerOptions, metrics: Metrics
) -> None:
    """Drop the connections that have waited too long, are too many or hold too much."""
    now = time.monotonic()

    def drop(connection: ClientConnection, reason: str) -> None:
        connection.transport.abort()
        metrics.dropped.labels(reason).inc()

    def is_stalled(connection: ClientConnection) -> bool:
        return now - connection.moved > _STALLED_SECONDS

    waiting = [each for each in connections if each.awaited is not Awaited.NOTHING]
    for connection in waiting:
        connection.note_progress(now)
    waiting.sort(key=lambda each: each.moved)

    idle, holding = [], []
    first_header = min(options.idle_seconds, _FIRST_HEADER_SECONDS)
    for connection in waiting:
        awaited, seconds = connection.awaited, now - connection.moved
        if awaited is Awaited.HEADER:
            if seconds > (options.idle_seconds if connection.cycle else first_header):
                drop(connection, "idle")
            else:
                idle.append(connection)
        elif awaited is Awaited.READING and seconds > options.unread_seconds:
            drop(connection, "unread")
        else:
            holding.append(connection)
            if awaited is Awaited.BODY:
                idle.append(connection)

    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = min(options.max_idle_connections, files // 2)
    surplus = set(filter(is_stalled, idle[:-most]))
    for connection in surplus:
        drop(connection, "idle")

    held = {each: each.held_bytes for each in holding if each not in surplus}
    stalled = {each: size for each, size in held.items() if is_stalled(each)}
    budget = options.max_unread_bytes
    for sizes, limit in (stalled, budget), (held, _MOVING_FACTOR * budget):
        for connection in _beyond(sizes, limit):
            drop(connection, "unread")
            del held[connection]
    metrics.unread.set(sum(held.values()))


def _beyond(sizes: dict[ClientConnection, int], limit: int) -> list[ClientConnection]:
    """Whom to drop: the first connections of whichever client holds the most.

    The last one stays, so that a reply of any allowed size can be read slowly.
    """
    queues, shares = defaultdict(list), Counter[Hashable]()
    for connection, size in reversed(sizes.items()):
        queues[connection.owner].append(connection)
        shares[connection.owner] += size
    dropped: list[ClientConnection] = []
    total = shares.total()
    while total > limit and len(dropped) < len(sizes) - 1:
        [(owner, _)] = shares.most_common(1)
        dropped.append(connection := queues[owner].pop())
        shares[owner] -= sizes[connection]
        total -= sizes[connection]
    return dropped
