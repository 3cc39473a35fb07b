"""What speeds up lowering leaves the programs and the process as they were."""

import gc
import sys
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

from mojax.engine import lowering


def trace():
    return jax.jit(jnp.sin).trace(jax.ShapeDtypeStruct((4,), jnp.float32))


def test_the_program_is_the_same():
    assert lowering.lower(trace).as_text() == trace().lower().as_text()


def test_the_collector_runs_again_after_an_interrupt():
    with pytest.raises(KeyboardInterrupt), lowering.without_collection():
        assert not gc.isenabled()
        raise KeyboardInterrupt
    assert gc.isenabled()


def test_a_collector_that_was_off_stays_off():
    with lowering.without_collection():
        with lowering.without_collection():
            pass
        assert not gc.isenabled()


def test_a_pause_that_began_in_another_threads_does_not_outlast_it(monkeypatch):
    other = lowering.without_collection()
    other.__enter__()

    def other_ends_meanwhile():
        other.__exit__(None, None, None)
        return False

    with monkeypatch.context() as patch:
        patch.setattr(gc, "isenabled", other_ends_meanwhile)
        with lowering.without_collection():
            pass
    assert gc.isenabled()


def test_ptxas_is_asked_for_its_version_once(monkeypatch):
    ask = mock.Mock(return_value=90)
    extension = SimpleNamespace(_get_ptxas_isa_version=ask)
    bindings = SimpleNamespace(_mosaic_gpu_ext=extension)
    monkeypatch.setitem(sys.modules, "jax._src.lib.mosaic_gpu", bindings)
    lowering._remember_ptx_version.__wrapped__()
    assert [extension._get_ptxas_isa_version() for _ in range(2)] == [90, 90]
    assert ask.call_count == 1


@pytest.mark.parametrize("bindings", [None, SimpleNamespace(_mosaic_gpu_ext=SimpleNamespace())])
def test_jax_may_lack_the_bindings(bindings, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax._src.lib.mosaic_gpu", bindings)
    lowering._remember_ptx_version.__wrapped__()
