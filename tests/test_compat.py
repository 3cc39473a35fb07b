"""Process-wide settings, each in a fresh process."""

import os
import subprocess
import sys
from pathlib import Path

from mojax.engine.backend import POOL_VARIABLE


def run(script, cache_home, **settings):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("XLA_", "JAX_"))}
    env = inherited | {"JAX_PLATFORMS": "cpu", "XDG_CACHE_HOME": str(cache_home), **settings}
    command, root = [sys.executable, "-c", script], Path(__file__).parents[2]
    result = subprocess.run(command, env=env, cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_imports_start_no_backend_so_the_pool_can_still_be_sized(tmp_path):
    script = """
import os, psutil, sys, types, mojax, mojax.engine.engine
psutil.virtual_memory = lambda: types.SimpleNamespace(total=256 * 2**30)
mojax.SamplingParams()
print("jax" in sys.modules)
mojax.LLM, mojax.load, mojax.models.Decoder
from mojax.engine import backend
backend.prepare(0.9)
print(backend.pool_share(), os.environ[backend.PINNED_VARIABLE])
"""
    assert run(script, tmp_path) == ["False", "0.9", "179"]


def test_a_running_backend_keeps_its_pool_and_gains_the_compilation_cache(tmp_path):
    script = """
import jax
from mojax.engine import backend
jax.jit(lambda x: x + 1)(1)
backend.prepare()
jax.jit(lambda x: x * 3)(1)
print(backend.pool_share())
"""
    assert run(script, tmp_path, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0") == ["0.75"]
    assert list((tmp_path / "mojax" / "xla").iterdir())


def test_the_users_settings_stand(tmp_path):
    script = """
import jax
from mojax.engine import backend
backend.prepare()
print(backend.pool_share(), jax.config.jax_compilation_cache_dir)
"""
    settings = {POOL_VARIABLE: "0.3", "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "own")}
    assert run(script, tmp_path, **settings) == ["0.3", str(tmp_path / "own")]
    assert not (tmp_path / "mojax").exists()
