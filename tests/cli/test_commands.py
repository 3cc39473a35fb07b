import dataclasses
import functools
import inspect
import io
import json
import re

import pytest

import mojax
from mojax import streams
from mojax.cli import main
from mojax.cli.flags import EngineFlags
from mojax.questions import ask
from tests.cli.tiny import LIMIT_OPTIONS, LIMITS, write_model
from tests.server.simulated import CALLS, THOUGHT, WORDS, SimulatedLLM
from tests.text.tiny import BOS, EOS

ALWAYS_A = ["--logit-bias", "65=100", "--max-tokens", "3"]
LLM = mojax.LLM


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(write_model(tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def shared_llm(folder):
    return LLM(folder, load_format="dummy", dtype="bfloat16", **LIMITS)


@pytest.fixture
def prompts(shared_llm, monkeypatch):
    """Has the commands use one compiled engine, and collects the prompts that they stream."""
    seen = []

    def stream(method, prompt, params, **options):
        seen.append(prompt)
        return method(shared_llm, prompt, params, **options)

    for name in "stream", "stream_parts":
        monkeypatch.setattr(shared_llm, name, functools.partial(stream, getattr(LLM, name)))
    monkeypatch.setattr(mojax, "LLM", lambda *arguments, **options: shared_llm)
    return seen


def type_in(monkeypatch, text, *, terminal=False):
    stdin = io.StringIO(text)
    stdin.isatty = lambda: terminal
    monkeypatch.setattr("sys.stdin", stdin)


def turns(messages):
    return [f"{message['role']}: {message['content']}" for message in messages]


def test_every_engine_argument_is_an_option():
    options = {field.name for field in dataclasses.fields(EngineFlags)}
    set_by_commands = {"model", "progress", "skip_tokenizer_init"}
    assert options == set(inspect.signature(LLM).parameters) - set_by_commands


def test_generate_keeps_stdout_for_the_answer(folder, prompts, capsys):
    assert main(["generate", folder, "[red]Hi", "--system", "Be brief", *ALWAYS_A]) == 0
    out, err = capsys.readouterr()
    assert out == "AAA\n"
    assert re.fullmatch(r"3 tokens \(the --max-tokens limit\), \d+\.\d tok/s\n", err)
    assert turns(prompts[0]) == ["system: Be brief", "user: [red]Hi"]


def test_raw_prompt_from_stdin(folder, prompts, monkeypatch):
    type_in(monkeypatch, "\ufeffone\r\ntwo\r\n")
    assert main(["generate", folder, "-", "--raw", *ALWAYS_A]) == 0
    assert prompts == ["one\ntwo"]


def test_stop_string_can_leave_no_text(folder, prompts, capsys):
    assert main(["generate", folder, "Hi", "--stop", "AA", "--stop", "B", *ALWAYS_A]) == 0
    out, err = capsys.readouterr()
    assert (out, err.split(",")[0]) == ("", "2 tokens")


def test_json_has_every_answer_and_its_logprobs(folder, prompts, capsys):
    assert main(["generate", folder, "Hi", "--json", "--n=2", "--logprobs=0", *ALWAYS_A]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["prompt_token_ids"] == [BOS, *b"user: Hi", EOS, *b"assistant: "]
    assert [output["text"] for output in result["outputs"]] == ["AAA", "AAA"]
    assert [list(entry) for entry in result["outputs"][1]["logprobs"]] == [["65"]] * 3


@pytest.mark.slow
def test_json_has_the_routed_experts(folder, capsys):
    arguments = ["Hi", "--raw", "--json", "--enable-return-routed-experts", *ALWAYS_A]
    assert main(["generate", folder, *arguments, "--load-format=dummy", *LIMIT_OPTIONS]) == 0
    result = json.loads(capsys.readouterr().out)
    experts = result["outputs"][0]["routed_experts"]
    assert [len(experts), len(experts[0][0])] == [len(result["prompt_token_ids"]) + 2, 2]


def test_chat_remembers_until_cleared(folder, prompts, monkeypatch, capsys):
    type_in(monkeypatch, "one\n\ntwo\n/clear\nthree\n/exit\nfour\n")
    assert main(["chat", folder, "--system", "S", *ALWAYS_A]) == 0
    assert capsys.readouterr().out == "AAA\n" * 3
    assert [turns(messages) for messages in prompts] == [
        ["system: S", "user: one"],
        ["system: S", "user: one", "assistant: AAA", "user: two"],
        ["system: S", "user: three"],
    ]


@pytest.mark.parametrize("terminal", [True, False])
def test_overlong_turn_ends_only_a_scripted_chat(folder, prompts, monkeypatch, capsys, terminal):
    type_in(monkeypatch, "x" * 200 + "\nHi\n", terminal=terminal)
    assert main(["chat", folder, *ALWAYS_A]) == (0 if terminal else 1)
    assert re.search(r"^error: .*128", capsys.readouterr().err, re.MULTILINE)
    assert [turns(messages) for messages in prompts[1:]] == ([["user: Hi"]] if terminal else [])


def test_ctrl_c_drops_an_answer_and_the_chat_goes_on(folder, prompts, shared_llm, monkeypatch):
    class Stdout(io.StringIO):
        def write(self, text):
            if text == "A" and len(prompts) == 1:
                raise KeyboardInterrupt
            return super().write(text)

    type_in(monkeypatch, "one\ntwo\n", terminal=True)
    monkeypatch.setattr("sys.stdout", Stdout())
    assert main(["chat", folder, *ALWAYS_A]) == 0
    assert [turns(messages) for messages in prompts] == [["user: one"], ["user: two"]]
    assert shared_llm.stats()["free_pages"] == shared_llm.stats()["total_pages"]


def test_chat_shows_thoughts_apart_and_takes_the_results_of_calls(tmp_path, monkeypatch, capsys):
    llm = SimulatedLLM(family="qwen", step_ms=0)

    def stream_parts(messages, params, **options):
        return streams.parts(llm.engine, ask(messages, params, llm.engine.tokenizer, options))

    llm.stream_parts = stream_parts
    monkeypatch.setattr(mojax, "LLM", lambda *arguments, **options: llm)
    (tools := tmp_path / "tools.json").write_text('[{"name": "weather"}]', encoding="utf-16")
    type_in(monkeypatch, "Is it warm?\nhot\ncold\n")
    assert main(["chat", "model", "--tools", str(tools), "--reasoning-effort", "high"]) == 0
    out, err = capsys.readouterr()
    words, *calls, answer = out.splitlines()
    assert (words, answer, err.count(f"{THOUGHT}\n")) == (WORDS, "It is hot and cold.", 2)
    assert [(call["name"], call["arguments"]) for call in map(json.loads, calls)] == CALLS


def test_chat_needs_a_template(tmp_path, capsys):
    write_model(tmp_path, chat_template=None)
    assert main(["chat", str(tmp_path), "--load-format", "dummy"]) == 1
    assert "has no chat template" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Hi"], "safetensors"),
        ([""], "prompt is empty"),
        (["Hi", "--temperature=-1"], "temperature"),
        (["Hi", "--logit-bias", "[bold]"], "ID=BIAS, such as 13=-5.0, got '[bold]'"),
        (["Hi", "--n=2"], "need --json"),
        (["Hi", "--raw", "--system", "S"], "--raw"),
        (["Hi", "--raw", "--reasoning-effort", "low"], "--raw"),
        (["Hi", "--reasoning-effort", "huge"], "reasoning_effort must be"),
        (["Hi", "--tools", __file__], "test_commands.py: Expecting value"),
        (["Hi", "--tools", "missing.json"], "missing.json"),
        (["Hi", "--max-num-seqs=0"], "max_num_seqs"),
        (["Hi", "--implementation=mosaic"], "'mosaic' needs a Hopper GPU"),
    ],
)
def test_errors_are_one_line(folder, capsys, arguments, message):
    assert main(["generate", folder, *arguments]) == 1
    out, err = capsys.readouterr()
    [line] = err.splitlines()
    assert not out and line.startswith("error: ") and message in line
