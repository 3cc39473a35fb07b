"""What memory.py imports from optimizer_state.py, under that file's earlier name."""

from mojax.training.optimizer_state import HOST_MEMORY, MasterState

__all__ = ["HOST_MEMORY", "MasterState"]
