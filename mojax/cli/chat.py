"""`mojax chat`."""

import contextlib
import sys

from mojax.cli.flags import EngineFlags, Model, SamplingFlags, System
from mojax.cli.terminal import Progress, note, print_answer, print_error, read_interruptibly


def chat(
    model: Model, *, system: System = None, sampling: SamplingFlags, engine: EngineFlags
) -> None:
    """Hold a conversation, a line a turn."""
    sampling.params({})  # a bad flag does not wait for the model

    from mojax import LLM
    from mojax.text.prompts import need_tokenizer

    with Progress() as progress:
        llm = LLM(model, progress=progress, **engine.given())
    if not need_tokenizer(llm.engine.tokenizer, "a chat").has_chat_template:
        raise ValueError(f"{model} has no chat template: use `mojax generate`")
    params = sampling.params(llm.sampling_defaults)

    note("/clear starts over, Ctrl-C drops an answer, and /exit or Ctrl-D leaves.")
    opening = [] if system is None else [{"role": "system", "content": system}]
    history = opening
    while (line := _read_line()) not in (None, "/exit"):
        if line == "/clear":
            history = opening
        elif line:
            messages = [*history, {"role": "user", "content": line}]
            try:
                with progress:
                    answer = print_answer(llm, messages, params, progress)
                history = [*messages, {"role": "assistant", "content": answer}]
            except (KeyboardInterrupt, ValueError) as error:
                if not sys.stdin.isatty():  # A script's later turns count on this one.
                    raise
                if isinstance(error, ValueError):
                    print_error(error)
                note("That turn was dropped.")


def _read_line() -> str | None:
    """The user's next line, or None at the end of the input."""
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (importing it gives input() editing and history)
    try:
        # Line editing stays on this thread, where it restores the terminal after Ctrl-C.
        line = input("> ") if interactive else read_interruptibly(input)
    except EOFError:
        if interactive:
            print()
        return None
    return line.removeprefix("\ufeff").strip()
