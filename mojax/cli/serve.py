"""`mojax serve`."""

import contextlib
import os
import resource
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from mojax.cli.flags import EngineFlags, Model, OptionGroup
from mojax.cli.terminal import Progress

if TYPE_CHECKING:
    from mojax import LLM

_EXTRA = ("fastapi", "prometheus_client", "pydantic", "uvicorn")


@dataclass(frozen=True)
class ServerOptions(OptionGroup):
    """The fields of the server's `Settings`."""

    host: Annotated[str | None, Option(help="The address to listen on (127.0.0.1).")] = None
    port: Annotated[
        int | None, Option(min=0, max=65535, help="The port (8000); 0 takes a free one.")
    ] = None
    api_key: Annotated[
        str | None, Option(help="The key that clients of /v1 must send; or set MOJAX_API_KEY.")
    ] = None
    served_model_name: Annotated[
        str | None, Option(help="The name that clients ask for (MODEL).")
    ] = None
    max_body_bytes: Annotated[int | None, Option(min=1, help="The largest request (4 MiB).")] = None
    max_queue: Annotated[
        int | None, Option(min=0, help="Most answers beyond --max-num-seqs (1024).")
    ] = None
    drain_seconds: Annotated[
        int | None, Option(min=0, help="How long open requests may go on after a signal (30).")
    ] = None


def serve(
    model: Model,
    *,
    skip_tokenizer_init: Annotated[
        bool, Option("--skip-tokenizer-init", help="Take and give only token ids.")
    ] = False,
    server: ServerOptions,
    engine: EngineFlags,
) -> None:
    """Serve a model over HTTP, with OpenAI's API."""
    if missing := [name for name in _EXTRA if not find_spec(name)]:
        raise ValueError(
            f"serving needs {', '.join(missing)}: install the extra with pip install 'mojax[serve]'"
        )
    from mojax.server import Settings
    from mojax.server import serve as run

    # Typer would take an empty variable for an unset one, and leave the server open.
    key = os.environ.get("MOJAX_API_KEY")
    given: dict[str, Any] = {"served_model_name": model, "api_key": key} | server.given()
    settings = Settings(**given)
    allow_many_connections()

    def load() -> "LLM":
        from mojax import LLM

        options = engine.given()
        return LLM(model, skip_tokenizer_init=skip_tokenizer_init, progress=progress, **options)

    with Progress() as progress:
        run(load, settings)


def allow_many_connections() -> None:
    """Raise the limit on open files, which is often 1,024, as far as the system lets us."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
