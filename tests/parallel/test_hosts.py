"""Two real processes on loopback, with two devices each.

The cases share a compilation cache, so the second is also a second start.
"""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from tests.parallel import host


@pytest.mark.slow
@pytest.mark.parametrize("lost", [0, 1])
def test_two_hosts_answer_as_one_and_a_lost_one_ends_the_other(lost, monkeypatch, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    settings = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "2",
        "LOST_RANK": str(lost),
    }
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | settings}
    files, hosts = [tmp_path / f"{rank}.jsonl" for rank in range(2)], []
    try:
        for rank, file in enumerate(files):
            command = [sys.executable, "-m", host.__name__, str(port), str(rank), file]
            hosts.append(subprocess.Popen(command, **options))
        monkeypatch.setattr("mojax.engine.sizing.CPU_LADDER", ())
        alone = host.engine()
        wanted = host.answers(alone)
        for process in hosts:
            process.wait(timeout=200)
    finally:
        for process in hosts:
            process.kill()

    experts = sum(leaf.size for leaf in jax.tree.leaves(alone.model) if leaf.ndim > 2)
    for file in files:
        events = list(map(json.loads, file.read_text().splitlines()))
        assert [*events[:2], *events[10:]] == [[[0, 0], [1, 1]], experts // 2, wanted, "fp8"]
        assert all("every host must give the same prompts" in event for event in events[2:4])
        assert "need 4 devices, but there are only 2" in events[4]
        assert "every host must give the same weights" in events[5]
        causes = "must be a Decoder", "as bfloat16", "max_num_seqs must be", "needs a tokenizer"
        for event, cause in zip(events[6:10], causes, strict=True):
            assert "host 1 refused" in event and cause in event
    assert hosts[lost].returncode == 9 and hosts[1 - lost].returncode != 0
