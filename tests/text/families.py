"""Small chat templates that write each family's markup, and tokenizers with its tags."""

import functools
import json
import re
import tempfile
from typing import NamedTuple

from tokenizers import AddedToken

from mojax.text import Tokenizer
from tests.text.tiny import EOS, write_tokenizer

_JSON = "{{ f.arguments | tojson }}"
_BARE = "{{ v if v is string else v | tojson }}"
_THINK = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
_GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>'
    "{% elif v is mapping %}{{ '{' }}{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}"
    "{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_ONE_CALL = "{{ raise_exception('one call') if m.tool_calls | length > 1 }}"
_NINE = "{{ raise_exception('ids have nine characters') if c.id | length != 9 }}"


def each_call(call, between=""):
    return (
        "{% for c in m.tool_calls %}{% set f = c.function %}"
        + f"{call}{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}"
    )


def each_argument(argument):
    return "{% for k, v in f.arguments.items() %}" + argument + "{% endfor %}"


def template(calls, thought="", *, words="{{ m.content }}", lists_tools=True, preamble=""):
    """An assistant's turn starts after `assistant:`. With `opened`, so does a thought."""
    text = (
        preamble
        + "{{ tools | tojson if tools }}" * lists_tools
        + "{% for m in messages %}{{ m.role }}:"
        + "{% if m.role == 'assistant' %}"
        + f"{{% if m.reasoning_content %}}{thought}{{% endif %}}"
        + f"{{% if m.tool_calls %}}{words}{calls}{{% else %}}{{{{ answer }}}}{{{{ m.content }}}}"
        + "{% endif %}{% else %}{{ m.tool_call_id }}{{ m.content }}{% endif %}</s>{% endfor %}"
        + "{% if add_generation_prompt %}assistant:{{ opened }}{% endif %}"
    )
    return text.replace("\n", "{{ '\\n' }}")  # Jinja would drop one after a block


class Family(NamedTuple):
    template: str
    tags: str  # those that are tokens
    are_special: bool = False
    thinks: bool = True
    is_parallel: bool = True
    speaks: bool = True  # before a call


_HERMES = each_call(
    '<tool_call>\n{"name": "{{ f.name }}", "arguments": ' + _JSON + "}\n</tool_call>", "\n"
)
_QWEN_TAGS = "<think> </think> <tool_call> </tool_call>"
_WORDS_LINE = "{{ m.content }}{% if m.content %}\n{% endif %}"
_DEEPSEEK_TAGS = (
    "<think> </think> <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> "
    "<｜tool▁call▁end｜> <｜tool▁sep｜>"
)
_GLM_TAGS = f"{_QWEN_TAGS} <arg_key> </arg_key> <arg_value> </arg_value>"
_GLM_ARGUMENT = "<arg_key>{{ k }}</arg_key>\n<arg_value>" + _BARE + "</arg_value>\n"
_GLM = each_call("\n<tool_call>{{ f.name }}\n" + each_argument(_GLM_ARGUMENT) + "</tool_call>")
_XML = each_call(
    "<tool_call>\n<function={{ f.name }}>\n"
    + each_argument(
        "<parameter={{ k }}>\n{{ v if v is string or v is boolean else v | tojson }}\n"
        "</parameter>\n"
    )
    + "</function>\n</tool_call>",
    "\n",
)


def _deepseek(call, between):
    calls = each_call(f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>", between)
    calls = f"<｜tool▁calls▁begin｜>{calls}<｜tool▁calls▁end｜>"
    return Family(template(calls, _THINK, lists_tools=False), _DEEPSEEK_TAGS)


FAMILIES = {
    "qwen": Family(template(_HERMES, _THINK, words=_WORDS_LINE), _QWEN_TAGS),
    "qwen, spelled": Family(template(_HERMES, _THINK, words=_WORDS_LINE), ""),
    "qwen xml": Family(template(_XML, _THINK, words=_WORDS_LINE), _QWEN_TAGS),
    "gpt-oss": Family(
        template(
            "{% set f = m.tool_calls[0].function %}{{ raise_exception('both') if m.content and "
            "m.thinking }}{% if m.content %}<|channel|>analysis<|message|>{{ m.content }}<|end|>"
            "<|start|>assistant{% endif %} to=functions.{{ f.name }}<|channel|>commentary json"
            f"<|message|>{_JSON}<|call|>",
            "<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant",
            words="",
            preamble="{% set answer = '<|channel|>final<|message|>' %}{{ reasoning_effort }}"
            "{% for t in tools or [] %}{{ '// ' + t.function.description }}{% endfor %}",
        ).replace("m.reasoning_content", "m.thinking"),
        "<|start|> <|end|> <|channel|> <|message|> <|call|> <|constrain|>",
        are_special=True,
        is_parallel=False,
        speaks=False,
    ),
    "gemma": Family(
        template(
            each_call("<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>"),
            "<|channel>thought\n{{ m.reasoning_content }}\n<channel|>",
            preamble=_GEMMA_VALUE,
        ),
        '<|channel> <channel|> <|tool_call> <tool_call|> <|"|>',
        are_special=True,
    ),
    "glm 4.5": Family(template(_GLM, "\n<think>{{ m.reasoning_content }}</think>\n"), _GLM_TAGS),
    "glm 4.7": Family(template(_GLM.replace("\n", ""), _THINK.replace("\n", "")), _GLM_TAGS),
    "deepseek v3": _deepseek(
        "function<｜tool▁sep｜>{{ f.name }}\n```json\n{{ '' + f.arguments }}\n```", "\n"
    ),
    "deepseek v3.1": _deepseek("{{ f.name }}<｜tool▁sep｜>{{ '' + f.arguments }}", ""),
    "kimi": Family(
        template(
            "<|tool_calls_section_begin|>"
            + each_call(
                "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>"
                f"{_JSON}<|tool_call_end|>"
            )
            + "<|tool_calls_section_end|>",
            _THINK.replace("\n", ""),
        ),
        "<think> </think> <|tool_calls_section_begin|> <|tool_calls_section_end|> "
        "<|tool_call_begin|> <|tool_call_argument_begin|> <|tool_call_end|>",
    ),
    "granite": Family(
        template("", preamble="<|start_of_role|>Call with <|tool_call|>."),
        "<|start_of_role|> <|tool_call|>",
        are_special=True,
        thinks=False,
    ),
    "mistral": Family(
        template(
            "[TOOL_CALLS] [" + each_call(_NINE + "{{ f | tojson }}", ", ") + "]", words=""
        ).replace(
            "in messages", "in messages if m.role != 'system' or messages[-1].role != 'tool'"
        ),
        "[TOOL_CALLS]",
        are_special=True,
        thinks=False,
        speaks=False,
    ),
    "mistral 3": Family(
        template(
            each_call("[TOOL_CALLS]{{ f.name }}[ARGS]" + _JSON),
            "[THINK]{{ m.reasoning_content }}[/THINK]",
        ),
        "[TOOL_CALLS] [ARGS] [THINK] [/THINK]",
        are_special=True,
    ),
    "mistral 3.2": Family(
        template(each_call(_NINE + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + _JSON)),
        "[TOOL_CALLS] [ARGS] [CALL_ID]",
        are_special=True,
        thinks=False,
    ),
    "llama": Family(
        template(
            _ONE_CALL + each_call('{"name": "{{ f.name }}", "parameters": ' + _JSON + "}"),
            words="",
            preamble="<|start_header_id|>ipython",
        ),
        "<|start_header_id|> <|python_tag|>",
        are_special=True,
        thinks=False,
        is_parallel=False,
        speaks=False,
    ),
}


def write_family(folder, name):
    family = FAMILIES[name]
    tags = family.tags.split()
    added = [AddedToken(tag, special=family.are_special, normalized=False) for tag in tags]
    return write_tokenizer(folder, chat_template=family.template, added=added)


@functools.cache
def tokenizer_of(name):
    with tempfile.TemporaryDirectory() as folder:
        return Tokenizer.from_folder(write_family(folder, name))


def tool(name, properties=None, required=(), strict=None, **schema):
    parameters = {"type": "object", "properties": properties or {}, "required": list(required)}
    function = {"name": name, "description": "A tool.", "parameters": parameters | schema}
    return {"type": "function", "function": function | ({"strict": strict} if strict else {})}


def call(name, arguments, id="call_1"):
    """As OpenAI's clients send it."""
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": id, "type": "function", "function": function}


def reply_of(turn):
    """The ids of the last assistant's turn in a prompt."""
    text = re.split("(?<=</s>)assistant:", turn.prompt.text)[-1].removesuffix("</s>")
    return [*turn.tokenizer.encode(text, add_special_tokens=False), EOS]
