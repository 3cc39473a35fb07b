"""On a GPU, a launch gives each of a few answers several tokens at once."""

import asyncio
from unittest.mock import Mock

import pytest

from mojax.async_llm.driver import Driver
from mojax.engine.launch import Delta
from mojax.params import SamplingParams
from mojax.server.metrics import Metrics
from mojax.server.server_options import ServerOptions
from mojax.server.worker import Worker
from mojax.text.prompts import Prompt
from tests.server.process import Server, wait_until
from tests.server.simulated import recited
from tests.server.test_clients import LONG, TEXT, leave


def test_streams_stop_inside_a_launch_and_may_leave():
    with Server.simulated({"max_steps": 8}) as server:
        server.ready()
        body = {"prompt": ["a", "i"], "max_tokens": 12, "stop": "ef", "stream": True}
        _, events = server.fetch(TEXT, body | {"stream_options": {"include_usage": True}})
        choices = [event["choices"][0] for event in events[:-1]]
        for index, text, reason in (0, "bcd", "stop"), (1, recited("i", 12), "length"):
            own = [choice for choice in choices if choice["index"] == index]
            assert "".join(choice["text"] for choice in own) == text
            assert own[-1]["finish_reason"] == reason
        totals = server.wait_until_idle()
        assert events[-1]["usage"]["completion_tokens"] == totals["generated_tokens_total"] == 17
        assert totals["time_between_tokens_seconds_count"] == 15

        connection = server.send(TEXT, LONG | {"stream": True})
        wait_until(lambda: server.metrics()["generated_tokens_total"] > 50)
        assert leave(server, connection, running=0)["cache_usage_ratio"] == 0


def test_the_tokens_of_a_launch_share_its_time():
    gaps, metrics = [], Metrics()
    metrics.between_tokens.observe = gaps.append
    worker = Worker(None, metrics, ServerOptions(max_queue=0))
    engine = Mock(submit_all=lambda jobs: [["a", "b"]], has_work=False)
    driver = Driver(engine, worker)

    async def deliver():
        with driver.running([Prompt(None, [1])], SamplingParams(n=2), streamed=False, arrival=0):
            for requests, now in ("ab", 1), ("ababaa", 1.4), ("a", 1.45):
                driver._deliver([Delta(request, "", None) for request in requests], now)

    asyncio.run(deliver())
    assert driver.stop()
    assert gaps == pytest.approx([0.1, 0.2, 0.1, 0.2, 0.1, 0.1, 0.05])
