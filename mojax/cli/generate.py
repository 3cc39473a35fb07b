"""`mojax generate`."""

import dataclasses
import json
import sys
from typing import Annotated

from typer import Argument, Option

from mojax.cli.chat import Effort, Tools, chat_options
from mojax.cli.flags import EngineFlags, Model, SamplingFlags, System
from mojax.cli.terminal import Progress, print_answer, read_interruptibly


def generate(
    model: Model,
    prompt: Annotated[str, Argument(help="The text to answer, or - to read standard input.")],
    *,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    system: System = None,
    tools: Tools = None,
    reasoning_effort: Effort = None,
    as_json: Annotated[
        bool, Option("--json", help="Print the whole result as JSON, token ids included.")
    ] = False,
    n: Annotated[int, Option("--n", help="With --json: how many answers.")] = 1,
    logprobs: Annotated[
        int | None, Option(help="With --json: log-probs, and this many alternatives a token.")
    ] = None,
    prompt_logprobs: Annotated[
        int | None, Option(help="With --json: the same for the prompt.")
    ] = None,
    sampling: SamplingFlags,
    engine: EngineFlags,
) -> None:
    """Stream the answer to one prompt."""
    if not as_json and (n, logprobs, prompt_logprobs) != (1, None, None):
        raise ValueError("--n, --logprobs and --prompt-logprobs need --json")
    options = chat_options(tools, reasoning_effort)
    needs_chat = system is not None or bool(options)
    if raw and needs_chat:
        raise ValueError(
            "--system, --tools and --reasoning-effort need the chat template, which --raw turns off"
        )
    more = {"n": n, "logprobs": logprobs, "prompt_logprobs": prompt_logprobs}
    sampling.params({}, **more)  # a bad flag does not wait for the model
    if prompt == "-":
        text = read_interruptibly(sys.stdin.read)
        prompt = text.removeprefix("\ufeff").replace("\r\n", "\n").removesuffix("\n")
    if not prompt:
        raise ValueError("the prompt is empty")

    from mojax import LLM
    from mojax.text.prompts import need_tokenizer

    with Progress() as progress:
        llm = LLM(model, progress=progress, **engine.given())
        params = sampling.params(llm.sampling_defaults, **more)
        messages = [] if system is None else [{"role": "system", "content": system}]
        messages.append({"role": "user", "content": prompt})
        tokenizer = need_tokenizer(llm.engine.tokenizer, "a text prompt")
        as_chat = not raw and (needs_chat or tokenizer.has_chat_template)
        if not as_json:
            print_answer(llm, messages if as_chat else prompt, params, progress, **options)
            return
        if as_chat:
            [result] = llm.chat(messages, params, use_tqdm=False, **options)
        else:
            [result] = llm.generate(prompt, params, use_tqdm=False)
    print(json.dumps(dataclasses.asdict(result), default=lambda array: array.tolist()), flush=True)
