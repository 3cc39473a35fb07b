"""What only a real process shows: imports, signals and pipes."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from mojax.cli import COMMANDS
from tests.cli.tiny import LIMIT_OPTIONS, write_model

ROOT = Path(__file__).parents[2]
ENGINE = ["--load-format=dummy", "--dtype=bfloat16", *LIMIT_OPTIONS]


def start(*arguments, **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.Popen([sys.executable, *arguments], cwd=ROOT, text=True, **streams)


@pytest.mark.parametrize("command", [[], *([command.__name__] for command in COMMANDS)], ids=str)
def test_help_does_not_import_jax(command):
    process = start("-X", "importtime", "-m", "mojax", *command, "--help")
    out, err = process.communicate()
    imported = {line.rpartition("|")[2].strip() for line in err.splitlines()}
    assert process.returncode == 0 and out.startswith("Usage: mojax")
    assert "typer" in imported and "jax" not in imported


@pytest.mark.slow
def test_closed_pipe_ends_quietly_after_the_progress_lines(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    model = [write_model(tmp_path, chat_template=None), *ENGINE]
    process = start("-m", "mojax", "generate", *model, "Hi", "--logit-bias=65=100", stdout=writer)
    os.close(writer)
    _, err = process.communicate()
    assert process.returncode == 1
    assert "Loading...\nCompiling...\n" in err
    assert "Traceback" not in err and "pipe" not in err.lower()


def test_ctrl_c_ends_quietly(tmp_path):
    model = [write_model(tmp_path), *ENGINE]
    # A child inherits an ignored SIGINT, which is what a shell gives its background jobs.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = start("-m", "mojax", "chat", *model, stdin=subprocess.PIPE)
    signal.signal(signal.SIGINT, previous)
    with process:
        next(line for line in process.stderr if "/exit" in line)
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=120) == 130
        assert "Traceback" not in process.stderr.read()
