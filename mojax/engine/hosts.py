"""Keeping the hosts of one engine in step. Each runs the same script and plans every replica."""

import contextlib
import hashlib
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils

from mojax.engine.backend import without_users_mesh
from mojax.engine.request import Request
from mojax.models import Decoder
from mojax.models.sharding import Layout


def are_several(layout: Layout) -> bool:
    """Whether a model's devices belong to more than one process."""
    return bool(layout.mesh and layout.mesh.size > 1 and layout.mesh.is_multi_process)


def least(value: int, layout: Layout) -> int:
    """The smallest of the hosts' values, which are below 2**31."""
    if not are_several(layout):
        return value
    return int(multihost_utils.process_allgather(np.int32(value)).min())


@without_users_mesh()
def check_same(what: str, value: object, layout: Layout) -> None:
    """Refuse, on every host, a value whose `repr` differs between them."""
    if not are_several(layout):
        return
    digest = np.frombuffer(hashlib.sha256(repr(value).encode()).digest(), np.uint8)
    digests = multihost_utils.process_allgather(digest)
    if others := np.flatnonzero((digests != digests[0]).any(axis=1)).tolist():
        raise ValueError(
            f"every host must give the same {what}, but those of host {others[0]} "
            "differ from host 0's"
        )


def check_same_weights(model: Decoder) -> None:
    """Refuse shards of different checkpoints. They show in the vectors that every host has."""
    if are_several(model.layout):
        vectors = [x for x in jax.tree.leaves(model) if isinstance(x, jax.Array) and x.ndim == 1]
        shared = [np.asarray(x).tobytes() for x in vectors if x.is_fully_replicated]
        check_same("weights", shared, model.layout)


@contextlib.contextmanager
def agreeing(layout: Layout) -> Iterator[list[Request]]:
    """Fill the list with a call's requests. Unless all hosts make the same, all raise.

    Hosts that plan different steps would wait for each other for ever, or mix up answers.
    """
    requests: list[Request] = []
    what = "prompts and sampling parameters"
    try:
        yield requests
    except Exception:
        check_same(what, "refused", layout)
        raise
    if are_several(layout):
        seen = [
            (r.token_ids, r.answer.params, sorted(r.answer.stop_ids), r.options.tobytes())
            for r in requests
        ]
        check_same(what, seen, layout)
