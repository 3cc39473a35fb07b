import jax
import pytest

FLAG = "jax_disable_most_optimizations"


@pytest.fixture(scope="module", autouse=True)
def quick_compilation():
    """Tiny steps run in no time, but optimizing them would take half of these tests'."""
    before = jax.config.read(FLAG)
    jax.config.update(FLAG, True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(FLAG.upper(), "1")  # for subprocesses, whose losses must be the same
        yield
    jax.config.update(FLAG, before)
