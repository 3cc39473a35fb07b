"""Training: optimizers with float32 master weights, and what `mojax train` runs.

The optimizers are imported on first use, so that the command can read its settings without JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mojax.training.master import master_weights
    from mojax.training.offloading import offload

__all__ = ["master_weights", "offload"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'mojax.training' has no attribute {name!r}")
    module = "offloading" if name == "offload" else "master"
    return getattr(importlib.import_module(f"mojax.training.{module}"), name)
