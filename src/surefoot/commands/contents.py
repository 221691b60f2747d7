"""The names that the commands give to a checkpoint's tensors and plain values."""

import functools
import operator
import re
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from surefoot.codec.tensors import Stored
from surefoot.codec.trees import Plain, Slot, StandIn
from surefoot.state import graphs, nodes, worker_differences
from surefoot.state.places import Place

# Scripts and libraries file a model's `state_dict` under these keys.
WEIGHTS = ("model", "state_dict", "model_state_dict", "module", "net", "adapter_model")
_VALUE = graphs.ATTRIBUTES + graphs.VALUE
_MODULE_PART = re.compile(r"(?:^|(?<=/))((?:_modules/[^/]+/)*)_(?:parameters|buffers)/([^/]+)$")


class TypeName(str):
    """The value that is shown for an object whose class was never imported."""

    def __repr__(self) -> str:
        return str(self)


def short_names(names: Collection[str]) -> dict[str, str]:
    """Without the ending that TensorFlow gives every variable, unless that name is taken."""
    taken = set(names)
    return {n: n if (short := n.removesuffix(_VALUE)) in taken else short for n in names}


def tensor_keys(stored: Stored) -> dict[str, str]:
    """The name of a tensor by each key that it is exported under. A tied one has several."""
    if not isinstance(stored.tree, Plain):
        left_out = {graphs.KEY, *worker_differences.copies(stored)}
        short = short_names([name for name in stored.tensors if name not in left_out])
        return {key: name for name, key in short.items()}
    keys: dict[str, str] = {}
    for place, value in _leaves(stored.tree.value, Place()):
        if isinstance(value, Slot) and not _is_transient(stored.tree.value, place.keys):
            key = _MODULE_PART.sub(_dotted, place.tensor_name) if place.keys else value.name
            while key in keys:
                key += "~"
            keys[key] = value.name
    return keys


def _is_transient(tree: Any, keys: tuple[Any, ...]) -> bool:
    """Whether it is a buffer that a pickled module keeps out of its `state_dict`."""
    if keys[-2:-1] != ("_buffers",):
        return False
    module = functools.reduce(operator.getitem, keys[:-2], tree)
    transient = module.get("_non_persistent_buffers_set")
    return isinstance(transient, set) and keys[-1] in transient


def _dotted(match: re.Match[str]) -> str:
    """A module that was pickled whole gets the keys of its `state_dict`."""
    return ".".join([*match[1].split("/")[1::2], match[2]])


def plain_values(stored: Stored) -> dict[str, Any]:
    if isinstance(stored.tree, Plain):
        leaves = _leaves(stored.tree.value, Place())
        return {place.tensor_name: v for place, v in leaves if not isinstance(v, Slot)}
    return {} if stored.tree is None else dict(_plain(nodes.parse(stored), Place()))


def frozen_in(stored: Stored) -> dict[str, nodes.Frozen]:
    """What a `Trainable` left out, under the names that those tensors would have had."""
    if stored.tree is None or isinstance(stored.tree, Plain):
        return {}
    return {place.tensor_name: n for place, n in nodes.left_out(nodes.parse(stored), Place())}


def _leaves(value: Any, place: Place) -> Iterator[tuple[Place, Any]]:
    if isinstance(value, StandIn):
        yield place, TypeName(f"<{value.type}>")
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, place.child(key))
    elif not isinstance(value, (list, tuple)):
        yield place, value.item() if isinstance(value, np.generic) else value
    elif _are_numbers(value):
        yield place, list(value)
    else:
        for position, item in enumerate(value):
            yield from _leaves(item, place.child(position))


def _plain(node: Any, place: Place) -> Iterator[tuple[str, Any]]:
    if isinstance(node, nodes.Object):
        yield from _plain(node.state, place)
    elif isinstance(node, nodes.Branch):
        if node.kind in ("list", "tuple") and _are_numbers(node.entries.values()):
            yield place.tensor_name, list(node.entries.values())
        else:
            for key, child in node.entries.items():
                yield from _plain(child, place.child(key))
    elif not isinstance(node, (nodes.Tensor, nodes.Frozen)):
        yield place.tensor_name, node


def _are_numbers(items: Collection[Any]) -> bool:
    """Such a list is one value, so that a generator's 625 numbers take one line."""
    return all(type(item) in (int, float) for item in items)
