"""Answers under a grammar or another mask. The model is random, so it tries every way out."""

import json
import math
import re
from collections import Counter
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from scipy import stats

from mojax import SamplingParams, matchers
from mojax import StructuredOutputsParams as Structured
from mojax.engine import sizing
from tests.llm.helpers import greedy, make_llm, plain_logprobs, tokens_of
from tests.text.tiny import EOS

SCHEMA = {
    "type": "object",
    "properties": {
        "é": {"type": "string", "maxLength": 3},
        "n": {"type": "array", "items": {"enum": [1, None]}, "maxItems": 2},
    },
    "required": ["é", "n"],
    "additionalProperties": False,
}
TIGHT = Structured(json=SCHEMA, whitespace_pattern="")
DIGITS = list(b"0123456789")


def answers(llm, structured, prompt="Hi", **params):
    params = {"max_tokens": 56, "n": 3, "seed": 0} | params
    [result] = llm.generate(prompt, SamplingParams(structured_outputs=structured, **params))
    return result.outputs


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"temperature": 0},
        {"top_k": 3, "top_p": 0.8, "min_p": 0.1},
        {"stop": [",", '"', "}"]},
        {"stop_token_ids": list(b'",}'), "include_stop_str_in_output": True},
        {"min_tokens": 56, "stop_token_ids": list(b'",}')},
        {"ignore_eos": True},
        {"logit_bias": {EOS: 100, 2: 100, 259: 100}, "repetition_penalty": 1.5},
        {"logit_bias": {EOS: -math.inf}, "bad_words": ["1"], "logprobs": 1},
        {"prompt": [65, 0xE2]},  # it ends inside a character
    ],
)
def test_an_answer_meets_its_schema_whatever_else_is_asked(llm, params):
    for output in answers(llm, TIGHT, **params):
        assert output.finish_reason == "stop"
        jsonschema.validate(json.loads(output.text), SCHEMA)


@pytest.mark.parametrize(
    ("structured", "pattern"),
    [
        (Structured(regex=r"\d{2}/[a-c]+\n"), r"[0-9]{2}/[a-c]+\n"),
        (Structured(regex=""), ""),
        (Structured(choice=["a.", "a./\\d é", "<s>", "😀", ""]), r"a\.|a\./\\d é|<s>|😀|"),
        (Structured(choice=[f"n{index}" for index in range(5000)]), r"n\d+"),
        (Structured(grammar='start: "(" start? ")" | "x"'), r"\(*x?\)*"),
        (Structured(grammar='root ::= "go " way\nway ::= "up" | "down"'), "go (up|down)"),
        (Structured(json='{"type": "boolean"}'), "true|false"),
        (Structured(json={"const": [1, 2]}, disable_any_whitespace=True), r"\[1, 2\]"),
    ],
)
def test_each_kind_binds(llm, structured, pattern):
    for output in answers(llm, structured, logit_bias={ord("x"): 2, 10: 3}):
        assert output.finish_reason == "stop" and re.fullmatch(pattern, output.text), output


def test_any_object_has_only_so_much_whitespace(llm):
    [output] = answers(llm, Structured(json_object=True), n=1, logit_bias={32: 99, ord("}"): 50})
    assert output.text == "{" + 40 * " " + "}"


def test_only_the_grammars_end_is_a_stop(llm):
    [whole] = answers(llm, Structured(choice=["abc"]), n=1, max_tokens=3)
    [cut] = answers(llm, Structured(choice=["abc"]), n=1, max_tokens=2)
    assert (whole.finish_reason, cut.finish_reason, cut.text) == ("stop", "length", "ab")
    [stuck] = answers(llm, Structured(choice=["abc"]), n=1, logit_bias={ord("b"): -math.inf})
    assert (stuck.finish_reason, stuck.text) == ("error", "a")


@pytest.mark.parametrize(
    ("params", "text", "reason"),
    [
        ({"stop": ",a"}, "abc,abc,abc,", None),
        ({"stop": "bc"}, "abc,abc,abc,", None),
        ({"stop": ",", "include_stop_str_in_output": True}, "abc,", ","),
        ({"stop": "ab", "min_tokens": 2}, "abc,", "ab"),
        ({"stop_token_ids": [ord("a")]}, "abc,", ord("a")),
        ({"stop_token_ids": [ord("a")], "min_tokens": 5}, "abc,abc,", ord("a")),
        ({"logit_bias": {EOS: 100}}, "abc,", None),
        ({"logit_bias": {EOS: 100}, "min_tokens": 5}, "abc,abc,", None),
        ({"logit_bias": {EOS: 100}, "ignore_eos": True}, "abc,abc,abc,", None),
    ],
)
def test_a_stop_counts_where_the_text_before_it_is_valid(llm, params, text, reason):
    params = {"logit_bias": {ord("a"): 100}} | params
    [output] = answers(llm, Structured(regex="(abc,){1,3}"), n=1, **params)
    assert (output.text, output.finish_reason, output.stop_reason) == (text, "stop", reason)


def test_a_grammar_may_name_the_end_of_sequence_token(llm):
    [output] = answers(llm, Structured(grammar=f'start: "a" <[{EOS}]> "b"?'), n=1)
    assert (output.token_ids, output.text, output.finish_reason) == ([97, EOS], "a", "stop")


def test_greedy_takes_the_best_allowed_token_and_reports_the_models_logprobs(llm, model):
    params = greedy(12, structured_outputs=Structured(regex="[ -~]+"), logprobs=2)
    [result] = llm.generate([5, 6, 7], params)
    [output] = result.outputs
    logprobs = plain_logprobs(model, [5, 6, 7, *output.token_ids])[2:-1]
    assert output.token_ids == (32 + logprobs[:, 32:127].argmax(1)).tolist()
    own = [entry[token] for entry, token in zip(output.logprobs, output.token_ids)]
    assert {entry.rank == 1 for entry in own} == {True, False}  # some stayed, some were redrawn
    expected = logprobs[np.arange(12), output.token_ids]
    np.testing.assert_allclose([entry.logprob for entry in own], expected, atol=1e-4)


@pytest.mark.parametrize("top_k", [0, 3])
def test_draws_follow_the_masked_distribution(llm, model, top_k):
    logprobs = plain_logprobs(model, [5])[0]
    allowed = np.argsort(-logprobs)[1:40:4].tolist()
    params = SamplingParams(allowed_token_ids=allowed, n=500, max_tokens=1, seed=0, top_k=top_k)
    counts = Counter(token for [token] in tokens_of(llm.generate([5], params)))
    kept = allowed[: top_k or None]
    assert set(counts) <= set(kept)
    weights = np.exp(logprobs[kept].astype(np.float64))
    assert stats.chisquare([counts[x] for x in kept], 500 * weights / weights.sum()).pvalue > 1e-3


def test_neighbours_preemption_and_new_weights_change_no_answer(llm, model):
    bound = SamplingParams(structured_outputs=Structured(regex=r"(\d[a-z]){12}"), max_tokens=30)
    params = [replace(bound, seed=1), greedy(24), replace(bound, seed=2, presence_penalty=1)]
    params.append(greedy(24, allowed_token_ids=DIGITS))
    prompts = ["a longer prompt than a step", "b", "c", "d"]
    alone = [tokens_of(llm.generate(*job))[0] for job in zip(prompts, params)]
    before = llm.stats()["preemptions"]
    assert tokens_of(llm.generate(prompts, params)) == alone
    assert llm.stats()["preemptions"] > before and set(alone[3]) <= set(DIGITS)

    pieces = llm.stream(prompts[0], params[0])
    text = next(pieces) + next(pieces)
    llm.update_weights(model)
    assert list((text + "".join(pieces)).encode()) == alone[0]


@pytest.mark.slow
def test_a_launch_takes_several_steps_only_without_masks(llm, model, monkeypatch):
    limits = sizing.fit_limits
    monkeypatch.setattr(
        sizing, "fit_limits", lambda *given: replace(limits(*given), max_steps=8, ladder=())
    )
    params = [greedy(30), greedy(6, structured_outputs=Structured(regex=r"(\d[a-z])+"))]
    wanted = tokens_of(llm.generate(["a", "b"], params))
    assert tokens_of(make_llm(model).generate(["a", "b"], params)) == wanted


def test_bad_words_never_appear(llm):
    params = SamplingParams(allowed_token_ids=list(b"abc "), max_tokens=50, seed=0, n=4)
    texts = [output.text for output in llm.generate("x", params)[0].outputs]
    assert "aa" in "".join(texts) and "c" in "".join(texts)
    params.bad_words += ["aa", "c", "b a"]
    for output in llm.generate("x", params)[0].outputs:
        assert len(output.text) == 50 and not re.search("aa|c|b a", output.text)


def test_a_long_chain_of_references_does_not_overflow_the_stack(llm):
    links = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(20_000)}
    schema = {"$defs": links | {"20000": {"type": "null"}}, "$ref": "#/$defs/0"}
    assert answers(llm, Structured(json=schema), n=1)[0].text == "null"


def nested(depth):
    schema = {}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "exactly one of"),
        ({"regex": "a", "choice": ["a"]}, "exactly one of"),
        ({"json": "{"}, "not a JSON schema"),
        ({"json": {"const": math.nan}}, "not a JSON schema"),
        ({"json": {"type": "word"}}, "word"),
        ({"json": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json": {"const": "a" * 2**20}}, "the limit is 1,048,576"),
        ({"json": nested(200)}, "recursion"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "\ud800"}, "surrogate"),
        ({"regex": 1}, "regex must be a string"),
        ({"choice": []}, "one or more strings"),
        ({"choice": "ab"}, "one or more strings"),
        ({"grammar": "start: other"}, "other"),
        ({"grammar": "start: " + "(" * 5000 + '"a"' + ")" * 5000}, "nest"),
        ({"choice": ["ab"] * 2**19}, "the limit is 1,048,576"),
        ({"grammar": "what"}, "neither Lark"),
    ],
)
def test_a_bad_grammar_is_refused_before_any_step(llm, given, message):
    steps = llm.stats()["steps"]
    with pytest.raises(ValueError, match=message):
        answers(llm, Structured(**given))
    assert llm.stats()["steps"] == steps


def chain(first, link, last, count=9000):
    return "\n".join([first, *(link.format(n, n + 1) for n in range(count)), last.format(count)])


@pytest.mark.parametrize(
    "given",
    [
        {"grammar": chain("start: T0", 'T{}: T{} "a"', 'T{}: "b"')},
        {"grammar": chain("root ::= r0", 'r{} ::= "a" r{}', 'r{} ::= "b"')},
        {"regex": "a?" * 20_000},
        {"json": {"patternProperties": {f"^x{n}_": {"type": "null"} for n in range(3000)}}},
    ],
    ids=["terminals", "GBNF", "regex", "schema"],
)
def test_a_grammar_that_would_take_minutes_is_refused(llm, given, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="too complex"):
        patch.setattr(matchers, "SECONDS", 0.1)
        answers(llm, Structured(**given))
    assert Structured(grammar='root ::= "a"').lark()  # another process takes over


def test_masks_that_need_text_need_a_tokenizer(model):
    llm = make_llm(model, skip_tokenizer_init=True)
    for params in {"structured_outputs": TIGHT}, {"bad_words": ["a"]}:
        with pytest.raises(ValueError, match=f"{next(iter(params))} needs a tokenizer"):
            llm.generate([1], SamplingParams(**params))
