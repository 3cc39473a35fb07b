"""`mojax bench`."""

import json
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rich.console import Console
from typer import Argument, Option

from mojax.bench.definitions import MAX_MODEL_LEN, Record, check_names
from mojax.cli.info import versions
from mojax.cli.options import EngineOptions
from mojax.cli.terminal import Progress

if TYPE_CHECKING:
    from mojax import LLM
    from pallas_kernels.dispatch import Choice

DEFAULTS = {"load_format": "dummy", "dtype": "bfloat16", "enable_prefix_caching": False}


def bench(
    model: Annotated[
        str | None, Argument(help="A name on the Hub, or a folder with a config.json.")
    ] = None,
    # Catches the later names of `--workloads decode prefill`, as an option takes only one value.
    more_workloads: Annotated[list[str] | None, Argument(hidden=True, metavar="NAME")] = None,
    *,
    out: Annotated[
        Path | None, Option(dir_okay=False, help="The JSON file to write as results come.")
    ] = None,
    workloads: Annotated[
        list[str] | None,
        Option(help="Some of decode, prefill, throughput (the default three) and sampling."),
    ] = None,
    repeats: Annotated[
        int | None, Option(min=1, help="Runs of each decode and prefill timing (3).")
    ] = None,
    kernels: Annotated[
        bool, Option("--kernels", help="Measure single operations instead of a model.")
    ] = False,
    operations: Annotated[
        list[str] | None, Option(help="With --kernels: only these, such as softmax,fused_moe.")
    ] = None,
    peers: Annotated[
        list[str] | None, Option(help="With --kernels: some of xla,cudnn,torch; or none.")
    ] = None,
    engine: EngineOptions,
) -> None:
    """Measure a model, or the kernels alone, against the hardware's floor.

    Weights are random and bfloat16, and prefix caching is off, unless options say otherwise.
    """
    if kernels:
        unused = {"MODEL": model, "workloads": workloads, "repeats": repeats} | engine.given()
        for name, value in unused.items():
            if value is not None and name != "implementation":
                raise ValueError(f"--kernels takes no {name.replace('_', '-')}; got {value!r}")
        _bench_kernels(_split(operations), _split(peers), engine, _Results(out))
    elif operations or peers:
        raise ValueError("--operations and --peers need --kernels")
    elif model is None:
        raise ValueError("name a MODEL, or pass --kernels")
    elif more_workloads and not workloads:
        raise ValueError(f"unexpected argument {more_workloads[0]!r}")
    else:
        names = _split((workloads or ["decode,prefill,throughput"]) + (more_workloads or []))
        _bench_model(model, names, repeats or 3, engine, _Results(out))


def start_engine(model: str, engine: EngineOptions, progress: Progress) -> "LLM":
    """An engine with the benchmark's settings, except where the options give others."""
    from mojax import LLM
    from mojax.models import checkpoint

    folder = checkpoint.resolve(model, revision=engine.revision, weights=False)
    max_model_len = min(MAX_MODEL_LEN, checkpoint.read_config(folder).max_length)
    settings: dict[str, Any] = DEFAULTS | {"max_model_len": max_model_len} | engine.given()
    return LLM(model, skip_tokenizer_init=True, progress=progress, **settings)


class _Results:
    """Records by name, each printed and saved as it comes."""

    def __init__(self, path: Path | None) -> None:
        self.records: dict[str, Record] = {}
        self._path = path
        if path:
            check_writable(path)

    def add(self, name: str, record: Record) -> None:
        self.records[name] = record
        if self._path:
            self._path.write_text(json.dumps(self.records, indent=2) + "\n")
        print(f"RESULT {name}: {json.dumps(record)}", flush=True)


def _bench_model(
    model: str, workloads: list[str], repeats: int, engine: EngineOptions, results: _Results
) -> None:
    start = time.perf_counter()
    from mojax.bench import Bench, table
    from mojax.bench.workloads import WORKLOADS
    from pallas_kernels.dispatch import record_choices

    check_names("workload", workloads, WORKLOADS)
    with Progress() as progress, record_choices() as choices:
        llm = start_engine(model, engine, progress)
        llm.warmup()
    startup_seconds = time.perf_counter() - start

    runner = Bench(llm, repeats=repeats)
    setup = {
        "model": Path(model).resolve().name,
        "quantization": None,
        "engine_args": engine.given(),
        "startup_seconds": startup_seconds,
        **_describe(llm, choices),
        "repeats": repeats,
        "ceilings": vars(runner.floors.ceilings),
    }
    results.add("setup", setup)
    for name, record in runner.run(workloads):
        results.add(name, record)
    Console(width=100).print(table(results.records))


def _bench_kernels(
    operations: list[str], peers: list[str], engine: EngineOptions, results: _Results
) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the card
    import jax

    from mojax.bench import kernels
    from mojax.bench.ceilings import ceilings
    from mojax.engine import backend

    peers = [] if peers == ["none"] else peers or list(kernels.PEERS)
    check_names("operation", operations, kernels.OPERATIONS)
    check_names("peer", peers, kernels.PEERS)
    backend.prepare(memory_share=0)  # the compilation cache, and no more than JAX's usual pool
    setup = {
        "gpu": jax.devices()[0].device_kind,
        "ceilings": vars(ceilings("bfloat16", roomy=True)),
        "versions": versions("jax", "jaxlib", "torch"),
    }
    results.add("setup", setup)
    with Progress() as progress:
        for name, record in kernels.measure(
            operations or list(kernels.OPERATIONS),
            peers,
            implementation=engine.implementation or "auto",
            progress=progress,
        ):
            results.add(name, record)
    Console(width=110).print(kernels.table(results.records))
    if failed := [name for name, record in results.records.items() if "error" in record]:
        raise ValueError(f"{len(failed)} cases failed, first {failed[0]}: see their RESULT lines")


def _split(values: list[str] | None) -> list[str]:
    """The names in an option that may be repeated, or hold several with commas between."""
    return list(dict.fromkeys(name for value in values or [] for name in value.split(",")))


def check_writable(path: Path) -> None:
    """Fail before the minutes of work, yet keep an earlier result until there is a new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    existed = path.exists()
    path.open("a").close()
    if not existed:
        path.unlink()


def _describe(llm: "LLM", choices: "list[Choice]") -> dict[str, Any]:
    """The device, and what the engine chose."""
    import jax

    def backend(word: str) -> str:
        return ", ".join(sorted({c.implementation for c in choices if word in c.operation}))

    stats = llm.stats()
    limits = ("kv_cache_tokens", "max_num_batched_tokens", "max_num_seqs", "max_model_len")
    return {
        "gpu": jax.devices()[0].device_kind,
        "attention_backend": backend("attention"),
        "moe_backend": backend("moe"),
        "kernels": sorted({f"{c.operation}: {c.implementation} ({c.reason})" for c in choices}),
        **{name: stats[name] for name in limits},
        "versions": versions("jax", "jaxlib", "flax"),
    }
