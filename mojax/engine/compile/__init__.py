"""The engine's compiled programs, made at first use and kept on disk."""

from mojax.engine.compile.executables import Executables, Progress

__all__ = ["Executables", "Progress"]
