"""A tiny byte-level tokenizer for tests."""

import json
from pathlib import Path

import tokenizers

from mojax.text.tokenizer import BYTE_OF_LETTER

# Neither byte occurs in UTF-8, so the whole tokenizer fits 256 ids and still encodes any text.
BOS, EOS = 0xC0, 0xC1
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message.role }}: {{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


def write_tokenizer(folder, *, chat_template=CHAT_TEMPLATE, add_bos=True, pieces=(), **settings):
    """Write tokenizer files into `folder`, and return it.

    A byte's id is its value; `<s>` is BOS and `</s>` is EOS. `pieces` are further ASCII tokens,
    with ids from 256, which decode but are never chosen in encoding.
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
    if add_bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", BOS)]
        )
    backend.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": chat_template} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
