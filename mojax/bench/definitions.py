"""The workloads, timed from outside through the part of `LLM.generate` that vLLM has too.

It imports only the standard library, so that it can drive vLLM, or any release of mojax.
"""

import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

Record = dict[str, Any]

DEFAULT_WORKLOADS = (
    "decode", "first_token", "prefill", "long", "turns", "rollouts", "long_rollouts", "mixed",
    "scoring",
)  # fmt: skip
WORKLOADS = (*DEFAULT_WORKLOADS, "sampling", "throughput")
REPEATS = 2
DECODE_PROMPTS = {1: 1024, 4: 1024, 8: 1024, 32: 1024, 128: 256}  # prompt length by batch size
DECODE_LENGTHS = (24, 96)  # two answer lengths, whose difference in time is pure decode
PREFILL_PROMPT = 8192
FIRST_TOKEN_PROMPTS = (100, 600, 2200, 4500, PREFILL_PROMPT)
LONG_PROMPT = 32000
THROUGHPUT_REQUESTS = 256
THROUGHPUT_LENGTHS = (100, 1024)  # the range of both prompts and answers
SAMPLING_BATCHES = (1, 128)
SAMPLERS: dict[str, Record] = {
    "top_k_top_p": {"temperature": 0.8, "top_k": 50, "top_p": 0.95},
    "top_p": {"temperature": 0.8, "top_p": 0.95},
}


class Prompts:
    """Random token ids: new at each draw, and the same for the same seed."""

    def __init__(self, vocab_size: int, seed: str | None) -> None:
        self._vocabulary = range(vocab_size)
        self._rng = random.Random(seed)

    def draw(self, lengths: Iterable[int]) -> list[list[int]]:
        return [self._rng.choices(self._vocabulary, k=length) for length in lengths]


class _Run(NamedTuple):
    """One call of `generate`."""

    seconds: float
    answers: list[list[int]]
    totals: Counter[str]  # what it added to the engine's


class _NoRoomError(Exception):
    """The engine's limits rule a row out."""


type _Row = Callable[[Prompts], Record]


class Workloads:
    """Measures `llm`, whose class of sampling parameters is `params`.

    `limits` has its max_model_len, max_num_seqs, kv_cache_tokens and block_size. Records show the
    growth of the counters in `totals()`. `scale` divides all lengths but `decode_lengths`.
    """

    def __init__(
        self,
        llm: Any,
        params: Callable[..., Any],
        vocab_size: int,
        limits: Mapping[str, int],
        *,
        totals: Callable[[], Mapping[str, int]] = dict,
        repeats: int = REPEATS,
        decode_lengths: Sequence[int] | None = None,
        scale: int = 1,
    ) -> None:
        self._decode_lengths = decode_lengths or DECODE_LENGTHS
        check_settings(repeats, self._decode_lengths, scale)
        self._llm, self._params, self._vocab_size = llm, params, vocab_size
        self._limits, self._totals = limits, totals
        self._repeats, self._scale = repeats, scale
        self._records: dict[str, Record] = {}

    def run(
        self, workloads: Sequence[str] = DEFAULT_WORKLOADS, batches: Sequence[int] | None = None
    ) -> Iterator[tuple[str, Record]]:
        """Yield each row's name and record: its figures, or why it was "skipped", or its "error".

        `batches` are those of `decode`. The prefix cache must hold nothing of an earlier run.
        """
        check_names("workload", workloads, WORKLOADS)
        table, self._records = self._rows(batches or list(DECODE_PROMPTS)), {}
        rows = {name: row for workload in workloads for name, row in table[workload].items()}
        for name, row in rows.items():
            yield name, self._measure(name, row)

    def _rows(self, batches: Sequence[int]) -> dict[str, dict[str, _Row]]:
        long = self._cut(LONG_PROMPT)
        return {
            "decode": dict(map(self._decode_row, batches)),
            "first_token": dict(map(self._first_token_row, FIRST_TOKEN_PROMPTS)),
            "prefill": {"prefill": self._prefill},
            "long": {
                f"first_token_{long}": partial(self._first_token, long, False),
                f"decode_batch_1_at_{long}": partial(self._decode_after, long),
            },
            "turns": {"turns": self._turns},
            "rollouts": {"rollouts": partial(self._rollouts, 32, 8, 2000, 320, True)},
            "long_rollouts": {"long_rollouts": partial(self._rollouts, 8, 16, 12000, 160, False)},
            "mixed": {"throughput": self._mixed},
            "throughput": {"throughput": self._mixed},
            "scoring": {"scoring": partial(self._scoring, 12, self._cut(1500))},
            "sampling": {
                f"sampling_{name}_batch_{batch}": partial(self._sampled, batch, sampler)
                for batch in SAMPLING_BATCHES
                for name, sampler in SAMPLERS.items()
            },
        }

    def _measure(self, name: str, row: _Row) -> Record:
        """Its name seeds a row's prompts, so no other row changes them or leaves their prefix."""
        if name not in self._records:
            try:
                self._records[name] = row(Prompts(self._vocab_size, seed=name))
            except _NoRoomError as reason:
                self._records[name] = {"skipped": str(reason)}
            except Exception as error:
                self._records[name] = {"error": f"{type(error).__name__}: {error}"}
        return self._records[name]

    def _decode_row(self, batch: int) -> tuple[str, _Row]:
        return f"decode_batch_{batch}", partial(self._decode, batch, {})

    def _decode(self, batch: int, sampler: Record, source: Prompts) -> Record:
        tokens = self._cut(decode_prompt(batch))
        return self._step(batch, tokens, lambda: source.draw([tokens] * batch), sampler)

    def _decode_after(self, tokens: int, source: Prompts) -> Record:
        """The prompt is read beforehand, so that the noise of reading it is not in the steps."""
        self._need(max_model_len=tokens + self._decode_lengths[1])
        prompts = source.draw([tokens])
        self._generate(prompts, [1])
        return self._step(1, tokens, lambda: prompts, {})

    def _sampled(self, batch: int, sampler: Record, source: Prompts) -> Record:
        greedy = self._measure(*self._decode_row(batch))
        if "ms_per_step" not in greedy:
            return greedy
        record = self._decode(batch, sampler, source)
        return record | {
            "greedy_ms_per_step": greedy["ms_per_step"],
            "ratio_to_greedy": record["ms_per_step"] / greedy["ms_per_step"],
        }

    def _step(
        self, batch: int, tokens: int, prompts: Callable[[], list[list[int]]], sampler: Record
    ) -> Record:
        """A decode step's time, with the whole batch running."""
        few, many = self._decode_lengths
        cache = batch * (tokens + many + self._limits["block_size"])
        self._need(max_model_len=tokens + many, max_num_seqs=batch, kv_cache_tokens=cache)
        long = self._best(prompts, many, **sampler)
        short = self._best(prompts, few, **sampler)
        return {
            "ms_per_step": 1000 * (long.seconds - short.seconds) / (many - few),
            "prompt_tokens": tokens,
            "seconds": [short.seconds, long.seconds],
            "distinct_last_tokens": len({answer[-1] for answer in long.answers}),
            **{name: long.totals[name] - short.totals[name] for name in long.totals},
        }

    def _first_token_row(self, tokens: int) -> tuple[str, _Row]:
        tokens = self._cut(tokens)
        return f"first_token_{tokens}", partial(self._first_token, tokens, True)

    def _first_token(self, tokens: int, median: bool, source: Prompts) -> Record:
        """The median after a run that warms up, or the best of fewer runs."""
        if median:
            prompts = source.draw([tokens] * (self._repeats + 2))
            _, *runs = (self._generate([prompt], [1]) for prompt in prompts)
        else:
            runs = [self._best(lambda: source.draw([tokens]), 1)]
        seconds = [run.seconds for run in runs]
        ms = 1000 * statistics.median(seconds)
        return {"ms": ms, "prompt_tokens": tokens, "seconds": seconds, **runs[-1].totals}

    def _prefill(self, _: Prompts) -> Record:
        """The time to the first token of one prompt, as a rate."""
        record = dict(self._measure(*self._first_token_row(PREFILL_PROMPT)))
        for time_key, rate_key in ("ms", "tokens_per_s"), ("floor_ms", "floor_tokens_per_s"):
            if time_key in record:
                record[rate_key] = 1000 * record["prompt_tokens"] / record.pop(time_key)
        return record

    def _turns(self, source: Prompts) -> Record:
        """Agents that share a system prompt. Each turn adds their reply and a tool's result."""
        agents, turns = 16, 5
        system, task, reply, result = map(self._cut, (4000, 200, 32, 150))
        self._need(max_model_len=system + task + turns * (reply + result) - result)
        [shared] = source.draw([system])
        histories = [shared + own for own in source.draw([task] * agents)]
        seconds = []
        for _ in range(turns):
            run = self._generate(histories, [reply] * agents)
            seconds.append(run.seconds)
            parts = zip(histories, run.answers, source.draw([result] * agents))
            histories = [history + answer + added for history, answer, added in parts]
        return {"ms": 1000 * sum(seconds), "seconds": seconds}

    def _rollouts(
        self, prompts: int, n: int, tokens: int, answer: int, warm_up: bool, source: Prompts
    ) -> Record:
        """`n` sampled answers to each prompt, with their log-probs, as GRPO draws them."""
        tokens, answer = self._cut(tokens), self._cut(answer)
        self._need(max_model_len=tokens + answer)
        sampler = {"n": n, "temperature": 1.0, "logprobs": 0}
        if warm_up:
            self._generate(source.draw([self._cut(100)] * prompts), [4] * prompts, **sampler)
        run = self._generate(source.draw([tokens] * prompts), [answer] * prompts, **sampler)
        return {"output_tokens_per_s": prompts * n * answer / run.seconds, "seconds": run.seconds}

    def _mixed_requests(self) -> list[tuple[int, int]]:
        """Prompt and answer lengths, longest answer first, as mojax itself would start them."""
        pairs = sorted(zip(*mixed_lengths()), key=lambda pair: pair[::-1], reverse=True)
        return [(self._cut(prompt), self._cut(answer)) for prompt, answer in pairs]

    def _mixed(self, source: Prompts) -> Record:
        prompts, answers = zip(*self._mixed_requests())
        run = self._generate(source.draw(prompts), answers)
        return {
            "output_tokens_per_s": sum(answers) / run.seconds,
            "prompt_tokens": sum(prompts),
            "output_tokens": sum(answers),
            "seconds": run.seconds,
            **run.totals,
        }

    def _scoring(self, texts: int, tokens: int, source: Prompts) -> Record:
        """The log-prob of every prompt token, as an evaluation asks for it."""
        run = self._best(lambda: source.draw([tokens] * texts), 1, prompt_logprobs=1)
        return {"tokens_per_s": texts * tokens / run.seconds, "seconds": run.seconds}

    def _cut(self, length: int) -> int:
        return max(2, length // self._scale)

    def _need(self, **needs: int) -> None:
        for name, need in needs.items():
            if need > self._limits[name]:
                raise _NoRoomError(f"needs {name} of {need}, has {self._limits[name]}")

    def _best(self, prompts: Callable[[], list[list[int]]], answer: int, **sampler: Any) -> _Run:
        batches = (prompts() for _ in range(self._repeats))
        runs = (self._generate(batch, [answer] * len(batch), **sampler) for batch in batches)
        return min(runs, key=lambda run: run.seconds)

    def _generate(self, prompts: list[list[int]], lengths: Sequence[int], **sampler: Any) -> _Run:
        """Answers of exactly these lengths: greedy ones, unless `sampler` says otherwise."""
        self._need(max_model_len=max(len(prompt) + n for prompt, n in zip(prompts, lengths)))
        options = {"temperature": 0, "ignore_eos": True, "detokenize": False} | sampler
        params = [self._params(max_tokens=length, **options) for length in lengths]
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]

        before = self._totals()
        start = time.perf_counter()
        results = self._llm.generate(inputs, params, use_tqdm=False)
        seconds = time.perf_counter() - start
        totals = Counter(self._totals())
        totals.subtract(before)

        answers = [list(output.token_ids) for result in results for output in result.outputs]
        wanted = [length for length in lengths for _ in range(options.get("n", 1))]
        for answer, length in zip(answers, wanted, strict=True):
            if len(answer) != length:
                raise RuntimeError(f"an answer has {len(answer)} of its {length} tokens")
        return _Run(seconds, answers, totals)


def decode_prompt(batch: int) -> int:
    """The prompts' length at any batch size: that of the nearest listed one at or below it."""
    return DECODE_PROMPTS[max(size for size in DECODE_PROMPTS if size <= batch)]


def mixed_lengths() -> tuple[list[int], list[int]]:
    """The lengths of the mixed workload's prompts, and of its answers."""
    rng = random.Random(0)
    lengths = [rng.randint(*THROUGHPUT_LENGTHS) for _ in range(2 * THROUGHPUT_REQUESTS)]
    return lengths[:THROUGHPUT_REQUESTS], lengths[THROUGHPUT_REQUESTS:]


def rehearsal(answers: list[int]) -> list[int]:
    """Short answers that take a server through much the same batch sizes as these."""
    return [1 + answer // 32 for answer in answers]


def check_settings(repeats: int, decode_lengths: Sequence[int], scale: int) -> None:
    for name, value in ("repeats", repeats), ("scale", scale):
        if value < 1:
            raise ValueError(f"{name} must be at least 1, got {value}")
    if len(decode_lengths) != 2 or not 0 < decode_lengths[0] < decode_lengths[1]:
        raise ValueError(
            "decode lengths must be two positive numbers, the smaller first; "
            f"got {list(decode_lengths)}"
        )


def check_names(kind: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"unknown {kind} {name!r}: choose from {', '.join(known)}")
