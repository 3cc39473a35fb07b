"""Reads a data file, plain text or JSON Lines, as documents of token ids."""

import codecs
import contextlib
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mojax.text import Tokenizer

JSON_SUFFIXES = {".jsonl", ".ndjson", ".jl", ".json"}
TABLE_SUFFIXES = {".csv", ".tsv", ".parquet", ".arrow", ".xlsx"}
KEYS = ("messages", "text", "input_ids")  # the first that a record has is used
MASKS = ("attention_mask", "completion_mask", "assistant_masks")
BLOCK = 1 << 16  # characters of plain text that are encoded at a time
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # the latter stand for bytes that did not decode
_OTHER_ANSWER = {"role": "assistant", "content": "\ufffd"}  # shows where a real one begins

Line = tuple[int, str]


class Document(NamedTuple):
    tokens: np.ndarray  # int32
    learned: np.ndarray  # bool: whether predicting this token counts in the loss


@dataclass(frozen=True)
class Reader:
    """`today` is the date for chat templates that print one. A resumed run needs the same."""

    tokenizer: Tokenizer | None
    vocab_size: int
    eos_id: int | None
    today: datetime

    def read(self, path: Path) -> Iterator[Document]:
        """The file's documents. A plain text file is one."""
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        if suffix in TABLE_SUFFIXES:
            raise ValueError(f"{path} is a table; save it as JSON Lines with 'text' or 'messages'")
        with contextlib.closing(_lines(path)) as lines:
            head = []
            for line in lines:
                head.append(line)
                if line[1].strip():
                    break
            else:
                raise ValueError(f"{path} is empty")
            first = head[-1][1].lstrip()
            head += itertools.islice(lines, 8)  # an indented array's first keys
            opening = "".join(line for _, line in head).lstrip()
            everything, is_json = itertools.chain(head, lines), suffix in JSON_SUFFIXES
            if first.startswith("[") and (is_json or _looks_like_record(opening[1:])):
                yield from self._array(path, "".join(line for _, line in everything))
            elif is_json or _looks_like_record(first):
                yield from self._records(path, everything)
            else:
                yield self._plain_text(path, everything)

    def _plain_text(self, path: Path, lines: Iterable[Line]) -> Document:
        parts: list[np.ndarray] = []
        for number, block in _blocks(lines):
            with _at(f"{path}, from line {number}"):
                parts.append(self._ids(self._continuation(block) if parts else self._encode(block)))
        with _at(str(path)):
            return self._ended(np.concatenate(parts))

    def _continuation(self, block: str) -> list[int]:
        """A later block's ids, without the marks that a tokenizer puts at the start of a text."""
        newline, ids = (self._encode(text, special=False) for text in ("\n", "\n" + block))
        if ids[: len(newline)] == newline:
            return ids[len(newline) :]
        return self._encode(block, special=False)

    def _records(self, path: Path, lines: Iterable[Line]) -> Iterator[Document]:
        for number, line in lines:
            if line := line.strip().lstrip("\ufeff"):  # joined files have a BOM in the middle
                with _at(f"{path}, line {number}"):
                    documents = self._record(_parse(line))
                yield from documents

    def _array(self, path: Path, text: str) -> Iterator[Document]:
        with _at(str(path)):
            records = _parse(text, whole_file=True)
        for number, record in enumerate(records, 1):
            with _at(f"{path}, record {number}"):
                documents = self._record(record)
            yield from documents

    def _record(self, record: Any) -> list[Document]:
        if not isinstance(record, dict):
            raise ValueError(f"must be one JSON object, got {json.dumps(record):.60}")
        key = next((key for key in KEYS if record.get(key) is not None), None)
        if key is None:
            found = ", ".join(f"{k!r}" + (" (null)" if k in KEYS else "") for k in record)
            raise ValueError(
                f"needs 'text', 'messages' or 'input_ids', but has {found or 'no keys'}"
            )
        value = record[key]
        if key == "messages":
            return self._conversation(value, record.get("tools"))
        _refuse_masks(record)
        if key == "text":
            tokens = self._ids(self._encode(value))
            return [self._ended(tokens)] if value.strip() else []
        if not isinstance(value, list) or any(type(token) is not int for token in value):
            raise ValueError(f"input_ids must be a list of integers, got {value!r:.80}")
        return [Document(self._ids(value), np.ones(len(value), bool))]

    def _conversation(self, messages: Any, tools: Any) -> list[Document]:
        """Each answer is learned after exactly the tokens that would prompt it in a chat.

        That is one document, unless the template rewrites earlier turns, as those that drop past
        reasoning do. Each rewrite then starts another.
        """
        tokenizer = self._tokenizer()
        if not isinstance(tools, list | None):
            raise ValueError(f"tools must be a list, got {tools!r:.80}")

        def render(turns: Any, prompt: bool = False) -> np.ndarray:
            options: dict[str, Any] = {"tools": tools, "strftime_now": self.today.strftime}
            return self._ids(
                tokenizer.apply_chat_template(turns, add_generation_prompt=prompt, **options)
            )

        whole = render(messages)
        documents: list[Document] = []
        for index, message in enumerate(messages):
            if not _is_learned(message, index):
                continue
            tokens = whole if index == len(messages) - 1 else render(messages[: index + 1])
            if message.get("tool_calls"):
                silent = {"role": "assistant", "content": message.get("content") or ""}
                silent |= {k: x for k, x in message.items() if k not in ("content", "tool_calls")}
                if np.array_equal(tokens, render([*messages[:index], silent])):
                    raise ValueError(f"the chat template leaves out messages[{index}].tool_calls")
            prompt = render(messages[:index], prompt=True)
            start = _common_length(prompt, tokens)
            if start < len(prompt):
                # Mistral's templates write the system message only into a question that is last.
                opening = _common_length(render([*messages[:index], _OTHER_ANSWER]), tokens)
                if end := _end_of(prompt[start:], tokens[start:opening]):
                    tokens, start = np.append(prompt, tokens[start + end :]), len(prompt)
            learned = np.arange(len(tokens)) >= start
            if documents:
                earlier = documents[-1]
                if _common_length(earlier.tokens, tokens[:start]) == len(earlier.tokens):
                    learned[: len(earlier.tokens)] = documents.pop().learned
            documents.append(Document(tokens, learned))
        if not documents:
            roles = ", ".join(repr(message["role"]) for message in messages)
            raise ValueError(
                "has no 'assistant' answer to learn from, which must follow another turn and have "
                f"no weight of 0; its roles are {roles:.200}"
            )
        return documents

    def _tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError("the model has no tokenizer.json; give --tokenizer, or 'input_ids'")
        return self.tokenizer

    def _encode(self, text: str, special: bool = True) -> list[int]:
        return self._tokenizer().encode(text, add_special_tokens=special)

    def _ids(self, ids: list[int]) -> np.ndarray:
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            bad = next(token for token in ids if not 0 <= token < self.vocab_size)
            raise ValueError(f"token id {bad} is outside the model's {self.vocab_size:,} tokens")
        return np.array(ids, np.int32)

    def _ended(self, tokens: np.ndarray) -> Document:
        if self.eos_id is not None and self.eos_id not in tokens[-1:]:
            tokens = np.append(tokens, self._ids([self.eos_id]))
        return Document(tokens, np.ones(len(tokens), bool))


def _lines(path: Path) -> Generator[Line]:
    """Numbered lines, from UTF-8 or, after its BOM, UTF-16; gzipped or not. All end in \\n."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; the data must be one file")
    number = 0
    with path.open("rb") as raw:
        try:
            file: Any = gzip.open(raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw  # noqa: SIM115
            wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            text = io.TextIOWrapper(file, "utf-16" if wide else "utf-8-sig", "surrogateescape")
            for number, line in enumerate(text, 1):
                if fault := _NOT_TEXT.search(line):
                    raise ValueError(
                        f"{path}, line {number}: byte 0x{ord(fault[0]) & 0xFF:02X} at column "
                        f"{fault.start() + 1} is not UTF-8 text; save it as UTF-8, without NULs"
                    )
                yield number, line
        except (UnicodeError, EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{path} is damaged after line {number}: {error}") from None


def _blocks(lines: Iterable[Line]) -> Iterator[Line]:
    """Runs of lines, each with its first number, cut where no token is likely to span the cut."""
    first, size, block = 1, 0, [""]
    for number, line in lines:
        is_clean = line[0].isalnum() and block[-1][-2:].strip()  # no other white space nearby
        if size >= (BLOCK if is_clean else 16 * BLOCK):
            yield first, "".join(block)
            first, size, block = number, 0, []
        block.append(line)
        size += len(line)
    yield first, "".join(block)


def _looks_like_record(line: str) -> bool:
    return line.lstrip().startswith("{") and any(f'"{key}"' in line for key in KEYS)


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


def _refuse_masks(record: dict[str, Any]) -> None:
    if isinstance(ids := record.get("input_ids"), list):
        for name, whole in ({"labels": ids} | dict.fromkeys(MASKS, [1] * len(ids))).items():
            if record.get(name) not in (None, whole):
                raise ValueError(
                    f"{name!r} is not supported, as every token is learned; leave out the "
                    "padding, or use 'messages' to learn only the answers"
                )


def _is_learned(message: dict[str, Any], index: int) -> bool:
    """An opening greeting answers nothing, and `"weight": 0` keeps a turn as context only."""
    role, weight = message["role"], message.get("weight")
    if role != "assistant" and role.strip().lower() == "assistant":
        raise ValueError(f"messages[{index}] has the role {role!r}; write 'assistant'")
    if weight not in (None, 0, 1):
        raise ValueError(f"messages[{index}] has the weight {weight!r}; it must be 0 or 1")
    return role == "assistant" and index > 0 and weight != 0


def _common_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    return int(np.append(a[:length] != b[:length], True).argmax())


def _end_of(prompt: np.ndarray, tokens: np.ndarray) -> int:
    """Where in `tokens` the longest copy of the prompt's ending stops, or 0 if they have none."""
    ends: list[int] = (np.flatnonzero(tokens == prompt[-1]) + 1).tolist()
    return max(ends, key=lambda end: _common_length(prompt[::-1], tokens[:end][::-1]), default=0)


@contextlib.contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
