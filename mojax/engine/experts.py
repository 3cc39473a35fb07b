"""What the host keeps of the routing: the experts' loads and, on request, each token's experts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mojax.engine.limits import Limits
from mojax.engine.request import Chunk, Request


@dataclass(frozen=True, kw_only=True)
class Experts:
    """Where a model's experts are. The default is a dense model."""

    layers: int = 0  # sparse ones
    count: int = 0
    devices_per_replica: int = 1
    are_spread: bool = False  # expert parallelism


class ExpertLog:
    """Reads the end of a step's result: counts [layers, E], then perhaps ids [T, layers, k]."""

    def __init__(self, experts: Experts, limits: Limits) -> None:
        self._experts, self._limits = experts, limits
        self._tokens = np.zeros((limits.replicas, experts.layers, experts.count), np.int64)
        self._touched = 0
        self._cached: np.ndarray | None = None  # ids by replica and slot, for later prefix hits

    def count(self, words: np.ndarray) -> None:
        """Add up a step, given a row of words for each replica."""
        counts = words[:, : self._tokens[0].size].reshape(self._tokens.shape)
        self._tokens += counts
        self._touched += int(np.count_nonzero(counts.any(axis=0)))

    def record(self, chunks: Sequence[Chunk], slots: np.ndarray, words: np.ndarray) -> None:
        """Give a replica's chunks the experts of their tokens, which went to the cache `slots`."""
        limits, layers = self._limits, self._experts.layers
        ids = words[self._tokens[0].size :].astype(np.int16)
        ids = ids.reshape(len(slots), layers, ids.size // len(slots) // max(layers, 1))
        if self._cached is None:
            size = limits.replicas, limits.num_pages * limits.page_size
            self._cached = np.empty((*size, *ids.shape[1:]), ids.dtype)
        row = 0
        for request, start, stop, _ in chunks:
            rows = slice(row, row := row + stop - start)
            self._cached[request.replica, slots[rows]] = ids[rows]
            request.answer.routes.append((start, ids[rows].copy()))

    def recall(self, request: Request, tokens: int) -> None:
        """Give a request the experts of the first `tokens`, which it found in the prefix cache."""
        if self._cached is not None and tokens:
            page_size = self._limits.page_size
            pages = np.array(request.pages[: tokens // page_size])
            slots = (pages[:, None] * page_size + np.arange(page_size)).ravel()
            request.answer.routes.append((0, self._cached[request.replica, slots]))

    def stats(self) -> dict[str, int | list]:
        """Totals. A token counts once for each of its experts, in each layer."""
        experts, per_expert = self._experts, self._tokens.sum(axis=0)
        if experts.are_spread:
            devices = self._limits.replicas * experts.devices_per_replica
            per_device = per_expert.sum(axis=0).reshape(devices, -1).sum(axis=1)
        else:  # each device of a replica computes a part of every expert
            per_device = self._tokens.sum(axis=(1, 2)).repeat(experts.devices_per_replica)
        return {
            "experts_touched": self._touched,
            "tokens_per_expert": per_expert.tolist(),
            "tokens_per_device": per_device.tolist(),
        }
