"""Cuts a traced function into pieces that each need few of the arrays kept on the host.

An optax optimizer is a function of whole trees, but most treat each parameter alone, apart from
scalars such as the step count or the global norm. Its jaxpr shows which arrays really meet.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

Values = dict[Var, Any]


@dataclass(frozen=True, eq=False)
class Piece:
    """Equations that compute `outputs` from `inputs`."""

    inputs: list[Var]
    equations: list[JaxprEqn]
    outputs: list[Var]

    def __call__(self, *arrays: Any) -> list[Any]:
        values = dict(zip(self.inputs, arrays))
        for equation in self.equations:
            _evaluate(equation, values)
        return [values[var] for var in self.outputs]


class Program:
    """A function from arrays to a list of arrays, traced with its calls and branches inlined."""

    def __init__(self, function: Callable[..., Sequence[Any]], arrays: Sequence[Any]) -> None:
        nested = jax.make_jaxpr(function)(*arrays)
        flat = jax.make_jaxpr(lambda *arrays: _inline(nested, arrays))(*arrays)
        self.inputs: list[Var] = list(flat.jaxpr.invars)
        self.outputs: list[Any] = list(flat.jaxpr.outvars)
        self.constants: Values = dict(zip(flat.jaxpr.constvars, flat.consts))
        self._equations = flat.jaxpr.eqns
        self._maker = {var: i for i, eqn in enumerate(self._equations) for var in eqn.outvars}

    def piece(self, outputs: Iterable[Any], given: Collection[Var] = ()) -> Piece:
        """All that `outputs` need, back to the program's inputs or to values that are `given`."""
        outputs = list(dict.fromkeys(_variables(outputs)))
        inputs: dict[Var, None] = {}
        needed, open_ends = set(), outputs[::-1]
        while open_ends:
            var = open_ends.pop()
            if var in given or var not in self._maker:
                inputs[var] = None
            elif (index := self._maker[var]) not in needed:
                needed.add(index)
                open_ends += _variables(self._equations[index].invars)
        return Piece(list(inputs), [self._equations[i] for i in sorted(needed)], outputs)

    def split(self, fetched: Sequence[Var], stored: Collection[Var]) -> tuple[Piece, list[Piece]]:
        """Return the work that needs no host array, and independent pieces for the rest.

        `fetched` are the inputs on the host, and `stored` the outputs that go there. The pieces
        follow the order of `fetched`. They take scalars from the shared work, but recompute any
        larger value, which would otherwise have to be kept.
        """
        parent = {var: var for var in fetched}  # a union-find of all that depends on `fetched`

        def root(var: Var) -> Var:
            while parent[var] is not var:
                parent[var] = parent[parent[var]]
                var = parent[var]
            return var

        for equation in self._equations:
            if roots := [root(var) for var in _variables(equation.invars) if var in parent]:
                parent |= dict.fromkeys([*roots, *equation.outvars], roots[0])
        groups: dict[Var, list[Var]] = {root(var): [] for var in fetched}
        others = []
        for var in _variables(self.outputs):
            if var in self._maker and (var in parent or var in stored):
                groups.setdefault(root(var) if var in parent else var, []).append(var)
            elif var not in parent:
                others.append(var)
        scalars = {var for var in self._maker if var not in parent and not shape_of(var)}
        pieces = [self.piece(outputs, scalars) for outputs in groups.values() if outputs]
        shared = [var for piece in pieces for var in piece.inputs if var in scalars]
        return self.piece([*shared, *others]), pieces


def read(values: Values, atom: Any) -> Any:
    return atom.val if isinstance(atom, Literal) else values[atom]


def shape_of(atom: Any) -> tuple[int, ...]:
    return atom.aval.shape


def _variables(atoms: Iterable[Any]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _evaluate(equation: JaxprEqn, values: Values) -> None:
    arrays = [read(values, atom) for atom in equation.invars]
    primitive, parameters = equation.primitive, equation.params
    if primitive.name == "jit":
        results = _inline(parameters["jaxpr"], arrays)
    elif primitive.name == "cond" and not equation.effects:
        # As one equation, a branch over the whole state would need all of it at once.
        branches = [_inline(branch, arrays[1:]) for branch in parameters["branches"]]
        results = [jax.lax.select_n(arrays[0], *cases) for cases in zip(*branches)]
    else:
        results = primitive.bind(*arrays, **primitive.get_bind_params(parameters))
        results = results if primitive.multiple_results else [results]
    values.update(zip(equation.outvars, results))


def _inline(closed: ClosedJaxpr, arrays: Sequence[Any]) -> list[Any]:
    jaxpr = closed.jaxpr
    values = dict(zip(jaxpr.constvars, closed.consts)) | dict(zip(jaxpr.invars, arrays))
    for equation in jaxpr.eqns:
        _evaluate(equation, values)
    return [read(values, atom) for atom in jaxpr.outvars]
