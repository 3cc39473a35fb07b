"""`mojax profile`."""

import os
from pathlib import Path
from typing import Annotated

from rich.console import Console
from typer import Argument, Option

from mojax.bench.results import check_writable
from mojax.cli.bench import start_engine
from mojax.cli.flags import EngineFlags
from mojax.cli.terminal import Progress, note

KEEP_GRAPHS = "--xla_enable_command_buffers_during_profiling"


def profile(
    model: Annotated[str, Argument(help="A name on the Hub, or a folder with a config.json.")],
    *,
    batch: Annotated[int, Option(min=1, help="Requests in the decode step.")] = 1,
    prompt_tokens: Annotated[
        int | None,
        Option(min=1, help="Their prompts' length: 1,024, or 256 from batch 128 up, if that fits."),
    ] = None,
    prefill_tokens: Annotated[
        int | None, Option(min=1, help="The prefill step's length: 8,192 if that fits.")
    ] = None,
    steps: Annotated[int, Option(min=1, help="Decode steps to average over.")] = 8,
    top: Annotated[int, Option(min=1, help="Kernels to list.")] = 20,
    out: Annotated[Path, Option(dir_okay=False, help="The Perfetto trace to write.")] = Path(
        "mojax-trace.json"
    ),
    engine: EngineFlags,
) -> None:
    """Show each kernel's time, launches and idle gaps, in a decode step and a prefill step.

    Weights are random and bfloat16, unless options say otherwise.
    """
    flags = os.environ.get("XLA_FLAGS", "")
    # Without a leading dash, the variable names a file of flags.
    if KEEP_GRAPHS not in flags and flags.strip()[:1] in ("", "-"):
        os.environ["XLA_FLAGS"] = f"{flags} {KEEP_GRAPHS}=true".strip()
    from mojax import bench
    from mojax.bench.traces import write_perfetto

    check_writable(out)
    with Progress() as progress:
        llm = start_engine(model, engine, progress)
        profiles = [
            bench.profile(llm, "decode", batch=batch, prompt_tokens=prompt_tokens, steps=steps),
            bench.profile(llm, "prefill", prompt_tokens=prefill_tokens, steps=1),
        ]
    for result in profiles:
        Console(width=120).print(result.table(top), "")
    write_perfetto(out, {result.title: result.launches for result in profiles})
    note(f"Wrote {out}: open it at https://ui.perfetto.dev")
