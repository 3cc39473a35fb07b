"""The modules within a module."""

from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx

from .compat import attributes

type Path = tuple[Any, ...]

_PLAIN = (nnx.Variable, str, int, float, type(None))


def modules_in(module: nnx.Module) -> Iterator[tuple[Path, Any]]:
    """As `nnx.iter_modules`, in half the time, since it does not look into variables."""
    seen: set[int] = set()

    def walk(path: Path, node: Any) -> Iterator[tuple[Path, Any]]:
        if id(node) in seen:
            return
        if isinstance(node, nnx.Module):
            seen.add(id(node))
            own = {int(k) if k.isdigit() else k: x for k, x in attributes(node).items()}
            inner = [key for key, value in own.items() if not isinstance(value, _PLAIN)]
            for key in sorted(inner, key=lambda key: (isinstance(key, str), key)):
                yield from walk((*path, key), own[key])
            yield path, node
        elif jax.tree_util.is_tree_node(type(node)):
            for inner_path, part in nnx.iter_modules(node):
                if id(part) not in seen:
                    seen.add(id(part))
                    yield (*path, *inner_path), part

    return walk((), module)
