"""Loads transformers' tokenizer from a folder, and settles or refuses files that disagree."""

import json
import logging
import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tokenizers

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

VOCABULARY, SETTINGS = "tokenizer.json", "tokenizer_config.json"
_OLD_NAMES, _OLD_IDS = "special_tokens_map.json", "added_tokens.json"
_TEMPLATES = "chat_template.jinja", "additional_chat_templates/*.jinja"


def load_pretrained(folder: Path) -> "PreTrainedTokenizerFast":
    """The generic class takes tokenizer.json as it stands. `AutoTokenizer` would import torch."""
    if not (folder / VOCABULARY).is_file():
        raise FileNotFoundError(f"{folder} holds no {VOCABULARY}")
    # transformers gets a copy, as it cannot read past a BOM, lets a stale special_tokens_map.json
    # overrule the settings, and warns of Mistral's pattern for models that are not Mistral's.
    with tempfile.TemporaryDirectory() as name:
        copy, files = Path(name), {}
        for pattern in VOCABULARY, SETTINGS, _OLD_NAMES, _OLD_IDS, *_TEMPLATES:
            for path in folder.glob(pattern):
                files[path.name] = _copy(path, copy / path.relative_to(folder))
        (copy / _OLD_NAMES).unlink(missing_ok=True)
        if _drop_added_bytes(files):
            for file in files.keys() & {VOCABULARY, _OLD_IDS}:
                (copy / file).write_text(json.dumps(files[file]))
        settings = _named_by_text(files.get(_OLD_NAMES, {}) | files.get(SETTINGS, {}))
        # Some models pad with token 0, "!". Named now, it would turn special and vanish from texts.
        padding = settings.pop("pad_token") if len(str(settings.get("pad_token"))) == 1 else None
        (copy / SETTINGS).write_text(json.dumps(settings))
        kind = _import_quietly()
        try:
            tokenizer = kind.from_pretrained(
                copy, local_files_only=True, clean_up_tokenization_spaces=False
            )
        except Exception as error:  # Neither library has a narrower type.
            raise ValueError(
                f"{folder / VOCABULARY} and {SETTINGS} are not a valid tokenizer: {error!r:.300}"
            ) from error
    tokenizer.name_or_path, tokenizer.pad_token = str(folder), padding or tokenizer.pad_token
    _check_ids(tokenizer, files, folder)
    _spare_added_tokens(tokenizer.backend_tokenizer)
    return tokenizer


def is_literal(token: tokenizers.AddedToken, model: tokenizers.models.Model) -> bool:
    """Whether an added token stands for its own text, and is no spelling of the vocabulary's."""
    return token.special or model.token_to_id(token.content) is None


def _drop_added_bytes(files: dict[str, Any]) -> bool:
    """An added "é" gets the id of the byte that is spelled so, and would decode as a broken one."""
    saved = files[VOCABULARY]
    if "ByteLevel" not in str(saved.get("decoder")):
        return False
    letters = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    added = {x["content"] for x in saved.get("added_tokens", []) if not x.get("special")}
    ids = saved.get("model", {}).get("vocab", {})
    texts = {x for x in added if x in ids and not x.isascii() and letters.issuperset(x)}
    saved["added_tokens"] = [x for x in saved.get("added_tokens", []) if x["content"] not in texts]
    for text in texts:
        files.get(_OLD_IDS, {}).pop(text, None)
        files.get(SETTINGS, {}).get("added_tokens_decoder", {}).pop(str(ids[text]), None)
    return bool(texts)


def _spare_added_tokens(backend: tokenizers.Tokenizer) -> None:
    """Carry added tokens past a decoder that would read their "é" as a byte, or "▁" as a space."""
    if (decoder := backend.decoder) is None:
        return
    before, after = [], []
    for token_id, token in backend.get_added_tokens_decoder().items():
        text, stand_in = token.content, f"\U000f0002{token_id}\U000f0002"
        if is_literal(token, backend.model) and text not in decoder.decode(["a", text]):
            # A normalized token comes with SentencePiece's mark for the space before it.
            whole = tokenizers.Regex(rf"(?<=\A|\A▁){re.escape(text)}\z")
            before.append(tokenizers.decoders.Replace(whole, stand_in))
            after.append(tokenizers.decoders.Replace(stand_in, text))
    if before:
        backend.decoder = tokenizers.decoders.Sequence([*before, decoder, *after])


def _import_quietly() -> "type[PreTrainedTokenizerFast]":
    def is_wanted(record: logging.LogRecord) -> bool:
        return "PyTorch" not in record.getMessage()

    loggers = [logging.getLogger(f"transformers{name}") for name in ("", ".utils.import_utils")]
    for logger in loggers:
        logger.addFilter(is_wanted)
    try:
        from transformers import PreTrainedTokenizerFast
    finally:
        for logger in loggers:
            logger.removeFilter(is_wanted)
    return PreTrainedTokenizerFast


def _copy(path: Path, target: Path) -> dict[str, Any]:
    """Copy a file without its BOM, and return its object if it is JSON."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        value = json.loads(text) if path.suffix == ".json" else {}
    except ValueError as error:
        raise ValueError(f"{path} cannot be read: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(value).__name__}")
    target.parent.mkdir(exist_ok=True)
    target.write_text(text, encoding="utf-8")
    return value


def _named_by_text(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings with `eos_token` and its kin as strings. Older files have objects."""

    def text(token: Any) -> Any:
        if isinstance(token, list):
            return list(map(text, token))
        return token.get("content", token) if isinstance(token, dict) else token

    names = [name for name in settings if name.endswith(("_token", "_special_tokens"))]
    return settings | {name: text(settings[name]) for name in names}


def _check_ids(tokenizer: "PreTrainedTokenizerFast", files: dict[str, Any], folder: Path) -> None:
    """transformers gives a token that it lacks the next free id, whatever the files say."""
    backend = tokenizer.backend_tokenizer
    listed = files.get(SETTINGS, {}).get("added_tokens_decoder", {})
    stated = {
        VOCABULARY: {x["content"]: x["id"] for x in files[VOCABULARY].get("added_tokens", [])},
        SETTINGS: {token["content"]: int(number) for number, token in listed.items()},
        _OLD_IDS: {} if listed else files.get(_OLD_IDS, {}),
    }
    for name, ids in stated.items():
        for text, number in ids.items():
            if (actual := backend.token_to_id(text)) != number:
                raise ValueError(
                    f"{folder / name} gives {text!r} the id {number}, "
                    f"but by the vocabulary in {VOCABULARY} it has the id {actual}"
                )
    for name in "bos_token", "eos_token":
        text = getattr(tokenizer, name)
        is_stated = any(text in ids for ids in stated.values())
        if text and not is_stated and backend.model.token_to_id(text) is None:
            raise ValueError(
                f"{folder / SETTINGS} has the {name} {text!r}, which is no token of {VOCABULARY}"
            )
