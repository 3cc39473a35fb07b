"""Whom the server answers, and what one client can learn of another's prompts."""

import asyncio
import contextlib
import socket

import pytest

from mojax.server.access import BrowserGuard
from mojax.server.server_options import ServerOptions
from tests.server.process import Server

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
SHORT = {"prompt": "a", "max_tokens": 1}
PATHS = [(TEXT, SHORT), (CHAT, {}), ("/v1/models", None), ("/health", None), ("/metrics", None)]
APP = "https://app.example"


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://other.example"},
        {"origin": "null"},
        {"origin": ""},
        {"origin": "http://localhost:3000", "host": "localhost:8000"},
        {"origin": "http://localhost.other.example:8000", "host": "localhost:8000"},
        {"origin": "http://other.example:8000", "host": "other.example:8000"},
        {"host": "other.example"},
        {"host": "localhost.other.example"},
        {"host": "127.0.0.1.other.example:8000"},
        {"host": "localhost:8000@other.example"},
        {"host": "other.example", "x-forwarded-host": "localhost"},
        {"host": "203.0.113.7"},
        {"host": "[::1"},
        {"host": ""},
    ],
    ids=str,
)
def test_a_foreign_page_is_refused_on_every_path(simulation, headers):
    code = "host_not_allowed"
    if "origin" in headers and headers.get("host") in (None, "localhost:8000"):
        code = "origin_not_allowed"
    for path, body in [*PATHS, ("/other", None)]:
        status, reply = simulation.fetch(path, body, headers | {"content-type": "text/plain"})
        assert (status, reply["error"]["code"]) == (403, code)


def test_local_clients_are_answered_at_any_port(simulation):
    for host in "localhost", "LocalHost.:9", "127.0.0.1:9000", "[::1]:8000", "0.0.0.0:8000":
        assert simulation.fetch(TEXT, SHORT, {"host": host})[0] == 200
    assert simulation.fetch(TEXT, SHORT, {"origin": simulation.url})[0] == 200
    with socket.create_connection(("127.0.0.1", simulation.port)) as probe:
        probe.sendall(b"GET /health HTTP/1.0\r\n\r\n")
        assert probe.recv(12) == b"HTTP/1.1 200"


def test_allowed_origins_get_cors_replies():
    allowed = {"allowed_origins": [f'["{APP.upper()}:443/"]'], "allowed_hosts": ["LLM.example"]}
    with Server.simulated(**allowed) as server:
        headers = {"origin": APP, "host": "llm.example:81"}
        for body, status in (SHORT, 200), (SHORT | {"stream": True}, 200), ({}, 400):
            with contextlib.closing(server.ready().send(TEXT, body, headers)) as connection:
                response = connection.getresponse()
                response.read()
                assert response.status == status
                assert response.headers["access-control-allow-origin"] == APP

                asks = {"method": "POST", "headers": "authorization, x-stainless-os"}
                asks = {f"access-control-request-{name}": value for name, value in asks.items()}
                connection.request("OPTIONS", TEXT, headers=headers | asks)
                response = connection.getresponse()
                assert response.status == 200
                assert "authorization" in response.headers["access-control-allow-headers"]
        for other in {"origin": f"{APP}:444"}, {"origin": "null"}, {"host": "app.example"}:
            assert server.fetch(TEXT, SHORT, headers | other)[0] == 403


@pytest.mark.parametrize(
    ("on_loopback", "options", "admits_host", "admits_origin"),
    [
        (True, {"allowed_hosts": ["*"]}, True, False),
        (True, {"allowed_origins": ["*"]}, False, True),
        (True, {"api_key": ["a"]}, True, True),
        (True, {"api_key": ["a"], "allowed_origins": [APP]}, True, False),
        (False, {}, True, False),
        (False, {"allowed_hosts": ["llm.example"]}, False, False),
        (False, {"api_key": ["a"], "allowed_hosts": ["llm.example"]}, False, True),
    ],
)
def test_what_each_kind_of_server_checks(on_loopback, options, admits_host, admits_origin):
    def admits(**headers):
        reached = []

        async def app(*_):
            reached.append(True)

        guard = BrowserGuard(app, ServerOptions(**options), on_loopback=on_loopback)
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        scope = {"type": "http", "method": "POST", "headers": raw, "server": ("192.0.2.1", 80)}
        asyncio.run(guard(scope, None, lambda message: asyncio.sleep(0)))
        return bool(reached)

    assert admits(host="192.0.2.1")
    assert admits(host="other.example") == admits_host
    assert admits(host="localhost", origin="http://other.example") == admits_origin
    rebound = admits(host="other.example", origin="http://other.example")
    assert rebound == (admits_host and admits_origin)


def test_prefix_caches_and_metrics_keep_clients_apart():
    names = "cache_salt", "prompt_cache_key", "user", "safety_identifier"
    clients = [("a", {}), ("b", {}), ("b", {"user": "x"})]
    clients += [("a", {name: value}) for name in names for value in ("x", "b", "1", "é")]
    clients += [("a", {"user": 1}), ("a", {"user": ""}), ("a", {"user": "null"})]
    for glue in "", ":", '", "':
        clients += [
            ("a", {"cache_salt": f"x{glue}y", "prompt_cache_key": "z"}),
            ("a", {"cache_salt": "x", "prompt_cache_key": f"y{glue}z"}),
        ]
    bodies = {
        TEXT: {"prompt": [[1] * 200, [2] * 200]},
        CHAT: {"messages": [{"role": "user", "content": "qzjx" * 100}]},
    }
    with Server.simulated({"caching": True}, api_key=["a", "b"]) as server:
        server.ready()
        for is_repeat in False, True:
            for key, fields in clients:
                for path, body in bodies.items():
                    _, reply = server.fetch(path, body | fields | {"max_tokens": 1}, bearer(key))
                    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
                    assert bool(cached) == is_repeat, (key, fields)
        assert server.fetch(TEXT, SHORT, bearer("ab"))[0] == 401
        for headers in {}, bearer("a"):
            counters = {name for name in server.metrics(headers) if "tokens_total" in name}
            assert counters == {"generated_tokens_total"}


def test_the_operators_key_shows_all_metrics():
    with Server.simulated(api_key=["a"], metrics_key="m") as server:
        assert server.ready().fetch(TEXT, SHORT, bearer("m"))[0] == 401
        assert server.fetch(TEXT, {"prompt": [1, 2, 3]}, bearer("a"))[0] == 200
        assert server.fetch("/metrics")[0] == server.fetch("/metrics", None, bearer("a"))[0] == 401
        assert server.metrics(bearer("m"))["prompt_tokens_total"] == 3
