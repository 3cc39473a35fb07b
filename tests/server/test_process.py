"""The server's life: starting, guarding, draining and dying."""

import signal
import socket
import subprocess
import sys

import openai
import pytest

from mojax.cli import main
from tests.server.process import PATIENCE, ROOT, Server, finish, wait_until
from tests.server.simulated import FATAL, NAME, recited

TEXT = "/v1/completions"
LONG = {"prompt": "a", "max_tokens": 60_000}


def error_codes(whole, streamed):
    """What two open requests end with."""
    (status, reply), (_, events) = finish(whole), finish(streamed)
    return status, reply["error"]["code"], events[-1]["error"]["code"]


def test_ready_after_the_warmup_and_guarded_by_a_key(tmp_path):
    gate, key = tmp_path / "gate", {"authorization": "Bearer secret"}
    model = {"gate": str(gate), "tokenizer": False}
    with Server.simulated(model, api_key=["secret"]) as server:
        assert server.fetch("/health")[0] == server.fetch("/v1/models", None, key)[0] == 503
        assert server.fetch(TEXT, {"prompt": [1]}, key)[1]["error"]["code"] == "loading"
        assert "running" not in server.metrics()
        gate.touch()
        assert server.ready().fetch("/health") == (200, {"status": "ready"})

        for wrong in "Bearer secre", "Bearer sécret", "Basic secret", "secret", "":
            for path, body in (TEXT, {}), ("/v1/chat/completions", {}), ("/v1/models", None):
                assert server.fetch(path, body, {"authorization": wrong})[0] == 401
        with server.client("wrong") as client, pytest.raises(openai.AuthenticationError):
            client.models.retrieve(NAME)
        with server.client("secret") as client:
            # Without a tokenizer, the answer is its ids.
            [choice] = client.completions.create(model=NAME, prompt=[97], max_tokens=2).choices
            assert (choice.text, choice.token_ids) == ("", [98, 99])
            with pytest.raises(openai.BadRequestError, match="only token ids"):
                client.completions.create(model=NAME, prompt="a")


def test_sigterm_lets_open_requests_finish():
    with Server.simulated({"max_num_seqs": 2}, drain_seconds=PATIENCE) as server:
        blocker = server.ready().send(TEXT, LONG | {"n": 2})
        server.wait_for_load(2, 0)
        whole, streamed = (server.send(TEXT, {"prompt": "a", "stream": s}) for s in (False, True))
        server.wait_for_load(2, 2)
        server.process.terminate()

        def is_refused():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", server.port))

        wait_until(is_refused)
        blocker.close()
        assert finish(whole)[1]["choices"][0]["text"] == recited("a", 16)
        assert "".join(e["choices"][0]["text"] for e in finish(streamed)[1]) == recited("a", 16)
        assert server.process.wait(PATIENCE) == 0
        assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("seconds", "signals", "status"),
    [
        (0, [signal.SIGTERM], 0),
        (2 * PATIENCE, [signal.SIGTERM, signal.SIGINT], 128 + signal.SIGINT),
    ],
    ids=["deadline", "second signal"],
)
def test_draining_can_be_cut_short(seconds, signals, status):
    with Server.simulated(drain_seconds=seconds) as server:
        open_ones = [server.ready().send(TEXT, LONG | {"stream": s}) for s in (False, True)]
        stalled = None if seconds else server.send(TEXT, b"{", {"content-length": "100"})
        server.wait_for_load(2, 0)
        for each in signals:
            server.process.send_signal(each)
        assert error_codes(*open_ones) == (503, "shutting_down", "shutting_down")
        assert server.process.wait(PATIENCE) == status
        assert "Traceback" not in server.log
        if stalled:
            stalled.close()


def test_sigterm_does_not_wait_for_the_model_to_load(tmp_path):
    with Server.simulated({"gate": str(tmp_path / "never")}) as server:
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0


def test_a_dead_engine_fails_open_requests_and_the_process():
    with Server.simulated() as server:
        open_ones = [server.ready().send(TEXT, LONG | {"stream": s}) for s in (False, True)]
        server.wait_for_load(2, 0)
        assert server.fetch(TEXT, {"prompt": [FATAL]})[0] == 503
        assert error_codes(*open_ones) == (503, "engine_died", "engine_died")
        assert server.process.wait(PATIENCE) == 1
        assert "the engine died" in server.log and "on fire" in server.log


def test_a_hung_step_shows_until_it_ends(tmp_path):
    hang = tmp_path / "hang"
    with Server.simulated({"hang": str(hang), "max_num_seqs": 2}, stall_seconds=2) as server:
        server.ready()
        hang.touch()
        held = server.send(TEXT, {"prompt": "a", "n": 3})
        wait_until(lambda: server.fetch("/health")[0] == 503)
        now = server.metrics()
        assert (now["running"], now["waiting"]) == (2, 1) and now["step_seconds"] > 2
        status, reply = server.fetch(TEXT, {"prompt": "a"})
        assert (status, reply["error"]["code"]) == (503, "engine_stalled")
        server.wait_for("a step has taken over 2 s")

        hang.unlink()
        assert [each["text"] for each in finish(held)[1]["choices"]] == [recited("a", 16)] * 3
        assert server.fetch("/health")[0] == server.fetch(TEXT, {"prompt": "a"})[0] == 200
        server.wait_for("The step has ended")

        # A hang in the middle of an answer, and a signal during it.
        held = server.send(TEXT, LONG | {"stream": True})
        assert b"data: " in held.getresponse().read1()
        hang.touch()
        wait_until(lambda: server.fetch("/health")[0] == 503)
        assert server.metrics()["running"] == 1
        held.close()
        server.wait_for_load(0, 0)
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0


@pytest.mark.slow
def test_a_model_that_cannot_load_ends_the_command(tmp_path):
    with Server("mojax", "serve", tmp_path, "--port=0") as server:
        assert server.process.wait(PATIENCE) == 1
        last = server.log.splitlines()[-1]
        assert last.startswith("error: ") and "config.json" in last


def test_a_port_in_use_is_refused_before_the_model_is_read(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", "/no/such/model", f"--port={port}"]) == 1
    assert f"cannot listen on 127.0.0.1, port {port}" in capsys.readouterr().err


@pytest.mark.parametrize("empty", ["", " \n"])
def test_an_empty_key_is_refused(capsys, monkeypatch, empty):
    monkeypatch.setenv("MOJAX_API_KEY", empty)
    assert main(["serve", "/no/such/model", "--port=0"]) == 1
    assert "api_key is empty" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--api-key=a", "--api-key="], "api_key is empty"),
        (["--metrics-key="], "metrics_key is empty"),
        (["--allowed-origins=example.com"], "allowed_origins takes"),
        (["--allowed-origins=https://example.com/page"], "allowed_origins takes"),
        (["--allowed-origins=[http://a]"], "allowed_origins takes"),
        (["--allowed-hosts=http://example.com"], "allowed_hosts takes"),
        (["--allowed-hosts="], "allowed_hosts takes"),
    ],
)
def test_bad_options_are_named(capsys, flags, cause):
    assert main(["serve", "/no/such/model", "--port=0", *flags]) == 1
    assert cause in capsys.readouterr().err


def test_without_the_extra_only_serve_is_refused():
    script = (
        "import sys; sys.modules.update(fastapi=None, uvicorn=None, starlette=None)\n"
        "from mojax.cli import main; import mojax.bench.serving\n"
        "print(main(['--help']), main(['serve', '--help']), main(['serve', '/no/such/model']))\n"
        "assert 'jax' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "0 0 1")
    assert "pip install 'mojax[serve]'" in done.stderr
