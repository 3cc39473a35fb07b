"""The sizes and prompts of the workloads. No JAX: the script for vLLM's side reads them too."""

import random
from collections.abc import Collection, Iterable, Sequence
from typing import Any

Record = dict[str, Any]

MAX_MODEL_LEN = 9216
DECODE_PROMPTS = {1: 1024, 8: 1024, 32: 1024, 128: 256}  # prompt length by batch size
DECODE_LENGTHS = (32, 160)  # two answer lengths, whose difference in time is pure decode
PREFILL_PROMPT = 8192
THROUGHPUT_REQUESTS = 256
THROUGHPUT_LENGTHS = (100, 1024)  # the range of both prompts and answers
SAMPLING_BATCHES = (1, 128)
SAMPLERS: dict[str, Record] = {
    "greedy": {"temperature": 0},
    "top_k_top_p": {"temperature": 0.8, "top_k": 50, "top_p": 0.95},
    "top_p": {"temperature": 0.8, "top_p": 0.95},
}


class Prompts:
    """Random token ids: new at each draw, and the same in each run of a benchmark."""

    def __init__(self, vocab_size: int, seed: int | None = 1) -> None:
        self._vocabulary = range(vocab_size)
        self._rng = random.Random(seed)

    def draw(self, lengths: Iterable[int]) -> list[list[int]]:
        return [self._rng.choices(self._vocabulary, k=length) for length in lengths]


def decode_prompt(batch: int) -> int:
    """The prompts' length at any batch size: that of the nearest listed one at or below it."""
    return DECODE_PROMPTS[max(size for size in DECODE_PROMPTS if size <= batch)]


def check_decode_lengths(lengths: Sequence[int]) -> None:
    if len(lengths) != 2 or not 0 < lengths[0] < lengths[1]:
        raise ValueError(
            f"decode lengths must be two positive numbers, the smaller first; got {list(lengths)}"
        )


def mixed_lengths() -> tuple[list[int], list[int]]:
    """The lengths of the throughput workload's prompts, and of its answers."""
    rng = random.Random(0)
    lengths = [rng.randint(*THROUGHPUT_LENGTHS) for _ in range(2 * THROUGHPUT_REQUESTS)]
    return lengths[:THROUGHPUT_REQUESTS], lengths[THROUGHPUT_REQUESTS:]


def rehearsal(answers: list[int]) -> list[int]:
    """Short answers that take an engine through much the same batch sizes as these."""
    return [1 + answer // 32 for answer in answers]


def check_names(kind: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"unknown {kind} {name!r}: choose from {', '.join(known)}")
