"""`export`: a checkpoint's tensors as one safetensors or NumPy file."""

from __future__ import annotations

import contextlib
import zipfile
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from surefoot._text import counted, natural, printable, quoted, some
from surefoot.catalog import collect, copy, divergence, leases
from surefoot.catalog.entries import Entry
from surefoot.catalog.scan import Catalog
from surefoot.codec import bundle, dtypes
from surefoot.codec.tensors import Stored
from surefoot.commands.contents import WEIGHTS, TypeName, plain_values, tensor_keys
from surefoot.commands.finding import use_entry
from surefoot.commands.progress import Progress
from surefoot.errors import NotFoundError, PathError, SaveError
from surefoot.formats.base import Listing, Reader
from surefoot.state import graphs
from surefoot.storage import Sink, Store, open_store, privacy
from surefoot.storage.explaining import explaining

SUFFIXES = (".safetensors", ".npz")
_ANOTHER_NAME = "Delete it, or choose another name."


class Export(NamedTuple):
    source: str
    output: str
    tensors: int
    converted: dict[str, str]  # the new type by name
    skipped: list[str]
    notes: list[str]  # what else another library's checkpoint holds, or that this one has diverged


def export(source: str, output: str, subtree: str | None, progress: Progress) -> Export:
    """The file shows under its name only once every tensor in it has verified."""
    store, file = open_store(output, writing=True).parent()
    copy.require_absent(store, file, _ANOTHER_NAME)
    collect.apply(store, collect.interrupted_copies(Listing(store), [file]))
    return use_entry(source, lambda entry: _export(entry, store, file, subtree, progress))


def _export(
    entry: Entry, store: Store, file: str, subtree: str | None, progress: Progress
) -> Export:
    reader, is_npz = progress.open(entry), file.lower().endswith(".npz")
    keys = _keys(reader, subtree)
    types = {
        key: dtype
        for key, name in keys.items()
        if (dtype := _exported_type(reader.tensors[name].dtype, is_npz=is_npz))
    }
    if not types:
        reason = f"{quoted(entry.path)} has no tensor of numbers to export there."
        raise NotFoundError(reason, path=entry.path)
    progress.begin(file, sum(reader.stored_size(keys[key]) for key in types))
    header, size = b"", None
    if not is_npz:
        types = dict(sorted(types.items(), key=lambda pair: -bundle.alignment(pair[1])))
        shapes = {key: reader.tensors[keys[key]].shape for key in types}
        layout = [(k, t, shapes[k], dtypes.byte_count(t, shapes[k])) for k, t in types.items()]
        header = bundle.safetensors_header(layout)
        size = len(header) + sum(each[-1] for each in layout)
    advice = "Check the path, its permissions and the free space."
    with (
        explaining(SaveError, "Cannot write", store, file, advice),
        leases.while_reading(entry.reference),
        privacy.no_more_open_than(entry.reference.store, entry.sizes),
        store.replace(file, size) as sink,
    ):
        if is_npz:
            _write_npz(sink, reader, keys, types)
        else:
            sink.write(header)
            for key, dtype in types.items():
                _write_values(sink, reader, keys[key], dtype)
        copy.require_absent(store, file, _ANOTHER_NAME)  # A trainer may have saved under it since.
    converted = {
        name: types[key]
        for key, name in keys.items()
        if types.get(key, "") not in ("", reader.tensors[name].dtype)
    }
    skipped = [name for key, name in keys.items() if key not in types]
    notes = list(_notes(reader, keys, subtree)) if entry.reference.format.is_foreign else []
    if entry.about.nan:
        with contextlib.suppress(PathError):  # The file is written, and a note cannot undo that.
            if diverged := divergence.of(Catalog(entry.reference.store).scan(), entry.prefix):
                notes.append(diverged.note)
    return Export(entry.path, store.locate(file), len(types), converted, skipped, notes)


def _notes(stored: Stored, keys: dict[str, str], subtree: str | None) -> Iterator[str]:
    if outside := sorted(stored.tensors.keys() - keys.values(), key=natural):
        yield f"Left out {counted(len(outside), 'other tensor')}: {some(outside)}."
    values = sorted(plain_values(stored).items(), key=lambda pair: pair[0].count("/"))
    if plain := [name for name, value in values if not isinstance(value, TypeName)]:
        yield f"Left out {counted(len(plain), 'plain value')}: {some(plain)}."
    if types := [value[1:-1] for _, value in values if isinstance(value, TypeName)]:
        classes = some(list(dict.fromkeys(types)))
        yield f"Left out {counted(len(types), 'object')}, but for any tensors inside: {classes}."
    tops = {key.partition("/")[0] for key in keys if "/" in key}
    if not subtree and (top := next((top for top in WEIGHTS if top in tops), None)):
        yield f"For a file that `load_state_dict` takes, pass --only {top}."


def _exported_type(dtype: str, *, is_npz: bool) -> str | None:
    """A type that the format knows and that holds every value exactly, if there is one."""
    if not dtypes.BY_NAME[dtype].width:
        return None
    dtype = dtype.removeprefix("q")
    narrow = dtype in ("bfloat16", "int4", "uint4", "int2", "uint2") or "_e" in dtype
    if not narrow if is_npz else dtypes.BY_NAME[dtype].safetensors:
        return dtype
    return None if "complex" in dtype else "float32" if "float" in dtype else "int8"


def _write_values(sink: Any, reader: Reader, name: str, dtype: str) -> None:
    for block in reader.blocks(name):
        sink.write(block.astype(dtypes.numpy_dtype(dtype), copy=False).view(np.uint8).data)


def _write_npz(sink: Sink, reader: Reader, keys: dict[str, str], types: dict[str, str]) -> None:
    with zipfile.ZipFile(cast(Any, _Stream(sink)), "w") as archive:
        for key, dtype in types.items():
            name = keys[key]
            shape, descr = reader.tensors[name].shape, dtypes.numpy_dtype(dtype).str
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                header = {"descr": descr, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(member, header)
                _write_values(member, reader, name, dtype)


class _Stream:
    """As much of a file as `zipfile` needs, when it cannot seek."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def write(self, data: bytes) -> int:
        self._sink.write(data)
        return len(data)

    def flush(self) -> None:
        pass


def _keys(stored: Stored, subtree: str | None) -> dict[str, str]:
    """The name of the tensor to export under each key. Any format can hold the keys."""
    everything = tensor_keys(stored)
    root = (subtree or "").strip("/")
    chosen = _below(stored, everything, root) if root else list(everything.items())
    if root and not chosen:
        tops = sorted({key.partition("/")[0] for key in everything})
        raise NotFoundError(
            f"{quoted(stored.path)} has no tensors under {quoted(root)}.",
            path=stored.path,
            remedy=f"It has {some(tops, 10) or 'none'}.",
        )
    found: dict[str, str] = {}
    for key, name in chosen:
        key = printable(key)
        while key in found or key == "__metadata__":  # Safetensors reserves it.
            key += "~"
        found[key] = name
    return found


def _below(stored: Stored, everything: dict[str, str], root: str) -> list[tuple[str, str]]:
    """Pairs of a key and a name."""
    if in_graph := _below_in_graph(stored, root):
        everything = {name: name for name in everything.values() if graphs.ATTRIBUTES not in name}
    found = [(key, name) for name, key in in_graph.items()]
    # A module's own keys are joined by dots: `model/encoder` has `model/encoder.fc.weight`.
    for start in (f"{root}/", f"{root}."):
        if inside := [(k[len(start) :], n) for k, n in everything.items() if k.startswith(start)]:
            return found + inside
    return found or [(root.rpartition("/")[2], n) for key, n in everything.items() if key == root]


def _below_in_graph(stored: Stored, root: str) -> dict[str, str]:
    """TensorFlow names a variable by its shortest path, which may lead through the optimizer,
    and names the optimizer's moments after the model. Only the graph says whose each is."""
    if graphs.KEY not in stored.tensors:
        return {}
    graph, start, parts = graphs.read(stored), 0, root.split("/")
    for part in parts:
        if (start := graph[start].children.get(part, -1)) < 0:
            return {}
    found: dict[str, str] = {}
    own_first = graphs.below(graph, start, lambda name, _: name != "optimizer")
    for number, path in (*own_first, *graphs.below(graph, start)):
        for ending, name in graph[number].tensors.items():
            key = "/".join(path if ending == graphs.VALUE else (*path, ending))
            found.setdefault(name, key or parts[-1])
        for slot in graph[number].slots:
            for name in graph[slot.node].tensors.values():
                variable = name.partition("/.OPTIMIZER_SLOT/")[0]
                found.setdefault(name, "/".join((*path, slot.name, variable)))
    return found
