"""The folders of `torch.distributed.checkpoint`: shards, and a pickle of where each item lies.

Each item is a file of `torch.save`'s in its own right, with that format's checksums. Lightning puts
the rest of its checkpoint in one more file beside them.

DCP turns a dict's keys into text, and only an optimizer's become numbers again. Plain values that
differ between ranks load as a list.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Sequence
from typing import Any, cast

from surefoot.codec import crc, dcp_metadata, pickles, slices, trees, unpickler
from surefoot.codec.dcp_metadata import Chunk, Item, Tensor
from surefoot.codec.dtypes import TensorInfo
from surefoot.codec.views import View
from surefoot.codec.wire import MalformedError, RefusedError
from surefoot.formats import archive, folders, pytorch, ranges, read_errors
from surefoot.formats.base import Listing, Reference
from surefoot.formats.files import open_file
from surefoot.formats.folders import FolderFormat
from surefoot.formats.foreign import ForeignReader, Summary
from surefoot.formats.joined_reader import Joined, JoinedReader, Piece, unjoined
from surefoot.formats.view_reader import ViewReader
from surefoot.runtime import garbage, threads
from surefoot.runtime.compatibility import zip_exactly
from surefoot.runtime.wording import quoted
from surefoot.storage import FileInfo, Store, find, read_bytes, retry

METADATA, SHARD = ".metadata", ".distcp"

_LIGHTNING = "meta.pt"
_OWN_METADATA = re.compile(r"__[0-9]+\.metadata")  # Ranks that do not confer write one each.
_ZIP_END = 22
_MAX_STEP = 64 << 10  # A listing reads no larger item to find the step.
_REMEDY = "Use `torch.distributed.checkpoint.load`."
# The metadata has an entry for each item of each rank, which takes about 70 instructions. Its limit
# grows only with shards that are there, so that a small folder cannot ask for much work.
INSTRUCTIONS_PER_SHARD = 1_000_000  # and at most one for each of its bytes


class _Dcp(FolderFormat):
    name = "torch.distributed.checkpoint"

    def recognise(self, folder: Listing, name: str) -> list[str] | None:
        shards = [file for file in folder.files if file.endswith(SHARD)]
        if own := sorted(filter(_OWN_METADATA.fullmatch, folder.files)):
            return [*sorted(shards), *own]
        if not (shards or _is_metadata(folder)):
            return None
        return folders.with_last(shards + [_LIGHTNING] * folder.lists_file(_LIGHTNING), METADATA)

    def reader(self, reference: Reference) -> JoinedReader:
        with garbage.paused():
            return _Reader(reference)


def _is_metadata(folder: Listing) -> bool:
    """Other programs use the name too, so one that is gone or forbidden fails no scan."""
    if not folder.lists_file(METADATA):
        return False
    with read_errors.explained(folder.store, METADATA):
        try:
            return b"torch.distributed.checkpoint" in read_bytes(folder.store, METADATA, 0, 64)
        except OSError as error:
            if retry.is_absent(error) or retry.is_refusal(error):
                return False
            raise


class _Reader(JoinedReader):
    def __init__(self, reference: Reference) -> None:
        super().__init__(reference)
        self._store, self._folder = reference.store, reference.store.child(reference.prefix)
        self._items: list[Item] = []
        self._tensors: dict[str, Tensor] = {}
        self._values: dict[str, list[Item]] = {}  # one from each rank that has its own metadata
        self._paths: dict[str, dcp_metadata.Path] = {}
        names = folders.names_in(reference)
        self._read_metadata([name for name in names if name.endswith(METADATA)])
        self._items.sort(key=lambda item: (item.file, item.offset))
        self._unzipped: set[str] = set()
        samples = []  # A rank writes all its items alike, so one tensor in each shard tells.
        for _, group in itertools.groupby(self._items, lambda item: item.file):
            self._check_shard(items := list(group))
            samples += [item for item in items if item.is_tensor][-1:]
        self._unloadable = next(filter(None, map(self._oddity, self._tensors)), "")
        # Without collectives, a node with a disk of its own has only its own ranks' chunks.
        if names[-1] == METADATA:
            self._require_tiling()
        checksummed = all((zipped := self._archive(i)) and zipped.checksummed for i in samples)
        kind, resume = "DCP", "torch.distributed.checkpoint.load(state, checkpoint_id={})"
        self._rest = open_file(self._folder, _LIGHTNING) if _LIGHTNING in names else None
        step = self._rest.summary.step if self._rest else None
        if self._rest and self._rest.summary.kind == "Lightning":
            kind, resume = "Lightning", "trainer.fit(model, ckpt_path={})"
        step = self._recorded_step() if step is None else step
        metrics = self._rest.summary.metrics if self._rest else {}
        self.summary = Summary(kind, checksummed, step, resume, not self._unloadable, metrics)

    def _read_metadata(self, names: Sequence[str]) -> None:
        limit = _instruction_limit(self._folder)
        for name in sorted(names, key=lambda name: (len(name), name)):
            folders.require(self.reference, DCP.name, [name])
            with read_errors.explained(self._folder, name):
                pickled = folders.read_whole(self._folder, name, pickles.MAX_SIZE)
                metadata = dcp_metadata.parse(pickled, limit)
                for key, entry in metadata.entries.items():
                    if isinstance(entry, Item):
                        self._values.setdefault(key, []).append(entry)
                    elif (known := self._tensors.setdefault(key, entry)) is not entry:
                        # Tensors of two shapes are each rank's own, and only their ranks load them.
                        known.chunks.extend(entry.chunks)
                        if known.whole != entry.whole:
                            self._tensors[key] = known._replace(whole=None)
            self._items += metadata.items
            limit -= metadata.instructions
            for key in (*metadata.paths, *metadata.entries):
                if key in metadata.entries:
                    self._paths.setdefault(key, metadata.paths.get(key, (key,)))

    def _check_shard(self, items: list[Item]) -> None:
        file, end = items[0].file, max(item.offset + item.size for item in items)
        with read_errors.explained(self._folder, file):
            if not (info := find(self._folder, file)) or info.is_folder:
                raise folders.incomplete(self.reference, DCP.name, f"it has no {quoted(file)}")
            if info.size < end:
                raise MalformedError(f"it is cut short, with {info.size:,} of {end:,} bytes")
            # A shard's tensors may be one safetensors file, which follows its other items.
            first = next((item for item in items if item.is_tensor), items[0])
            if read_bytes(self._folder, file, first.offset + 7, 3) == b'\0{"':
                self._unzipped.add(file)
            elif any(a.offset + a.size > b.offset for a, b in zip(items, items[1:])):
                raise MalformedError("its metadata puts two items in the same bytes")

    def _oddity(self, name: str) -> str:
        """Why a tensor cannot be loaded, if its chunks are not plain ones from `torch.save`."""
        whole, _, chunks = self._tensors[name]
        if whole is None:
            return f"{quoted(name[:255])} has no one type and shape that Surefoot knows"
        for _, shape, item in chunks:
            if item.is_transformed or item.file in self._unzipped:
                return "its tensors are compressed, or not in the format of `torch.save`"
            if math.prod(shape) * whole.stored.itemsize > item.size:
                return f"{quoted(item.name)} is not stored as a plain tensor"
        return ""

    def _require_tiling(self) -> None:
        """Chunks in the very same place are replicas. No others may overlap."""
        with read_errors.explained(self._store, self.reference.index_file):
            for name, (_, shape, chunks) in self._tensors.items():
                boxes = {(chunk.start, chunk.shape): chunk for chunk in chunks}
                spare = sum(math.prod(sizes) for _, sizes in boxes) - math.prod(shape)
                if spare < 0:
                    raise MalformedError(f"the chunks of {quoted(name[:255])} leave a gap")
                # A size is known to be real, and so safe to allocate for, only if it can be loaded.
                is_exact = self._unloadable or len(boxes) < 2
                if spare or not (is_exact or slices.cover([*map(_region, boxes.values())], shape)):
                    raise MalformedError(f"the chunks of {quoted(name[:255])} overlap")

    def _recorded_step(self) -> int | None:
        for key in ("global_step", "step"):
            chunks = self._tensors[key].chunks if key in self._tensors else []
            for item in self._values.get(key, [chunk.item for chunk in chunks])[:1]:
                zipped = self._archive(item) if item.size <= _MAX_STEP else None
                if zipped and (step := self._open(zipped, key).recorded_step()) is not None:
                    return step
        return None

    def _archive(self, item: Item) -> archive.Archive | None:
        """None for an item that is not meant to be a zip."""
        if item.is_transformed or item.file in self._unzipped:
            return None
        window = cast(Store, _Window(self._folder, item))
        if not item.is_tensor:  # A planner may store other objects in any way.
            with read_errors.explained(window, item.file):
                head = read_bytes(window, item.file, 0, len(archive.MAGIC))
                end = read_bytes(window, item.file, max(0, item.size - _ZIP_END), 4)
            if head != archive.MAGIC and end != b"PK\5\6" and any(head):
                return None
        return archive.Archive(window, item.file)

    def _open(self, zipped: archive.Archive, key: str = "value") -> ViewReader:
        """A reader whose tree has the item under `key`."""
        reference = Reference(pytorch.TORCH, zipped.store, zipped.file, (zipped.file,))
        with read_errors.explained(zipped.store, zipped.file):
            return ViewReader(reference, zipped, {key: pytorch.value_in(zipped)})

    def value(self) -> dict[Any, Any]:
        if self._unloadable:
            raise RefusedError(self._unloadable, remedy=_REMEDY)
        self._require_tiling()
        count = 0

        def tree_of(reader: ForeignReader) -> Any:
            nonlocal count
            # Each item is within the limit, but thousands of small ones together need not be.
            if (count := count + _values_in(reader.tree.value)) > trees.MAX_VALUES:
                raise trees.too_many()
            return trees.rebuild(reader.tree.value, functools.partial(unjoined, reader))

        def entry(name: str) -> Any:
            if (tensor := self._tensors.get(name)) and (whole := tensor.whole):
                pieces = functools.partial(self._pieces, whole, tensor.chunks)
                return Joined(whole.info, whole.slot(name), pieces)
            items = self._values[name]
            values = [
                tree_of(self._open(zipped))["value"]
                if (zipped := self._archive(item))
                else self._raw(item)
                for item in (items[:1] if self._are_alike(items) else items)
            ]
            return values[0] if len(values) == 1 else values

        state = dcp_metadata.nest((path, entry(name)) for name, path in self._paths.items())
        _restore_optimizer(state)
        rest = tree_of(self._rest) if self._rest else {}
        if self.summary.kind == "Lightning":
            state = _as_lightning_file(state)
        return {**(rest if isinstance(rest, dict) else {"meta": rest}), **state}

    def _raw(self, item: Item) -> bytes:
        if item.is_transformed or item.file in self._unzipped:
            raise RefusedError(f"{quoted(item.name)} is compressed", remedy=_REMEDY)
        with read_errors.explained(self._folder, item.file):
            return read_bytes(self._folder, item.file, item.offset, item.size)

    def _are_alike(self, items: Sequence[Item]) -> bool:
        """Whether several ranks saved the same, by the checksums that they recorded."""

        def checksums(item: Item) -> object:
            zipped = self._archive(item)
            if not (zipped and zipped.checksummed):
                return crc.crc32(self._raw(item))
            return tuple(each.crc for name, each in zipped.members.items() if "/data" in name)

        return len(items) == 1 or len(set(map(checksums, items))) == 1

    def _pieces(self, whole: View, chunks: Sequence[Chunk]) -> list[Piece]:
        replicas: dict[tuple[int, ...], list[Chunk]] = {}
        for chunk in chunks:
            replicas.setdefault(chunk.start, []).append(chunk)
        pieces = []
        for same in replicas.values():
            info = _info(whole, same[0])
            region = (*_region(same[0]), *(slice(0, n) for n in info.shape[len(whole.shape) :]))
            items = [chunk.item for chunk in same]
            pieces.append(Piece(region, functools.partial(self._open_piece, items, info)))
        return pieces

    def _open_piece(self, replicas: Sequence[Item], info: TensorInfo) -> tuple[ForeignReader, str]:
        zipped = self._archive(replicas[0])
        assert zipped  # Otherwise the checkpoint would not be loadable.
        with read_errors.explained(zipped.store, zipped.file):
            if not self._are_alike(replicas):
                raise RefusedError("each rank saved a tensor of its own there", remedy=_REMEDY)
            if not (reader := self._open_chunk(zipped, info)):
                raise RefusedError("it is not stored as a plain tensor", remedy=_REMEDY)
        return reader, "value"

    def _open_chunk(self, zipped: archive.Archive, info: TensorInfo) -> ViewReader | None:
        """None for a tensor of a class that has its own way of being saved."""
        reader = self._open(zipped)
        if isinstance(reader.tree.value["value"], trees.StandIn):
            return None
        if reader.tensors.get("value") != info:
            reason = "it is not the chunk that the metadata describes"
            raise read_errors.damage(zipped.store, zipped.file, reason)
        return reader

    def verify(self, copy: Store | None = None) -> None:
        expected = {
            chunk.item: _info(whole, chunk)
            for whole, _, chunks in self._tensors.values()
            for chunk in chunks
            if whole and not self._unloadable
        }

        def check(item: Item) -> None:
            if zipped := self._archive(item):
                zipped.verify()
                if item in expected:
                    self._open_chunk(zipped, expected[item])
            else:
                ranges.verify(self._folder, item.file, [ranges.Range(item.offset, item.size)])

        threads.for_each(check, self._items, self._store.read_threads)
        if self._rest:
            self._rest.verify()


def _info(whole: View, chunk: Chunk) -> TensorInfo:
    """A type that NumPy lacks is read as bytes, along one more axis."""
    dtype, shape = whole.info
    return TensorInfo(dtype, (*chunk.shape, *shape[len(whole.shape) :]))


def _region(chunk: Chunk) -> slices.Region:
    return tuple(slice(start, start + n) for start, n in zip_exactly(chunk.start, chunk.shape))


def _values_in(value: Any) -> int:
    inner = value.values() if isinstance(value, dict) else value
    return 1 + (sum(map(_values_in, inner)) if isinstance(value, (dict, list, tuple)) else 0)


def _restore_optimizer(value: Any) -> None:
    """Flattening turns an optimizer's numbers for parameters into text, and drops empty dicts."""
    if not isinstance(value, (dict, list)):
        return
    groups = value.get("param_groups") if isinstance(value, dict) else None
    if type(groups) is not list or not isinstance(value, dict):
        for inner in value.values() if isinstance(value, dict) else value:
            _restore_optimizer(inner)
    elif type(moments := value.setdefault("state", {})) is dict:
        lists = [group.get("params") for group in groups if isinstance(group, dict)]
        keys = [key for each in lists if type(each) is list for key in each]
        numbers = {str(key): key for key in keys if type(key) is int and key.bit_length() < 64}
        value["state"] = {numbers.get(key, key): each for key, each in moments.items()}


def _as_lightning_file(state: dict[str, Any]) -> dict[str, Any]:
    """Gives the entries the names that they have in a `.ckpt` file."""
    optimizers: list[Any] = []
    while (key := f"optimizer_{len(optimizers)}") in state:
        optimizers.append(state.pop(key))
    if "model" in state and "state_dict" not in state:
        state["state_dict"] = state.pop("model")
    return {**state, "optimizer_states": optimizers} if optimizers else state


class _Window:
    """A store in which a shard seems to hold one item and no more."""

    read_threads = most_reads = 1  # The items are read side by side.

    def __init__(self, store: Store, item: Item) -> None:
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


def _instruction_limit(folder: Store) -> int:
    """For all the metadata of one checkpoint."""
    sizes = (info.size for name, info in Listing(folder).entries.items() if name.endswith(SHARD))
    return unpickler.MAX_INSTRUCTIONS + sum(min(size, INSTRUCTIONS_PER_SHARD) for size in sizes)


DCP = _Dcp()
