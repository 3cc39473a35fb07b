"""Reads a data file, plain text or JSON Lines, as documents of token ids."""

import contextlib
import fileinput
import io
import itertools
import json
import re
import reprlib
import zlib
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from gzip import BadGzipFile
from pathlib import Path
from typing import Any

import numpy as np

from mojax.text import Tokenizer
from mojax.text.messages import Message, check_size, from_json
from mojax.text.templating import PROMPTING, Chat
from mojax.training.answers import Answers, common_length
from mojax.training.packing import Document

JSON_SUFFIXES = {".jsonl", ".ndjson", ".jl", ".json"}
TABLE_SUFFIXES = {".csv", ".tsv", ".parquet", ".arrow", ".xlsx"}
KEYS = ("messages", "text", "input_ids")  # the first that a record has is used
MASKS = ("attention_mask", "completion_mask", "assistant_masks")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # the latter stand for bytes that did not decode

Line = tuple[int, str]


@dataclass(frozen=True)
class Reader:
    """`today` is the date for chat templates that print one. A resumed run needs the same.

    `ends` gathers the tokens that the documents so far have ended a text or an answer with.
    """

    tokenizer: Tokenizer | None
    vocab_size: int
    eos_id: int | None
    today: datetime
    ends: set[int] = field(default_factory=set)

    def read(self, path: Path) -> Iterator[Document]:
        """The file's documents. A plain text file is one."""
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        if suffix in TABLE_SUFFIXES:
            raise ValueError(f"{path} is a table; save it as JSON Lines with 'text' or 'messages'")
        with contextlib.closing(_lines(path)) as lines:
            head = []
            for line in lines:
                head.append(line)
                if not line[1].isspace():
                    break
            else:
                raise ValueError(f"{path} is empty")
            first = head[-1][1].lstrip()
            head += itertools.islice(lines, 8)  # an indented array's first keys
            opening = "".join(line for _, line in head).lstrip()
            everything, is_json = itertools.chain(head, lines), suffix in JSON_SUFFIXES
            if first.startswith("[") and (is_json or _looks_like_record(opening[1:])):
                yield from self._array(path, _joined(everything))
            elif is_json or _looks_like_record(first):
                yield from self._records(path, everything)
            else:
                text = _joined(everything)
                with _at(str(path)):
                    yield self._text(text)

    def _records(self, path: Path, lines: Iterable[Line]) -> Iterator[Document]:
        for number, line in lines:
            if line := line.strip().lstrip("\ufeff"):  # joined files have a BOM in the middle
                with _at(f"{path}, line {number}"):
                    yield from self._record(_parse(line))

    def _array(self, path: Path, text: str) -> Iterator[Document]:
        with _at(str(path)):
            records = _parse(text, whole_file=True)
        for number, record in enumerate(records, 1):
            with _at(f"{path}, record {number}"):
                yield from self._record(record)

    def _record(self, record: Any) -> Iterable[Document]:
        if not isinstance(record, dict):
            raise ValueError(f"must be one JSON object, got {json.dumps(record):.60}")
        key = next((key for key in KEYS if record.get(key) is not None), None)
        if key is None:
            prompt, completion = record.get("prompt"), record.get("completion")
            if isinstance(prompt, list) and completion:
                return self._conversation(record, prompt, completion)
            if isinstance(prompt, str) and isinstance(completion, str):
                tokens, learned = document = self._text(prompt + completion)
                learned[: common_length(self._tokenizer().encode_array(prompt), tokens)] = False
                return [document]
            found = ", ".join(f"{k!r}" + (" (null)" if k in KEYS else "") for k in record)
            raise ValueError(
                f"needs 'text', 'messages' or 'input_ids', but has {found or 'no keys'}"
            )
        value = record[key]
        if key == "messages":
            return self._conversation(record, [], from_json(value))
        _refuse_masks(record)
        if key == "text":
            document = self._text(value)
            return [document] if value.strip() else []
        if not isinstance(value, list) or any(type(token) is not int for token in value):
            raise ValueError(f"input_ids must be a list of integers, got {value!r:.80}")
        return [Document(self._checked(np.array(value, object)), np.ones(len(value), bool))]

    def _text(self, text: str) -> Document:
        """A text ends in one EOS. It may spell that itself, before a last line break."""
        tokenizer = self._tokenizer()
        tokens = self._checked(tokenizer.encode_array(text))
        if self.eos_id is not None:
            last = (i for i in tokens[::-1] if i == self.eos_id or tokenizer.decode(i).strip())
            if next(last, None) != self.eos_id:
                tokens = np.append(tokens, self._checked(np.array([self.eos_id])))
            self.ends.add(self.eos_id)
        return Document(tokens, np.ones(len(tokens), bool))

    def _conversation(
        self, record: dict[str, Any], prompt: list[Any], rest: Any
    ) -> Iterator[Document]:
        """The answers among the `rest` of the messages are learned."""
        if not isinstance(rest, list):
            raise ValueError(f"messages must be a non-empty list, got {reprlib.repr(rest)}")
        given, variables = _unpadded([*prompt, *map(from_json, rest)], record)
        chat = Chat(self._tokenizer(), given, variables, today=self.today)
        learned = [
            index
            for index, message in enumerate(chat.messages)
            if _is_learned(message, index) and index >= len(prompt)
        ]
        if not learned:
            roles = ", ".join(repr(message["role"]) for message in given)
            raise ValueError(
                "has no 'assistant' answer to learn from, which must follow another turn and have "
                f"no weight of 0; its roles are {roles:.200}"
            )
        for index in learned:
            if given[index].get("name") and "name" not in chat.messages[index]:
                raise ValueError(f"the chat template leaves out messages[{index}].name")
        answers = Answers(chat, self._tokenizer(), self.eos_id, self.ends)
        for tokens, mask in answers.documents(learned):
            yield Document(self._checked(tokens), mask)

    def _tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError("the model has no tokenizer.json; give --tokenizer, or 'input_ids'")
        return self.tokenizer

    def _checked(self, ids: np.ndarray) -> np.ndarray:
        if len(ids) and not 0 <= ids.min() <= ids.max() < self.vocab_size:
            bad = next(token for token in ids if not 0 <= token < self.vocab_size)
            raise ValueError(f"token id {bad} is outside the model's {self.vocab_size:,} tokens")
        return ids.astype(np.int32, copy=False)


def _lines(path: Path) -> Generator[Line]:
    """Numbered lines, which all end in \\n."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; the data must be one file")
    number = 0
    with fileinput.hook_compressed(
        path, "r", encoding="utf-8-sig", errors="surrogateescape"
    ) as file:
        try:
            for number, line in enumerate(file, 1):
                if fault := _NOT_TEXT.search(line):
                    raise ValueError(
                        f"{path}, line {number}: byte 0x{ord(fault[0]) & 0xFF:02X} at column "
                        f"{fault.start() + 1} is not UTF-8 text; save it as UTF-8, without NULs, "
                        "and end a gzipped file's name in .gz"
                    )
                yield number, line
        except (EOFError, zlib.error, BadGzipFile) as error:
            raise ValueError(f"{path} is damaged after line {number}: {error}") from None


def _joined(lines: Iterable[Line]) -> str:
    """`str.join` would first make a list of all lines, at 50 bytes each."""
    text = io.StringIO()
    text.writelines(line for _, line in lines)
    return text.getvalue()


def _looks_like_record(line: str) -> bool:
    return line.lstrip().startswith("{") and any(
        f'"{key}"' in line for key in (*KEYS, "completion")
    )


def _parse(text: str, whole_file: bool = False) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("not valid JSON (nested too deeply)") from None
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if whole_file else ""
        raise ValueError(
            f"not valid JSON ({error.msg} at {line}column {error.colno}); "
            "the file must hold one whole object on each line, or one array of them"
        ) from None


def _unpadded(messages: list[Any], record: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """A record's messages and its template's variables, without the nulls that Arrow adds.

    Arrow gives the objects of a column all each other's keys. Where the messages differ in theirs,
    a null among a call's arguments or in a tool's schema is the writer's own.
    """
    variables = from_json(record.get("chat_template_kwargs")) or {}
    if not isinstance(variables, dict):
        raise ValueError(f"chat_template_kwargs must be an object, got {reprlib.repr(variables)}")
    for name in PROMPTING:
        if variables.get(name):
            raise ValueError(f"chat_template_kwargs may not hold {name!r} in training")
    variables = {key: value for key, value in variables.items() if value is not None}
    tools = record.get("tools")
    if tools not in (None, "") and variables.setdefault("tools", tools) != tools:
        raise ValueError("has other 'tools' in its 'chat_template_kwargs'")
    check_size(messages, variables, only_depth=True)
    if len({frozenset(message) for message in messages if isinstance(message, dict)}) == 1:
        return _without_nulls(messages), _without_nulls(variables)
    return messages, variables


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _refuse_masks(record: dict[str, Any]) -> None:
    if isinstance(ids := record.get("input_ids"), list):
        for name, whole in ({"labels": ids} | dict.fromkeys(MASKS, [1] * len(ids))).items():
            if record.get(name) not in (None, whole):
                raise ValueError(
                    f"{name!r} is not supported, as every token is learned; leave out the "
                    "padding, or use 'messages' to learn only the answers"
                )


def _is_learned(message: Message, index: int) -> bool:
    """An opening greeting answers nothing, and `"weight": 0` keeps a turn as context only."""
    role, weight = message["role"], message.get("weight")
    if role != "assistant" and role.strip().lower() == "assistant":
        raise ValueError(f"messages[{index}] has the role {role!r}; write 'assistant'")
    if weight not in (None, 0, 1):
        raise ValueError(f"messages[{index}] has the weight {weight!r}; it must be 0 or 1")
    return role == "assistant" and index > 0 and weight != 0


@contextlib.contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
