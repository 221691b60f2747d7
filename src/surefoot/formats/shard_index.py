"""Weights in several files, with an index in JSON that says which file holds each tensor."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator

from surefoot.codec.documents import require_few_values
from surefoot.codec.dtypes import Array
from surefoot.codec.manifest import parse_json
from surefoot.codec.safetensors import MOST_VALUES
from surefoot.codec.trees import Plain, Slot
from surefoot.codec.wire import MalformedError
from surefoot.errors import DamagedError, NotFoundError, PathError
from surefoot.formats import files, read_errors
from surefoot.formats.base import Listing, Reference
from surefoot.formats.foreign import FileFormat, ForeignReader, Sample, Summary
from surefoot.runtime.wording import quoted
from surefoot.storage import Store, find, read_bytes

SUFFIXES = (".safetensors.index.json", ".bin.index.json")

_SHARD = re.compile(r"([^.].*)-\d{5}-of-\d{5}(\.safetensors|\.bin)", re.ASCII)
_MAX_INDEX = 64 << 20


def index_of(shard: str) -> str | None:
    """The index that goes with a file that is named like a shard."""
    match = _SHARD.fullmatch(shard)
    return match and f"{match[1]}{match[2]}.index.json"


class _ShardIndex(FileFormat):
    name = "sharded weights"

    def claims(self, sample: Sample) -> bool:
        return sample.ends_with(*SUFFIXES)

    def discover(self, listing: Listing) -> list[Reference]:
        """The index is written last, so shards without one are a save that was cut off."""
        indexes = {file for file in listing.files if file.endswith(SUFFIXES) and file[0] != "."}
        found = [self._reference(listing, index) for index in sorted(indexes)]
        taken = {file for reference in found for file in reference.files}
        # Datasets are sharded into `.bin` files too.
        shards = (f for f in listing.files if "model" in f or f.endswith(".safetensors"))
        orphans = {index for f in shards if f not in taken and (index := index_of(f))} - indexes
        return found + [self._reference(listing, index) for index in sorted(orphans)]

    def resolve(self, listing: Listing, name: str) -> Reference | None:
        is_index = name.endswith(SUFFIXES) and listing.has_file(name)
        return self._reference(listing, name) if is_index else None

    def _reference(self, listing: Listing, index: str) -> Reference:
        shards = [file for file in listing.files if index_of(file) == index]
        with contextlib.suppress(DamagedError, NotFoundError, PathError):  # Opening it will say.
            shards = list(_weight_map(listing.store, index).values())
        return Reference(self, listing.store, index, (*sorted(set(shards)), index))

    def open(self, reference: Reference) -> ForeignReader:
        store, index = reference.store, reference.index_file
        with read_errors.explained(store, index):
            if not find(store, index) and any(find(store, file) for file in reference.files[:-1]):
                raise MalformedError("it is missing, though shards that it would list are there")
        return _Reader(reference, _weight_map(store, index))


SHARD_INDEX = _ShardIndex()


def shards_of(store: Store, index: str) -> set[str]:
    return set(_weight_map(store, index).values())


def _weight_map(store: Store, index: str) -> dict[str, str]:
    """Each tensor's file, which lies beside the index."""
    with read_errors.explained(store, index):
        if (size := store.stat(index).size) > _MAX_INDEX:
            raise MalformedError(f"it is larger than an index may be, {_MAX_INDEX >> 20} MiB")
        require_few_values(data := read_bytes(store, index, 0, size), MOST_VALUES)
        fields = parse_json(data)
        shards = fields.get("weight_map") if isinstance(fields, dict) else None
        if not (isinstance(shards, dict) and all(type(file) is str for file in shards.values())):
            raise MalformedError("it has no map from tensors to files")
        for file in set(shards.values()):
            is_plain = re.fullmatch(r"[^./\\:][^/\\:]*", file) and file.isprintable()
            if not is_plain or len(file.encode()) > 255 or file.lower().endswith(SUFFIXES):
                raise MalformedError(f"it names {quoted(file[:255])}, which is no file beside it")
    folder = index[: index.rfind("/") + 1]
    return {name: folder + file for name, file in shards.items()}


class _Reader(ForeignReader):
    def __init__(self, reference: Reference, weight_map: dict[str, str]) -> None:
        super().__init__(reference)
        store = reference.store
        self._shards = {f: files.open_file(store, f) for f in sorted(set(weight_map.values()))}
        self._homes: dict[str, ForeignReader] = {}
        slots = {}
        for name, file in weight_map.items():
            tree = self._shards[file].tree.value
            slot = tree.get(name) if isinstance(tree, dict) else None
            if not (isinstance(slot, Slot) and slot.name == name):
                raise read_errors.damage(
                    store, file, f"it lacks {quoted(name)}, which its index lists"
                )
            slots[name], self._homes[name] = slot, self._shards[file]
        self.tree = Plain(slots)
        self.tensors = {name: home.tensors[name] for name, home in self._homes.items()}
        summaries = [shard.summary for shard in self._shards.values()]
        kind = f"sharded {summaries[0].kind if summaries else 'weights'}"
        self.summary = Summary(kind, bool(summaries) and all(s.checksummed for s in summaries))

    def read(self, names: Iterable[str]) -> dict[str, Array]:
        wanted = read_errors.known_names(self.path, names, self.tensors)
        found: dict[str, Array] = {}
        for shard in self._shards.values():
            found |= shard.read(name for name in wanted if self._homes[name] is shard)
        return found

    def verify(self, copy: Store | None = None) -> None:
        for shard in self._shards.values():
            shard.verify()

    def blocks(self, name: str) -> Iterator[Array]:
        return self._homes[name].blocks(name)
