"""Rotary position embedding: the angles by which queries and keys are turned."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from .config import Rope


def rotation(rope: Rope, head_dim: int, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Cosine and sine of each position's angles: float32 `[T, turned pairs]` each."""
    angles = positions.astype(jnp.float32)[..., None] * frequencies(rope, rope.width(head_dim))
    return jnp.cos(angles) * rope.amplitude, jnp.sin(angles) * rope.amplitude


def frequencies(rope: Rope, head_dim: int) -> np.ndarray:
    """Radians a position for each pair of channels: float32 `[head_dim // 2]`.

    Each step rounds to float32, as in transformers. The models were trained with those
    roundings, and a position of 100,000 magnifies a difference in the last bit to 0.01 radians.
    """
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
    # NumPy's float32 power differs from one CPU to the next; the rounded float64 one does not.
    periods = (float(np.float32(rope.theta)) ** exponents.astype(np.float64)).astype(np.float32)
    match rope.kind:
        case "default":
            return 1 / periods
        case "linear":
            return 1 / periods / rope.factor
        case "llama3":
            return _llama3(rope, 1 / periods)
        case "yarn":
            return _yarn(rope, periods)
        case "proportional":
            is_turned = np.arange(len(periods)) < int(rope.fraction * len(periods))
            return is_turned / periods / rope.factor


def _llama3(rope: Rope, plain: np.ndarray) -> np.ndarray:
    """Slow down the channels that turn few times within the original length."""
    wavelengths = 1 / plain * (2 * math.pi)
    turns = 1 / wavelengths * rope.original_length
    low, high = rope.low_freq_factor, rope.high_freq_factor
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return (1 - kept) * plain / rope.factor + kept * plain


def _yarn(rope: Rope, periods: np.ndarray) -> np.ndarray:
    """As llama3, but blending linearly in the channel's index rather than in its turns."""
    pairs = len(periods)

    def channel_that_turns(times: float) -> float:
        return pairs * math.log(rope.original_length / (2 * math.pi * times), rope.theta)

    first, last = channel_that_turns(rope.beta_fast), channel_that_turns(rope.beta_slow)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - np.clip((np.arange(pairs, dtype=np.float32) - first) / (last - first or 1e-3), 0, 1)
    return 1 / (rope.factor * periods) * (1 - kept) + 1 / periods * kept
