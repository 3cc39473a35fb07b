"""These tests trace on virtual CPU devices, which here pass for H100s."""

import jax
import pytest

from pallas_kernels import dispatch, mosaic
from tests.h100 import H100


@pytest.fixture(autouse=True, scope="package")
def devices_pass_for_h100s():
    pytest.importorskip("jax_plugins.xla_cuda13", reason="needs JAX's CUDA plugin, but no GPU")
    if jax.default_backend() != "cpu":
        pytest.skip("needs virtual devices: set JAX_PLATFORMS=cpu")
    with pytest.MonkeyPatch.context() as patch:
        for module in dispatch, mosaic:
            patch.setattr(module, "target_device", lambda: H100)
        jax.clear_caches()  # a trace keeps the kernels that were chosen for it
        yield
    jax.clear_caches()
