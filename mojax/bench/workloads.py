"""The workloads: random prompts through `LLM.generate`, timed from outside."""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mojax import LLM, SamplingParams
from mojax.bench import definitions
from mojax.bench.definitions import SAMPLERS, Record
from mojax.bench.floors import Floors, even_experts, sparse_layers

Results = Iterator[tuple[str, Record]]

WORKLOADS = ("decode", "prefill", "throughput", "sampling")


@dataclass(frozen=True)
class Run:
    """One call of `generate`, with what it added to the engine's totals."""

    seconds: float
    steps: int
    experts_touched: int
    preemptions: int
    compilations: int
    last_tokens: list[int]


class Bench:
    """Measures an engine. Each workload yields (name, record) pairs as it goes.

    A decode step's time is the difference between answers of the two `decode_lengths`.
    """

    def __init__(
        self, llm: LLM, *, repeats: int = 3, decode_lengths: Sequence[int] | None = None
    ) -> None:
        if repeats < 1:
            raise ValueError(f"repeats must be at least 1, got {repeats}")
        self._decode_lengths = decode_lengths or definitions.DECODE_LENGTHS
        definitions.check_decode_lengths(self._decode_lengths)
        self._llm = llm
        self._repeats = repeats
        self._limits = llm.stats()
        self._config = llm.model.config
        self._prompts = definitions.Prompts(self._config.vocab_size)
        self._greedy: dict[int, Record] = {}
        self.floors = Floors.of(llm.model, self._limits["kv_cache_dtype"])

    def run(self, workloads: Sequence[str], batches: Sequence[int] | None = None) -> Results:
        """The named workloads, in order. `batches` are those of `decode`."""
        definitions.check_names("workload", workloads, WORKLOADS)
        for workload in workloads:
            yield from self.decode(batches) if workload == "decode" else getattr(self, workload)()

    def decode(self, batches: Sequence[int] | None = None) -> Results:
        """The time of a greedy decode step, at these batch sizes or those of `DECODE_PROMPTS`."""
        for batch in batches or definitions.DECODE_PROMPTS:
            record = self._greedy[batch] = self._decode(batch, "greedy")
            yield f"decode_batch_{batch}", record

    def sampling(self) -> Results:
        """The time of a sampled decode step, and its ratio to a greedy one."""
        for batch in definitions.SAMPLING_BATCHES:
            greedy = self._greedy.get(batch) or self._decode(batch, "greedy")
            for sampler in [name for name in SAMPLERS if name != "greedy"]:
                record = self._decode(batch, sampler)
                if "skipped" not in record:
                    record["greedy_ms_per_step"] = greedy["ms_per_step"]
                    record["ratio_to_greedy"] = record["ms_per_step"] / greedy["ms_per_step"]
                yield f"sampling_{sampler}_batch_{batch}", record

    def prefill(self) -> Results:
        """The speed at which one long prompt reaches its first token."""
        tokens = definitions.PREFILL_PROMPT
        yield "prefill", self._skip(1, tokens + 1) or self._prefill(tokens)

    def throughput(self) -> Results:
        """The output speed of many requests of mixed lengths, submitted together."""
        prompts, answers = definitions.mixed_lengths()
        longest = max(prompt + answer for prompt, answer in zip(prompts, answers))
        yield "throughput", self._skip(1, longest) or self._throughput(prompts, answers)

    def _decode(self, batch: int, sampler: str) -> Record:
        prompt, (few, many) = definitions.decode_prompt(batch), self._decode_lengths
        if skipped := self._skip(batch, prompt + many):
            return skipped

        def fastest(answer: int) -> Run:
            prompts, answers = [prompt] * batch, [answer] * batch
            runs = [self._time(prompts, answers, sampler) for _ in range(self._repeats)]
            return min(runs, key=lambda run: run.seconds)

        short, long = fastest(few), fastest(many)
        steps = many - few
        even = even_experts(self._config, batch)
        floor = self.floors.memory_seconds(steps, even, [(prompt + few, prompt + many)] * batch)
        # The engine takes other than `steps` extra steps if slow prefill staggers the requests.
        extra_steps = long.steps - short.steps
        touched = long.experts_touched - short.experts_touched
        return {
            "ms_per_step": 1000 * (long.seconds - short.seconds) / steps,
            "prompt_tokens": prompt,
            "seconds": [short.seconds, long.seconds],
            "distinct_last_tokens": len(set(long.last_tokens)),
            "floor_ms_per_step": 1000 * floor / steps,
            "experts_touched": self._per_layer(touched, extra_steps),
            "even_experts_touched": even,
            "steps": [short.steps, long.steps],
        }

    def _prefill(self, tokens: int) -> Record:
        runs = [self._time([tokens], [1]) for _ in range(1 + self._repeats)][1:]
        seconds = [run.seconds for run in runs]
        return {
            "tokens_per_s": tokens / statistics.median(seconds),
            "prompt_tokens": tokens,
            "seconds": seconds,
            "floor_tokens_per_s": tokens / self.floors.compute_seconds(tokens),
            "experts_touched": self._per_layer(runs[-1].experts_touched, runs[-1].steps),
            "even_experts_touched": even_experts(self._config, tokens / runs[-1].steps),
        }

    def _throughput(self, prompts: list[int], answers: list[int]) -> Record:
        self._generate(prompts, definitions.rehearsal(answers), "greedy")
        run = self._time(prompts, answers)
        # Batch sizes vary with the schedule, so this floor is for the steps that were taken.
        experts = self._per_layer(run.experts_touched, run.steps)
        spans = [(prompt, prompt + answer - 1) for prompt, answer in zip(prompts, answers)]
        floor = self.floors.memory_seconds(run.steps, experts, spans)
        return {
            "output_tokens_per_s": sum(answers) / run.seconds,
            "prompt_tokens": sum(prompts),
            "output_tokens": sum(answers),
            "seconds": run.seconds,
            "floor_output_tokens_per_s": sum(answers) / floor,
            "experts_touched": experts,
            "steps": run.steps,
            "preemptions": run.preemptions,
        }

    def _skip(self, batch: int, length: int) -> Record | None:
        """A record of why `batch` sequences of `length` tokens cannot run at once, if so."""
        needs = {
            "max_model_len": length,
            "max_num_seqs": batch,
            "kv_cache_tokens": batch * (length + self._limits["block_size"]),
        }
        for name, need in needs.items():
            if need > self._limits[name]:
                return {"skipped": f"needs {name} of {need}, has {self._limits[name]}"}
        return None

    def _per_layer(self, experts_touched: int, steps: int) -> float:
        return experts_touched / (steps * max(1, sparse_layers(self._config)))

    def _time(self, prompts: list[int], answers: list[int], sampler: str = "greedy") -> Run:
        """One run, repeated if it met a bucket that the engine had not yet compiled."""
        run = self._generate(prompts, answers, sampler)
        return self._generate(prompts, answers, sampler) if run.compilations else run

    def _generate(self, prompts: list[int], answers: list[int], sampler: str) -> Run:
        """Generate answers of the given lengths from fresh random prompts of the given lengths."""
        token_ids = self._prompts.draw(prompts)
        options = {"ignore_eos": True, "detokenize": False, **SAMPLERS[sampler]}
        params = [SamplingParams(max_tokens=length, **options) for length in answers]

        before = self._llm.stats()
        start = time.perf_counter()
        results = self._llm.generate(token_ids, params, use_tqdm=False)
        seconds = time.perf_counter() - start
        after = self._llm.stats()

        outputs = [result.outputs[0] for result in results]
        for output, length in zip(outputs, answers):
            if len(output.token_ids) != length:
                raise RuntimeError(
                    f"an answer ended ({output.finish_reason}) after {len(output.token_ids)} "
                    f"of its {length} tokens"
                )
        totals = ("steps", "experts_touched", "preemptions", "compilations")
        added = {name: after[name] - before[name] for name in totals}
        return Run(seconds, last_tokens=[output.token_ids[-1] for output in outputs], **added)
