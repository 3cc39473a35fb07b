import codecs
from concurrent.futures import ThreadPoolExecutor, wait

import jax.numpy as jnp
import numpy as np
import pytest
import tokenizers

from mojax.text import Tokenizer
from tests.text.tiny import BOS, EOS, write_tokenizer


def test_round_trip(tmp_path):
    tokenizer = Tokenizer.from_folder(write_tokenizer(tmp_path))
    text = "é 🌶\r\n\0\xad"
    assert tokenizer.encode(text) == [BOS, *text.encode()]
    assert tokenizer.encode(text, add_special_tokens=False) == list(text.encode())
    assert tokenizer.decode(np.array(tokenizer.encode(text))) == f"<s>{text}"
    assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text


def test_decode_takes_arrays_and_single_ids(tmp_path):
    tokenizer = Tokenizer.from_folder(write_tokenizer(tmp_path))
    ids = jnp.array([97, 98])
    assert [tokenizer.decode(each) for each in (ids, list(ids), ids[0], 98)] == [
        "ab",
        "ab",
        "a",
        "b",
    ]
    with pytest.raises(ValueError, match=r"ids must be .* got \[\[97\]\]"):
        tokenizer.decode([[97]])


def test_ids_beyond_the_vocabulary_decode_to_nothing(tmp_path):
    tokenizer = Tokenizer.from_folder(write_tokenizer(tmp_path))
    assert tokenizer.decode([256, ord("a"), 2**40, -1]) == "a"


@pytest.mark.parametrize(
    ("saved", "token_id"), [("</s>", EOS), ({"content": "</s>"}, EOS), (None, None)]
)
def test_eos_spellings(tmp_path, saved, token_id):
    write_tokenizer(tmp_path, eos_token=saved)
    assert Tokenizer.from_folder(tmp_path).eos_token_id == token_id


def test_tokenizer_json_alone_decides_about_bos(tmp_path):
    write_tokenizer(tmp_path, add_bos=False, add_bos_token=True)
    assert Tokenizer.from_folder(tmp_path).encode("a") == [ord("a")]


def test_saved_truncation_and_padding_are_ignored(tmp_path):
    path = str(write_tokenizer(tmp_path) / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(path)
    backend.enable_truncation(2)
    backend.enable_padding(length=9)
    backend.save(path)
    assert Tokenizer.from_folder(tmp_path).encode("abcd") == [BOS, *b"abcd"]


def test_files_with_bom_and_crlf(tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("a\n{% if true %}\nb{% endif %}")
    for path in tmp_path.iterdir():
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    chat = [{"role": "user", "content": ""}]
    assert Tokenizer.from_folder(tmp_path).apply_chat_template(chat) == list(b"a\nb")


def test_missing_tokenizer(tmp_path):
    assert not Tokenizer.exists(tmp_path)
    with pytest.raises(OSError, match=r"no tokenizer\.json"):
        Tokenizer.from_folder(tmp_path)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("content", [b'{"a": ', b"[]", b"\xff\xfe"])
def test_broken_file_is_named(tmp_path, name, content):
    (write_tokenizer(tmp_path) / name).write_bytes(content)
    with pytest.raises(ValueError, match=name):
        Tokenizer.from_folder(tmp_path)


@pytest.mark.parametrize(("text", "message"), [("a\udcff", "character 1"), (b"a", "a string")])
def test_bad_text(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        Tokenizer.from_folder(write_tokenizer(tmp_path)).encode(text)


def test_other_threads_run_while_a_text_is_encoded(tmp_path):
    tokenizer, turns = Tokenizer.from_folder(write_tokenizer(tmp_path)), 0
    with ThreadPoolExecutor(1) as pool:
        ids = pool.submit(tokenizer.encode, "word " * 100_000)
        while not wait([ids], timeout=0.001).done:
            turns += 1
    assert len(ids.result()) == 500_001 and turns > 10
