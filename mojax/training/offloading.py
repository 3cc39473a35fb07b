"""Optimizer state in pinned host memory (ZeRO-Offload)."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
import optax
from jax.experimental.compute_on import compute_on
from jax.extend.core import Var
from jax.extend.core.primitives import closed_call_p

from mojax.training.master import with_masters
from mojax.training.optimizer_state import MasterState, Tree, as_plain, as_stored
from mojax.training.pieces import Piece, Program, Values, read, shape_of

Update = Literal["stream", "cpu"]
HOST, DEVICE = jax.memory.Space.Host, jax.memory.Space.Device
BACKLOG = 3  # results may wait on the device up to this many times those of the largest piece


def offload(
    optimizer: optax.GradientTransformation, *, update: Update = "stream"
) -> optax.GradientTransformationExtraArgs:
    """`master_weights(optimizer)`, with the masters and all other state in pinned host memory.

    With `update="stream"` the state passes through the device a parameter at a time. With
    `update="cpu"` it stays where it is: gradients go to the host, and new weights come back.
    Donate the state to the jitted step, or the host has to hold it twice.
    """
    if update not in get_args(Update):
        raise ValueError(f"update must be 'stream' or 'cpu', got {update!r}")
    schedule = _stream if update == "stream" else _compute_on_host
    return with_masters(optimizer, functools.partial(_run, schedule), on_host=True)


def _run(
    schedule: Callable[[list[Piece], Values, set[Var]], None],
    step: Callable[..., tuple[Tree, MasterState]],
    *arguments: Tree,
) -> tuple[Tree, MasterState]:
    """`step(state, grads, params)` in pieces, where all but the state's scalars are on the host."""
    arrays, structure = jax.tree.flatten(arguments)
    state, _, params = arguments
    results = jax.tree.structure((params, state))
    count = len(jax.tree.leaves(state))

    def flat_step(*arrays: jax.Array) -> list[jax.Array]:
        state, grads, params = jax.tree.unflatten(structure, arrays)
        changes, state = step(as_plain(state), grads, params)
        return jax.tree.leaves((changes, as_stored(state)))

    @functools.partial(jax.jit, inline=True)
    def run(*arrays: jax.Array) -> list[jax.Array]:
        on_device = [jax.typeof(array).update(memory_space=DEVICE) for array in arrays]
        program = Program(flat_step, on_device)
        fetched = [var for var in program.inputs[:count] if shape_of(var)]
        stored = {v for v in program.outputs[::-1][:count] if isinstance(v, Var) and shape_of(v)}
        shared, pieces = program.split(fetched, stored)
        values = program.constants | dict(zip(program.inputs, arrays))
        values |= zip(shared.outputs, shared(*(values[var] for var in shared.inputs)))
        # Last layer first, as the backward pass yields them. Unless the shared work needs all the
        # gradients, XLA can then begin while that pass goes on.
        schedule(pieces[::-1], values, {*fetched, *stored})
        outputs = [read(values, atom) for atom in program.outputs]
        first = len(outputs) - count
        return [_move(x, HOST if i >= first and x.ndim else DEVICE) for i, x in enumerate(outputs)]

    return jax.tree.unflatten(results, run(*arrays))


def _stream(pieces: list[Piece], values: Values, on_host: set[Var]) -> None:
    """Compute each piece on the device, and keep both directions of the bus busy.

    XLA runs two copies at a time, and left alone it picks two of the same direction. So copies go
    in turns: one array comes while a result of its size leaves, and barriers order the turns.
    """
    waiting: list[Var] = []  # results that are still on the device
    last: list[Var] = []  # what the previous turn moved

    def turn(coming: list[Var], leaving: list[Var]) -> None:
        _tie(values, [*last, *coming, *leaving])
        values.update({var: jax.device_put(values[var], DEVICE) for var in coming})
        values.update({var: jax.device_put(values[var], HOST) for var in leaving})
        last[:] = [*coming, *leaving]
        waiting[:] = [var for var in waiting if var not in leaving]

    largest = max((_bytes(*on_host.intersection(p.outputs)) for p in pieces), default=0)
    for piece in pieces:
        for var in piece.inputs:
            if var in on_host:
                turn([var], [other for other in waiting if _bytes(other) == _bytes(var)][:1])
        values |= zip(piece.outputs, piece(*(values[var] for var in piece.inputs)))
        waiting += [var for var in piece.outputs if var in on_host]
        while _bytes(*waiting) > BACKLOG * largest:
            turn([], waiting[:1])
    while waiting:
        turn([], waiting[:1])


def _compute_on_host(pieces: list[Piece], values: Values, on_host: set[Var]) -> None:
    """Compute each piece on the CPU. Gradients leave as soon as they exist.

    Barriers keep the pieces apart. XLA would merge them into one computation, whose results need
    as much host memory again as the state.
    """
    last: list[Var] = []
    for piece in pieces:
        for var in piece.inputs:
            if var not in on_host:
                values[var] = _move(values[var], HOST)
        _tie(values, [*last, *piece.inputs])
        arrays = [values[var] for var in piece.inputs]
        # Traced on its own types, as an operation refuses to mix host arrays with constants.
        body = jax.make_jaxpr(piece)(*(var.aval for var in piece.inputs))
        call = compute_on(
            functools.partial(closed_call_p.bind, call_jaxpr=body),
            compute_type="device_host",
            out_memory_spaces=[HOST if var in on_host else DEVICE for var in piece.outputs],
        )
        values |= zip(piece.outputs, call(*arrays))
        _tie(values, piece.outputs)
        last = piece.outputs


def _tie(values: Values, variables: list[Var]) -> None:
    """Let nothing use one of these values before all of them exist."""
    values.update(zip(variables, jax.lax.optimization_barrier([values[v] for v in variables])))


def _move(array: Any, space: Any) -> jax.Array:
    return array if jax.typeof(array).memory_space == space else jax.device_put(array, space)


def _bytes(*variables: Any) -> int:
    return sum(math.prod(shape_of(var)) * var.aval.dtype.itemsize for var in variables)
