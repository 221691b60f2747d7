"""Gives a tree to a checkpoint of TensorFlow's, which has only tensor names and perhaps a graph."""

from collections.abc import Callable
from typing import Any

from surefoot.codec.dtypes import TensorInfo
from surefoot.codec.tensors import Stored
from surefoot.state import containers, frameworks, graphs
from surefoot.state.nodes import Branch, Object, Tensor
from surefoot.state.places import Place

ABSENT = object()


def by_name(stored: Stored) -> Branch:
    return Branch("dict", {name: _tensor(stored, name) for name in stored.tensors})


def shaped_like(
    target: Any, stored: Stored, graph: Callable[[], graphs.Graph], place: Place
) -> Any:
    """The target's own structure, with the tensor or object that each path names, or `ABSENT`."""
    kind = None if frameworks.is_trackable(target) else containers.kind_of(target)
    if kind is not None:
        place = place.inside(target)
        entries = containers.entries(target, kind).items()
        return Branch(kind, {k: shaped_like(v, stored, graph, place.child(k)) for k, v in entries})
    if place.path in stored.tensors:
        return _tensor(stored, place.path)
    if graphs.KEY not in stored.tensors:
        return ABSENT
    number = 0
    for key in place.keys:
        number = graph()[number].children.get(str(key), -1)
        if number < 0:
            return ABSENT
    if name := graph()[number].tensors.get(graphs.VALUE):
        return _tensor(stored, name, number)
    if not frameworks.is_trackable(target):
        return ABSENT
    return Object(None, None, number=number)


def _tensor(stored: Stored, name: str, number: int | None = None) -> Tensor:
    dtype, shape = stored.tensors[name]
    info = TensorInfo(dtype.removeprefix("q"), shape)  # Quantized, read as integers.
    return Tensor(name, info, number=number)
