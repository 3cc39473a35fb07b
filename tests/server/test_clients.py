"""Clients that leave, stall or crowd the server, on a device slow enough to catch each stage."""

import contextlib
import select

import openai
import pytest

from tests.server.process import Server, finish, wait_until
from tests.server.simulated import NAME, recited

TEXT = "/v1/completions"
LONG = {"prompt": "a", "max_tokens": 60_000}
LEFT = 'requests_total{status="499"}'


def leave(server, connection, running):
    """Close a connection, and return the metrics once only `running` answers are left."""
    before = server.metrics().get(LEFT, 0)
    connection.close()
    noticed = wait_until(lambda: (now := server.metrics()).get(LEFT, 0) > before and now)
    # The page that counts the disconnect may show the engine just before it. The next cannot.
    after = server.metrics()
    assert (after["running"], after["waiting"], after[LEFT]) == (running, 0, noticed[LEFT])
    return after


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
class TestLeaving:
    def test_while_queued(self, simulation, stream):
        with contextlib.closing(simulation.send(TEXT, LONG | {"n": 4})):
            before = simulation.wait_for_load(4, 0)
            connection = simulation.send(TEXT, LONG | {"n": 2, "stream": stream})
            simulation.wait_for_load(4, 2)
            after = leave(simulation, connection, running=4)
        assert after["prompt_tokens_total"] == before["prompt_tokens_total"]

    def test_in_prefill(self, simulation, stream):
        connection = simulation.send(TEXT, {"prompt": [1] * 65_000, "stream": stream})
        before = simulation.wait_for_load(1, 0)
        after = leave(simulation, connection, running=0)
        assert after["generated_tokens_total"] == before["generated_tokens_total"]
        assert before["cache_usage_ratio"] > after["cache_usage_ratio"] == 0

    def test_in_decode(self, simulation, stream):
        before = simulation.metrics()["generated_tokens_total"]
        connection = simulation.send(TEXT, LONG | {"n": 3, "stream": stream})
        wait_until(lambda: simulation.metrics()["generated_tokens_total"] > before + 10)
        assert leave(simulation, connection, running=0)["cache_usage_ratio"] == 0


def test_leaving_in_the_middle_of_the_body(simulation):
    leave(simulation, simulation.send(TEXT, b"{", {"content-length": "100"}), running=0)


def test_a_full_queue_refuses_until_there_is_room(simulation):
    with simulation.client() as client:
        with contextlib.closing(simulation.send(TEXT, LONG | {"n": 7})):
            simulation.wait_for_load(4, 3)
            with pytest.raises(openai.RateLimitError, match="max_queue 4") as caught:
                client.completions.create(model=NAME, prompt="a", n=2, stream=True)
            assert caught.value.response.headers["retry-after"] == "1"
            last = simulation.send(TEXT, {"prompt": "k"})
            simulation.wait_for_load(4, 4)
            assert simulation.fetch(TEXT, b"not even read")[0] == 429
            assert simulation.fetch("/health")[0] == 200
        assert finish(last)[1]["choices"][0]["text"] == recited("k", 16)
        with pytest.raises(openai.BadRequestError, match="9 answers"):
            client.completions.create(model=NAME, prompt="a", n=9)


def test_a_reader_that_stalls_holds_nobody_up_and_loses_nothing():
    count, n = 400, 10
    # Each event holds the name, so the sockets' buffers are soon full.
    with Server.simulated({"step_ms": 1}, served_model_name="x" * 50_000) as server:
        server.ready()
        slow = server.send(TEXT, {"prompt": "a", "max_tokens": count, "n": n, "stream": True})
        wait_until(lambda: server.metrics()["answer_seconds_count"] == n)
        assert server.wait_until_idle().get('requests_total{status="200"}') is None
        assert server.fetch(TEXT, {"prompt": "c"})[1]["choices"][0]["text"] == recited("c", 16)
        _, events = finish(slow)
    texts = [""] * n
    for event in events:
        texts[event["choices"][0]["index"]] += event["choices"][0]["text"]
    assert texts == [recited("a", count)] * n
    assert len(events) < count * n / 2


def test_much_text_holds_up_no_other_request(simulation):
    """Others are answered while it is tokenized. Only its last prompt turns out to be too long."""
    large = [
        simulation.send(TEXT, {"prompt": ["word " * 12_000] * 8 + ["a" * 70_000]}) for _ in "ab"
    ]
    answered = 0
    while not select.select([each.sock for each in large], [], [], 0)[0]:
        assert simulation.fetch(TEXT, {"prompt": "a", "max_tokens": 1})[0] == 200
        answered += 1
    for status, reply in map(finish, large):
        assert status == 400 and "70001 tokens" in reply["error"]["message"]
    assert answered > 5
