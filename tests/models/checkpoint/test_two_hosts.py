"""Loading and saving in two real processes on loopback."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests import fixtures
from tests.models.checkpoint.test_saving import assert_holds
from tests.models.helpers import tensors_of, write_checkpoint, write_config

HOST = """
import json, sys, jax, mojax
from mojax.models.mesh import make_mesh

address, rank, source, folder = sys.argv[1:]
jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
layout = dict(mesh=make_mesh(2, 2), enable_expert_parallel=True, fully_sharded=True)


def attempt(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except (OSError, ValueError) as error:
        kind = "OSError" if isinstance(error, OSError) else "ValueError"
        print("refused", json.dumps(f"{kind}: {error}"))


def fail(done, total):
    raise ValueError("a fault while reading")


for fault in ("absent", "huge", "other", "bare", "scale"):
    attempt(mojax.load, source if rank == "0" else f"{folder}/{fault}", **layout)
attempt(mojax.load, source, progress=fail if rank == "0" else None, quantization="fp8", **layout)
model = mojax.load(source, **layout)
attempt(mojax.save, model, "" if rank == "0" else f"{folder}/saved")
mojax.save(model, f"{folder}/saved")
attempt(mojax.save, model, f"{folder}/saved/config.json")
"""


@pytest.mark.slow
def test_two_hosts_succeed_and_fail_together(tmp_path):
    write_config(tmp_path / "huge", "olmoe", vocab_size=10**12)
    write_config(tmp_path / "bare", "olmoe")
    write_checkpoint(tmp_path / "other", "olmoe", num_experts_per_tok=1)
    scale = {"model.layers.0.self_attn.kv_scale": np.zeros(1, "f")}
    write_checkpoint(tmp_path / "scale", "olmoe", tensors_of("olmoe") | scale)
    with socket.create_server(("127.0.0.1", 0)) as free:
        command = [sys.executable, "-c", HOST, f"127.0.0.1:{free.getsockname()[1]}"]
    options = {
        "env": os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"},
        "cwd": fixtures.FOLDER.parents[1],
        "stdout": subprocess.PIPE,
        "text": True,
    }
    hosts = [
        subprocess.Popen([*command, rank, fixtures.checkpoint("olmoe"), tmp_path], **options)
        for rank in "01"
    ]
    try:
        outputs = [host.communicate(timeout=240)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    causes = ["no folder", "is free", "differ", "has no model.safetensors", "must be above 0"]
    causes += ["a fault while reading", "folder must be a path", "is a file"]
    for output in outputs:
        lines = [line for line in output.splitlines() if line.startswith("refused ")]
        errors = [json.loads(line.removeprefix("refused ")) for line in lines]
        for error, cause in zip(errors, causes, strict=True):
            assert cause in error
        assert errors[-1].startswith("OSError")
    assert "the first host could not save" in outputs[1]
    assert_holds(tmp_path / "saved", "olmoe")
