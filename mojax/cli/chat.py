"""`mojax chat`."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from mojax.cli.flags import EngineFlags, Model, SamplingFlags, System
from mojax.cli.terminal import Progress, note, print_answer, print_error, read_interruptibly

Tools = Annotated[
    Path | None, Option(help="A JSON file with a list of tools, as OpenAI's API takes them.")
]
Effort = Annotated[
    str | None, Option(help="How long to think: none, minimal, low, medium, high, xhigh or max.")
]


def chat(
    model: Model,
    *,
    system: System = None,
    tools: Tools = None,
    reasoning_effort: Effort = None,
    sampling: SamplingFlags,
    engine: EngineFlags,
) -> None:
    """Hold a conversation, a line a turn. After calls of tools, a line is the next one's result."""
    sampling.params({})  # a bad flag does not wait for the model
    options = chat_options(tools, reasoning_effort)

    from mojax import LLM
    from mojax.text.prompts import need_tokenizer

    with Progress() as progress:
        llm = LLM(model, progress=progress, **engine.given())
    if not need_tokenizer(llm.engine.tokenizer, "a chat").has_chat_template:
        raise ValueError(f"{model} has no chat template: use `mojax generate`")
    params = sampling.params(llm.sampling_defaults)

    note("/clear starts over, Ctrl-C drops an answer, and /exit or Ctrl-D leaves.")
    opening: list[Any] = [] if system is None else [{"role": "system", "content": system}]
    history, waiting = opening, list[Any]()  # the calls that have no result yet
    while (line := _read_line(waiting[0].name if waiting else "")) not in (None, "/exit"):
        if line == "/clear":
            history, waiting = opening, []
        elif line:
            speaker = {"role": "tool", "tool_call_id": waiting[0].id} if waiting else {}
            messages = [*history, {"role": "user", **speaker, "content": line}]
            if len(waiting) > 1:
                history, waiting = messages, waiting[1:]
                continue
            try:
                with progress:
                    thought, words, waiting = print_answer(
                        llm, messages, params, progress, **options
                    )
                answer = {"content": words, "reasoning": thought, "tool_calls": waiting}
                history = [*messages, {"role": "assistant", **answer}]
            except (KeyboardInterrupt, ValueError) as error:
                if not sys.stdin.isatty():  # A script's later turns count on this one.
                    raise
                if isinstance(error, ValueError):
                    print_error(error)
                note("That turn was dropped.")


def chat_options(tools: Path | None, reasoning_effort: str | None) -> dict[str, Any]:
    """The options of `LLM.chat` that these flags give, checked before a model is loaded."""
    from mojax.text.messages import read_variables
    from mojax.text.tools import read_offer
    from mojax.text.turns import check_effort

    options: dict[str, Any] = {}
    if tools is not None:
        try:
            options = read_variables({"tools": json.loads(tools.read_bytes())})
            read_offer(options.get("tools", []), None, True)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{tools}: {error}") from None
    if reasoning_effort is not None:
        options["reasoning_effort"] = check_effort(reasoning_effort)
    return options


def _read_line(label: str) -> str | None:
    """The user's next line, or None at the end of the input."""
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (importing it gives input() editing and history)
    try:
        # Line editing stays on this thread, where it restores the terminal after Ctrl-C.
        line = input(f"{label}> ") if interactive else read_interruptibly(input)
    except EOFError:
        if interactive:
            print()
        return None
    return line.removeprefix("\ufeff").strip()
