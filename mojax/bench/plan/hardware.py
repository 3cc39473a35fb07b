"""The GPUs and the links between them."""

import math
from dataclasses import dataclass

from mojax.bench.ceilings import KNOWN


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """The memory is what CUDA can allocate, which is about 0.5 GiB less than the card has."""

    name: str
    memory_bytes: int
    read_bytes_per_s: float
    matmul_flops: float
    fp8_flops: float


@dataclass(frozen=True)
class Link:
    """What one GPU can send, and the time that even the smallest collective takes."""

    bytes_per_s: float
    latency_s: float
    is_nvlink: bool = False  # so that a GPU can write to the memory of another

    def __post_init__(self) -> None:
        if not 0 < self.bytes_per_s < math.inf:
            gb = self.bytes_per_s / 1e9
            raise ValueError(f"a link's bandwidth must be finite and above 0, not {gb:g} GB/s")
        if not 0 <= self.latency_s < math.inf:
            us = self.latency_s * 1e6
            raise ValueError(f"a link's latency must be finite and at least 0, not {us:g} µs")

    def overridden(self, gb_per_s: float | None, microseconds: float | None) -> "Link":
        """This link, with the figures that are given."""
        return Link(
            self.bytes_per_s if gb_per_s is None else gb_per_s * 1e9,
            self.latency_s if microseconds is None else microseconds / 1e6,
            self.is_nvlink,
        )


def _hopper(name: str, gib: float) -> Gpu:
    ceilings = KNOWN[name, "bfloat16"]
    return Gpu(
        name=name,
        memory_bytes=int(gib * 2**30),
        read_bytes_per_s=ceilings.read_bytes_per_s,
        matmul_flops=ceilings.matmul_flops,
        fp8_flops=ceilings.fp8_flops,
    )


GPUS = {
    "h100": _hopper("NVIDIA H100 80GB HBM3", 79.18),
    "h200": _hopper("NVIDIA H200", 139.8),
}

# None of these is measured. Bandwidths are 80% of the data sheet's, in one direction: 450 GB/s for
# NVLink 4, and a 400 Gb/s adapter for each GPU. Latencies are assumed.
NVLINK = Link(360e9, 10e-6, is_nvlink=True)
FABRICS = {
    "nvlink": Link(360e9, 15e-6, is_nvlink=True),
    "infiniband": Link(40e9, 25e-6),
    "roce": Link(40e9, 40e-6),
}


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """`gpus` in all, on as few hosts as hold them."""

    gpu: Gpu
    gpus: int
    gpus_per_host: int = 8
    within_hosts: Link = NVLINK
    between_hosts: Link = FABRICS["infiniband"]

    def __post_init__(self) -> None:
        if self.gpus > self.gpus_per_host and self.gpus % self.gpus_per_host:
            raise ValueError(
                f"{self.gpus} GPUs do not fill hosts of {self.gpus_per_host} each, and all hosts "
                "must have equally many: change --gpus or --gpus-per-host"
            )

    @property
    def hosts(self) -> int:
        return -(-self.gpus // self.gpus_per_host)
