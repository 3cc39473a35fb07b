import pytest

from mojax.bench import definitions


@pytest.fixture(autouse=True)
def small_workloads(monkeypatch):
    """The real workloads, at sizes that take a moment on a CPU."""
    sizes = {
        "DECODE_PROMPTS": {1: 8, 4: 4},
        "DECODE_LENGTHS": (2, 34),
        "PREFILL_PROMPT": 32,
        "THROUGHPUT_REQUESTS": 6,
        "THROUGHPUT_LENGTHS": (2, 12),
        "SAMPLING_BATCHES": (1, 4),
    }
    for name, size in sizes.items():
        monkeypatch.setattr(definitions, name, size)
