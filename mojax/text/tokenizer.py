"""A checkpoint's tokenizer.json, with the special tokens and chat templates beside it."""

import json
import operator
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, overload

import tokenizers

from mojax.text import chat

Folder = str | os.PathLike[str]

# Byte-level vocabularies spell a visible Latin-1 byte as itself, and the rest from U+0100 up.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_HIDDEN = sorted(set(range(256)) - set(_VISIBLE))
BYTE_OF_LETTER = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + index): byte for index, byte in enumerate(_HIDDEN)
}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    """Turns text and conversations into token ids, and ids back into text."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        special_tokens: Mapping[str, str],
        chat_templates: Mapping[str, str],
    ) -> None:
        backend.no_padding()
        backend.no_truncation()  # A prompt that is too long must be refused, not cut.
        self._backend = backend
        self._special_tokens = special_tokens
        self._chat_templates = chat_templates
        added = backend.get_added_tokens_decoder()
        self._special_ids = {token_id for token_id, token in added.items() if token.special}
        self._token_texts: dict[tuple[int, bool], str] = {}
        self._decoder = backend.decoder
        stages = _decoder_stages(self._decoder)
        self._byte_level = "ByteLevel" in stages
        self._byte_fallback = "ByteFallback" in stages
        eos_token = special_tokens.get("eos_token")
        self.eos_token_id: int | None = backend.token_to_id(eos_token) if eos_token else None

    @staticmethod
    def exists(folder: Folder) -> bool:
        """Whether the folder holds a tokenizer."""
        return (Path(folder) / "tokenizer.json").is_file()

    @classmethod
    def from_folder(cls, folder: Folder) -> Self:
        """Read the tokenizer files that transformers saves."""
        folder = Path(folder)
        path = folder / "tokenizer.json"
        if not cls.exists(folder):
            raise FileNotFoundError(f"{folder} holds no tokenizer.json")
        text = _read_text(path)
        try:
            backend = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library has no narrower type.
            raise ValueError(f"{path} is not a valid tokenizer: {error}") from error
        settings = _read_settings(folder / "special_tokens_map.json")
        settings |= _read_settings(folder / "tokenizer_config.json")
        return cls(backend, _special_tokens(settings), _chat_templates(folder, settings))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The text's ids, with whatever the tokenizer adds (such as BOS) unless told not to."""
        if not isinstance(text, str):
            raise ValueError(f"text must be a string, got {text!r:.80}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"text is not valid Unicode: character {error.start} is {text[error.start]!r}"
            ) from None
        # Unlike `encode`, this lets other threads run meanwhile.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding.ids

    def decode(self, ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        """The ids' text. Ids beyond the vocabulary, as in a padded output layer, give none."""
        if type(ids) is int:  # Log-probs ask for the same few tokens again and again.
            if (key := (ids, skip_special_tokens)) not in self._token_texts:
                self._token_texts[key] = self.decode([ids], skip_special_tokens)
            return self._token_texts[key]
        values: Any = ids.tolist() if hasattr(ids, "tolist") else ids
        try:
            numbers = list(map(operator.index, [values] if isinstance(values, int) else values))
        except TypeError:
            raise ValueError(f"ids must be a token id or a list of them, got {ids!r:.80}") from None
        known = [token_id for token_id in numbers if self._spelling(token_id) is not None]
        return self._backend.decode(known, skip_special_tokens=skip_special_tokens)

    def token_bytes(self, token_id: int, skip_special_tokens: bool = False) -> bytes:
        """The UTF-8 bytes that a token adds to a text; they may be part of a character."""
        spelling = self._spelling(token_id)
        if spelling is None or (skip_special_tokens and token_id in self._special_ids):
            return b""
        if self._byte_level and all(letter in BYTE_OF_LETTER for letter in spelling):
            return bytes(BYTE_OF_LETTER[letter] for letter in spelling)
        if self._byte_fallback and (match := _FALLBACK_BYTE.fullmatch(spelling)):
            return bytes.fromhex(match[1])
        if self._decoder is None:
            return f" {spelling}".encode()
        # Decoders drop the space before a text's first word, so put a word in front.
        return self._decoder.decode(["a", spelling]).removeprefix("a").encode()

    def _spelling(self, token_id: int) -> str | None:
        return self._backend.id_to_token(token_id) if 0 <= token_id < 2**32 else None

    @property
    def has_chat_template(self) -> bool:
        """Whether there is a template for plain conversations."""
        return "default" in self._chat_templates

    @overload
    def apply_chat_template(
        self, messages: Sequence[chat.Message], *, tokenize: Literal[True] = ..., **kwargs: Any
    ) -> list[int]: ...

    @overload
    def apply_chat_template(
        self, messages: Sequence[chat.Message], *, tokenize: Literal[False], **kwargs: Any
    ) -> str: ...

    def apply_chat_template(
        self,
        messages: Sequence[chat.Message],
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        chat_template: str | None = None,
        **kwargs: Any,
    ) -> list[int] | str:
        """Lay out a conversation as the model expects it.

        `chat_template` is the name of one of the checkpoint's templates, or a template's text.
        Other arguments, such as `tools`, become template variables.
        """
        variables = {"tools": None, "documents": None, **self._special_tokens, **kwargs}
        variables["add_generation_prompt"] = add_generation_prompt
        if chat_template is None:
            use_tools = variables["tools"] is not None and "tool_use" in self._chat_templates
            if not use_tools and not self.has_chat_template:
                raise ValueError("this tokenizer has no chat template: give the prompt as text")
            chat_template = "tool_use" if use_tools else "default"
        template = self._chat_templates.get(chat_template, chat_template)
        text = chat.render(template, messages, variables)
        # The template writes BOS itself where the model wants one.
        return self.encode(text, add_special_tokens=False) if tokenize else text


def _decoder_stages(decoder: Any) -> set[str]:
    """The type names of a decoder and of those that it chains."""
    if decoder is None:
        return set()
    description = json.loads(decoder.__getstate__())
    return {stage["type"] for stage in description.get("decoders", [description])}


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8: {error}") from error


def _read_settings(path: Path) -> dict[str, Any]:
    """An optional JSON file's object."""
    if not path.is_file():
        return {}
    try:
        settings = json.loads(_read_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(settings).__name__}")
    return settings


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """`bos_token` and its kin, which are saved as strings or as objects with a `content`."""
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token")
    }
    return {name: token for name, token in tokens.items() if isinstance(token, str)}


def _chat_templates(folder: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    """Templates by name. Where there are .jinja files, they replace the saved setting."""
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").is_file():
        paths["default"] = default
    if paths:
        return {name: _read_text(path) for name, path in paths.items()}
    saved = settings.get("chat_template") or []
    if isinstance(saved, str):
        return {"default": saved}
    try:
        return {entry["name"]: entry["template"] for entry in saved}
    except (KeyError, TypeError):
        raise ValueError(
            f"chat_template in {folder / 'tokenizer_config.json'} must be a string or a list of "
            f"{{name, template}}, got {saved!r:.80}"
        ) from None
