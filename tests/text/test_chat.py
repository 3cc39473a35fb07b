import re

import pytest

from mojax.text import Tokenizer
from tests.text.tiny import BOS, EOS, write_tokenizer

HI = [{"role": "user", "content": "hi"}]


def render(folder, messages=HI, **kwargs):
    return Tokenizer.from_folder(folder).apply_chat_template(messages, tokenize=False, **kwargs)


def test_one_bos(tmp_path):
    tokenizer = Tokenizer.from_folder(write_tokenizer(tmp_path))
    ids = tokenizer.apply_chat_template(HI, add_generation_prompt=True)
    assert ids == [BOS, *b"user: hi", EOS, *b"assistant: "]


def test_dialect_of_published_templates(tmp_path):
    template = (
        "{% for message in messages %}\n"
        "  {% generation %}\n"
        "{{ message | tojson }}\n"
        "  {% endgeneration %}\n"
        "  {% break %}\n"
        "{% endfor %}\n"
        "{{ [1] | tojson(indent=1) }}{{ strftime_now('%Y') }}"
    )
    write_tokenizer(tmp_path, chat_template=template)
    text = render(tmp_path, [{"role": "user", "content": "é<"}, *HI])
    assert re.fullmatch(r'\{"role": "user", "content": "é<"\}\n\[\n 1\n\]\d{4}', text)


def test_arguments_override_special_tokens(tmp_path):
    write_tokenizer(tmp_path, chat_template="{{ bos_token }}{{ eos_token }}{{ mood }}")
    assert render(tmp_path, bos_token="B", mood="calm") == "B</s>calm"


def test_message_text_is_not_a_template(tmp_path):
    message = {"role": "user", "content": "{{ 1 + 1 }}"}
    assert render(write_tokenizer(tmp_path), [message]) == "<s>user: {{ 1 + 1 }}</s>"


def test_text_parts_are_joined(tmp_path):
    message = {"role": "user", "content": [{"type": "text", "text": text} for text in "ab"]}
    assert render(write_tokenizer(tmp_path), [message]) == "<s>user: a\nb</s>"


def test_named_templates_and_files(tmp_path):
    saved = [{"name": name, "template": f"saved {name}"} for name in ("default", "tool_use")]
    write_tokenizer(tmp_path, chat_template=saved)
    assert render(tmp_path) == "saved default"
    assert render(tmp_path, tools=[{}]) == "saved tool_use"

    (tmp_path / "chat_template.jinja").write_text("file default")
    assert render(tmp_path) == render(tmp_path, tools=[{}]) == "file default"

    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("file tool_use")
    assert render(tmp_path, tools=[{}]) == "file tool_use"
    assert render(tmp_path, chat_template="tool_use") == "file tool_use"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% nonsense %}", "nonsense"),
        ("{{ 1 + messages }}", "unsupported operand"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
    ],
)
def test_failing_template_still_loads(tmp_path, template, message):
    tokenizer = Tokenizer.from_folder(write_tokenizer(tmp_path, chat_template=template))
    assert tokenizer.has_chat_template == (template is not None)
    with pytest.raises(ValueError, match=message):
        tokenizer.apply_chat_template(HI)


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "non-empty list"),
        ("hi", "non-empty list"),
        ([*HI, "hi"], r"messages\[1\]"),
        ([{"content": "hi"}], "role"),
        ([{"role": "user"}], "content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "image_url"),
        ([{"role": "user", "content": [{"text": "a" * 99}, {"type": "file"}]}], "type 'file'"),
    ],
)
def test_bad_messages(tmp_path, messages, message):
    with pytest.raises(ValueError, match=message):
        render(write_tokenizer(tmp_path), messages)
