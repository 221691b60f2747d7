"""Files from `torch.save`, which Lightning's are too, and PyTorch's other zip files."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from surefoot.codec import crc, pickles, torch_pickles, unpickler
from surefoot.codec.dtypes import BY_NAME, Array
from surefoot.codec.wire import MalformedError, RefusedError
from surefoot.errors import SurefootError
from surefoot.formats import archive, metrics, ranges
from surefoot.formats.archive import Archive
from surefoot.formats.base import Reference
from surefoot.formats.foreign import (
    TORCH_SUFFIXES,
    CheckedOnly,
    FileFormat,
    ForeignReader,
    Sample,
    Summary,
    sample_of,
)
from surefoot.formats.read_errors import explained, twice
from surefoot.formats.view_reader import PlainRuns, Runs, ViewReader
from surefoot.runtime.wording import quoted
from surefoot.storage import Store

INSTRUCTIONS_PER_MEMBER = 64  # A pickle may be longer by this much for each member of its zip.

# The older format starts with a pickle of this number.
_MAGIC = 0x1950A86A20F9469CFC6C
_OLDER_START = b"\x80\x02\x8a\x0a" + _MAGIC.to_bytes(10, "little")
_FIRST_READ = 128 << 10
_LARGE = 1 << 20
_COUNT = 8  # In the older format, the number of a storage's elements comes before them.

_PICKLE = re.compile(r"(?!__MACOSX/)(.*/)?data\.pkl")
_FIRST_MEMBER = re.compile(r"[^/]+/(data\.pkl|data/(\d+|weights/.*)|\.data/.*|code/.*\.py)")
# The member that marks each of the other kinds, its name, and the call that loads it.
_OTHER_KINDS = (
    (re.compile(r"[^/]+/constants\.pkl"), "TorchScript", "torch.jit.load({})"),
    (re.compile(r"[^/]+/archive_format"), "torch.export", "torch.export.load({})"),
    (re.compile(r"serialized_exported_program\.json"), "torch.export", "torch.export.load({})"),
    (re.compile(r".*/\.data/extern_modules"), "torch.package", "torch.package.PackageImporter({})"),
)


class TorchFormat(FileFormat):
    name = "torch"

    def claims(self, sample: Sample) -> bool:
        head, is_named_so = sample.head, sample.ends_with(*TORCH_SUFFIXES, ".pt2")
        if _is_older(head) or _is_tar(head):
            return True
        if not head.startswith(archive.MAGIC):
            is_cut = archive.MAGIC.startswith(head) or _OLDER_START.startswith(head)
            return is_named_so and is_cut and bool(head)
        if _FIRST_MEMBER.fullmatch(archive.first_name(head) or ""):
            # PyTorch pads each header with a field of its own, which starts with these letters.
            if is_named_so or b"data.pklFB" in head:
                return True
        elif sample.ends_with(".npz", ".keras"):
            return False
        try:
            members = Archive(sample.store, sample.name).members
        except OSError:
            raise
        except SurefootError:
            return is_named_so
        return bool(_other_kind(members) or _folder_in(members) is not None)

    def open(self, reference: Reference) -> ForeignReader:
        store, file = reference.store, reference.index_file
        with explained(store, file), _without_cycle_collection():
            return twice(lambda: _open(reference, sample_of(store, file, store.stat(file).size)))


@contextlib.contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """Looking for garbage among a pickle's many small objects would add a third to the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _is_older(head: bytes) -> bool:
    as_text = head.startswith(b"L%dL" % _MAGIC)
    return as_text or (head.startswith(b"\x80") and _OLDER_START[2:] in head[:32])


def _is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar" and b"sys_info\0" in head and b"little_endian" in head


def _other_kind(names: Iterable[str]) -> tuple[str, str] | None:
    marks = [name for name in names if not name[-1:].isdigit()]
    found = ((kind, call) for mark, kind, call in _OTHER_KINDS if any(map(mark.fullmatch, marks)))
    return next(found, None)


def _folder_in(names: Collection[str]) -> str | None:
    """The folder that holds everything. Its name is the one that the file was saved under."""
    folders = (match[1] or "" for name in names if (match := _PICKLE.fullmatch(name)))
    versions = "version", ".data/version"
    return next((f for f in folders if any(f + version in names for version in versions)), None)


def _open(reference: Reference, sample: Sample) -> ForeignReader:
    if _is_older(sample.head):
        return _open_older(reference, sample.size)
    if _is_tar(sample.head):
        remedy = "If you trust it, load it with PyTorch and save it again."
        raise RefusedError("it is in the tar format of PyTorch 0.1", remedy=remedy)
    zipped = Archive(sample.store, sample.name)
    if other := _other_kind(zipped.members):
        return _Program(reference, zipped, *other)
    return TorchReader(reference, zipped, value_in(zipped), zipped.checksummed)


def value_in(zipped: Archive) -> Any:
    """What `torch.save` was given, with a `View` for each tensor. Call this inside `explained`."""
    if (folder := _folder_in(zipped.members)) is None:
        raise MalformedError("it lacks its 'data.pkl' or its 'version'")
    order = f"{folder}byteorder"
    order_name = zipped.read_bytes(order, 1024) if order in zipped.members else b"little"
    if order_name not in (b"little", b"big"):
        raise MalformedError("its byte order is neither little nor big")
    pickles.check_size(zipped.sizes[f"{folder}data.pkl"], zipped.size)
    data = zipped.read([f"{folder}data.pkl"])[0].tobytes()
    limit = unpickler.MAX_INSTRUCTIONS + INSTRUCTIONS_PER_MEMBER * len(zipped.members)
    raw = unpickler.unpickle(data, 0, limit).value
    byte_order = "<" if order_name == b"little" else ">"
    return torch_pickles.convert(raw, len(data), byte_order, f"{folder}data/")


def _open_older(reference: Reference, size: int) -> ForeignReader:
    """It is five pickles, of which the fourth is the state, and then the storages."""
    store, file = reference.store, reference.index_file
    found: list[unpickler.Unpickled] = []
    data = b""
    while len(found) < 5:
        try:
            found.append(unpickler.unpickle(data, found[-1].end if found else 0))
        except unpickler.CutShortError:
            # Nothing tells how long a pickle is, so more is read until it ends.
            if len(data) == size:
                raise MalformedError(f"it is cut short at {size:,} bytes, in its pickle") from None
            pickles.check_size(len(data) + 1, size)
            wanted = min(size, pickles.MAX_SIZE, max(_FIRST_READ, 8 * len(data)))
            data = ranges.read(store, file, [ranges.Range(0, wanted)])[0].tobytes()
    _, version, _, state, keys = found
    if version.value != 1001 or type(keys.value) is not list:
        raise MalformedError("its header is malformed")
    storages = {each.key: each for each in map(torch_pickles.storage_of, state.persistent_ids)}
    if not all(type(key) is str for key in keys.value) or sorted(keys.value) != sorted(storages):
        raise MalformedError("its list of storages does not match its tensors")
    runs = _Storages(store, file, size, keys.end, [storages[key] for key in keys.value])
    return TorchReader(reference, runs, torch_pickles.convert(state.value, state.end, "<"), False)


class _Storages(PlainRuns):
    """The count before each is all that shows a file whose end was never written."""

    def __init__(
        self, store: Store, file: str, size: int, start: int, storages: list[torch_pickles.Storage]
    ) -> None:
        places = {}
        for storage in storages:
            places[storage.key] = ranges.Range(start + _COUNT, storage.size)
            start += _COUNT + storage.size
        super().__init__(store, file, size, places)
        self._counts = {storage.key: storage.size // storage.width for storage in storages}

    def span(self, name: str) -> ranges.Range:
        self._check_counts([name])
        return super().span(name)

    def read(self, names: Sequence[str]) -> list[Array]:
        self._check_counts(names)
        return super().read(names)

    def chunks(self, name: str) -> Iterator[Array]:
        self._check_counts([name])
        return super().chunks(name)

    def verify(self) -> None:
        self._check_counts(list(self._counts))
        super().verify()

    def _check_counts(self, keys: Sequence[str]) -> None:
        places = []
        for key in keys:
            expected = crc.crc32(self._counts[key].to_bytes(_COUNT, "little"))
            what = f"the length of storage {quoted(key)}"
            places.append(ranges.Range(self._places[key].offset - _COUNT, _COUNT, expected, what))
        ranges.verify(self._store, self._file, places)


class TorchReader(ViewReader):
    def __init__(self, reference: Reference, runs: Runs, value: Any, checksummed: bool) -> None:
        super().__init__(reference, runs, value)
        kind, resume = "torch.save", "torch.load({})"
        if isinstance(value, dict) and "pytorch-lightning_version" in value:
            kind, resume = "Lightning", "trainer.fit(model, ckpt_path={})"
            if "optimizer_states" not in value:  # Lightning cannot go on from weights alone.
                resume = "YourModule.load_from_checkpoint({})"
        self.summary = Summary(kind, checksummed, self.recorded_step(), resume)
        if kind == "Lightning":
            self.summary = self.summary._replace(metrics=metrics.of_lightning(self))

    def flat_size(self, name: str) -> int:
        """Raises `ValueError` unless the tensor's elements are numbers that lie in a row."""
        view = self._views[name]
        if view.strides is not None or view.origin != "torch" or view.type not in BY_NAME:
            raise ValueError
        return math.prod(view.shape)

    def part(self, name: str, start: int, size: int) -> str:
        """Makes a tensor of some of those elements, and returns its name."""
        view, part = self._views[name], f"{name}\0{start}\0{size}"
        offset = view.offset + start * view.stored.itemsize
        self._views[part] = dataclasses.replace(view, shape=(size,), offset=offset)
        self.tensors[part] = self._views[part].info  # type: ignore[index]
        return part

    def check(self, name: str) -> None:
        """Checks the storage that parts are to be read from. A large one is checked only once."""
        if self.stored_size(name) > _LARGE:
            self.read([self.part(name, 0, 1)])


class _Program(CheckedOnly):
    def __init__(self, reference: Reference, zipped: Archive, kind: str, call: str) -> None:
        super().__init__(reference)
        self._archive = zipped
        self.summary = Summary(kind, zipped.checksummed, None, call, is_loadable=False)
        self.remedy = f"Load it with `{call.format('path')}`."

    def verify(self, copy: Store | None = None) -> None:
        self._archive.verify()


TORCH = TorchFormat()
