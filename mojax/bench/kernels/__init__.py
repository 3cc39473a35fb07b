"""`mojax bench --kernels`: each operation against the ceiling and its peers."""

import functools
import importlib.util
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed

import jax
from rich import box
from rich.table import Table

from mojax.bench.ceilings import ceilings
from mojax.bench.definitions import Record, check_names
from mojax.bench.kernels.cases import CPU_SIZES, OPERATIONS, Case, Sizes
from mojax.bench.kernels.programs import Program, sampler
from mojax.engine.compile.xla_options import GRAPH_OPTIONS
from pallas_kernels import Implementation
from pallas_kernels.dispatch import record_choices

PEERS = {"xla": "XLA", "cudnn": "cuDNN", "torch": "torch"}
GPU_OPTIONS = GRAPH_OPTIONS | {
    # XLA would merge the matmuls of calls that share an operand.
    "xla_gpu_dot_merger_threshold_mb": 0,
    # It counts the timed loop as one launch, which it would find too few for a CUDA graph.
    "xla_gpu_graph_min_graph_size": 1,
}

type Timer = Callable[[], float]


def measure(
    operations: Sequence[str] = tuple(OPERATIONS),
    peers: Sequence[str] = tuple(PEERS),
    *,
    implementation: Implementation = "auto",
    progress: Callable[[str, int, int], None] | None = None,
) -> Iterator[tuple[str, Record]]:
    """Yield a name and a record for each case as it is timed, and then again with its peers.

    No peer is compiled or run until all of our own figures are out: its failure may be fatal.
    A program that fails leaves an "error" in its record. torch is left out if it is not installed.
    """
    check_names("operation", operations, OPERATIONS)
    check_names("peer", peers, PEERS)
    on_cpu = jax.default_backend() == "cpu"
    sizes = CPU_SIZES if on_cpu else Sizes()
    progress = progress or (lambda stage, done, total: None)
    cases = [(operation, case) for operation in operations for case in OPERATIONS[operation](sizes)]

    ours: list[tuple[Timer, str]] = []
    with _Compiler() as compiler:
        for _, case in cases:
            with record_choices() as choices:
                timer = compiler.timer(case.with_implementation(implementation))
            ours.append((timer, choices[0].implementation if choices else ""))
        compiler.wait(progress)
    results: list[tuple[str, Record]] = []
    for (operation, case), (timer, chosen) in zip(cases, ours):
        record = {"operation": operation, "shape": case.shape, "implementation": chosen}
        results.append((f"{operation}: {case.shape}", record | _figures(case, _attempt(timer))))
        yield results[-1]
    if not peers:
        return

    theirs: list[dict[str, Timer]] = []
    with _Compiler() as compiler:
        for operation, case in cases:
            timers = {"xla": compiler.timer(case.xla)} if "xla" in peers else {}
            if "cudnn" in peers and case.cudnn and not on_cpu:
                timers["cudnn"] = compiler.timer(case.cudnn)
            if "torch" in peers and importlib.util.find_spec("torch"):
                program = case.cudnn or case.ours
                timers["torch"] = functools.partial(_time_torch, operation, program, sizes)
            theirs.append(timers)
        compiler.wait(progress)
    for (name, record), timers in zip(results, theirs):
        timings = {peer: _beside(record, _attempt(timer)) for peer, timer in timers.items()}
        if timings:
            yield name, record | {"peers": timings}


class _Compiler(ThreadPoolExecutor):
    """Lowers in turn, since that is Python, and compiles in threads, since that is not."""

    def __init__(self) -> None:
        super().__init__(os.cpu_count())
        self._futures: dict[object, Future] = {}

    def timer(self, program: Program) -> Timer:
        options = {} if jax.default_backend() == "cpu" else dict(GPU_OPTIONS)
        options.update(program.compiler_options or {})
        for normal in program.normals() - self._futures.keys():
            self._futures[normal] = self.submit(sampler, normal)
        future: Future = Future()
        try:
            future = self.submit(program.trace().lower().compile, options)
        except Exception as error:
            future.set_exception(error)
        self._futures[future] = future
        return lambda: program.seconds(future.result())

    def wait(self, progress: Callable[[str, int, int], None]) -> None:
        progress("compile", 0, len(self._futures))
        for done, _ in enumerate(as_completed(self._futures.values()), 1):
            progress("compile", done, len(self._futures))

    def __exit__(self, *exception: object) -> None:
        self.shutdown(wait=False, cancel_futures=True)  # so that Ctrl-C need not wait


def _time_torch(operation: str, program: Program, sizes: Sizes) -> float:
    from mojax.bench.kernels import torch_peer

    return torch_peer.seconds(operation, program, sizes)


def _attempt(timer: Timer) -> Record:
    try:
        return {"us": 1e6 * timer()}
    except Exception as error:  # A peer may lack a shape, or memory; the other rows still count.
        return {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"}


def _beside(ours: Record, peer: Record) -> Record:
    return peer | {"speedup": peer["us"] / ours["us"]} if "us" in ours and "us" in peer else peer


def _figures(case: Case, ours: Record) -> Record:
    if "error" in ours:
        return ours | {"peers": {}}
    seconds, limits = ours["us"] / 1e6, ceilings("bfloat16", roomy=True)
    floors = {
        "memory": case.bytes_moved / limits.read_bytes_per_s,
        "compute": case.flops / limits.matmul_flops,
    }
    return ours | {
        "tb_per_s": case.bytes_moved / seconds / 1e12,
        "tflop_per_s": case.flops / seconds / 1e12,
        "bound": max(floors, key=floors.__getitem__),
        "share_of_ceiling": max(floors.values()) / seconds,
        "peers": {},
    }


def table(results: Mapping[str, Record]) -> Table:
    """One row a case. Other entries, such as the setup, are left out."""
    records = [record for record in results.values() if "peers" in record]
    peers = [peer for peer in PEERS if any(peer in record["peers"] for record in records)]
    result = Table(
        "operation",
        "shape",
        "path",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
        caption="ceiling: the device's best read or matmul rate, whichever binds. A peer's figure "
        "is its time over ours. For paged_attention, cuDNN and torch read an unpaged cache.",
        caption_justify="left",
    )
    for heading in ("µs", "rate", "ceiling", *(PEERS[peer] for peer in peers)):
        result.add_column(heading, justify="right")
    for record in records:
        names = (record[key] for key in ("operation", "shape", "implementation"))
        ratios = (_ratio(record["peers"].get(peer, {})) for peer in peers)
        result.add_row(*names, *_speed(record), *ratios)
    return result


def _speed(record: Record) -> tuple[str, str, str]:
    if "error" in record:
        return "failed", "", ""
    key, unit = ("tb_per_s", "TB/s") if record["bound"] == "memory" else ("tflop_per_s", "TFLOP/s")
    return f"{record['us']:,.1f}", f"{record[key]:.3g} {unit}", f"{record['share_of_ceiling']:.0%}"


def _ratio(peer: Record) -> str:
    if "error" in peer:
        return "failed"
    return f"{peer['speedup']:.2f}×" if "speedup" in peer else ""
