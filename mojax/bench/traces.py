"""Reading the device's kernels out of JAX's profiler, and writing them for Perfetto."""

import itertools
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

type Scope = tuple[str, ...]  # the `jax.named_scope`s around an operation, outermost first
_CONTROL = re.compile(r"while|body|cond|branch_\d+_fun|closed_call|shard_map")  # JAX's own scopes


class KernelRun(NamedTuple):
    """A run of a kernel or a copy. Times are in microseconds."""

    name: str
    start: float
    end: float
    scope: Scope = ()
    in_graph: bool = False  # whether a CUDA graph launched it


def record(action: Callable[[], object], programs: Iterable[str] = ()) -> list[KernelRun]:
    """All that `action` has the device do. Scopes come from the text of compiled `programs`."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # it would slow the host enough to starve the device
    with tempfile.TemporaryDirectory() as folder:
        jax.block_until_ready(jax.live_arrays())
        with jax.profiler.trace(folder, profiler_options=options):
            action()
            jax.block_until_ready(jax.live_arrays())
        [path] = Path(folder).rglob("*.xplane.pb")
        return read(jax.profiler.ProfileData.from_file(str(path)), programs)


def read(data: jax.profiler.ProfileData, programs: Iterable[str] = ()) -> list[KernelRun]:
    """A GPU's kernels and copies; without a GPU, the operations that XLA ran on the CPU."""
    scopes, containers = _instructions(programs)
    gpus = [plane for plane in data.planes if plane.name.startswith("/device:GPU")]
    streams = [line for plane in gpus for line in plane.lines if line.name.startswith("Stream")]
    launches = []
    for line in streams or [line for plane in data.planes for line in plane.lines]:
        for event in line.events:
            stats = dict(event.stats)
            instruction = stats.get("hlo_op", "")
            # On a CPU, loops and branches have events around those of their contents.
            if streams or (instruction and instruction not in containers):
                name = event.name.removesuffix("_mosaic_gpu_kernel")
                scope = scopes.get(instruction) or scopes.get(name, ())
                times = event.start_ns / 1e3, event.end_ns / 1e3
                launches.append(KernelRun(name, *times, scope, bool(stats.get("cuda_graph_id"))))
    return launches


def charge(launches: Iterable[KernelRun]) -> Iterator[tuple[KernelRun, float, float]]:
    """Each launch, from when it is charged, and the idle time before that.

    Kernels overlap, since one may start early and wait for the one before it. So each moment goes
    to the running kernel that ends next, and the charges and idle times add up to the whole.
    """
    in_order = sorted(launches, key=lambda launch: launch.end)
    starts = [launch.start for launch in in_order]
    busy_from = list(itertools.accumulate(reversed(starts), min))[::-1]
    now = min(starts, default=0.0)
    for launch, start in zip(in_order, busy_from):
        yield launch, max(now, start), max(0.0, start - now)
        now = launch.end


def write_perfetto(path: str | os.PathLike[str], tracks: dict[str, Sequence[KernelRun]]) -> None:
    """Write a track for each list of launches, with kernels nested under their scopes."""
    events: list[dict[str, Any]] = []
    for track, (title, launches) in enumerate(tracks.items(), 1):
        where = {"pid": 1, "tid": track}
        events.append({"ph": "M", "name": "thread_name", "args": {"name": title}, **where})
        origin = min((launch.start for launch in launches), default=0.0)
        for name, start, end, details in _slices(charge(launches), 0):
            # Whole nanoseconds, so that rounding cannot make neighbours overlap.
            first, last = (round(1e3 * (time - origin)) for time in (start, end))
            times = {"ts": first / 1e3, "dur": (last - first) / 1e3}
            events.append({"ph": "X", "name": name, "args": details, **times, **where})
    Path(path).write_text(json.dumps({"traceEvents": events}))


def _slices(
    charged: Iterable[tuple[KernelRun, float, float]], depth: int
) -> Iterator[tuple[str, float, float, dict[str, float]]]:
    for scope, group in itertools.groupby(charged, lambda item: item[0].scope[depth : depth + 1]):
        run = list(group)
        if scope:
            yield scope[0], run[0][1], run[-1][0].end, {}
            yield from _slices(run, depth + 1)
        else:
            for launch, start, _ in run:
                yield launch.name, start, launch.end, {"running_us": launch.end - launch.start}


def _instructions(programs: Iterable[str]) -> tuple[dict[str, Scope], set[str]]:
    """The scopes of HLO instructions and of their kernels, and which hold other instructions."""
    scopes: dict[str, Scope] = {}
    containers = set()
    for line in itertools.chain.from_iterable(map(str.splitlines, programs)):
        if not (match := re.match(r"\s*(?:ROOT )?%?([\w.-]+) = ", line)):
            continue
        if re.search(r" (while|conditional|call)\(", line):
            containers.add(match[1])
        if path := re.search(r'op_name="([^"]*)"', line):
            scope = _scope(path[1])
            if "mosaic_gpu" in line and scope:
                # In a CUDA graph only its name may be known, which several scopes can share.
                kernel, scope = scope[-1], scope[:-1]
                pairs = zip(scope, scopes.get(kernel, scope))
                scopes[kernel] = tuple(a for a, _ in itertools.takewhile(_same, pairs))
            scopes[match[1]] = scopes[match[1].replace(".", "_")] = scope
    return scopes, containers


def _same(pair: tuple[str, str]) -> bool:
    return pair[0] == pair[1]


def _scope(op_name: str) -> Scope:
    """The named scopes of a path such as "jit(step)/model/moe/jit(route)/while/body/dot"."""
    parts = op_name.split("/")[:-1]
    return tuple(part for part in parts if part.isidentifier() and not _CONTROL.fullmatch(part))
