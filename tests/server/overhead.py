"""What serving costs the host: the mixed workload on a simulated device, offline and over HTTP.

It goes once as token ids, and once as chats of a model that may think, whose replies are parsed.

python -m tests.server.overhead [STEP_MS ...]
"""

import sys
import time

from mojax import SamplingParams
from mojax.bench import serving
from mojax.text.prompts import Prompt
from tests.server.process import Server
from tests.server.simulated import SimulatedLLM

LAUNCH_MS = 3
WORD = 5  # tokens, roughly, since the simulation's are bytes
CHATS = {"prompts": "chat", "prompt_tokens": (100 // WORD, 1024 // WORD)}


def offline(model):
    """Tokens a second, and CPU seconds a token, of the engine alone."""
    llm, lengths = SimulatedLLM(**model), serving.Load(url="http://127.0.0.1").lengths()
    start, cpu = time.perf_counter(), time.process_time()
    requests = []
    for prompt, answer in lengths:
        requests += llm.engine.submit(Prompt(None, [1] * prompt), SamplingParams(max_tokens=answer))
    for request in requests:
        while not request.has_left:
            llm.engine.step()
    tokens = sum(answer for _, answer in lengths)
    return tokens / (time.perf_counter() - start), (time.process_time() - cpu) / tokens


def streamed(model, **load):
    """The same through the server, whose CPU time covers the rehearsal too; and tokens a chunk."""
    with Server.simulated(model) as server:
        before = server.ready().metrics()
        record = serving.measure(serving.Load(url=server.url, **load))
        added = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert not record["failed"], record["errors"]
    cpu = added["process_cpu_seconds_total"] / added["generated_tokens_total"]
    return record["output_tokens_per_s"], cpu, record["output_tokens"] / record["chunks"]


if __name__ == "__main__":
    for step_ms in map(float, sys.argv[1:] or [18]):
        model = {"step_ms": step_ms, "launch_ms": LAUNCH_MS}
        alone, cpu = offline(model)
        print(
            f"{step_ms:g} ms a step, offline: {alone:,.0f} tok/s, {1e6 * cpu:.0f} us of CPU a token"
        )
        for name, more, load in ("ids", {}, {}), ("chats", {"tags": ["</think>"]}, CHATS):
            speed, cpu, per_chunk = streamed(model | more, **load)
            print(
                f"  HTTP, {name}: {speed:,.0f} tok/s ({speed / alone:.1%}), {1e6 * cpu:.0f} us, "
                f"{per_chunk:.2f} tokens a chunk"
            )
