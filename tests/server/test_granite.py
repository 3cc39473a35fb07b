"""A real model calls a tool and uses its result."""

import json

import pytest

from tests.server.process import Server

pytestmark = pytest.mark.hub

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "The weather in a city now.", "parameters": CITY}


def test_a_tool_loop():
    sizes = "--max-model-len=512", "--max-num-batched-tokens=64", "--max-num-seqs=1"
    options = "--port=0", "--dtype=float32", "--kv-cache-tokens=1024", *sizes
    fields = {"model": MODEL, "tools": [{"type": "function", "function": FUNCTION}]}
    fields |= {"temperature": 0, "max_tokens": 48}
    messages = [{"role": "user", "content": "What is the weather in Paris now?"}]
    env = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0", "JAX_NUM_CPU_DEVICES": "1"}
    process = Server("mojax", "serve", MODEL, *options, env=env)
    with process as server, server.ready().client() as client:
        [first] = client.chat.completions.create(messages=messages, **fields).choices
        assert first.finish_reason == "tool_calls", first
        [call] = first.message.tool_calls
        assert call.function.name == "get_weather"
        assert json.loads(call.function.arguments) == {"city": "Paris"}
        result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 23}'}
        messages += first.message, result
        [last] = client.chat.completions.create(messages=messages, **fields).choices
    assert "23" in last.message.content and not last.message.tool_calls, last
