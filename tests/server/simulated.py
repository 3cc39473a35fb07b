"""The real server and engine loop over a device that takes a fixed time a step. It needs no JAX.

    python -m tests.server.simulated '{"step_ms": 18}' '{"port": 8000}'

The first argument is for `SimulatedLLM`, the second for `ServerOptions`. The model recites the
alphabet from its prompt's last letter on, or with a `family` follows `script`.
"""

import json
import re
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from mojax.engine.batch import CONTINUES, unpack_inputs, unpack_masks
from mojax.engine.engine import Engine
from mojax.engine.limits import Limits
from mojax.server.process import serve
from mojax.server.server_options import ServerOptions
from mojax.text import Tokenizer
from tests.engine.simulation import SimulatedRunner, _packed
from tests.text.families import tokenizer_of
from tests.text.tiny import EOS, write_tokenizer

NAME = "simulated"
VOCAB = 1000
FATAL = VOCAB  # as a prompt token it breaks the device


def recited(prompt, count):
    """The answer to a prompt that ends in a letter."""
    return "".join(chr(97 + (ord(prompt[-1]) - 96 + index) % 26) for index in range(count))


class _Result:
    def __init__(self, packed, due):
        self._packed, self._due = packed, due

    def __array__(self, dtype=None, copy=None):
        time.sleep(max(0, self._due - time.perf_counter()))
        return self._packed


class TimedRunner(SimulatedRunner):
    """Like a GPU, it runs steps in order while the host goes on. A launch blocks for a while."""

    vocab_size = FATAL + 1

    def __init__(self, limits, step_ms, launch_ms):
        super().__init__(limits)
        self._sampled = np.zeros(limits.max_num_seqs, np.int32)
        self._step, self._launch, self._due = step_ms / 1000, launch_ms / 1000, 0.0

    def run(self, batch):
        inputs = unpack_inputs(batch.packed, self.limits, batch.bucket)
        if FATAL in inputs.tokens:
            raise RuntimeError("the device is on fire")
        given = inputs.tokens[inputs.counts.cumsum() - 1]
        last = np.where(inputs.starts == CONTINUES, self._sampled[inputs.slots], given)
        words, sampling = [inputs.most], inputs.most > 0
        for step in range(1, 1 + self.limits.most_steps(batch.bucket)):
            words.append(_packed(97 + (last - 97 + step) % 26, np.zeros(len(last))))
        self._sampled[inputs.slots[sampling]] = (97 + (last - 97 + inputs.most) % 26)[sampling]
        time.sleep(self._launch)
        self._due = max(self._due, time.perf_counter()) + self._step * inputs.most.max(initial=1)
        return _Result(np.concatenate(words), self._due), None


THOUGHT = "It takes a tool, é."
WORDS = "Let me look."
CALLS = [("weather", {"city": 'Orléans "FR"'}), ("weather", {"city": "Oslo"})]


def script(prompt):
    """Qwen's reply: what follows `Say `, or the tools' results, or else calls."""
    opened = prompt.endswith("<think>\n")
    start = "" if prompt.endswith("</think>") else "<think>\n" * (not opened)
    thought = f"{start}{THOUGHT}\n</think>\n\n" if start or opened else ""
    if results := re.findall(r"</s>tool:call_\w{24}(.*?)(?=</s>)", prompt):
        return f"{thought}It is {' and '.join(results)}."
    if wanted := re.search(r"Say (.*?)</s>", prompt):
        return thought + wanted[1]
    calls = [json.dumps({"name": x, "arguments": y}, ensure_ascii=False) for x, y in CALLS]
    return thought + WORDS + "".join(f"\n<tool_call>\n{call}\n</tool_call>" for call in calls)


class ScriptedRunner(TimedRunner):
    """Where a mask bans the script's token, it takes the first that is allowed, but no space."""

    def __init__(self, limits, step_ms, launch_ms, tokenizer):
        super().__init__(limits, step_ms, launch_ms)
        self._tokenizer, self._prompts, self._left = tokenizer, {}, {}

    def run(self, batch):
        inputs = unpack_inputs(batch.packed, self.limits, batch.bucket)
        self._tokens = np.zeros(len(inputs.counts), np.int32)
        for row in np.flatnonzero(inputs.counts):
            slot, end = inputs.slots[row], inputs.counts[: row + 1].sum()
            if (start := inputs.starts[row]) != CONTINUES:
                given = inputs.tokens[end - inputs.counts[row] : end].tolist()
                self._prompts[slot] = self._prompts.get(slot, [])[:start] + given
                reply = script(self._tokenizer.decode(self._prompts[slot]))
                self._left[slot] = iter(self._tokenizer.encode(reply, False))
            self._tokens[row] = next(self._left[slot], EOS)
        self._due = max(self._due, time.perf_counter()) + self._step
        scores = _packed(self._tokens, np.zeros(len(self._tokens)))
        return _Result(np.concatenate([inputs.most, scores]), self._due), None

    def prepare_masks(self):
        pass

    def redraw(self, bucket, hidden, packed):
        masks, tokens = unpack_masks(packed, len(self._tokens), self.vocab_size), self._tokens
        for row in np.flatnonzero(masks.slots >= 0):
            bits = np.unpackbits(masks.allowed[row].view(np.uint8), bitorder="little")
            if not bits[tokens[row]]:
                tokens[row] = min(np.flatnonzero(bits), key=lambda token: token <= ord(" "))
        return np.concatenate([masks.slots + 1, _packed(tokens, np.zeros(len(tokens)))])


def _after_hanging(hang, run, *arguments):
    while hang.exists():
        time.sleep(0.01)
    return run(*arguments)


class SimulatedLLM:
    """As much of `LLM` as the server uses.

    The warm-up lasts until the file `gate` exists, and a launch hangs while the file `hang` does.
    """

    model = SimpleNamespace(config=SimpleNamespace(vocab_size=VOCAB))

    def __init__(
        self,
        *,
        step_ms=2,
        launch_ms=0,
        tokenizer=True,
        gate=None,
        hang=None,
        caching=False,
        defaults=None,
        family=None,
        tags=(),
        **limits,
    ):
        limits = Limits(**{"num_pages": 16384, "max_model_len": 65536} | limits)
        with tempfile.TemporaryDirectory() as folder:
            write_tokenizer(folder, added=tags)
            tokenizer = Tokenizer.from_folder(folder) if tokenizer else None
        runner = TimedRunner(limits, step_ms, launch_ms)
        if family:
            tokenizer = tokenizer_of(family)
            runner = ScriptedRunner(limits, step_ms, launch_ms, tokenizer)
        if hang:
            runner.run = partial(_after_hanging, Path(hang), runner.run)
        self.engine = Engine(runner, prefix_caching=caching, tokenizer=tokenizer, eos_ids=[EOS])
        self._gate = gate
        self.stats = self.engine.stats
        self.sampling_defaults = defaults or {}

    def warmup(self):
        while self._gate and not Path(self._gate).exists():
            time.sleep(0.01)


if __name__ == "__main__":
    model, options = map(json.loads, sys.argv[1:])
    name = NAME.ljust(options.pop("name_length", 0), "x")  # an argument cannot hold a megabyte
    try:
        serve(name, lambda: SimulatedLLM(**model), ServerOptions(**options))
    except KeyboardInterrupt:
        sys.exit(130)
