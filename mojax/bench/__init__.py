"""The benchmark behind `mojax bench`. It also runs on an engine that a script already has:

from mojax.bench import Bench

for name, record in Bench(llm, repeats=1).run(["decode", "prefill"]):
    print(name, record)
"""

from mojax.bench.report import table
from mojax.bench.workloads import Bench

__all__ = ["Bench", "table"]
