"""`export`: a checkpoint's tensors as one safetensors or NumPy file."""

import zipfile
from collections.abc import Collection
from typing import Any, NamedTuple, cast

import numpy as np

from surefoot._text import printable, quoted, some
from surefoot.catalog import collect, copy, leases
from surefoot.catalog.entries import Entry
from surefoot.codec import bundle, dtypes
from surefoot.codec.tensors import Stored
from surefoot.commands.finding import use_entry
from surefoot.commands.progress import Progress
from surefoot.errors import NotFoundError, SaveError
from surefoot.formats.base import Listing, Reader
from surefoot.state import graphs
from surefoot.storage import Sink, Store, open_store
from surefoot.storage.explaining import explaining

_VALUE = graphs.ATTRIBUTES + graphs.VALUE
SUFFIXES = (".safetensors", ".npz")
_ANOTHER_NAME = "Delete it, or choose another name."


class Export(NamedTuple):
    source: str
    output: str
    tensors: int
    converted: dict[str, str]  # the new type by name
    skipped: list[str]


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
        name: dtype
        for name in keys
        if (dtype := _exported_type(reader.tensors[name].dtype, is_npz=is_npz))
    }
    if not types:
        reason = f"{quoted(entry.path)} has no tensor of numbers to export there."
        raise NotFoundError(reason, path=entry.path)
    progress.begin(file, sum(map(reader.stored_size, types)))
    header, size = b"", None
    if not is_npz:
        types = dict(sorted(types.items(), key=lambda pair: -bundle.alignment(pair[1])))
        shapes = {name: reader.tensors[name].shape for name in types}
        layout = [
            (keys[n], t, shapes[n], dtypes.byte_count(t, shapes[n])) for n, t in types.items()
        ]
        header = bundle.safetensors_header(layout)
        size = len(header) + sum(each[-1] for each in layout)
    advice = "Check the path, its permissions and the free space."
    with (
        explaining(SaveError, "Cannot write", store, file, advice),
        leases.while_reading(entry.reference),
        store.replace(file, size) as sink,
    ):
        if is_npz:
            _write_npz(sink, reader, keys, types)
        else:
            sink.write(header)
            for name, dtype in types.items():
                _write_values(sink, reader, name, dtype)
        copy.require_absent(store, file, _ANOTHER_NAME)  # A trainer may have saved under it since.
    converted = {
        name: types[name]
        for name in keys
        if types.get(name, "") not in ("", reader.tensors[name].dtype)
    }
    skipped = [name for name in keys if name not in types]
    return Export(entry.path, store.locate(file), len(types), converted, skipped)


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
        for name, dtype in types.items():
            shape, descr = reader.tensors[name].shape, dtypes.numpy_dtype(dtype).str
            with archive.open(f"{keys[name]}.npy", "w", force_zip64=True) as member:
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


def short_names(names: Collection[str]) -> dict[str, str]:
    """Without the ending that TensorFlow gives every variable, unless that name is taken."""
    taken = set(names)
    return {n: n if (short := n.removesuffix(_VALUE)) in taken else short for n in names}


def _keys(stored: Stored, subtree: str | None) -> dict[str, str]:
    """The key that each tensor is exported under, by its name. Any format can hold them."""
    everything = short_names([name for name in stored.tensors if name != graphs.KEY])
    root = (subtree or "").strip("/")
    chosen = _below(stored, everything, root) if root else everything
    if root and not chosen:
        tops = sorted({name.partition("/")[0] for name in everything})
        raise NotFoundError(
            f"{quoted(stored.path)} has no tensors under {quoted(root)}.",
            path=stored.path,
            remedy=f"It has {some(tops, 10) or 'none'}.",
        )
    found, taken = {}, {"__metadata__"}  # Safetensors reserves it.
    for name, key in chosen.items():
        found[name] = printable(key)
        while found[name] in taken:
            found[name] += "~"
        taken.add(found[name])
    return found


def _below(stored: Stored, everything: dict[str, str], root: str) -> dict[str, str]:
    if found := _below_in_graph(stored, root):
        everything = {name: name for name in everything if graphs.ATTRIBUTES not in name}
    # A module's own keys are joined by dots: `model/encoder` has `model/encoder.fc.weight`.
    for start in (f"{root}/", f"{root}."):
        if inside := {n: k[len(start) :] for n, k in everything.items() if k.startswith(start)}:
            return found | inside
    return found or {n: root.rpartition("/")[2] for n, key in everything.items() if key == root}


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
