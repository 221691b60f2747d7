"""Judges what can be loaded of the attributes that are no fields or items of their holder."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from surefoot.state import containers, frameworks, nodes, scalars
from surefoot.state.adapters import Leaf, Stateful
from surefoot.state.nodes import Branch, Object, Tensor, WorkerItem
from surefoot.state.places import Refusal
from surefoot.state.workers import PerWorker


def is_alike(node: Any, live: Any) -> bool:
    """Whether the two have the same structure, shapes and types, down to any objects.

    A list or dict of plain values may have grown or shrunk.
    """
    if isinstance(node, WorkerItem):
        return is_alike(node.state, live.value if isinstance(live, PerWorker) else live)
    if scalars.is_scalar(live):
        return not isinstance(node, (Tensor, Branch, Object))
    try:
        adapter = frameworks.adapt(live)
    except Refusal:
        return False
    if isinstance(adapter, Leaf):
        return isinstance(node, Tensor) and node.info == (adapter.dtype, adapter.shape)
    if isinstance(adapter, Stateful):
        return isinstance(node, Object) or adapter.transparent
    if not isinstance(node, Branch):
        return False
    own = containers.entries(live, adapter)
    is_plain = adapter == node.kind not in containers.RECORDS and is_buildable(node)
    resizes = is_plain and all(map(scalars.is_scalar, own.values()))
    return (resizes or own.keys() == node.entries.keys() - node.extras) and all(
        is_alike(node.entries[key], item) for key, item in own.items() if key in node.entries
    )


def is_buildable(node: Any) -> bool:
    """Whether it can be made with no target. An object, such as a generator, cannot."""
    objects = (each for each in nodes.descendants(node) if isinstance(each, Object))
    return all(frameworks.is_value(each.type) for each in objects)


def buildable_part(node: Any, note: Callable[[str], None]) -> Any:
    """The node without the attributes that cannot be made. `note` is given each one's name."""
    if not isinstance(node, Branch) or is_buildable(node):
        return node
    entries = {}
    for key, child in node.entries.items():
        entries[key] = buildable_part(child, note)
        if key in node.extras and not is_buildable(entries[key]):
            del entries[key]
            note(key)
    attributes = buildable_part(node.attributes, note)
    return dataclasses.replace(node, entries=entries, attributes=attributes)
