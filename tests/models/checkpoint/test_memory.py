"""A model that does not fit is refused before loading, with the arguments that would help."""

import re
from types import SimpleNamespace

import pytest

from mojax.models.checkpoint import load, memory, read_outline
from tests import fixtures
from tests.models.helpers import write_config

MIXTRAL = fixtures.FOLDER.parent / "configs" / "mixtral-8x7b"


@pytest.fixture
def h100(monkeypatch):
    stats = {"bytes_limit": 78e9, "bytes_in_use": 1e9}
    gpu = SimpleNamespace(platform="gpu", device_kind="H100", memory_stats=lambda: stats)
    monkeypatch.setattr(memory, "default_device", lambda: gpu)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=80e9))
    monkeypatch.delenv(memory.PINNED_VARIABLE, raising=False)


def test_on_the_host(tmp_path, monkeypatch):
    write_config(tmp_path, "llama", vocab_size=10**9)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=200e9))
    message = r"256.0 GB in float32, but only 200.0 GB .* fit with dtype='bfloat16' \(128.0 GB\)$"
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_on_a_gpu_the_advice_is_good(h100):
    message = (
        "93.4 GB in bfloat16, but only 77.0 GB .* 78.0 GB on the H100; XLA_PYTHON_CLIENT_MEM.* "
        r"quantization='fp8' \(47.0 GB\), or cpu_offload_gb=.*, or tensor_parallel_size=2 \(46.7"
    )
    with pytest.raises(ValueError, match=message) as refusal:
        load(MIXTRAL, load_format="dummy")
    gb = float(re.search(r"cpu_offload_gb=([\d.]+)", str(refusal.value))[1])
    model = read_outline(MIXTRAL, cpu_offload_gb=gb)
    memory.check_fits("it", model)
    assert memory.offloaded_bytes(model) == pytest.approx(gb * 1e9, abs=1e8)


@pytest.mark.parametrize(
    ("gb", "message"),
    [
        (10, "87.8 GB in bfloat16 beside the 11.3 GB offloaded, but only 77.0 GB"),
        (70, "70.5 GB of pinned host memory, but JAX's limit is 68.7 GB; set XLA_PJRT_GPU_HOST"),
        (1000, "asks for 90.2 GB, but the host has only 80.0 GB free"),
    ],
)
def test_too_little_or_too_much_offload(h100, gb, message):
    with pytest.raises(ValueError, match=message):
        load(MIXTRAL, load_format="dummy", cpu_offload_gb=gb)
