"""What each layer keeps between steps, and the arrays that hold it.

Layers of one kind form a group, which has one page table. A page belongs to one group at a time,
so groups can share arrays, and what one gives back another can use.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from pallas_kernels.kv_cache import FP8_CACHE

from .sharding import Axes, Layout

_MOST_WASTE = 1 / 8  # of the cache, for groups that are too small to fill all its arrays


@dataclass(frozen=True, kw_only=True)
class Full:
    """A page for all tokens: the layer gets an array `[pages, *outer, page_size, width]`."""

    outer: tuple[int, ...]
    width: int
    split: Axes = ()  # the devices that share the first of `outer`


@dataclass(frozen=True, kw_only=True)
class Window(Full):
    """As `Full`, but a token reads only the last `tokens`, itself included."""

    tokens: int


@dataclass(frozen=True, kw_only=True)
class Recurrent:
    """A state for each sequence: the layer gets an array `[states, *shape]` for each part."""

    parts: tuple[jax.ShapeDtypeStruct, ...]
    split: Axes = ()  # the devices that share each part's first dimension


type Kind = Full | Recurrent
type Entries = tuple[Any, ...]  # the cache: arrays of pages, and tuples of arrays of states
type Members = tuple[int, ...]  # the layers of a group


def kind_of(layer: nnx.Module) -> Kind | None:
    """What the outermost module of a layer that has `keeps` says, so wrappers need not."""
    found = {path: part.keeps for path, part in nnx.iter_modules(layer) if hasattr(part, "keeps")}
    outermost = [p for p in found if not any(p[:n] in found for n in range(len(p)))]
    if len(outermost) > 1:
        names = " and ".join(".".join(map(str, path)) for path in outermost)
        raise ValueError(f"a layer has one cache, but {names} each want it")
    return found[outermost[0]] if outermost else None


@dataclass(frozen=True)
class CachePlan:
    """Which page table and which entry of the cache each layer uses."""

    kinds: tuple[Kind | None, ...]  # by layer
    groups: tuple[Members, ...]
    layout: Layout

    @classmethod
    def simple(cls, layers: Sequence[nnx.Module], layout: Layout) -> "CachePlan":
        """An entry for each layer. One group has all the pages, and one any states."""
        kinds = tuple(map(kind_of, layers))
        paged, states = (
            tuple(i for i, kind in enumerate(kinds) if isinstance(kind, wanted))
            for wanted in (Full, Recurrent)
        )
        return cls(kinds, (paged, states) if states else (paged,), layout)

    def regrouped(self) -> "CachePlan":
        """From a simple plan, one in which windows have groups of their own, if that is frugal.

        Each window's layers are cut into groups of one size, the largest that wastes little.
        """
        paged, *states = self.groups
        by_window = defaultdict(list)
        for layer in paged:
            by_window[getattr(self.kinds[layer], "tokens", 0)].append(layer)
        for size in range(len(paged), 0, -1):
            cuts = (itertools.batched(by_window[tokens], size) for tokens in sorted(by_window))
            groups = tuple(itertools.chain(*cuts))
            plan = CachePlan(self.kinds, (*groups, *states), self.layout)
            arrays = sum(isinstance(kind, Full) for kind in plan.entries)
            if len(groups) * arrays <= (1 + _MOST_WASTE) * len(paged):
                return plan
        return self

    def window(self, group: Members) -> int | None:
        """The most tokens that a group's layers read, if none reads all."""
        windows = [getattr(self.kinds[layer], "tokens", 0) for layer in group]
        return max(windows) if windows and all(windows) else None

    def is_recurrent(self, group: Members) -> bool:
        return any(isinstance(self.kinds[layer], Recurrent) for layer in group)

    @cached_property
    def _keys(self) -> dict[int, tuple[int, tuple[Kind, int]]]:
        """By layer: its group, and its entry, named as the n-th of that shape."""
        keys = {}
        for group, layers in enumerate(self.groups):
            seen: Counter[Kind] = Counter()
            for layer in layers:
                kind = self.kinds[layer]
                assert kind
                if isinstance(kind, Full):
                    kind = Full(outer=kind.outer, width=kind.width, split=kind.split)
                keys[layer] = group, (kind, seen[kind])
                seen[kind] += 1
        return keys

    @cached_property
    def _entry_of(self) -> dict[tuple[Kind, int], int]:
        keys = dict.fromkeys(key for _, key in self._keys.values())
        return {key: index for index, key in enumerate(keys)}

    @property
    def entries(self) -> list[Kind]:
        """The kind of each entry of the cache."""
        return [kind for kind, _ in self._entry_of]

    def place(self, layer: int) -> tuple[int, int | None]:
        """A layer's group and entry. One that keeps nothing gets the first group's context."""
        group, key = self._keys.get(layer, (0, None))
        return group, key and self._entry_of[key]

    @property
    def specs(self) -> tuple[PartitionSpec, ...]:
        """How the devices split each entry."""
        data = self.layout.data or None
        return tuple(PartitionSpec(data, kind.split or None) for kind in self.entries)

    def shapes(self, pages: int, page_size: int, dtype: DTypeLike, states: int) -> Entries:
        """A cache with so many `pages`, of `dtype`, and `states` for each replica."""
        replicas = self.layout.size(self.layout.data)

        def entry(kind: Kind, spec: PartitionSpec) -> Any:
            def array(rows: int, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
                where = self.layout.sharding(*spec)
                return jax.ShapeDtypeStruct((replicas * rows, *shape), dtype, sharding=where)

            if isinstance(kind, Recurrent):
                return tuple(array(states, part.shape, part.dtype) for part in kind.parts)
            return array(pages, (*kind.outer, page_size, kind.width), dtype)

        return tuple(map(entry, self.entries, self.specs))

    def zeros(self, pages: int, page_size: int, dtype: DTypeLike, states: int) -> Entries:
        """An empty cache of those `shapes`."""

        def entry(shapes: Any, spec: PartitionSpec) -> Any:
            return jax.tree.map(lambda x: self.layout.zeros(x.shape, x.dtype, spec), shapes)

        return tuple(map(entry, self.shapes(pages, page_size, dtype, states), self.specs))


def cache_dtype(kv_cache_dtype: str, model_dtype: DTypeLike) -> jnp.dtype:
    """The dtype of a cache's pages. The names are vLLM's."""
    own = jnp.dtype(model_dtype)
    if kv_cache_dtype not in ("auto", own.name, "fp8", "fp8_e4m3"):
        raise ValueError(
            f"kv_cache_dtype must be 'auto', 'fp8' or the model's {own.name!r}, "
            f"got {kv_cache_dtype!r}"
        )
    return FP8_CACHE if kv_cache_dtype.startswith("fp8") else own
