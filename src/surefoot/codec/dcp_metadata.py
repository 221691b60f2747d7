"""The pickle in which `torch.distributed.checkpoint` says what it saved, and where."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from surefoot.codec import torch_pickles, trees, unpickler
from surefoot.codec.views import MAX_AXES, View
from surefoot.codec.wire import MalformedError, RefusedError
from surefoot.runtime.compatibility import zip_exactly
from surefoot.runtime.wording import quoted

_FILE_NAME = re.compile(r"[\w-][\w.-]{0,200}", re.ASCII)

Path = tuple["str | int", ...]
Shape = tuple[int, ...]


class Item(NamedTuple):
    """A chunk of a tensor, or another value, as a run of bytes in a shard."""

    name: str
    file: str
    offset: int
    size: int
    is_tensor: bool
    is_transformed: bool  # such as by compression


class Chunk(NamedTuple):
    start: Shape
    shape: Shape
    item: Item


class Tensor(NamedTuple):
    whole: View | None  # its type and its shape; None if that type is unknown
    shape: Shape
    chunks: list[Chunk]  # those that have elements


class Metadata(NamedTuple):
    items: list[Item]
    entries: dict[str, Tensor | Item]
    paths: dict[str, Path]  # where each entry was before the state was flattened
    instructions: int


def parse(pickled: bytes, limit: int) -> Metadata:
    """`limit` is the most instructions that the pickle may take."""
    raw = unpickler.unpickle(pickled, 0, limit)
    try:
        top = _attributes(raw.value)
        places = dict(_place(index, place) for index, place in _pairs(top["storage_data"]))
        entries: dict[str, Tensor | Item] = {}
        left = dict(places)  # No two chunks may have one item.
        for name, entry in _pairs(top["state_dict_metadata"]):
            if type(name) is not str:
                raise TypeError
            is_bytes = entry.name.endswith(".BytesStorageMetadata")
            entries[name] = _take(left, name, None) if is_bytes else _tensor(name, entry, left)
        paths = dict(_paths(top.get("planner_data")))
    except MalformedError:
        raise
    except unpickler.WRONG_FORM:
        raise MalformedError("it does not say where the checkpoint's items lie") from None
    return Metadata(list(places.values()), entries, paths, raw.instructions)


def nest(leaves: Iterable[tuple[Path, Any]]) -> dict[Any, Any]:
    """The state as it was before it was flattened. A number in a path is a place in a list."""
    root: dict[Any, Any] = {}
    own, count = {id(root)}, 0
    for path, leaf in leaves:
        parent: Any = root
        for key, following in zip_exactly(path, (*path[1:], None)):
            if id(parent) not in own or (type(parent) is list) != (type(key) is int):
                raise MalformedError("two of its values claim one place")
            missing = max(0, key + 1 - len(parent)) if isinstance(key, int) else key not in parent
            if (count := count + missing) > trees.MAX_VALUES:
                raise trees.too_many()
            if isinstance(key, int):
                parent += [None] * missing
            elif missing:
                parent[key] = None
            if following is None:
                if parent[key] is not None:
                    raise MalformedError("two of its values claim one place")
                parent[key] = leaf
            elif parent[key] is None:
                parent[key] = [] if type(following) is int else {}
                own.add(id(parent[key]))
            parent = parent[key]
    return root


def _pairs(mapping: Any) -> Iterator[tuple[Any, Any]]:
    return zip_exactly(mapping.pairs[::2], mapping.pairs[1::2])


def _attributes(instance: Any) -> dict[str, Any]:
    pairs = instance.state.pairs[:64]
    return {key: value for key, value in zip(pairs[::2], pairs[1::2]) if type(key) is str}


def _counts(numbers: Any) -> Shape:
    if len(numbers) > MAX_AXES:
        raise RefusedError(f"a tensor is over the limit of {MAX_AXES} axes")
    for number in numbers:
        if type(number) is not int or not 0 <= number < 1 << 60:
            raise TypeError
    return tuple(numbers)


def _size(raw: Any) -> Shape:
    return _counts(raw.args[0] if type(raw) is unpickler.Call else raw)


def _place(raw_index: Any, raw_place: Any) -> tuple[tuple[str, Shape | None], Item]:
    index, place = _attributes(raw_index), _attributes(raw_place)
    name, file, start = index["fqn"], place["relative_path"], index.get("offset")
    if type(name) is not str:
        raise TypeError
    if not _FILE_NAME.fullmatch(file):
        raise MalformedError(f"it names {quoted(file[:255])}, which is no file beside it")
    offset, size = _counts((place["offset"], place["length"]))
    is_transformed = bool(place.get("transform_descriptors"))
    item = Item(name[:255], file, offset, size, start is not None, is_transformed)
    return (name, None if start is None else _size(start)), item


def _take(places: dict[tuple[str, Shape | None], Item], name: str, start: Shape | None) -> Item:
    if not (item := places.pop((name, start), None)):
        raise MalformedError(f"it does not say where all of {quoted(name[:255])} lies")
    return item


def _tensor(name: str, raw: Any, places: dict[tuple[str, Shape | None], Item]) -> Tensor:
    entry = _attributes(raw)
    shape, properties, chunks = _size(entry["size"]), entry["properties"], []
    is_tuple = type(properties.state) is tuple
    dtype = properties.state[0] if is_tuple else _attributes(properties)["dtype"]
    for chunk in map(_attributes, entry["chunks"]):
        start, sizes = _size(chunk["offsets"]), _size(chunk["sizes"])
        if all(sizes):
            if any(a + n > size for a, n, size in zip_exactly(start, sizes, shape)):
                raise MalformedError(f"a chunk of {quoted(name[:255])} lies outside it")
            chunks.append(Chunk(start, sizes, _take(places, name, start)))
    entry["chunks"].clear()  # A pickle could otherwise multiply the work by sharing this list.
    return Tensor(torch_pickles.view_like(dtype.name, shape), shape, chunks)


def _paths(raw: Any) -> Iterator[tuple[str, Path]]:
    """Another planner than the default may keep anything here, which is then passed over."""
    for name, path in _pairs(raw) if type(raw) is unpickler.Call else ():
        if type(name) is str and type(path) is tuple and path and type(path[0]) is str:
            if len(path) > trees.MAX_DEPTH:
                raise trees.too_deep()
            if all(type(key) is str or (type(key) is int and key >= 0) for key in path):
                yield name, path
