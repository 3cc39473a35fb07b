"""What crosses between host and device in a launch: one int32 array each way.

Each transfer has a fixed cost that a decode step would feel. Both sides cut the arrays up with
the same functions, which take NumPy and JAX arrays alike.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from mojax.engine.limits import Limits
from mojax.engine.request import Chunk
from mojax.params import MAX_LOGPROBS, OPTION_WORDS

# Prompt log-probs are computed this many rows at a time, so a long prompt needs no more memory.
SCORED_ROWS = 64

type Work = list[list[Chunk]]  # of one step, by replica


class Inputs(NamedTuple):
    """A step's inputs, for T tokens of S sequences. Padding comes last."""

    tokens: Any  # [T]; ~slot stands for the token last sampled in that slot
    positions: Any  # [T]
    cache_slots: Any  # [T] page * page_size + offset; -1 for padding
    query_offsets: Any  # [S + 1] where each sequence's tokens start
    kv_lengths: Any  # [S]
    last_rows: Any  # [S] where each sequence's last token is
    sampler_slots: Any  # [S] -1 for padding, and in the middle of a prefill
    options: Any  # [S, OPTION_WORDS]
    page_table: Any  # [S, pages_per_sequence]


class Scores(NamedTuple):
    """A token for each of R rows, with its log-prob and rank, and the likeliest tokens."""

    token: Any  # [R]; -1 where the logits were NaN
    logprob: Any  # [R]
    rank: Any  # [R]
    top_ids: Any  # [R, MAX_LOGPROBS]
    top_logprobs: Any  # [R, MAX_LOGPROBS]


class Plan(NamedTuple):
    """A launch's bucket, and its packed `Inputs` by step and replica. Unused steps are zeros."""

    bucket: int
    packed: np.ndarray


def _input_shapes(limits: Limits, bucket: int) -> Inputs:
    rows = limits.rows(bucket)
    return Inputs(
        tokens=(bucket,),
        positions=(bucket,),
        cache_slots=(bucket,),
        query_offsets=(rows + 1,),
        kv_lengths=(rows,),
        last_rows=(rows,),
        sampler_slots=(rows,),
        options=(rows, OPTION_WORDS),
        page_table=(rows, limits.pages_per_sequence),
    )


def _split(packed: Any, shapes: tuple[tuple[int, ...], ...]) -> list[Any]:
    parts, start = [], 0
    for shape in shapes:
        stop = start + math.prod(shape)
        parts.append(packed[start:stop].reshape(shape))
        start = stop
    return parts


def input_size(limits: Limits, bucket: int) -> int:
    """The length of a replica's packed inputs."""
    return sum(map(math.prod, _input_shapes(limits, bucket)))


def unpack_inputs(packed: Any, limits: Limits, bucket: int) -> Inputs:
    """The parts of a step's packed inputs."""
    return Inputs(*_split(packed, _input_shapes(limits, bucket)))


def scores_size(rows: int) -> int:
    """How many words of a packed result are its `Scores`."""
    return rows * (3 + 2 * MAX_LOGPROBS)


def unpack_scores(packed: np.ndarray, rows: int) -> Scores:
    """The `Scores` at the start of a packed result."""
    shapes = ((rows,),) * 3 + ((rows, MAX_LOGPROBS),) * 2
    token, logprob, rank, top_ids, top_logprobs = _split(packed, shapes)
    return Scores(token, logprob.view(np.float32), rank, top_ids, top_logprobs.view(np.float32))


def make_plan(steps: list[Work], page_tables: list[np.ndarray], limits: Limits) -> Plan:
    """Lay out the chunks, all in the bucket that the busiest replica needs in the first step."""
    bucket = limits.bucket_for(max(sum(c.stop - c.start for c in chunks) for chunks in steps[0]))
    # A new array each launch: the transfer of the last one may still be under way.
    shape = limits.most_steps(bucket), limits.replicas, input_size(limits, bucket)
    packed = np.zeros(shape, np.int32)
    for rows, work in zip(packed, steps):
        for words, chunks, page_table in zip(rows, work, page_tables, strict=True):
            inputs = unpack_inputs(words, limits, bucket)
            inputs.cache_slots[:] = inputs.sampler_slots[:] = -1
            if chunks:
                _fill(inputs, chunks, page_table, limits)
    return Plan(bucket, packed.ravel())


def _fill(inputs: Inputs, chunks: list[Chunk], page_table: np.ndarray, limits: Limits) -> None:
    """Write chunks as one row of tokens. `page_table` has a row for each slot."""
    requests, start_list, stop_list, samples = zip(*chunks)
    tokens: list[int] = []
    for request, start, stop, _ in chunks:
        tokens += request.token_ids[start:stop] or (~request.slot,)
    slots = np.array([request.slot for request in requests])
    starts, stops = np.array(start_list), np.array(stop_list)
    counts = stops - starts
    ends = counts.cumsum()
    positions = np.arange(len(tokens)) + (stops - ends).repeat(counts)
    page_indices, offsets = np.divmod(positions, limits.page_size)
    pages = page_table[slots.repeat(counts), page_indices]

    used, rows, width = len(tokens), len(chunks), limits.pages_for(max(stop_list))
    inputs.tokens[:used] = tokens
    inputs.positions[:used] = positions
    inputs.cache_slots[:used] = pages * limits.page_size + offsets
    inputs.query_offsets[1 : rows + 1] = ends
    inputs.query_offsets[rows + 1 :] = used
    inputs.kv_lengths[:rows] = stops
    inputs.last_rows[:rows] = ends - 1
    inputs.sampler_slots[:rows] = np.where(samples, slots, -1)
    inputs.options[:rows] = [request.options for request in requests]
    inputs.page_table[:rows, :width] = page_table[slots, :width]
