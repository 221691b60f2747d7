"""Matches the numbered variables in Keras's own files to those of a live model."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any

import keras
from keras.src.saving import saving_lib
from keras.src.utils.naming import to_snake_case

from surefoot.codec.tensors import Stored
from surefoot.state.adapters import Stateful
from surefoot.state.frameworks.keras import adapted_state
from surefoot.state.frameworks.keras import adapters as live
from surefoot.state.nodes import Branch, Object, Tensor
from surefoot.state.places import Refusal

Path = tuple[str, ...]


def conform(root: Any, target: Any, stored: Stored, adapters: dict[int, Stateful]) -> Any:
    """The file holds one model, which is the target or the only one at the top of the target."""
    entries = target if isinstance(target, dict) else {None: target}
    models = [key for key, value in entries.items() if isinstance(value, keras.Layer)]
    if len(models) != 1 or not isinstance(root, Branch) or "vars" not in root.entries:
        return root
    adapter: Any = live.adapt(model := entries[models[0]])
    adapters[id(model)] = adapter
    state, file = adapter.state(), _File(root, model, stored)
    # The file has no seeds, and a vocabulary is among its assets, which are not read.
    adapter.unsaved = [
        key
        for key, part in state.items()
        if isinstance(part, keras.random.SeedGenerator)
        or (isinstance(part, adapted_state.Adapted) and part.state()["digest"])
    ]
    nodes = {key: file.node(part) for key, part in state.items()}
    found = {key: node for key, node in nodes.items() if node is not None}
    tree = Branch("dict", file.unused() | found)
    if not isinstance(target, dict):
        return tree
    beside = {key: file.node(live.adapt(value)) for key, value in entries.items()}
    return Branch("dict", {k: v for k, v in beside.items() if v is not None} | {models[0]: tree})


class _File:
    def __init__(self, root: Branch, model: Any, stored: Stored) -> None:
        self._stored, self._saved = stored, dict(_tensors(root, ()))
        self._used: set[Path] = set()
        self._paths: dict[int, Path] = {}  # of variables, and of optimizers
        self._walk(model, (), set())

    def _walk(self, part: Any, path: Path, seen: set[int]) -> None:
        """Goes the way that Keras saves, and asks each layer for the order of its variables."""
        if id(part) in seen:
            return
        if isinstance(part, (list, tuple, dict)):
            counts: collections.Counter[str] = collections.Counter()
            for item in part.values() if isinstance(part, dict) else part:
                is_nest = isinstance(item, (list, tuple, dict))
                if (is_nest and len(path) < 60) or _is_saveable(item):
                    name = "container" if is_nest else to_snake_case(type(item).__name__)
                    number, counts[name] = counts[name], counts[name] + 1
                    self._walk(item, (*path, f"{name}_{number}" if number else name), seen)
            return
        if not _is_saveable(part):
            return
        seen.add(id(part))
        if isinstance(part, keras.optimizers.Optimizer):
            self._paths[id(part)] = path
        elif isinstance(part, keras.Metric):  # It starts anew with each epoch.
            self._used.update(each for each in self._saved if each[: len(path)] == path)
        elif hasattr(part, "save_own_variables"):
            part.save_own_variables(own := dict[str, Any]())
            for key, value in own.items():
                if isinstance(value, keras.Variable):
                    self._paths.setdefault(id(value), (*path, "vars", key))
                    self._used.add((*path, "vars", key))
        for name, child in saving_lib._walk_saveable(part):
            self._walk(child, (*path, name), seen)

    def node(self, part: Any) -> Any:
        if isinstance(part, keras.Variable):
            return self._saved.get(self._paths.get(id(part), ()))
        if isinstance(part, Stateful) and (path := self._paths.get(id(part.value))):
            return self._optimizer(part, path)
        return None

    def _optimizer(self, adapter: Stateful, path: Path) -> Object | None:
        saved = {at[-1]: node for at, node in self._saved.items() if at[:-1] == (*path, "vars")}
        if not saved:
            return None
        self._used.update((*path, "vars", key) for key in saved)
        optimizer = adapter.value
        # Before its first step, an optimizer has only its count and its rate.
        early = 2 if optimizer.built else len(optimizer.variables)
        parameters: list[str] | None = None if len(saved) > early else []
        try:
            template = adapter.template(parameters, lambda name: None)
        except Refusal:
            return Object(None, Branch("dict", saved))  # Matching meets the same refusal.
        numbers = {id(variable): str(n) for n, variable in enumerate(optimizer.variables)}

        def arranged(state: dict[str, Any]) -> Branch:
            entries: dict[str, Any] = {}
            for name, part in state.items():
                if isinstance(part, Stateful):
                    self._used.update(at for at in self._saved if at[: len(path)] == path)
                    entries[name] = arranged(part.state())
                elif node := saved.get(numbers.get(id(part.value), "")):
                    taken.add(node.name)
                    # Each backend has its own type for a count.
                    is_count = "int" in node.info.dtype and not node.info.shape
                    entries[name] = self._number(node) if is_count else node
            return Branch("dict", entries)

        taken: set[str] = set()
        tree = arranged(template)
        tree.entries |= {f"vars/{key}": n for key, n in saved.items() if n.name not in taken}
        return Object(None, tree, parameters)

    def _number(self, node: Tensor) -> Any:
        return self._stored.read([node.name])[node.name].item()

    def unused(self) -> dict[str, Any]:
        """What the model has no place for. A model that is not compiled needs no optimizer."""
        paths = [path for path in self._saved if path not in self._used]
        needless = ("optimizer", "metrics", "_metrics", "_compile_metrics", "_loss_tracker")
        return {"/".join(path): self._saved[path] for path in paths if path[0] not in needless}


def _is_saveable(value: Any) -> bool:
    return not isinstance(value, type) and hasattr(type(value), "_obj_type")


def _tensors(node: Any, path: Path) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(node, Tensor):
        yield path, node
    elif isinstance(node, Branch):
        for key, child in node.entries.items():
            yield from _tensors(child, (*path, key))
