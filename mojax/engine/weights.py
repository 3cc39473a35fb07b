"""A model as the engine holds it: a structure that is compiled in, and arrays that can change."""

import copy
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from mojax.models import Decoder, hosts
from mojax.models.changes import is_variable
from mojax.models.offload import host_sharding, on_host
from mojax.models.sharding import variables_and_specs

DELETED = (
    "the engine's weights are gone, as after a training step that donates them: "
    "call update_weights(model) with the new ones"
)


class Structure:
    """All of a model but its arrays, which are passed as a flat list so that no call walks it.

    The model may be abstract (`nnx.eval_shape`). Without a mesh, it runs on `device`.
    """

    def __init__(self, model: Decoder, device: jax.Device | None) -> None:
        self.config, self.layout, self.dtype = model.config, model.layout, model.dtype
        self._device = device
        self._graph, state = _split(model)
        self._tree: Any
        paths, self._tree = jax.tree.flatten_with_path(state)
        self._names = [jax.tree_util.keystr(p[:-1], simple=True, separator=".") for p, _ in paths]
        specs = {id(variable): spec for variable, spec in zip(*variables_and_specs(model))}
        self.shapes = [
            self._placed(array, specs.get(id(variable), PartitionSpec()))
            for variable in jax.tree.leaves(nnx.state(model), is_leaf=is_variable)
            for array in jax.tree.leaves(variable)
        ]

    def sharding(self, spec: PartitionSpec) -> Sharding | None:
        """Where an array that is split this way lies."""
        if self.layout.mesh:
            return NamedSharding(self.layout.mesh, spec)
        return self._device and jax.sharding.make_single_device_sharding(self._device)

    def shaped(self, like: Any, spec: PartitionSpec) -> Any:
        """The shapes of a tree of arrays that are all split alike."""
        where = self.sharding(spec)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), like)

    def _placed(self, weight: Any, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
        """An offloaded weight stays on the host."""
        shape = self.shaped(weight, spec)
        if not on_host(weight):
            return shape
        return shape.update(sharding=host_sharding(shape.sharding or weight.sharding))

    def merge(self, weights: list) -> Decoder:
        return nnx.merge(self._graph, jax.tree.unflatten(self._tree, weights))

    def weights_of(self, model: Decoder) -> list[jax.Array]:
        """The arrays of a model with this structure. Those in the right place are not copied."""
        several = hosts.are_several(self.layout.mesh)
        with hosts.agreeing("weights", several) as values:
            weights = self._checked(model)
            if several:  # shards of different checkpoints show in the vectors that every host has
                shared = [x for x in weights if isinstance(x, jax.Array) and x.ndim == 1]
                values += [np.asarray(x).tobytes() for x in shared if x.is_fully_replicated]
        return jax.device_put(weights, [shape.sharding for shape in self.shapes])

    def _checked(self, model: Decoder) -> list[jax.Array]:
        if not isinstance(model, Decoder):
            raise ValueError(f"model must be a Decoder, not {type(model)}")
        graph, state = _split(model)
        weights, tree = jax.tree.flatten(state)
        change = "other modules, options or parameters"
        if self._tree == tree:
            changes = [
                f"{name} as {new.dtype}{list(new.shape)} instead of {old.dtype}{list(old.shape)}"
                for name, new, old in zip(self._names, weights, self.shapes, strict=True)
                if (new.shape, new.dtype) != (old.shape, old.dtype)
            ]
            change = changes[0] if changes else change if graph != self._graph else ""
        if change:
            raise ValueError(
                f"the model's structure must stay what the engine compiled, but it has {change}: "
                "make a new LLM for it"
            )
        if are_deleted(weights):
            raise ValueError("this model's arrays are deleted, as by a step that donates them")
        return weights


def are_deleted(arrays: list) -> bool:
    return any(isinstance(array, jax.Array) and array.is_deleted() for array in arrays)


def _split(model: Decoder) -> tuple[Any, Any]:
    """The folder that the weights came from is no part of the structure."""
    model = copy.copy(model)
    model.source = None
    return nnx.split(model)
