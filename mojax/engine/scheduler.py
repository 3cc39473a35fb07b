"""Decides which tokens each step computes, and which pages they go to.

The device runs steps in order, so a page or slot that is given up while a step in flight still
uses it can go straight to a later step.
"""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from mojax.engine.limits import Limits
from mojax.engine.pages import PagePool, extend_keys
from mojax.engine.request import Chunk, Request


class Batch(NamedTuple):
    """One step's work."""

    chunks: list[Chunk]
    admitted: list[Request]
    preempted: list[Request]


class Scheduler:
    """One replica's requests, first come, first served. It may be a launch ahead of `commit`."""

    def __init__(self, limits: Limits, *, prefix_caching: bool) -> None:
        self.limits = limits
        self.pool = PagePool(limits.num_pages)
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.running: list[Request] = []
        self._load = 0  # the tokens that all these may come to
        # Rows by slot, kept up to date so that a step only has to gather them.
        self.page_table = np.zeros((limits.max_num_seqs, limits.pages_per_sequence), np.int32)
        self._free_slots = list(reversed(range(limits.max_num_seqs)))
        self._prefix_caching = prefix_caching
        self._awaited: set[bytes] = set()  # keys of the pages that prefills are about to publish

    def add(self, request: Request) -> None:
        """Queue a request."""
        self.waiting[request] = None
        self._load += request.max_length

    def cost(self, request: Request) -> int:
        """The tokens to get through if the request comes here: fewer if its start is cached."""
        hit = self.pool.match(self._reusable_keys(request))
        return self._load - len(hit) * self.limits.page_size

    def remove(self, request: Request) -> None:
        """Drop a request, queued or running, and free what it holds."""
        self._load -= request.max_length
        if request.slot < 0:
            del self.waiting[request]
            return
        self.running.remove(request)
        self.pool.release(request.pages)
        self._awaited.difference_update(request.page_keys[request.num_published :])
        self._free_slots.append(request.slot)
        request.slot, request.pages = -1, []
        request.num_computed = request.num_published = 0

    def schedule(self) -> Batch:
        """Advance the running requests, then fill the step with waiting ones."""
        batch = Batch([], [], [])
        budget = self._advance_running(batch)
        # A request preempted just now may have a token in flight, and so cannot start again yet.
        if self.waiting and not batch.preempted:
            self._admit_waiting(budget, batch)
        return batch

    def follow(self, first: list[Chunk]) -> list[list[Chunk]]:
        """The steps that share a launch with the one just scheduled, if that only decodes.

        They neither admit nor preempt.
        """
        if not first or not all(chunk.decodes for chunk in first):
            return []
        if self.waiting and self._awaited:
            return []  # the next step may admit those that share a prefill which has just ended
        steps = []
        for _ in range(self.limits.decode_steps(len(first)) - 1):
            batch = Batch([], [], [])
            if self.pool.num_free >= len(self.running):
                self._advance_running(batch)
            if not batch.chunks:
                break
            steps.append(batch.chunks)
        return steps

    def _advance_running(self, batch: Batch) -> int:
        """Returns how many more tokens the step has room for."""
        budget, page_size = self.limits.max_num_batched_tokens, self.limits.page_size
        # Preemption shortens the list from its end, which the iteration has yet to reach.
        for request in self.running:
            length = len(request.token_ids) + request.num_pending
            if length == request.max_length or budget == 0:
                continue
            if length <= len(request.pages) * page_size or self._grow(request, batch):
                budget -= self._advance(request, length, budget, batch)
        return budget

    def commit(self, chunk: Chunk, token: int) -> None:
        """Record that the device has computed a chunk, and the token that follows if it samples."""
        request = chunk.request
        if chunk.samples:
            request.num_pending -= 1
            request.token_ids.append(token)
        written = chunk.stop // self.limits.page_size
        if self._prefix_caching and written > request.num_published and request.pages:
            extend_keys(
                request.page_keys, request.token_ids, self.limits.page_size, request.cache_salt
            )
            for index in range(request.num_published, written):
                self.pool.publish(request.pages[index], request.page_keys[index])
                self._awaited.discard(request.page_keys[index])
            request.num_published = written

    @staticmethod
    def _advance(request: Request, length: int, budget: int, batch: Batch) -> int:
        start = request.num_computed
        request.num_computed = stop = min(length, start + budget)
        request.num_pending += stop == length
        batch.chunks.append(Chunk(request, start, stop, stop == length))
        return stop - start

    def _grow(self, request: Request, batch: Batch) -> bool:
        """Add a page, preempting the newest requests for it. False if that took this one too.

        The pool holds any one request, so the oldest always gets its page.
        """
        while self.pool.num_free == 0:
            newest = self.running[-1]
            self.remove(newest)
            self.add(newest)
            self.waiting.move_to_end(newest, last=False)
            batch.preempted.append(newest)
            if newest is request:
                return False
        page = self.pool.allocate()
        self.page_table[request.slot, len(request.pages)] = page
        request.pages.append(page)
        return True

    def _admit_waiting(self, budget: int, batch: Batch) -> None:
        # Leave each growing request its next page, or a newcomer would soon be preempted again.
        reserved = sum(map(self._will_grow, self.running))
        open_slots = len(self._free_slots)
        for request in self.waiting:
            if budget == 0 or open_slots == 0:
                break
            open_slots -= 1
            keys = self._reusable_keys(request)
            hit = self.pool.match(keys)
            if len(hit) < len(keys) and keys[len(hit)] in self._awaited:
                continue  # in a step or two it can share what another is computing
            length = len(request.token_ids)
            needed = self.limits.pages_for(length) - self.pool.num_in_use(hit)
            if needed + reserved > self.pool.num_free:
                break
            self._admit(request, hit)
            batch.admitted.append(request)
            reserved += self._will_grow(request)
            budget -= self._advance(request, length, budget, batch)
        for request in batch.admitted:
            del self.waiting[request]

    def _admit(self, request: Request, hit: list[int]) -> None:
        """Give a request a slot, and pages for all its tokens, so that a prefill never stalls."""
        self.pool.share(hit)
        missing = self.limits.pages_for(len(request.token_ids)) - len(hit)
        request.pages = hit + [self.pool.allocate() for _ in range(missing)]
        request.num_published = len(hit)
        request.num_computed = len(hit) * self.limits.page_size
        request.slot = self._free_slots.pop()
        self.page_table[request.slot, : len(request.pages)] = request.pages
        self._awaited.update(request.page_keys[len(hit) :])
        self.running.append(request)

    def _reusable_keys(self, request: Request) -> list[bytes]:
        """The keys of the pages before the first position whose logits are needed."""
        if not self._prefix_caching:
            return []
        extend_keys(request.page_keys, request.token_ids, self.limits.page_size, request.cache_salt)
        position = request.first_unscored
        if position is None:
            position = len(request.token_ids) - 1
        return request.page_keys[: position // self.limits.page_size]

    def _will_grow(self, request: Request) -> bool:
        # The last token is sampled but never computed.
        return len(request.pages) * self.limits.page_size < request.max_length - 1
