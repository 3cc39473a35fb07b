"""Pausing the garbage collector for lowering leaves the process as it was."""

import gc

import pytest

from mojax.engine.compile import executables


def test_the_collector_runs_again_after_an_interrupt():
    with pytest.raises(KeyboardInterrupt), executables.without_collection():
        assert not gc.isenabled()
        raise KeyboardInterrupt
    assert gc.isenabled()


def test_a_collector_that_was_off_stays_off():
    with executables.without_collection():
        with executables.without_collection():
            pass
        assert not gc.isenabled()


def test_a_pause_that_began_in_another_threads_does_not_outlast_it(monkeypatch):
    other = executables.without_collection()
    other.__enter__()

    def other_ends_meanwhile():
        other.__exit__(None, None, None)
        return False

    with monkeypatch.context() as patch:
        patch.setattr(gc, "isenabled", other_ends_meanwhile)
        with executables.without_collection():
            pass
    assert gc.isenabled()
