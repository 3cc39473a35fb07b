"""From files to batches."""

import gzip
import json
from datetime import datetime

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from mojax.text import Tokenizer
from mojax.training import documents
from mojax.training.documents import Document, Reader
from mojax.training.packing import Rows, cut, hold_out
from tests.text.tiny import BOS, CHAT_TEMPLATE, EOS, write_tokenizer

TEXTS = ["1,5", "né\u2028e\n 🌶", "null"]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
CHAT = [
    {"role": "system", "content": "s"},
    {"role": "user", "content": "q1"},
    {"role": "assistant", "content": "think|a1"},
    {"role": "user", "content": "q2"},
    {"role": "assistant", "content": "think|a2"},
]


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.jsonl", tokenizer=None, template=CHAT_TEMPLATE):
        folder = write_tokenizer(tmp_path, chat_template=template)
        reader = Reader(tokenizer or Tokenizer.from_folder(folder), 256, EOS, datetime(2001, 2, 3))
        content = json.dumps(content) if isinstance(content, dict) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(reader.read(tmp_path / name))

    return read


def shown(found):
    """Each document's text, with ^ for BOS and $ for EOS. What is learned is in capitals, or #."""
    marks = {BOS: "^", EOS: "$"}
    return [
        "".join(
            marks.get(token, chr(token)).upper().replace("$", "#") if is_learned
            else marks.get(token, chr(token))
            for token, is_learned in zip(*document)
        )
        for document in found
    ]  # fmt: skip


SAVED_AS = {
    "plain": lambda text: text.encode(),
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("saved", SAVED_AS)
def test_files_are_read_however_they_were_saved(read, saved):
    untidy = "\n \n" + LINES.replace("}\n", "} \n\n\ufeff") + '{"text": ""}'
    for name in ("data.jsonl", "data.txt"):
        found = read(SAVED_AS[saved](untidy), name)
        assert [d.tokens.tolist() for d in found] == [[BOS, *t.encode(), EOS] for t in TEXTS]
    [whole] = read(SAVED_AS[saved]("\n{a}\n\né\n"), "data.txt")
    assert whole.tokens.tolist() == [BOS, *"\n{a}\n\né\n".encode(), EOS]
    assert whole.learned.all()


@pytest.mark.parametrize("name", ["data.json", "data"])
@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_is_read_like_lines(read, name, indent):
    array = json.dumps([{"id": 1, "text": text} for text in TEXTS], indent=indent)
    assert shown(read(array, name)) == shown(read(LINES))
    assert shown(read('[1] says "text"', "data")) == ['^[1] SAYS "TEXT"#']


@pytest.mark.parametrize("arguments", [{"to": "é"}, '{"to": "é"}'])
def test_a_tool_call_is_learned_as_the_template_writes_it(read, arguments):
    calls = "{% for call in message.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}"
    template = CHAT_TEMPLATE.replace("{{ message.content }}", "{{ message.content }}" + calls)
    call = {"type": "function", "function": {"name": "go", "arguments": arguments}}
    chat = {"messages": [CHAT[1], {"role": "assistant", "content": None, "tool_calls": [call]}]}
    [document] = read(chat, template=template)
    assert document.tokens[document.learned].tolist() == [*'{"to": "é"}'.encode(), EOS]
    with pytest.raises(ValueError, match=r"line 1: .* leaves out messages\[1\].tool_calls"):
        read(chat)


def test_a_long_text_gets_no_marks_between_its_blocks(read, monkeypatch):
    vocabulary = {letter: i for i, letter in enumerate("▁\nab")}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    monkeypatch.setattr(documents, "BLOCK", 4)
    text = "ab ab\n\n ba\nb a\n" * 3
    [whole] = read(text, "data.txt", Tokenizer(backend, {}, {}))
    assert whole.tokens.tolist() == [*backend.encode(text).ids, EOS]


def test_token_ids_and_a_final_eos_stay_as_they_are(read):
    found = read('{"input_ids": [5, 6], "labels": [5, 6]}\n{"text": "a</s>", "messages": null}')
    assert [d.tokens.tolist() for d in found] == [[5, 6], [BOS, ord("a"), EOS]]


def test_only_the_assistants_turns_are_learned(read):
    assert shown(read({"messages": [*CHAT, CHAT[1]]})) == [
        "^system: s$user: q1$assistant: THINK|A1#user: q2$assistant: THINK|A2#"
    ]
    greeting = {"role": "assistant", "content": "hi"}
    quoting = {"role": "user", "content": "assistant: x"}
    assert shown(read({"messages": [greeting, quoting, CHAT[2] | {"weight": 0}, *CHAT[3:]]})) == [
        "^assistant: hi$user: assistant: x$assistant: think|a1$user: q2$assistant: THINK|A2#"
    ]


def test_a_template_that_rewrites_history_gives_a_document_for_each_answer(read):
    forgetful = "{{ message.content if loop.last else message.content.split('|')[-1] }}"
    template = CHAT_TEMPLATE.replace("{{ message.content }}", forgetful)
    assert shown(read({"messages": CHAT[1:]}, template=template)) == [
        "^user: q1$assistant: THINK|A1#",
        "^user: q1$assistant: a1$user: q2$assistant: THINK|A2#",
    ]


def test_a_template_that_moves_the_system_message_teaches_no_question(read):
    template = (
        "{% for message in messages[1:] %}{% if message.role == 'user' %}"
        "[{{ messages[0].content + ':' if loop.last }}{{ message.content }}]"
        "{% else %}{{ message.content }}{{ eos_token }}{% endif %}{% endfor %}"
    )
    chat = [*CHAT[:3], {"role": "user", "content": "q]2"}, {"role": "assistant", "content": "q]2]"}]
    assert shown(read({"messages": chat}, template=template)) == [
        "[s:q1]THINK|A1#",
        "[q1]think|a1$[s:q]2]Q]2]#",
    ]


def test_a_prompt_that_opens_what_the_answer_lacks_is_cut_short(read):
    template = CHAT_TEMPLATE.replace("%}assistant: {%", "%}assistant: <|{%")
    assert shown(read({"messages": CHAT[1:3]}, template=template)) == [
        "^user: q1$assistant: THINK|A1#"
    ]


def test_an_eos_that_the_model_lacks_is_refused(tmp_path):
    tokenizer = Tokenizer.from_folder(write_tokenizer(tmp_path, add_bos=False))
    (tmp_path / "data.txt").write_text("a")
    with pytest.raises(ValueError, match=f"data.txt.*token id {EOS} is outside"):
        list(Reader(tokenizer, 128, EOS, datetime.now()).read(tmp_path / "data.txt"))


def test_templates_get_the_tools_and_the_runs_date(read):
    template = "{{ strftime_now('%Y') }} {{ tools[0] }}" + CHAT_TEMPLATE
    [text] = shown(read({"messages": CHAT[1:3], "tools": ["saw"]}, template=template))
    assert text.startswith("2001 saw^user")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "a",}', r"not valid JSON \(.* at column 1[34]\)"),
        (b"[" * 100_000, "not valid JSON"),
        (b'["a"]', "one JSON object"),
        (b'{"Text": "a"}', "but has 'Text'"),
        (b'{"text": null}', r"'text' \(null\)"),
        (b'{"text": 12}', "text must be a string, got 12"),
        (b'{"text": "\\ud800"}', "not valid Unicode"),
        (b'{"text": "caf\xe9"}', "byte 0xE9 at column 14 is not UTF-8"),
        (b'{"input_ids": [1, 256]}', "token id 256 is outside"),
        (b'{"input_ids": [1.5]}', "list of integers"),
        (b'{"input_ids": [1, 2], "labels": [-100, 2]}', "'labels' is not supported"),
        (b'{"input_ids": [1, 0], "attention_mask": [1, 0]}', "'attention_mask' is not supported"),
        (b'{"text": "a", "input_ids": [1, 2], "labels": [-100, 2]}', "'labels' is not supported"),
        (b'{"input_ids": [1, 2], "completion_mask": [0, 1]}', "'completion_mask' is not supported"),
        (json.dumps({"messages": [CHAT[2] | {"tool_calls": 1}]}).encode(), "list of 'tool_calls'"),
        (json.dumps({"messages": CHAT, "tools": "[]"}).encode(), "tools must be a list"),
        (b'{"messages": "hi"}', "non-empty list"),
        (b'{"messages": [{"from": "human"}]}', "'role'"),
        (json.dumps({"messages": CHAT[:2]}).encode(), "no 'assistant' answer.*'system', 'user'"),
        (json.dumps({"messages": [*CHAT, CHAT[2] | {"role": "Assistant"}]}).encode(), "write"),
        (json.dumps({"messages": [CHAT[1], CHAT[2] | {"weight": 0.5}]}).encode(), "0 or 1"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_line_is_reported_by_number(read, line, message):
    with pytest.raises(ValueError, match=rf"data\.jsonl, line 5: .*{message}"):
        read(LINES.encode() + b"\n" + line)


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (b" \n\n", "a.txt", "is empty"),
        (b"text\nhello\n", "a.CSV", "is a table"),
        ("hello".encode("utf-16-le"), "a.txt", "line 1: byte 0x00"),
        (gzip.compress(LINES.encode(), mtime=0)[:-9], "a.gz", "is damaged"),
        (b'{\n "text": "a"\n}', "a.json", "line 1: .* one whole object on each line"),
        (b'[\n {"text": "a"},\n {"text": }\n]', "a.json", "at line 3, column 11"),
        (b'[{"text": "a"}, "b"]', "a.json", "record 2: must be one JSON object"),
    ],
)
def test_a_file_of_another_kind_is_refused(read, content, name, message):
    with pytest.raises(ValueError, match=message):
        read(content, name)


@settings(max_examples=40, deadline=None)
@given(st.lists(st.lists(st.booleans(), max_size=20), min_size=1, max_size=12), st.integers(2, 9))
def test_each_learned_token_is_a_target_once_after_its_own_context(masks, length):
    found = [
        Document(100 * i + np.arange(len(mask), dtype=np.int32), np.array(mask, bool))
        for i, mask in enumerate(masks)
    ]
    rows, targets = Rows(cut(found, length)[0], length), []
    for batch in rows.in_order(3):
        row, column = np.nonzero(batch.learned)
        assert (column > 0).all()
        for values in (batch.tokens, batch.positions):
            assert (values[row, column] == values[row, column - 1] + 1).all()
        same = batch.segment_ids[:, 1:] == batch.segment_ids[:, :-1]
        assert ((batch.positions[:, 1:] > 0) == same & (batch.segment_ids[:, 1:] >= 0)).all()
        targets += batch.tokens[row, column].tolist()
    assert sorted(targets) == [t for d in found for t in d.tokens[1:][d.learned[1:]]]
    assert rows.num_learned == len(targets)


def pieces(*lengths):
    return [Document(np.full(n, i, np.int32), np.ones(n, bool)) for i, n in enumerate(lengths)]


def test_short_documents_fill_the_gaps_and_are_never_cut():
    assert [[len(p.tokens) for p in row] for row in Rows(pieces(2, 5, 3, 8, 7, 5), 10).rows] == [
        [8, 2], [7, 3], [5, 5]
    ]  # fmt: skip


def test_each_epoch_has_every_row_once_in_a_new_order():
    rows = Rows(pieces(*[4] * 9), 4)
    seen = np.concatenate([rows.for_step(step, 2, seed=0).tokens[:, 0] for step in range(9)])
    assert sorted(seen[:9]) == sorted(seen[9:]) == list(range(9))
    assert seen[:9].tolist() != seen[9:].tolist()
    assert rows.for_step(0, 9, seed=1).tokens[:, 0].tolist() != seen[:9].tolist()


@pytest.mark.parametrize(("count", "share", "held"), [(50, 0.1, 5), (3, 0.02, 1), (1, 0.5, 0)])
def test_held_out_pieces_are_not_trained_on(count, share, held):
    parts = [[int(p.tokens[0]) for p in part] for part in hold_out(pieces(*[2] * count), share, 0)]
    assert len(parts[1]) == held and sorted(parts[0] + parts[1]) == list(range(count))
