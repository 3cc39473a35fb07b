"""Keeping hosts in step. Each runs the same script, so none may stop or turn aside alone."""

import contextlib
import hashlib
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, Mesh

_DIGEST_BYTES, _MESSAGE_BYTES = 32, 992


def are_several(mesh: Mesh | AbstractMesh | None) -> bool:
    """Whether the devices belong to more than one process."""
    return isinstance(mesh, Mesh) and mesh.is_multi_process


@contextlib.contextmanager
def without_users_mesh() -> Iterator[None]:
    """Suspend `jax.set_mesh`, under which JAX refuses programs for any other mesh."""
    is_set = not jax.sharding.get_abstract_mesh().empty
    with jax.set_mesh(None) if is_set else contextlib.nullcontext():
        yield


def least(value: int, several: bool) -> int:
    """The smallest of the hosts' values, which are below 2**31."""
    return int(_gather(np.int32(value)).min()) if several else value


@contextlib.contextmanager
def agreeing(what: str, several: bool) -> Iterator[list[object]]:
    """Raise on all hosts if the block raises on any, or fills the list with other `repr`s.

    The block itself must not wait for another host. `what` names its input, in the plural.
    """
    values: list[object] = []
    if not several:
        yield values
        return
    try:
        yield values
    except Exception as error:
        _compare(what, values=[], refusal=str(error) or repr(error))
        raise
    _compare(what, values, refusal="")


def _compare(what: str, values: list[object], refusal: str) -> None:
    digest = hashlib.sha256(repr((what, values, refusal)).encode(errors="replace")).digest()
    message = refusal.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
    rows = _gather(np.frombuffer(digest + message, np.uint8))
    if (rows == rows[0]).all():
        return
    rule = f"every host must give the same {what}"
    for host, row in enumerate(rows):
        if text := row[_DIGEST_BYTES:].tobytes().decode(errors="replace").rstrip():
            raise ValueError(f"{rule}, but host {host} refused its own: {text}")
    other = np.flatnonzero((rows != rows[0]).any(axis=1))[0]
    raise ValueError(f"{rule}, but those of host {other} differ from host 0's")


@without_users_mesh()
def _gather(own: np.ndarray | np.generic) -> np.ndarray:
    return multihost_utils.process_allgather(own)
