"""One of two hosts: `python -m tests.parallel.host PORT RANK FILE`. FILE gets a line an event."""

import json
import os
import sys
import threading

import jax
import jax.numpy as jnp

from mojax import LLM, SamplingParams, load
from mojax.engine import sizing
from mojax.models.checkpoint import readers
from tests import fixtures

PROMPTS = [[1, 2, 3], list(range(20, 31)), [7]]
PARAMS = [
    SamplingParams(temperature=0, max_tokens=6, prompt_logprobs=0),
    SamplingParams(max_tokens=5, repetition_penalty=1.3),
    SamplingParams(max_tokens=4, seed=3, allowed_token_ids=range(10, 20)),
]


def engine(**layout):
    return LLM(fixtures.checkpoint("mixtral"), max_num_batched_tokens=8, **layout)


def answers(llm):
    return [r.outputs[0].token_ids for r in llm.generate(PROMPTS, PARAMS, use_tqdm=False)]


def main(port, rank, file):
    def say(value):
        print(json.dumps(value), file=file, flush=True)

    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=rank,
        coordinator_bind_address=address,
        heartbeat_timeout_seconds=10,
    )
    sizing.CPU_LADDER = ()
    read, read_shard = [], readers.read_shard
    readers.read_shard = lambda *a, **o: read.append(shard := read_shard(*a, **o)) or shard

    llm = engine(data_parallel_size=2, tensor_parallel_size=2, enable_expert_parallel=True)
    say([[device.process_index for device in row] for row in llm.model.mesh.devices])
    say(sum(shard.size for shard in read if shard.ndim > 2))
    negated = jax.tree.map(jnp.negative, llm.model)
    narrow = jax.tree.map(lambda x: x.astype(jnp.bfloat16), llm.model)
    for mistake in (
        lambda: llm.generate([[1]] * (1 + rank)),
        lambda: llm.generate([10**6 * rank]),  # which one host alone refuses
        lambda: engine(tensor_parallel_size=4),
        lambda: engine(data_parallel_size=2, load_format=["auto", "dummy"][rank]),
        # Host 1 alone refuses these, and both must go on with the old weights.
        lambda: llm.update_weights([negated, None][rank]),
        lambda: llm.update_weights([negated, narrow][rank]),
        lambda: engine(data_parallel_size=2, max_num_seqs=1 - rank),
        lambda: llm.stream([1]) if rank else llm.generate([1]),
    ):
        try:
            mistake()
        except ValueError as error:
            say(str(error))
    say(answers(llm))
    say(load(fixtures.checkpoint("mixtral"), mesh=llm.model.mesh, quantization="fp8").quantization)

    if rank == int(os.environ["LOST_RANK"]):
        threading.Timer(1, os._exit, [9]).start()
    while True:
        answers(llm)


if __name__ == "__main__":
    with open(sys.argv[3], "w") as events:
        main(int(sys.argv[1]), int(sys.argv[2]), events)
