"""Finding a program's Mosaic kernels, to compile them ahead of it."""

import hashlib
import logging

import jax
import jax.numpy as jnp
import pytest

from mojax.engine.compile import precompile
from pallas_kernels import softmax


def lowered(implementation):
    def program(*arrays):
        return [softmax(x, implementation=implementation) for x in arrays]

    shapes = [jax.ShapeDtypeStruct((8, width), jnp.bfloat16) for width in (512, 1024)]
    return jax.jit(program).trace(*shapes).lower(lowering_platforms=("cuda",))


def test_the_xla_path_has_no_kernels():
    assert precompile.find(lowered("xla")) == []


@pytest.mark.lowering
def test_each_kernel_is_found_whole():
    found = precompile.find(lowered("mosaic"))
    assert len(found) == 2
    for kernel in found:
        assert kernel["kernel_hash"] == hashlib.sha256(kernel["module"]).digest()


@pytest.mark.lowering
def test_a_kernel_that_cannot_compile_is_left_to_its_program(caplog):
    kernel, _ = precompile.find(lowered("mosaic"))
    with caplog.at_level(logging.DEBUG, "mojax"):
        precompile.precompile(kernel, jax.devices("cpu")[0])
    assert "mosaic_gpu_v2" in caplog.text


@pytest.mark.gpu
def test_a_kernel_compiles_alone(caplog):
    """A failure would only be logged, and every cold start be slower."""
    kernel, _ = precompile.find(lowered("mosaic"))
    with caplog.at_level(logging.DEBUG, "mojax"):
        precompile.precompile(kernel, jax.devices()[0])
    assert [record for record in caplog.records if record.name == "mojax"] == []
