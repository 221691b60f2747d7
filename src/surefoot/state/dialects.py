"""Gives the tree of a JAX or Keras file the keys and the containers of a live target.

Flax writes a list as a dict with the keys "0" and "1", Orbax writes an empty record as None, and
Keras numbers a layer's variables. What has no counterpart stays as it is, for matching to report.
"""

from __future__ import annotations

import sys
from typing import Any

from surefoot.codec.tensors import Stored
from surefoot.state import containers, scalars
from surefoot.state.adapters import Stateful
from surefoot.state.matcher import adapted
from surefoot.state.nodes import Branch
from surefoot.state.places import Place


def conform(root: Any, target: Any, stored: Stored, adapters: dict[int, Stateful]) -> Any:
    dialect = getattr(stored.tree, "dialect", "")
    if dialect == "keras" and hasattr(sys.modules.get("keras"), "ops"):
        from surefoot.state.frameworks.keras import files

        return files.conform(root, target, stored, adapters)
    return _like(root, target, Place()) if dialect == "jax" else root


def _like(node: Any, target: Any, place: Place) -> Any:
    if scalars.is_scalar(target):
        return node
    if isinstance(kind := adapted(target, place), Stateful):
        if kind.type == "jax.value.key" and not isinstance(node, Branch):
            return Branch("dict", {"impl": target.dtype._impl.name, "data": node})
        if not kind.is_pytree:
            return node
        if kind.transparent and isinstance(node, Branch):
            node = node.entries.get("value", node.entries.get("raw_value", node))
        return _like(node, kind.state(), place.inside(target))
    if not isinstance(kind, str):
        return node
    wanted, place = containers.entries(target, kind), place.inside(target)
    own_kind = "list" if kind in containers.SEQUENCES else "dict"
    if node is None and not wanted:
        return Branch(own_kind, {})
    if not isinstance(node, Branch):
        return node
    keys = {str(key): key for key in wanted}
    if own_kind == "list":
        keys = {str(position): position for position in range(len(node.entries))}
        if keys.keys() != set(map(str, node.entries)):
            return node
    saved = {keys.get(str(key), key): child for key, child in node.entries.items()}
    entries = {
        key: _like(saved[key], wanted[key], place.child(key)) if key in wanted else saved[key]
        for key in (sorted(saved) if own_kind == "list" else saved)
    }
    return Branch(own_kind, entries, containers.maker({"kind": own_kind}, []))
