"""XLA's GPU compiler, run for cards that are not there. Nothing that it makes is executed."""

import math
import re
import tempfile
from typing import NamedTuple

import numpy as np
from jax._src.compiler import get_compile_options
from jax.experimental.topologies import get_topology_desc
from jax.sharding import AbstractDevice
from jaxlib.xla_client import DeviceList

from tests.h100 import H100, launches


class Card(NamedTuple):
    device: AbstractDevice
    capability: tuple[int, int]
    shared_kib: int  # a block's most
    memory_gib: int = 91


HOPPER = Card(H100, (9, 0), 227)
_QUICKLY = {"xla_gpu_disable_gpuasm_optimizations": True}


# XLA makes no CUDA graph unless it knows the versions. It schedules for the pool of a real device,
# which is 92% of its 79 GiB, but for 80% of the memory of a described one.
def _description(card):
    major, minor = card.capability
    features = "ACCELERATED_FEATURES" if major >= 9 else "NONE"  # such as those of sm_90a
    return f"""
platform_name: "CUDA"
device_description_str: "{card.device.device_kind}"
dnn_version_info {{ major: 9 minor: 29 }}
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {features} }}
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  core_count: {card.device.num_cores} fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: {card.memory_gib * 2**30}
  memory_bandwidth: {3350 * 10**9} l2_cache_size: {50 * 2**20}
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: {48 * 1024} shared_memory_per_block_optin: {card.shared_kib * 1024}
  shared_memory_per_core: {(card.shared_kib + 1) * 1024}
  block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
}}"""


class Compiled(NamedTuple):
    text: str  # with the instructions in the order in which they run
    memory: object  # of one device, as `memory_analysis` gives it
    launches: list[str]

    def layouts(self, *shape):
        """The orders in memory, innermost dimension first, of the arrays of this shape."""
        return set(re.findall(rf"\[{','.join(map(str, shape))}\]\{{([\d,]+)", self.text))

    def order(self, transfer):
        """When each such transfer starts, "(", and ends, ")", and the experts compute, "x"."""
        pattern = rf" {transfer}-(?:(start)|(done))\(| custom-call\(.*experts_gate_up"
        found = re.findall(pattern, self.text[self.text.index("\nENTRY") :])
        return "".join("(" if start else ")" if done else "x" for start, done in found)

    def early_readers(self):
        """What is no kernel of ours, and yet reads a result of one that signals early."""
        early, readers = set(), []
        for name, rest in re.findall(r"^ +(?:ROOT )?%(\S+) = (.*)", self.text, re.MULTILINE):
            operands = set(re.findall(r"%([\w.-]+)", rest.partition(", metadata=")[0]))
            is_view = re.search(r" (get-tuple-element|bitcast|opt-barrier)\(", rest)
            if "mosaic_gpu" in rest:
                early |= {name} if "launch_dependents" in rest else set()
            elif operands & early:
                early.add(name) if is_view else readers.append(name)
        return readers

    def sizes(self, operation, dtype):
        """The elements in the result of each such collective."""
        found = re.findall(rf"{dtype}\[([\d,]+)\]\S* {operation}(?:-start)?\(", self.text)
        return {math.prod(map(int, shape.split(","))) for shape in found}


def devices(count=1, hosts=1, card=HOPPER):
    """Devices that can only be compiled for. They lack pinned memory, so trace on CPUs."""
    topology = f"{hosts}x1x{count // hosts}"  # each host is an NVLink domain of its own
    return get_topology_desc(
        "", "cuda", target_config=_description(card), topology=topology
    ).devices


def compile(traced, options, count=1, hosts=1, card=HOPPER):
    targets, module = devices(count, hosts, card), traced.lower(lowering_platforms=("cuda",))
    with tempfile.TemporaryDirectory() as dump:
        options = get_compile_options(
            num_replicas=1,
            num_partitions=count,
            device_assignment=np.arange(count)[None],
            env_options_overrides=options | _QUICKLY | {"xla_dump_to": dump},
        )
        program = targets[0].client.compile(module.compiler_ir(), DeviceList((*targets,)), options)
        [optimized] = program.hlo_modules()
        started = launches(dump, traced.fun_name)
        return Compiled(optimized.to_string(), program.get_compiled_memory_stats(), started)
