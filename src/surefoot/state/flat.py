"""Gives a tree to a checkpoint of TensorFlow's, which has only tensor names."""

from typing import Any

from surefoot.formats.dtypes import TensorInfo
from surefoot.formats.tensors import Stored
from surefoot.state import containers
from surefoot.state.nodes import Branch, Tensor
from surefoot.state.places import Place

ABSENT = object()


def by_name(stored: Stored) -> Branch:
    return Branch("dict", {name: _tensor(stored, name) for name in stored.tensors})


def shaped_like(target: Any, stored: Stored, place: Place) -> Any:
    """The target's own structure, with the tensor that each path names, or `ABSENT`."""
    kind = containers.kind_of(target)
    if kind is None:
        return _tensor(stored, place.path) if place.path in stored.tensors else ABSENT
    place = place.inside(target)
    entries = containers.entries(target, kind).items()
    return Branch(kind, {key: shaped_like(item, stored, place.child(key)) for key, item in entries})


def _tensor(stored: Stored, name: str) -> Tensor:
    dtype, shape = stored.tensors[name]
    return Tensor(name, TensorInfo(dtype.removeprefix("q"), shape))  # Quantized, read as integers.
