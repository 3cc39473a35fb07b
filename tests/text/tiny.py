"""A tiny byte-level tokenizer for tests."""

import json
from pathlib import Path

import tokenizers

from mojax.text.tokenizer import BYTE_OF_LETTER, Tokenizer

# Neither byte occurs in UTF-8, so the whole tokenizer fits 256 ids and still encodes any text.
BOS, EOS = 0xC0, 0xC1
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message.role }}: {{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


def write_tokenizer(
    folder, *, chat_template=CHAT_TEMPLATE, add_bos=True, pieces=(), added=(), **settings
):
    """Write tokenizer files into `folder`, and return it.

    A byte's id is its value; `<s>` is BOS and `</s>` is EOS. `pieces` are further ASCII tokens,
    with ids from 256, which decode but are never chosen in encoding. `added` tokens follow them.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    letters = {byte: letter for letter, byte in BYTE_OF_LETTER.items()}
    spellings = letters | {BOS: "<s>", EOS: "</s>"}
    for index, piece in enumerate(pieces):
        spellings[256 + index] = "".join(letters[byte] for byte in piece.encode())
    vocabulary = {spelling: token_id for token_id, spelling in spellings.items()}

    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    backend.add_tokens(list(added))
    if add_bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", BOS)]
        )
    backend.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": chat_template} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def from_backend(backend, folder, **settings):
    """A `Tokenizer` from one of the tokenizers library's."""
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return Tokenizer.from_folder(folder)


def sentencepiece(words=(), *, legacy=False):
    """A tokenizer like Mixtral's: a mark for spaces and before a text, and bytes for the rest."""
    spellings = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"ab"]
    merges = [(word[:-1], word[-1]) for word in words]
    vocabulary = {spelling: i for i, spelling in enumerate([*spellings, *words])}
    model = tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    if legacy:
        stages = tokenizers.normalizers
        backend.normalizer = stages.Sequence([stages.Prepend("▁"), stages.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace("▁", "first", split=False)
    stages = tokenizers.decoders
    backend.decoder = stages.Sequence(
        [stages.Replace("▁", " "), stages.ByteFallback(), stages.Fuse(), stages.Strip(" ", 1, 0)]
    )
    backend.add_special_tokens(spellings[:3])
    return backend
