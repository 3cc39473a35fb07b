"""What clients that neither send nor read may hold, and that slow ones lose nothing."""

import contextlib
import http.client
import json
import select
import socket
import time

import pytest

from tests.server.process import PATIENCE, Server, finish, wait_until
from tests.server.simulated import recited
from tests.server.test_access import SHORT, TEXT, bearer

MIB = 2**20
LARGE = {"name_length": MIB}  # each reply and each event holds the name
LONG = {"prompt": "a", "max_tokens": 60_000}
IDLE, UNREAD = (f'dropped_connections_total{{reason="{each}"}}' for each in ("idle", "unread"))
HEALTH = b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n"


def post(length):
    return f"POST {TEXT} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n\r\n".encode()


@pytest.fixture
def connect():
    """Opens a socket that has sent these bytes."""
    with contextlib.ExitStack() as stack:

        def opened(server, data=b""):
            own = stack.enter_context(socket.socket())
            own.settimeout(PATIENCE)
            own.connect(("127.0.0.1", server.port))
            own.sendall(data)
            return own

        yield opened


def is_closed(own):
    try:
        while select.select([own], [], [], 0)[0]:
            if not own.recv(MIB):
                return True
    except ConnectionResetError:
        return True
    return False


def is_cut(connection):
    try:
        assert finish(connection)[0] == 200
    except (http.client.IncompleteRead, ConnectionResetError):
        return True
    return False


def test_idle_connections_end_but_long_answers_go_on(connect):
    with Server.simulated({"max_num_seqs": 1}, idle_seconds=1, unread_seconds=1) as server:
        blocker = server.ready().send(TEXT, LONG)
        server.wait_for_load(1, 0)
        queued = [server.send(TEXT, {"prompt": "a", "stream": each}) for each in (False, True)]
        body = json.dumps(SHORT).encode()
        uploading = connect(server, post(len(body)) + body[:5])
        idle = [connect(server, data) for data in (b"", HEALTH[:20], HEALTH, HEALTH + HEALTH[:20])]
        trickling = [connect(server, data) for data in (HEALTH[:-4], post(100 * MIB))]

        def all_are_closed():
            for own in trickling:
                with contextlib.suppress(ConnectionError):
                    own.send(b"x")
            return all(map(is_closed, idle + trickling))

        wait_until(all_are_closed)
        server.wait_for_load(1, 2)
        blocker.close()
        assert not any(map(is_cut, queued))
        uploading.sendall(body[5:])
        assert uploading.recv(12) == b"HTTP/1.1 200"
        assert "Traceback" not in server.log


def test_the_oldest_idle_connections_make_room(connect):
    with Server.simulated(max_idle_connections=4, idle_seconds=2 * PATIENCE) as server:
        working = server.ready().send(TEXT, LONG)
        server.wait_for_load(1, 0)
        old = [connect(server, data) for data in (b"", HEALTH[:20], HEALTH, post(9) + b"{") * 3]
        assert server.fetch(TEXT, SHORT)[0] == 200
        new = [connect(server) for _ in range(4)]
        wait_until(lambda: all(map(is_closed, old)))
        assert not any(map(is_closed, new))
        assert server.metrics()[IDLE] == len(old)
        server.wait_for_load(1, 0)
        working.close()


def test_an_unread_reply_ends_but_a_slow_reader_gets_all():
    with Server.simulated(idle_seconds=1, unread_seconds=2, **LARGE) as server:
        server.ready()
        bodies = SHORT, SHORT | {"stream": True}, LONG | {"stream": True}
        stalled = [server.send(TEXT, body) for body in bodies]
        with contextlib.closing(server.send(TEXT, {"prompt": "a"})) as slow:
            response, data = slow.getresponse(), b""
            while part := response.read(16_384):
                data += part
                time.sleep(0.06)  # over 3 s for the reply
        assert json.loads(data)["choices"][0]["text"] == recited("a", 16)
        wait_until(lambda: server.metrics().get(UNREAD) == len(stalled))
        assert all(map(is_cut, stalled))
        assert server.wait_until_idle()["unread_bytes"] == 0
        assert "Traceback" not in server.log


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_the_client_that_leaves_most_unread_loses_it(stream):
    options = {"max_unread_bytes": 4 * MIB, "unread_seconds": 2 * PATIENCE, "api_key": ["a", "b"]}
    with Server.simulated(**options | LARGE) as server:
        body = SHORT | {"stream": stream}
        modest = server.ready().send(TEXT, body, bearer("a"))
        wait_until(lambda: server.metrics()["unread_bytes"])
        greedy = [server.send(TEXT, body, bearer("b")) for _ in range(24)]
        wait_until(lambda: server.metrics().get(UNREAD, 0) >= 20)
        wait_until(lambda: server.metrics()["unread_bytes"] <= 4 * MIB)
        assert not is_cut(modest)
        assert 20 <= sum(map(is_cut, greedy)) < 24
        assert "Traceback" not in server.log


def test_tokens_that_wait_for_a_reader_and_parts_of_bodies_count(connect):
    options = {"max_unread_bytes": 3 * MIB, "unread_seconds": 2 * PATIENCE}
    with Server.simulated(**options | LARGE) as server:
        # One reply may be over the limit: here, by its prompt.
        alone = server.ready().send(TEXT, {"prompt": [1] * 60_000, "stream": True})
        wait_until(lambda: server.metrics()["unread_bytes"] > 3 * MIB)
        assert not is_cut(alone)

        parts = [connect(server, post(4 * MIB) + b" " * 2 * MIB) for _ in range(3)]
        wait_until(lambda: sum(map(is_closed, parts)) == 2)


def test_requests_sent_ahead_are_not_buffered_without_end(simulation, connect):
    body = json.dumps(SHORT).encode()
    own, request = connect(simulation), post(len(body)) + body
    with pytest.raises(ConnectionError):
        own.sendall(request * (64 * MIB // len(request)))
