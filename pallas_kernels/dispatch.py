"""Choosing between an operation's Mosaic kernel and its XLA path, and checking its arguments."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax.extend.backend import get_default_device

type Implementation = Literal["auto", "mosaic", "xla", "interpret"]
IMPLEMENTATIONS: tuple[str, ...] = get_args(Implementation.__value__)

MAX_GRID = 65535  # CUDA's limit on each axis of a kernel's grid but the last

logger = logging.getLogger("pallas_kernels")


class Choice(NamedTuple):
    """The implementation that an operation got, and why."""

    operation: str
    implementation: str
    reason: str


class Gradient(NamedTuple):
    """A kernel's own reverse derivative, as for `jax.custom_vjp`. Both take `interpret=`."""

    forward: Callable[..., tuple[Any, Any]]  # (*arrays) -> the result, and the arrays to save
    backward: Callable[..., tuple[Any, ...]]  # (saved, cotangent) -> one each; None for integers


_recorded: ContextVar[list[Choice] | None] = ContextVar("recorded", default=None)


@contextlib.contextmanager
def record_choices() -> Iterator[list[Choice]]:
    """Collect the choices made while tracing."""
    choices: list[Choice] = []
    token = _recorded.set(choices)
    try:
        yield choices
    finally:
        _recorded.reset(token)


def report(choice: Choice) -> None:
    """Log a choice the first time, and pass it to `record_choices`."""
    _log_once(choice)
    if (choices := _recorded.get()) is not None:
        choices.append(choice)


def target_device() -> Any:
    """The device being traced for: the abstract mesh's if it names one, else the default."""
    return jax.sharding.get_abstract_mesh().abstract_device or get_default_device()


def is_hopper(device: Any) -> bool:
    """Whether Mosaic's kernels run on this device, be it real or abstract."""
    if capability := getattr(device, "compute_capability", None):
        return bool(capability == "9.0")
    return any(name in device.device_kind for name in ("H100", "H200", "H800", "H20"))


def check_implementation(implementation: str) -> None:
    if implementation not in IMPLEMENTATIONS:
        raise ValueError(
            f"implementation must be one of {', '.join(IMPLEMENTATIONS)}; got {implementation!r}"
        )


def select[F: Callable[..., Any]](
    operation: str,
    implementation: Implementation,
    *,
    kernel: Callable[..., Any],
    portable: F,
    lacks: str | None,
    slower: str | None = None,
    gradient: Gradient | None = None,
) -> F:
    """Return a function that calls `kernel` or `portable`, which take the same arrays.

    `lacks` says why the kernel cannot take these arguments, and `slower` why `auto` should pass it
    over although it can. Without a `gradient`, the kernel's is that of the portable path.
    CUDA cannot launch an empty grid, so empty arrays always go to `portable`.
    """
    check_implementation(implementation)
    gradient = gradient or Gradient(
        lambda *arrays, interpret: (kernel(*arrays, interpret=interpret), arrays),
        lambda arrays, cotangent, interpret: jax.vjp(portable, *arrays)[1](cotangent),
    )

    def run(*arrays: Any) -> Any:
        if is_empty(arrays):
            choice = Choice(operation, "xla", "an array is empty")
        else:
            choice = _choose(operation, implementation, lacks, slower)
        report(choice)
        if choice.implementation == "xla":
            return portable(*arrays)
        return _call(kernel, gradient, choice.implementation == "interpret", *arrays)

    return run  # type: ignore[return-value]


def _choose(operation: str, implementation: str, lacks: str | None, slower: str | None) -> Choice:
    chosen, reason = implementation, "requested"
    if implementation == "auto":
        device = target_device()
        obstacle = (lacks or slower) if is_hopper(device) else f"{device.device_kind} is not Hopper"
        chosen, reason = ("xla", obstacle) if obstacle else ("mosaic", "Hopper")
    elif lacks and implementation != "xla":
        raise ValueError(f"{operation} has no Mosaic kernel for these arguments: {lacks}")
    return Choice(operation, chosen, reason)


def is_empty(*trees: Any) -> bool:
    """Whether any of these arrays has an axis of size 0."""
    return any(0 in leaf.shape for leaf in jax.tree.leaves(trees))


def _call(kernel: Callable[..., Any], gradient: Gradient, interpret: bool, *arrays: Any) -> Any:
    axes = varying_axes(arrays)

    def typed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            with jax.enable_x64(False):  # The kernels' indices and constants have 32 bits.
                results = function(*arguments, interpret=interpret)
            # A checked `shard_map` takes whatever a kernel returns to be equal on all devices.
            return vary(results, axes)

        return call

    function = jax.custom_vjp(typed(kernel))
    function.defvjp(typed(gradient.forward), typed(gradient.backward))
    return function(*vary(jax.tree.map(_narrow, arrays), axes))


def _narrow(x: jax.Array) -> jax.Array:
    """Such as a float64 bias, which a kernel would add in float32."""
    return x.astype(f"{x.dtype.kind}4") if x.dtype.itemsize == 8 else x


def varying_axes(tree: Any) -> frozenset[str]:
    """The axes of a checked `shard_map` along which any of these arrays differs."""
    types = map(jax.typeof, jax.tree.leaves(tree))
    return frozenset(axis for of in types for axis in of.manual_axis_type.varying)


def vary[T](tree: T, axes: frozenset[str]) -> T:
    """Mark each array as differing along `axes`. Its gradient is summed over the new ones."""

    def mark(x: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - varying_axes(x)))
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(mark, tree)


@functools.cache
def _log_once(choice: Choice) -> None:
    logger.info("%s: %s (%s)", *choice)


def check_shapes(operation: str, **arrays: tuple[jax.Array | None, str]) -> None:
    """Check each array against its axes, such as "tokens 2 width"; equal names mean equal sizes."""
    sizes: dict[str, int] = {}
    for name, (array, spelling) in arrays.items():
        if array is None:
            continue
        axes = spelling.split()
        fits = array.ndim == len(axes) and all(
            size == (int(axis) if axis.isdigit() else sizes.setdefault(axis, size))
            for axis, size in zip(axes, array.shape, strict=True)
        )
        if not fits:
            wanted = ", ".join(f"{a}={sizes[a]}" if a in sizes else a for a in axes)
            raise ValueError(f"{operation}: {name} must be [{wanted}]; got {list(array.shape)}")


def check_same_dtype(operation: str, **arrays: jax.Array) -> None:
    if len({array.dtype for array in arrays.values()}) > 1:
        found = ", ".join(f"{name} is {array.dtype}" for name, array in arrays.items())
        raise ValueError(f"{operation} needs one dtype, but {found}")


def needs_half_precision(*arrays: jax.Array) -> str | None:
    """Why the tensor cores cannot take these arrays, if they cannot."""
    dtypes = sorted({str(array.dtype) for array in arrays})
    if len(dtypes) == 1 and arrays[0].dtype in (jnp.bfloat16, jnp.float16):
        return None
    return f"the kernel takes bfloat16 or float16, not {' with '.join(dtypes)}"


def needs_multiple(multiple: int, **sizes: int) -> str | None:
    """Which of these sizes does not fit the kernel's tiles, if any."""
    for name, size in sizes.items():
        if size % multiple or not size:
            return f"{name} is {size}, not a multiple of {multiple}"
    return None


def needs_at_most(most: int, **sizes: int) -> str | None:
    """Which of these sizes is too large for the kernel, if any."""
    for name, size in sizes.items():
        if size > most:
            return f"{size} {name} exceed {most}"
    return None
