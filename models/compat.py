"""Every private name of Flax that the modules use."""

from typing import Any


def attributes(module: object) -> dict[str, Any]:
    """`vars`, without Flax's own bookkeeping."""
    return {name: x for name, x in vars(module).items() if not name.startswith("_pytree__")}
