"""The engine's host side over a simulated device, on which any wrong page changes the answer."""

from collections import Counter
from itertools import pairwise

import numpy as np

from mojax.engine.batch import SCORED_ROWS, unpack_inputs
from mojax.engine.engine import Engine
from mojax.engine.experts import Experts
from mojax.engine.limits import Limits
from mojax.params import MAX_LOGPROBS, SamplingParams
from mojax.text.prompts import Prompt

PAGE = 4
VOCAB = 50
POISON = VOCAB  # never sampled; as a prompt token it stands for one that makes NaN
UNWRITTEN, NAN = -1, -2


def entry(previous, token):
    """A token's cache entry. Like a real one, it depends on all the tokens before it."""
    return NAN if token == POISON or previous == NAN else (previous * 131 + token + 1) % 1_000_003


def entries(tokens):
    values = [0]
    for token in tokens:
        values.append(entry(values[-1], token))
    return values[1:]


def next_token(values):
    return -1 if NAN in values else sum(values) % VOCAB


def solo_answer(request):
    """The tokens that a request gets with no engine at all."""
    tokens = list(request.answer.prompt_ids)
    while len(tokens) < request.max_length and (token := next_token(entries(tokens))) >= 0:
        tokens.append(token)
        if token in request.answer.stop_ids:
            break
    return tokens[request.prompt_length :]


def _packed(tokens, logprobs):
    rest = np.zeros(len(tokens) * (1 + 2 * MAX_LOGPROBS), np.int32)
    return np.concatenate([np.int32(tokens), np.float32(logprobs).view(np.int32), rest])


class SimulatedRunner:
    """Sees nothing but the packed plans. A prompt token's log-prob is the entry before it."""

    compilations = 0
    experts = Experts()
    vocab_size = POISON + 1

    def __init__(self, limits):
        self.limits = limits
        self.computed = []  # the number of tokens in each step
        self.uncompiled = set()  # buckets
        self.recover()

    def is_compiled(self, bucket):
        return bucket not in self.uncompiled

    def recover(self):
        self.caches = np.full((self.limits.replicas, self.limits.num_pages, PAGE), UNWRITTEN)
        self.last_tokens = np.full((self.limits.replicas, self.limits.max_num_seqs), -1)

    def run(self, plan):
        results = []
        shape = self.limits.most_steps(plan.bucket), self.limits.replicas, -1
        for step in filter(np.any, plan.packed.reshape(shape)):
            for replica, packed in enumerate(step):
                self.cache, self.last_token = self.caches[replica], self.last_tokens[replica]
                results.append(self._run_replica(plan._replace(packed=packed)))
        scores, hidden = zip(*results)
        unused = [0 * scores[0]] * (shape[0] * shape[1] - len(scores))
        return np.concatenate([*scores, *unused]), np.concatenate(hidden[-shape[1] :])

    def _run_replica(self, plan):
        inputs = unpack_inputs(plan.packed, self.limits, plan.bucket)
        offsets = inputs.query_offsets.tolist()
        assert (inputs.cache_slots[offsets[-1] :] == -1).all()
        self.computed.append(offsets[-1])
        self.uncompiled.discard(plan.bucket)
        hidden, sampled = np.zeros(plan.bucket), []
        for row, (start, stop) in enumerate(pairwise(offsets)):
            length, slot = inputs.kv_lengths[row], inputs.sampler_slots[row]
            if start == stop:
                assert (length, slot) == (0, -1)
                sampled.append(0)
                continue
            assert inputs.last_rows[row] == stop - 1
            assert inputs.positions[start:stop].tolist() == [*range(length - stop + start, length)]
            previous = [0, *self._read(inputs.page_table[row], length - stop + start)][-1]
            for index in range(start, stop):
                token = int(inputs.tokens[index])
                previous = entry(previous, token if token >= 0 else self.last_token[~token])
                self.cache.flat[inputs.cache_slots[index]] = hidden[index] = previous
            sampled.append(next_token(self._read(inputs.page_table[row], length)))
            if slot >= 0:
                self.last_token[slot] = max(sampled[-1], 0)
        return _packed(sampled, np.zeros(len(sampled))), hidden

    def score(self, hidden, first_row, tokens):
        padding = (0, SCORED_ROWS - len(tokens))
        return _packed(np.pad(tokens, padding), np.pad(hidden[first_row:][: len(tokens)], padding))

    def _read(self, pages, length):
        values = self.cache[pages].ravel()[:length].tolist()
        assert UNWRITTEN not in values
        return values


def make_engine(*, pages=16, seqs=4, tokens=16, prefix_caching=True, replicas=1, steps=1):
    limits = Limits(
        num_pages=pages,
        max_model_len=pages * PAGE,
        page_size=PAGE,
        max_num_seqs=seqs,
        max_num_batched_tokens=tokens,
        ladder=(1, 8) if steps == 1 else (8,),
        max_steps=steps,
        replicas=replicas,
    )
    return Engine(SimulatedRunner(limits), prefix_caching=prefix_caching)


def add(engine, prompt, max_tokens, cache_salt="", **params):
    params = SamplingParams(max_tokens=max_tokens, **params)
    [request] = engine.submit(Prompt(None, list(prompt), cache_salt), params)
    return request


def check_pages(engine):
    """Each page is free or held, only written pages are shared, and no slot is held twice."""
    stats, running = engine.stats(), [r for s in engine.schedulers for r in s.running]
    holders = Counter((request.replica, page) for request in running for page in request.pages)
    assert stats["free_pages"] + len(holders) == stats["total_pages"]
    for request in running:
        own = request.pages[request.num_published :]
        assert all(holders[request.replica, page] == 1 for page in own)
    assert len({(request.replica, request.slot) for request in running}) == len(running)


def drain(engine, max_steps=2000):
    """Step until nothing is left, and return how many steps that took."""
    for steps in range(max_steps):
        check_pages(engine)
        if not any(scheduler.running or scheduler.waiting for scheduler in engine.schedulers):
            return steps
        engine.step()
    raise AssertionError(f"still busy after {max_steps} steps")
