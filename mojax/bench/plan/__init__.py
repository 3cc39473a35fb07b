"""What `mojax plan` works out: how each layout of a model would fit and run on given GPUs.

It reads config.json alone, and starts no JAX backend.
"""

from mojax.bench.plan.hardware import FABRICS, GPUS, NVLINK, Cluster
from mojax.bench.plan.layouts import Workload, compare_layouts

__all__ = ["FABRICS", "GPUS", "NVLINK", "Cluster", "Workload", "compare_layouts"]
