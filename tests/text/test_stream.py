import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from mojax.text import TextStream, Tokenizer
from tests.text.tiny import BOS, EOS, write_tokenizer

XA, CY, ABCD = 256, 257, 258


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    return Tokenizer.from_folder(write_tokenizer(folder, pieces=["xa", "cy", "abcd"]))


def pieces(stream, ids):
    result = [stream.push(token_id) for token_id in ids] + [stream.finish()]
    assert "".join(result) == stream.text
    return result


@pytest.mark.parametrize(("split", "text"), [*((n, "🌶b") for n in (1, 2, 3, 4)), (5, "b"), (6, "")])
def test_prompt_may_end_inside_a_character(tokenizer, split, text):
    ids = list("a🌶b".encode())
    assert "".join(pieces(TextStream(tokenizer, ids[:split]), ids[split:])) == text


def test_invalid_bytes_do_not_stall_the_stream(tokenizer):
    stream = TextStream(tokenizer, [BOS], stop=["end"])
    assert pieces(stream, [0xFF] * 2000) == ["\ufffd"] * 2000 + [""]


def test_real_replacement_character_is_released_at_once(tokenizer):
    assert pieces(TextStream(tokenizer, []), "\ufffd".encode()) == ["", "", "\ufffd", ""]


def test_unfinished_character_is_flushed(tokenizer):
    assert pieces(TextStream(tokenizer, []), "a🌶".encode()[:3]) == ["a", "", "", "\ufffd"]


def test_start_of_a_stop_string_is_never_shown(tokenizer):
    stream = TextStream(tokenizer, [], stop=["abc"])
    assert pieces(stream, [XA, ord("b"), CY, ord("z")]) == ["x", "", "", "", ""]
    assert stream.stop_reason == "abc"


def test_held_text_is_released_at_the_end(tokenizer):
    stream = TextStream(tokenizer, [], stop=["abc"])
    assert pieces(stream, [XA, ord("b")]) == ["x", "", "ab"]
    assert stream.stop_reason is None


@pytest.mark.parametrize("ids", [[ABCD], b"abcd"])
def test_first_stop_string_to_complete_wins_however_the_text_is_split(tokenizer, ids):
    stream = TextStream(tokenizer, [], stop=["abcd", "bc"])
    pieces(stream, ids)
    assert (stream.text, stream.stop_reason) == ("a", "bc")


def test_stop_string_does_not_reach_into_the_prompt(tokenizer):
    assert "".join(pieces(TextStream(tokenizer, list(b"a"), stop=["ab"]), b"bb")) == "bb"


def test_unchecked_stop_string_stays_text(tokenizer):
    stream = TextStream(tokenizer, [], stop=["a", "ab"])
    stream.push(ord("a"), check_stop=False)
    pieces_after = [stream.push(byte) for byte in b"ca"]
    assert (pieces_after, stream.stop_reason) == (["ac", ""], "a")


@pytest.mark.parametrize(("skip", "text"), [(True, "ab"), (False, "a</s>b")])
def test_special_and_unknown_ids(tokenizer, skip, text):
    stream = TextStream(tokenizer, [9999], skip_special_tokens=skip)
    assert "".join(pieces(stream, [ord("a"), EOS, 9999, ord("b")])) == text


@settings(derandomize=True, deadline=None, database=None)
@given(ids=st.lists(st.integers(0, 270)), skip=st.booleans())
def test_stream_equals_decode(tokenizer, ids, skip):
    stream = TextStream(tokenizer, [], skip_special_tokens=skip)
    assert "".join(pieces(stream, ids)) == tokenizer.decode(ids, skip_special_tokens=skip)


@settings(derandomize=True, deadline=None, database=None)
@given(text=st.text("abé"), stop=st.text("abé", min_size=1, max_size=4))
def test_text_ends_before_the_first_stop_string(tokenizer, text, stop):
    stream = TextStream(tokenizer, [], stop=[stop])
    assert "".join(pieces(stream, text.encode())) == text.partition(stop)[0]
    assert stream.stop_reason == (stop if stop in text else None)


def test_sentencepiece_keeps_spaces_and_joins_fallback_bytes():
    spellings = ["▁Hello", "▁world", "<0xC3>", "<0xA9>", "!"]
    vocabulary = {spelling: index for index, spelling in enumerate(spellings)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    stages = tokenizers.decoders
    backend.decoder = stages.Sequence(
        [stages.Replace("▁", " "), stages.ByteFallback(), stages.Fuse(), stages.Strip(" ", 1, 0)]
    )
    tokenizer = Tokenizer(backend, {}, {})
    assert pieces(TextStream(tokenizer, [0]), [1, 2, 3, 4]) == [" world", "", "é", "!", ""]
    assert tokenizer.decode(range(5)) == "Hello worldé!"
