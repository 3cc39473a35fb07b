"""Thoughts and calls through `LLM.chat`, its streams and `AsyncLLM`, from a random model."""

import asyncio
import json
from dataclasses import replace

import pytest

from mojax import LLM, AsyncLLM, RequestOutputKind, SamplingParams, StructuredOutputsParams
from tests.llm.helpers import random_model
from tests.text.families import FAMILIES, tokenizer_of, tool

THINK, END_THINK = 256, 257
HI = [{"role": "user", "content": "Hi"}]
TOOLS = [tool("go", {"up": {"type": "boolean"}}, ["up"], additionalProperties=False)]
OPENED = {"chat_template_kwargs": {"opened": "<think>"}}
# It thinks "a" until the penalty has worn that down.
BIAS = {ord("a"): 100, END_THINK: 85} | dict.fromkeys(b" \n\r\t", -20)
PARAMS = SamplingParams(max_tokens=80, seed=0, logit_bias=BIAS, frequency_penalty=2)
CALLING = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, **OPENED}


@pytest.fixture(scope="module")
def llm():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mojax.engine.sizing.CPU_LADDER", ())
        model = random_model()
        model.config = replace(model.config, max_length=512)
        tokenizer = tokenizer_of(next(iter(FAMILIES)))
        assert tokenizer.decode([THINK, END_THINK]) == "<think></think>"
        return LLM(model, tokenizer=tokenizer, max_num_batched_tokens=8, max_num_seqs=2)


def test_the_thought_is_free_and_the_answer_is_bound(llm):
    params = replace(PARAMS, structured_outputs=StructuredOutputsParams(json={"type": "boolean"}))
    [output] = llm.chat(HI, params, **OPENED)[0].outputs
    assert output.reasoning and isinstance(json.loads(output.content), bool)
    assert output.text.endswith(f"</think>{output.content}") and output.finish_reason == "stop"

    params.max_tokens = output.token_ids.index(END_THINK)
    [cut] = llm.chat(HI, params, **OPENED)[0].outputs
    assert (cut.finish_reason, cut.content) == ("length", "") and cut.reasoning


def test_a_call_is_the_same_whole_and_streamed_and_its_result_goes_back(llm):
    [output] = llm.chat(HI, PARAMS, **CALLING)[0].outputs
    [call] = output.tool_calls
    assert call.name == "go" and call.arguments in ({"up": True}, {"up": False})

    async def read(kind):
        stream = engine.chat(HI, replace(PARAMS, output_kind=kind), **CALLING)
        return [each.outputs[0] async for each in stream]

    engine = AsyncLLM(llm)
    deltas = asyncio.run(read(RequestOutputKind.DELTA))
    last = asyncio.run(read(RequestOutputKind.CUMULATIVE))[-1:]
    engine.driver.stop()
    for parts in list(llm.stream_parts(HI, PARAMS, **CALLING)), deltas, last:
        assert "".join(part.reasoning or "" for part in parts) == output.reasoning
        assert "".join(part.content for part in parts) == output.content
        assert [each.arguments for part in parts for each in part.tool_calls] == [call.arguments]

    asked = {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
    history = [
        *HI,
        {"role": "assistant", "content": output.content, "tool_calls": [asked]},
        {"role": "tool", "tool_call_id": call.id, "content": "done"},
    ]
    [result] = llm.chat(history, SamplingParams(max_tokens=1), tools=TOOLS)
    assert json.dumps(call.arguments) in result.prompt and "done" in result.prompt


def test_only_a_chats_text_is_split(llm):
    [plain] = llm.generate("Hi", PARAMS)[0].outputs
    [ids] = llm.chat(HI, replace(PARAMS, detokenize=False))[0].outputs
    for output in plain, ids:
        assert (output.reasoning, output.content, output.tool_calls) == (None, None, [])
    [result] = llm.chat(
        HI, SamplingParams(max_tokens=1), chat_template="{{ messages[0].content }}!"
    )
    assert result.prompt == "Hi!"
