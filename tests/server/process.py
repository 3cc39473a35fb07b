"""A server in a process of its own, on a free port of the loopback interface."""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE = 300  # seconds; only a failing test waits so long


def wait_until(condition):
    """The condition's first true value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


class Server:
    """Runs `python -m *arguments`. As a context, it ends the process on leaving."""

    def __init__(self, *arguments, env=None):
        self._folder = tempfile.TemporaryDirectory()
        self._compiled_until = 0
        self._log = Path(self._folder.name) / "log"
        env = {k: v for k, v in os.environ.items() if not re.match("MOJAX_.*_KEY", k)} | (env or {})
        with self._log.open("w") as log:
            command = [sys.executable, "-m", *map(str, arguments)]
            self.process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=log, stderr=log)

    @classmethod
    def simulated(cls, model=None, **settings):
        arguments = json.dumps(model or {}), json.dumps({"port": 0} | settings)
        return cls("tests.server.simulated", *arguments)

    def __enter__(self):
        try:
            self.port = int(self.wait_for(r"Listening on http://127\.0\.0\.1:(\d+)\n")[1])
        except BaseException:
            self.__exit__()
            raise
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text()

    def wait_for(self, pattern):
        def match():
            ended = self.process.poll() is not None
            found = re.search(pattern, self.log)
            assert found or not ended, self.log
            return found

        return wait_until(match)

    def ready(self):
        self.wait_for("Ready: ")
        return self

    def compile_masks(self):
        """A server leaves that to the first request with a mask. Then it compiles nothing more."""
        assert self.fetch("/v1/completions", {"prompt": [1], "allowed_token_ids": [1]})[0] == 200
        self._compiled_until = len(self.log)
        return self

    @property
    def later_log(self):
        """What came after `Ready`, less what `compile_masks` caused."""
        return self.log[self._compiled_until :].split("Ready: ")[-1]

    def client(self, api_key="none"):
        import openai

        direct = openai.DefaultHttpxClient(trust_env=False)
        options = {"max_retries": 0, "timeout": PATIENCE, "http_client": direct}
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, **options)

    def anthropic(self, api_key="none"):
        import anthropic

        direct = anthropic.DefaultHttpxClient(trust_env=False)
        options = {"max_retries": 0, "timeout": PATIENCE, "http_client": direct}
        return anthropic.Anthropic(base_url=self.url, api_key=api_key, **options)

    def send(self, path, body=None, headers=None):
        """Send a request, and return its connection with the response unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def fetch(self, path, body=None, headers=None):
        """A response's status and JSON."""
        return finish(self.send(path, body, headers))

    def metrics(self, headers=None):
        """Each sample by its name and labels, without `mojax_`."""
        _, page = self.fetch("/metrics", None, headers)
        samples = [line.rsplit(" ", 1) for line in page.splitlines() if line[0] != "#"]
        return {name.removeprefix("mojax_"): float(value) for name, value in samples}

    def wait_for_load(self, running, waiting):
        """The metrics, once so many answers are in the engine."""

        def reached():
            now = self.metrics()
            return (now["running"], now["waiting"]) == (running, waiting) and now

        return wait_until(reached)

    def wait_until_idle(self):
        """The metrics, once nothing runs. Every page must then be free."""
        now = self.wait_for_load(0, 0)
        assert now["free_pages"] == now["total_pages"]
        return now


def finish(connection):
    """A response's status, and its JSON, or the JSON of each of its events, or its text."""
    try:
        response = connection.getresponse()
        kind, text = response.headers["content-type"], response.read().decode()
    finally:
        connection.close()
    if text.startswith("event: "):
        events = re.findall(r"^event: (.*)\ndata: (.*)\n\n", text, re.MULTILINE)
        assert all(_strict(data)["type"] == name for name, data in events)
        return response.status, [_strict(data) for _, data in events]
    if kind.startswith("text/event-stream"):
        *events, done, rest = text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return response.status, [_strict(event.removeprefix("data: ")) for event in events]
    return response.status, _strict(text) if kind == "application/json" else text


def _strict(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)
