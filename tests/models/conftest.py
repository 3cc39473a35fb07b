import jax
import pytest


@pytest.fixture(autouse=True, scope="package")
def quick_compilation():
    """These models run for microseconds, so optimizing their programs is time lost."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
