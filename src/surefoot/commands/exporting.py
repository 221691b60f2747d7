"""`export`: a checkpoint's tensors as one safetensors or NumPy file."""

import zipfile
from typing import Any, NamedTuple, cast

import numpy as np

from surefoot._text import cause, quoted, remedy
from surefoot.codec import bundle, dtypes
from surefoot.commands import naming, transfer
from surefoot.commands.blocks import Tensors
from surefoot.commands.inventory import Item, spared, use_item
from surefoot.commands.progress import Progress
from surefoot.errors import NotFoundError, SaveError, SurefootError
from surefoot.run.folder import Folder
from surefoot.storage import Sink, Store, open_store

SUFFIXES = (".safetensors", ".npz")


class Export(NamedTuple):
    source: str
    output: str
    tensors: int
    converted: dict[str, str]  # the new type by name
    skipped: list[str]


def export(source: str, output: str, subtree: str | None, progress: Progress) -> Export:
    """The file shows under its name only once every tensor in it has verified."""
    store, file = open_store(output, writing=True).parent()
    transfer.require_absent(folder := Folder(store), file, "Delete it, or choose another name.")
    transfer.clear_interrupted(folder, [file])
    return use_item(source, lambda item: _export(item, store, file, subtree, progress))


def _export(item: Item, store: Store, file: str, subtree: str | None, progress: Progress) -> Export:
    tensors, is_npz = Tensors(item, progress), file.lower().endswith(".npz")
    keys = naming.keys(tensors.reader, subtree)
    types = {
        name: dtype
        for name in keys
        if (dtype := _exported_type(tensors.infos[name].dtype, is_npz=is_npz))
    }
    if not types:
        raise NotFoundError(f"{quoted(item.path)} has no tensor of numbers to export there.")
    progress.begin(file, sum(map(tensors.stored_size, types)))
    try:
        with spared(item.location):
            (_write_npz if is_npz else _write_safetensors)(store, file, tensors, keys, types)
    except SurefootError:
        raise
    except OSError as error:
        advice = remedy(error, "Check the path, its permissions and the free space.")
        raise SaveError(
            f"Cannot write {quoted(store.locate(file))}: {cause(error)}. {advice}"
        ) from error
    converted = {name: new for name, new in types.items() if new != tensors.infos[name].dtype}
    skipped = [name for name in keys if name not in types]
    return Export(item.path, store.locate(file), len(types), converted, skipped)


def _exported_type(dtype: str, *, is_npz: bool) -> str | None:
    """A type that the format knows and that holds every value exactly, if there is one."""
    if not dtypes.BY_NAME[dtype].width:
        return None
    dtype = dtype.removeprefix("q")
    narrow = dtype in ("bfloat16", "int4", "uint4", "int2", "uint2") or "_e" in dtype
    if not narrow if is_npz else dtypes.BY_NAME[dtype].safetensors:
        return dtype
    return None if "complex" in dtype else "float32" if "float" in dtype else "int8"


def _write_values(sink: Any, tensors: Tensors, name: str, dtype: str) -> None:
    for block in tensors.blocks(name):
        sink.write(block.astype(dtypes.numpy_dtype(dtype), copy=False).view(np.uint8).data)


def _write_safetensors(
    store: Store, file: str, tensors: Tensors, keys: dict[str, str], types: dict[str, str]
) -> None:
    ordered = sorted(types, key=lambda name: -bundle.alignment(types[name]))
    layout = []
    for name in ordered:
        shape = tensors.infos[name].shape
        layout.append((keys[name], types[name], shape, dtypes.byte_count(types[name], shape)))
    header = bundle.safetensors_header(layout)
    with store.replace(file, len(header) + sum(size for *_, size in layout)) as sink:
        sink.write(header)
        for name in ordered:
            _write_values(sink, tensors, name, types[name])
        transfer.require_absent(Folder(store), file, "Choose another name.")


def _write_npz(
    store: Store, file: str, tensors: Tensors, keys: dict[str, str], types: dict[str, str]
) -> None:
    with store.replace(file) as sink, zipfile.ZipFile(cast(Any, _Stream(sink)), "w") as archive:
        for name, dtype in types.items():
            shape, descr = tensors.infos[name].shape, dtypes.numpy_dtype(dtype).str
            with archive.open(f"{keys[name]}.npy", "w", force_zip64=True) as member:
                header = {"descr": descr, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(member, header)
                _write_values(member, tensors, name, dtype)
        transfer.require_absent(Folder(store), file, "Choose another name.")


class _Stream:
    """As much of a file as `zipfile` needs, when it cannot seek."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def write(self, data: bytes) -> int:
        self._sink.write(data)
        return len(data)

    def flush(self) -> None:
        pass
