"""Walks a live state, and gives its tree and its tensors."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from surefoot.formats.dtypes import BY_NAME
from surefoot.formats.tensors import Source
from surefoot.state import containers, frameworks, graphs, scalars
from surefoot.state.adapters import Leaf, Stateful
from surefoot.state.frameworks.numpy import ArrayLeaf
from surefoot.state.places import Place, Refusal

# Safetensors and TensorFlow each give one name a meaning of their own.
_RESERVED_NAMES = ("__metadata__", graphs.KEY)
_MAX_INLINE_BYTES = 4096


@dataclass(frozen=True)
class Captured:
    tree: Any
    tensors: dict[str, Source]


def capture(state: Any) -> Captured:
    """The tree is a copy. The tensors are not: write or snapshot them before training goes on."""
    walk = _Walk()
    tree = walk.visit(state, Place())
    return Captured({"kind": "none", "value": None} if tree is None else tree, walk.finish())


class _Walk:
    def __init__(self) -> None:
        self._leaves: dict[str, tuple[Leaf, Place]] = {}
        self._objects: list[tuple[Stateful, dict[str, Any]]] = []
        self._tracked: list[tuple[Any, Place, dict[str, Any]]] = []

    def visit(self, value: Any, place: Place) -> Any:
        try:
            if isinstance(value, bytes) and len(value) > _MAX_INLINE_BYTES:
                leaf = ArrayLeaf(np.frombuffer(value, np.uint8))
                return {**self._tensor(leaf, place), "from": "bytes"}
            if scalars.is_scalar(value):
                return scalars.encode(value)
            adapter = frameworks.adapt(value)
            if not isinstance(adapter, str) and adapter.tracked:
                self._tracked.append((adapter.value, place, {}))
                return self._tracked[-1][2]  # Filled in once the whole graph is known.
            if isinstance(adapter, Leaf):
                return self._tensor(adapter, place)
            if isinstance(adapter, Stateful):
                return self._object(adapter, place.inside(adapter.value))
            return self._container(value, adapter, place.inside(value))
        except Refusal as refusal:
            raise place.unsupported(refusal) from None

    def finish(self) -> dict[str, Source]:
        """What has to wait for the whole walk, since one entry can depend on a later one."""
        names = {id(leaf.value): name for name, (leaf, _) in self._leaves.items()}
        sources: dict[str, Source] = {}
        if self._tracked:
            from surefoot.state.frameworks.tensorflow_saving import Saving

            saving = Saving([(value, place) for value, place, _ in self._tracked])
            for value, _, node in self._tracked:
                node.update(saving.node(value))
            names, sources = {**saving.names, **names}, saving.tensors
        for adapter, node in self._objects:
            parameters = adapter.parameters(lambda variable: names.get(id(variable), ""))
            if parameters is not None:
                node["parameters"] = parameters
        for name, (leaf, place) in self._leaves.items():
            try:
                if name in sources:
                    raise Refusal("has the name of one of TensorFlow's tensors. Rename it.")
                sources[name] = leaf.source()
            except Refusal as refusal:
                raise place.unsupported(refusal) from None
        return sources

    def _tensor(self, leaf: Leaf, place: Place) -> dict[str, Any]:
        name = wanted = place.tensor_name
        count = 1
        while name in self._leaves or name in _RESERVED_NAMES:
            count += 1
            name = f"{wanted}~{count}"
        self._leaves[name] = leaf, place
        node = {"kind": "tensor", "name": name, **leaf.annotations()}
        if leaf.dtype not in BY_NAME:
            node["dtype"] = leaf.dtype
        return node

    def _object(self, adapter: Stateful, place: Place) -> Any:
        if adapter.transparent:
            return self.visit(adapter.state(), place)
        node = {"kind": "object", "type": adapter.type, "state": self.visit(adapter.state(), place)}
        self._objects.append((adapter, node))
        return node

    def _container(self, value: Any, kind: str, place: Place) -> Any:
        entries = containers.entries(value, kind)
        items = [self.visit(item, place.child(key)) for key, item in entries.items()]
        if kind == "list":
            return items
        stored_kind = "dict" if kind == "pytree" else kind
        node = {"kind": stored_kind, "items": items, **containers.annotations(value, kind)}
        if kind not in containers.SEQUENCES:
            node["keys"] = [scalars.encode(key) for key in entries]
        if kind == "OrderedDict" and hasattr(value, "_metadata"):
            node["metadata"] = self.visit(value._metadata, place.child("_metadata"))
        return node
