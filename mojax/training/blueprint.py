"""What memory.py imports from model_spec.py, under its earlier name."""

from mojax.training.model_spec import ModelSpec

Blueprint = ModelSpec
