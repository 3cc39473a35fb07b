"""What the engine needs of transformers' tokenizer: ids from any thread, and each token's bytes."""

import operator
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import tokenizers

from mojax.text.pretrained import VOCABULARY, is_literal, load_pretrained

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

Folder = str | os.PathLike[str]

WINDOW = 1 << 17  # characters that are encoded at a time, at some 200 bytes of memory each
_OVERLAP = 64  # windows share this part of their length

# Byte-level vocabularies spell a visible Latin-1 byte as itself, and the rest from U+0100 up.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_HIDDEN = sorted(set(range(256)) - set(_VISIBLE))
BYTE_OF_LETTER = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + index): byte for index, byte in enumerate(_HIDDEN)
}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Tokenizer:
    """Turns text into token ids and back. `pretrained` is transformers' tokenizer."""

    def __init__(self, pretrained: "PreTrainedTokenizerFast") -> None:
        self.pretrained = pretrained
        source = pretrained.backend_tokenizer
        self.added: dict[int, tokenizers.AddedToken] = dict(
            sorted(source.get_added_tokens_decoder().items())
        )
        self.special_ids = {token_id for token_id, token in self.added.items() if token.special}
        self.special_texts = {self.added[token_id].content for token_id in self.special_ids}
        self.eos_token_id: int | None = pretrained.eos_token_id
        self._model, self._decoder = source.model, source.decoder
        self._backend = self.new_backend(source.normalizer, self.added.values())
        self._stages = _decoder_stages(self._decoder)
        self._bytes: dict[int, bytes] = {}
        self._opening, self._closing = _added_around_text(source.post_processor)

    @staticmethod
    def exists(folder: Folder) -> bool:
        """Whether the folder holds a tokenizer."""
        return (Path(folder) / VOCABULARY).is_file()

    @classmethod
    def from_folder(cls, folder: Folder) -> Self:
        """Read the tokenizer files that transformers saves."""
        return cls(load_pretrained(Path(folder)))

    @property
    def has_chat_template(self) -> bool:
        """Whether there is a template for plain conversations."""
        templates = self.pretrained.chat_template
        return "default" in templates if isinstance(templates, dict) else bool(templates)

    def new_backend(
        self, normalizer: Any, added: Iterable[tokenizers.AddedToken]
    ) -> tokenizers.Tokenizer:
        """An encoder that shares the vocabulary, and never changes.

        transformers leaves each call's truncation and padding set on its own, for all threads.
        """
        backend = tokenizers.Tokenizer(self._model)
        backend.normalizer = normalizer
        backend.pre_tokenizer = self.pretrained.backend_tokenizer.pre_tokenizer
        backend.add_tokens(list(added))
        return backend

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The text's ids, with what the tokenizer adds (such as BOS) unless the text has it."""
        return self.encode_array(text, add_special_tokens).tolist()

    def encode_array(self, text: str, add_special_tokens: bool = True) -> np.ndarray:
        """`encode`, as int32."""
        ids = encode_with(self._backend, text)
        if not add_special_tokens:
            return ids
        opening, closing = self._opening, self._closing
        before = [] if np.array_equal(ids[: len(opening)], opening) else [opening]
        after = [] if np.array_equal(ids[len(ids) - len(closing) :], closing) else [closing]
        return np.concatenate([*before, ids, *after])

    def decode(self, ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        """The ids' text. Ids beyond the vocabulary, as in a padded output layer, give none."""
        values: Any = ids.tolist() if hasattr(ids, "tolist") else ids
        try:
            numbers = list(map(operator.index, [values] if isinstance(values, int) else values))
        except TypeError:
            raise ValueError(f"ids must be a token id or a list of them, got {ids!r:.80}") from None
        numbers = [n for n in numbers if not (skip_special_tokens and n in self.special_ids)]
        parts = list(map(self._own_bytes, numbers))
        text = b"".join(parts).decode(errors="replace")
        if text.startswith(" "):  # SentencePiece puts a space before a text's first word.
            first = self._backend.id_to_token(next(n for n, part in zip(numbers, parts) if part))
            if self._decoder is None or not self._decoder.decode([first, "a"]).startswith(" "):
                return text[1:]
        return text

    def token_bytes(self, token_id: int, skip_special_tokens: bool = False) -> bytes:
        """The UTF-8 bytes that a token adds to a text; they may be part of a character."""
        if skip_special_tokens and token_id in self.special_ids:
            return b""
        return self._own_bytes(token_id)

    def _own_bytes(self, token_id: int) -> bytes:
        if not (data := self._bytes.get(token_id, b"")) and (data := self._find_bytes(token_id)):
            self._bytes[token_id] = data
        return data

    def _find_bytes(self, token_id: int) -> bytes:
        spelling = self._model.id_to_token(token_id) if 0 <= token_id < 2**32 else None
        if (token := self.added.get(token_id)) and is_literal(token, self._model):
            normalizer = self._backend.normalizer if token.normalized else None
            takes_space = normalizer and normalizer.normalize_str("a").startswith("▁")
            return (" " * bool(takes_space) + token.content).encode()
        if spelling is None:
            return b""
        if "ByteLevel" in self._stages and all(letter in BYTE_OF_LETTER for letter in spelling):
            return bytes(BYTE_OF_LETTER[letter] for letter in spelling)
        if "ByteFallback" in self._stages and (match := _FALLBACK_BYTE.fullmatch(spelling)):
            return bytes.fromhex(match[1])
        if self._decoder is None:
            return f" {spelling}".encode()
        # Decoders drop the space before a text's first word, so put a word in front.
        return self._decoder.decode(["a", spelling]).removeprefix("a").encode()


def encode_with(backend: tokenizers.Tokenizer, text: str) -> np.ndarray:
    """A text's ids. Only the backend's batch methods let other threads run meanwhile."""
    if not isinstance(text, str):
        raise ValueError(f"text must be a string, got {text!r:.80}")
    if not text.isascii() and (fault := _SURROGATE.search(text)):
        raise ValueError(f"text is not valid Unicode: character {fault.start()} is {fault[0]!r}")
    if len(text) <= WINDOW:
        return np.array(backend.encode_batch_fast([text])[0].ids, np.int32)

    def window(start: int) -> tuple[np.ndarray, np.ndarray]:
        [encoding] = backend.encode_batch([text[start : start + WINDOW]])
        starts = np.array([first for first, _ in encoding.offsets], np.int64)
        return np.array(encoding.ids, np.int32), start + starts

    # Tokens near a window's ends may differ from the whole text's. So windows overlap, and are
    # joined in the middle of that, where both start a token.
    parts, end, overlap = [], WINDOW, WINDOW // _OVERLAP
    ids, starts = window(0)
    while end < len(text):
        late = starts[starts >= end - overlap]
        start = int(late[0]) if len(late) else end
        next_ids, next_starts = window(start)
        shared = np.intersect1d(late, next_starts)
        joint = shared[len(shared) // 2] if len(shared) else start
        parts.append(ids[starts < joint])
        ids, starts = next_ids[next_starts >= joint], next_starts[next_starts >= joint]
        end = start + WINDOW
    return np.concatenate([*parts, ids])


def _added_around_text(post_processor: Any) -> tuple[np.ndarray, np.ndarray]:
    """The ids that a post-processor puts before a text, and those after it."""
    word = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    word.post_processor = post_processor
    encoding = word.encode("a")
    ids, at = np.array(encoding.ids, np.int32), encoding.special_tokens_mask.index(0)
    return ids[:at], ids[at + 1 :]


def _decoder_stages(decoder: Any) -> set[str]:
    """The type names of a decoder and of those that it chains."""
    if decoder is None:
        return set()
    return set(re.findall(r'"type":"(\w+)"', decoder.__getstate__().decode()))
