"""`mojax bench`."""

import json
import os
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from rich.console import Console
from typer import Argument, Option

from mojax.bench import definitions
from mojax.bench.definitions import MAX_MODEL_LEN, Record, check_names
from mojax.cli.flags import EngineFlags, OptionGroup
from mojax.cli.info import versions
from mojax.cli.serve import allow_many_connections
from mojax.cli.terminal import Progress

if TYPE_CHECKING:
    from mojax import LLM
    from pallas_kernels.dispatch import Choice

DEFAULTS = {"load_format": "dummy", "dtype": "bfloat16", "enable_prefix_caching": False}


@dataclass(frozen=True)
class LoadOptions(OptionGroup):
    """The fields of `Load`."""

    url: Annotated[
        str | None, Option(help="Load this OpenAI-compatible server instead of running a model.")
    ] = None
    requests: Annotated[int | None, Option(min=1, help="With --url: how many (256).")] = None
    rate: Annotated[
        float | None, Option(help="With --url: requests a second, at random times (all at once).")
    ] = None
    concurrency: Annotated[
        int | None, Option(min=1, help="With --url: most requests at a time (no limit).")
    ] = None
    prompt_tokens: Annotated[
        str | None, Option(metavar="N[-M]", help="With --url: a prompt's length (100-1024).")
    ] = None
    output_tokens: Annotated[
        str | None, Option(metavar="N[-M]", help="With --url: an answer's length (100-1024).")
    ] = None
    prompts: Annotated[
        Literal["ids", "text", "chat"] | None, Option(help="With --url: what to send (ids).")
    ] = None
    vocab_size: Annotated[
        int | None, Option(min=1, help="With --url: draw ids below this (the server's, or 10000).")
    ] = None
    ignore_eos: Annotated[
        bool | None, Option(help="With --url: ask for answers of full length (on).")
    ] = None
    api_key: Annotated[str | None, Option(help="With --url: the server's key.")] = None


def bench(
    model: Annotated[
        str | None,
        Argument(help="A name on the Hub, a folder with a config.json, or the server's model."),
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
    batches: Annotated[
        str | None, Option(metavar="N,...", help="The decode workload's batch sizes (1,8,32,128).")
    ] = None,
    decode_lengths: Annotated[
        str | None,
        Option(metavar="N,M", help="Decode is timed between answers of these lengths (32,160)."),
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
    load: LoadOptions,
    engine: EngineFlags,
) -> None:
    """Measure a model or the kernels against the hardware's floor, or a server under load.

    Weights are random and bfloat16, and prefix caching is off, unless options say otherwise.
    """
    offline = {
        "workloads": workloads or more_workloads,
        "repeats": repeats,
        "batches": batches,
        "decode_lengths": decode_lengths,
    } | engine.given()
    if load.url is not None:
        others = {"kernels": kernels or None, "operations": operations, "peers": peers}
        _refuse("--url", offline | others)
        _bench_server(model, load, _Results(out))
    elif given := load.given():
        raise ValueError(f"--{next(iter(given)).replace('_', '-')} needs --url")
    elif kernels:
        _refuse("--kernels", {"MODEL": model} | offline | {"implementation": None})
        _bench_kernels(_split(operations), _split(peers), engine, _Results(out))
    elif operations or peers:
        raise ValueError("--operations and --peers need --kernels")
    elif model is None:
        raise ValueError("name a MODEL, or pass --kernels or --url")
    elif more_workloads and not workloads:
        raise ValueError(f"unexpected argument {more_workloads[0]!r}")
    else:
        names = _split((workloads or ["decode,prefill,throughput"]) + (more_workloads or []))
        sizes = _numbers("--batches", batches, definitions.DECODE_PROMPTS)
        lengths = _numbers("--decode-lengths", decode_lengths, definitions.DECODE_LENGTHS)
        _bench_model(model, names, repeats or 3, sizes, lengths, engine, _Results(out))


def start_engine(model: str, engine: EngineFlags, progress: Progress) -> "LLM":
    """An engine with the benchmark's settings, except where the options give others."""
    from mojax import LLM
    from mojax.models import checkpoint

    folder = checkpoint.resolve(model, revision=engine.revision, weights=False)
    max_model_len = min(MAX_MODEL_LEN, checkpoint.read_config(folder).max_length)
    settings: dict[str, Any] = DEFAULTS | {"max_model_len": max_model_len} | engine.given()
    return LLM(model, skip_tokenizer_init=True, progress=progress, **settings)


class _Results:
    """Records by name, each printed and saved as it comes. A later one replaces its namesake."""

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
    model: str,
    workloads: list[str],
    repeats: int,
    batches: list[int],
    decode_lengths: list[int],
    engine: EngineFlags,
    results: _Results,
) -> None:
    start = time.perf_counter()
    from mojax.bench import Bench, table
    from mojax.bench.workloads import WORKLOADS
    from pallas_kernels.dispatch import record_choices

    check_names("workload", workloads, WORKLOADS)
    definitions.check_decode_lengths(decode_lengths)
    with Progress() as progress, record_choices() as choices:
        llm = start_engine(model, engine, progress)
        llm.warmup()
    startup_seconds = time.perf_counter() - start

    runner = Bench(llm, repeats=repeats, decode_lengths=decode_lengths)
    floors = runner.floors
    setup = {
        "model": Path(model).resolve().name,
        "quantization": llm.model.quantization,
        "engine_args": engine.given(),
        "startup_seconds": startup_seconds,
        **_describe(llm, choices),
        "repeats": repeats,
        "batches": batches,
        "decode_lengths": decode_lengths,
        "ceilings": vars(floors.ceilings),
        "offloaded_layers": floors.offloaded_layers,
        "link_bytes_per_s": floors.link_bytes_per_s if floors.offloaded_layers else None,
    }
    results.add("setup", setup)
    for name, record in runner.run(workloads, batches):
        results.add(name, record)
    Console(width=100).print(table(results.records))


def _bench_kernels(
    operations: list[str], peers: list[str], engine: EngineFlags, results: _Results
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


def _bench_server(model: str | None, options: LoadOptions, results: _Results) -> None:
    from mojax.bench import serving

    fields = options.given()
    for name in fields.keys() & {"prompt_tokens", "output_tokens"}:
        if not (match := re.fullmatch(r"(\d+)(?:-(\d+))?", fields[name])):
            raise ValueError(f"--{name.replace('_', '-')} takes N or N-M, got {fields[name]!r}")
        fields[name] = int(match[1]), int(match[2] or match[1])
    allow_many_connections()
    record = serving.measure(serving.Load(model=model, **fields))
    results.add("serving", record)
    Console(width=100).print(serving.table(record))
    if errors := record["errors"]:
        raise ValueError(f"{record['failed']} requests failed, most with: {next(iter(errors))}")


def _refuse(mode: str, options: dict[str, Any]) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"{mode} takes no {name.replace('_', '-')}; got {value!r}")


def _split(values: list[str] | None) -> list[str]:
    """The names in an option that may be repeated, or hold several with commas between."""
    return list(dict.fromkeys(name for value in values or [] for name in value.split(",")))


def _numbers(option: str, value: str | None, default: Iterable[int]) -> list[int]:
    if value is None:
        return list(default)
    if not re.fullmatch(r"[1-9]\d*(,[1-9]\d*)*", value):
        raise ValueError(f"{option} takes positive integers with commas between, got {value!r}")
    return [int(number) for number in value.split(",")]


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
