"""The folders of `torch.distributed.checkpoint`: shards, and a pickle of where each item lies.

Each item is a file of `torch.save`'s in its own right, with that format's checksums.
"""

from __future__ import annotations

import posixpath
import re
from typing import Any, NamedTuple, cast

from surefoot import _collector, _threads
from surefoot._text import quoted
from surefoot._zipping import zip_exactly
from surefoot.codec import pickles, unpickling
from surefoot.codec.wire import MalformedError
from surefoot.formats import archive, folders, reading, spans
from surefoot.formats.base import Listing, Reference
from surefoot.formats.folders import FolderFormat
from surefoot.formats.foreign import CheckedOnly, Summary
from surefoot.storage import FileInfo, Store, find, read_bytes, retry

METADATA, SHARD = ".metadata", ".distcp"

_OWN_METADATA = re.compile(r"__[0-9]+\.metadata")  # Ranks that do not confer write one each.
_FILE_NAME = re.compile(r"[\w-][\w.-]{0,200}", re.ASCII)
_ZIP_END = 22
# The metadata has an entry for each item of each rank, which takes about 70 instructions. Its limit
# grows only with shards that are there, so that a small folder cannot ask for much work.
INSTRUCTIONS_PER_SHARD = 1_000_000  # and at most one for each of its bytes


class _Item(NamedTuple):
    name: str
    file: str
    offset: int
    size: int
    is_tensor: bool
    is_transformed: bool  # such as by compression


class _Dcp(FolderFormat):
    name = "torch.distributed.checkpoint"

    def recognise(self, folder: Listing, name: str) -> list[str] | None:
        shards = [file for file in folder.files if file.endswith(SHARD)]
        if own := sorted(filter(_OWN_METADATA.fullmatch, folder.files)):
            return [*sorted(shards), *own]
        return folders.with_last(shards, METADATA) if shards or _is_metadata(folder) else None

    def reader(self, reference: Reference) -> CheckedOnly:
        return _Reader(reference)


def _is_metadata(folder: Listing) -> bool:
    """Other programs use the name too, so one that is gone or forbidden fails no scan."""
    if not folder.lists_file(METADATA):
        return False
    with reading.explained(folder.store, METADATA):
        try:
            return b"torch.distributed.checkpoint" in read_bytes(folder.store, METADATA, 0, 64)
        except OSError as error:
            if retry.is_absent(error) or retry.is_refusal(error):
                return False
            raise


class _Reader(CheckedOnly):
    remedy = "Use `torch.distributed.checkpoint.load`."

    def __init__(self, reference: Reference) -> None:
        super().__init__(reference)
        self._store, self._items = reference.store, list[_Item]()
        limit = _instruction_limit(reference)
        for name in folders.names_in(reference):
            if name.endswith(METADATA):
                folders.require(reference, DCP.name, [name])
                file = posixpath.join(reference.prefix, name)
                with reading.explained(self._store, file), _collector.paused():
                    pickled = folders.read_whole(self._store, file, pickles.MAX_SIZE)
                    items, instructions = _items(pickled, reference.prefix, limit)
                self._items += items
                limit -= instructions
        self._items.sort(key=lambda item: (item.file, item.offset))
        lasts = {item.file: item for item in sorted(self._items, key=lambda i: i.offset + i.size)}
        for last in lasts.values():
            self._require_room(last)
        self._unzipped = set(filter(self._is_safetensors, lasts))
        # A rank writes all its items alike, so one tensor in each shard tells.
        samples = {item.file: item for item in self._items if item.is_tensor}.values()
        checksummed = all((zipped := self._archive(i)) and zipped.checksummed for i in samples)
        resume = "torch.distributed.checkpoint.load(state, checkpoint_id={})"
        self.summary = Summary("DCP", checksummed, None, resume, is_loadable=False)

    def _require_room(self, item: _Item) -> None:
        with reading.explained(self._store, item.file):
            if not (info := find(self._store, item.file)) or info.is_folder:
                reason = f"it has no {quoted(posixpath.basename(item.file))}"
                raise folders.incomplete(self.reference, DCP.name, reason)
            if info.size < (end := item.offset + item.size):
                raise MalformedError(f"it is cut short, with {info.size:,} of {end:,} bytes")

    def _is_safetensors(self, file: str) -> bool:
        with reading.explained(self._store, file):
            return read_bytes(self._store, file, 7, 3) == b'\0{"'

    def _archive(self, item: _Item) -> archive.Archive | None:
        """None for an item that is not meant to be a zip."""
        if item.is_transformed or item.file in self._unzipped:
            return None
        window = cast(Store, _Window(self._store, item))
        if not item.is_tensor:  # A planner may store other objects in any way.
            with reading.explained(window, item.file):
                head = read_bytes(window, item.file, 0, len(archive.MAGIC))
                end = read_bytes(window, item.file, max(0, item.size - _ZIP_END), 4)
            if head != archive.MAGIC and end != b"PK\5\6" and any(head):
                return None
        return archive.Archive(window, item.file)

    def verify(self, copy: Store | None = None) -> None:
        def check(item: _Item) -> None:
            if zipped := self._archive(item):
                zipped.verify()
            else:
                spans.verify(self._store, item.file, [spans.Span(item.offset, item.size)])

        _threads.for_each(check, self._items, self._store.read_threads)


class _Window:
    """A store in which a shard seems to hold one item and no more."""

    read_threads = 1  # The items are read side by side.

    def __init__(self, store: Store, item: _Item) -> None:
        self._store, self._item = store, item

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def locate(self, name: str = "") -> str:
        return f"{self._store.locate(name)} (item {self._item.name})"

    def stat(self, name: str) -> FileInfo:
        return FileInfo(self._item.size, 0.0)

    def read_into(self, name: str, offset: int, buffer: bytearray | memoryview) -> int:
        view = memoryview(buffer)[: max(0, self._item.size - offset)]
        return self._store.read_into(name, self._item.offset + offset, view)


def _instruction_limit(reference: Reference) -> int:
    """For all the metadata of one checkpoint."""
    listed = Listing(reference.store.child(reference.prefix)).entries
    sizes = (info.size for name, info in listed.items() if name.endswith(SHARD))
    return unpickling.MAX_INSTRUCTIONS + sum(min(size, INSTRUCTIONS_PER_SHARD) for size in sizes)


def _items(pickled: bytes, folder: str, limit: int) -> tuple[list[_Item], int]:
    """Also returns how many instructions the pickle took."""
    metadata = unpickling.unpickle(pickled, 0, limit)
    try:
        pairs = _attributes(metadata.value)["storage_data"].pairs
        return [
            _item(_attributes(index), _attributes(place), folder)
            for index, place in zip_exactly(pairs[::2], pairs[1::2])
        ], metadata.instructions
    except MalformedError:
        raise
    except unpickling.WRONG_FORM:
        raise MalformedError("it does not say where the checkpoint's items lie") from None


def _attributes(instance: Any) -> dict[str, Any]:
    pairs = instance.state.pairs[:64]
    return {key: value for key, value in zip_exactly(pairs[::2], pairs[1::2]) if type(key) is str}


def _item(index: dict[str, Any], place: dict[str, Any], folder: str) -> _Item:
    name, file, offset, size = (
        index["fqn"],
        place["relative_path"],
        place["offset"],
        place["length"],
    )
    if type(name) is not str or not all(
        type(n) is int and 0 <= n < 1 << 62 for n in (offset, size)
    ):
        raise TypeError
    if not _FILE_NAME.fullmatch(file):
        raise MalformedError(f"it names {quoted(file[:255])}, which is no file beside it")
    is_tensor, is_transformed = index.get("offset") is not None, place.get("transform_descriptors")
    return _Item(
        name[:255], posixpath.join(folder, file), offset, size, is_tensor, bool(is_transformed)
    )


DCP = _Dcp()
