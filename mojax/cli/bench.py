"""`mojax bench`."""

import json
import time
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rich.console import Console
from typer import Argument, Option

from mojax.cli.options import EngineOptions
from mojax.cli.terminal import Progress

if TYPE_CHECKING:
    from mojax import LLM
    from pallas_kernels.dispatch import Choice

MAX_MODEL_LEN = 9216
DEFAULTS = {"load_format": "dummy", "dtype": "bfloat16", "enable_prefix_caching": False}


def bench(
    model: Annotated[str, Argument(help="A name on the Hub, or a folder with a config.json.")],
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
    repeats: Annotated[int, Option(min=1, help="Runs of each decode and prefill timing.")] = 3,
    engine: EngineOptions,
) -> None:
    """Measure speed against the hardware's floor.

    Weights are random and bfloat16, and prefix caching is off, unless options say otherwise.
    """
    start = time.perf_counter()
    from mojax import LLM
    from mojax.bench import Bench, table
    from mojax.bench.workloads import check_workloads
    from mojax.models import checkpoint
    from pallas_kernels.dispatch import record_choices

    if more_workloads and not workloads:
        raise ValueError(f"unexpected argument {more_workloads[0]!r}")
    chosen = ",".join((workloads or ["decode,prefill,throughput"]) + (more_workloads or []))
    names = list(dict.fromkeys(chosen.split(",")))
    check_workloads(names)
    folder = checkpoint.resolve(model, revision=engine.revision, weights=False)
    max_model_len = min(MAX_MODEL_LEN, checkpoint.read_config(folder).max_length)
    if out:
        _check_writable(out)

    results: dict[str, dict[str, Any]] = {}

    def report(name: str, record: dict[str, Any]) -> None:
        results[name] = record
        if out:
            out.write_text(json.dumps(results, indent=2) + "\n")
        print(f"RESULT {name}: {json.dumps(record)}", flush=True)

    settings: dict[str, Any] = DEFAULTS | {"max_model_len": max_model_len} | engine.given()
    with Progress() as progress, record_choices() as choices:
        llm = LLM(model, skip_tokenizer_init=True, progress=progress, **settings)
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
    report("setup", setup)
    for name, record in runner.run(names):
        report(name, record)
    Console(width=100).print(table(results))


def _check_writable(path: Path) -> None:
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
        "versions": {name: version(name) for name in ("jax", "jaxlib", "flax")},
    }
