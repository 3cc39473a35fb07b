"""What `mojax bench` and `mojax profile` run. Both also take an engine that a script already has:

from mojax.bench import Bench, profile

for name, record in Bench(llm, repeats=1).run(["decode", "prefill"]):
    print(name, record)
rich.print(profile(llm, "decode", batch=8).table())
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mojax.bench.profiler import profile
    from mojax.bench.report import table
    from mojax.bench.workloads import Bench

__all__ = ["Bench", "profile", "table"]

# Imported on first use, so that `definitions` and `results` can be had without JAX.
_MODULES = {"Bench": "workloads", "profile": "profiler", "table": "report"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
