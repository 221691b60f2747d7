"""A zip file on any store. `zipfile` reads its directory, and `ranges` reads its members."""

from __future__ import annotations

import contextlib
import io
import itertools
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from surefoot.codec import crc
from surefoot.codec.dtypes import Array
from surefoot.codec.wire import MalformedError, RefusedError
from surefoot.errors import DamagedError, SurefootError
from surefoot.formats import ranges
from surefoot.formats.ranges import Range
from surefoot.formats.read_errors import explained, twice
from surefoot.runtime.compatibility import zip_exactly
from surefoot.runtime.wording import byte_size, cause, quoted
from surefoot.storage import Store

MAGIC = b"PK\x03\x04"
MAX_MEMBERS = 250_000
MAX_DIRECTORY = 64 << 20
# The members may take this many bytes, plus this many times the size of the file.
FREE_EXPANSION, MAX_RATIO = 256 << 20, 200

_TAIL = 128 << 10  # One read serves the end record, the longest comment and a small directory.
_PIECE = 1 << 20
_BATCH = 128  # small deflated members that `verify` holds at once
_BEST_DEFLATE = 1040  # No deflated byte stands for more than this many.
_OTHER_METHODS = {9: "Deflate64", 12: "bzip2", 14: "LZMA", 93: "Zstandard", 95: "xz", 99: "AES"}
_ENCRYPTED, _UTF8 = 0x1, 0x800
_HEADER = struct.Struct("<4s22xHH")  # the magic number, and the lengths of the name and the extras


class Member(NamedTuple):
    size: int
    packed_size: int
    crc: int
    is_deflated: bool
    start: int  # of its own header
    end: int  # where the next member or the directory starts
    raw_name: bytes


def first_name(head: bytes) -> str | None:
    """The name of a zip's first member, which even a file that was cut short has."""
    if len(head) < _HEADER.size or not head.startswith(MAGIC):
        return None
    return head[_HEADER.size :][: _HEADER.unpack_from(head)[1]].decode(errors="replace")


def check_expansion(size: int, file_size: int, ratio: int = MAX_RATIO) -> None:
    if size > FREE_EXPANSION + ratio * file_size:
        limit = f"{byte_size(FREE_EXPANSION)} plus {ratio:,} times its size"
        raise RefusedError(f"it would expand past the limit of {limit}")


class Archive:
    """Making one reads only the directory. Every error names the file, and no file is held open."""

    def __init__(self, store: Store, file: str) -> None:
        self.store, self.file = store, file
        self._offsets: dict[str, int] = {}
        with explained(store, file):
            self.size = store.stat(file).size
            self.members = twice(self._directory)
        self.sizes = {name: member.size for name, member in self.members.items()}
        # PyTorch writes a zero for a checksum when it is told to skip that, or to skip the data.
        self.checksummed = all(each.crc or not each.size for each in self.members.values())

    def read(self, names: Sequence[str]) -> list[Array]:
        """Each member's bytes, checked."""
        whole = [name for name in names if not self._is_streamed(name)]
        found = dict(zip_exactly(whole, ranges.read(self.store, self.file, self.spans(whole))))
        return [
            self._inflate(name, found.pop(name, None))
            if self.members[name].is_deflated
            else found[name]
            for name in names
        ]

    def read_bytes(self, name: str, limit: int) -> bytes:
        """A member that is parsed in memory, and so may not be larger than `limit`."""
        with explained(self.store, self.file):
            if self.members[name].size > limit:
                raise RefusedError(f"{quoted(name)} is over the limit of {byte_size(limit)}")
        return self.read([name])[0].tobytes()

    def heads(self, names: Sequence[str], size: int) -> list[bytes]:
        """The first `size` bytes of each member. No checksum covers them."""
        # Deflate may put a table of some hundreds of bytes first, and may not shrink what follows.
        starts = [
            span._replace(size=min(span.size, size + size // 4 + 1024), crc=None)
            for span in self.spans(names)
        ]
        heads = []
        for name, raw in zip_exactly(names, ranges.peek(self.store, self.file, starts)):
            with self._inflating(name):
                is_deflated = self.members[name].is_deflated
                head = zlib.decompressobj(-15).decompress(raw, size) if is_deflated else raw
            heads.append(head[:size])
        return heads

    def chunks(self, name: str) -> Iterator[Array]:
        """A member in bounded pieces. None is to be trusted until the last has come."""
        pieces = ranges.chunks(self.store, self.file, self.spans([name])[0])
        return self._inflated(name, pieces) if self.members[name].is_deflated else pieces

    def verify(self) -> None:
        """Reads every member in bounded memory, and checks it."""
        self._locate(self.members)
        stored = [name for name, member in self.members.items() if not member.is_deflated]
        ranges.verify(self.store, self.file, self.spans(stored))
        deflated = [name for name, member in self.members.items() if member.is_deflated]
        for start in range(0, len(deflated), _BATCH):
            batch = deflated[start : start + _BATCH]
            small = [name for name in batch if not self._is_streamed(name)]
            packed = ranges.read(self.store, self.file, self.spans(small))
            found = dict(zip_exactly(small, packed))
            for name in batch:
                self._inflate(name, found.get(name), keep=False)

    def span(self, name: str) -> Range | None:
        """None for a member that is deflated."""
        return None if self.members[name].is_deflated else self.spans([name])[0]

    def spans(self, names: Sequence[str]) -> list[Range]:
        """Where each member's bytes lie. Those of a deflated one have no checksum as they are."""
        self._locate(names)
        found = []
        for name in names:
            member = self.members[name]
            checksum = member.crc if member.crc and not member.is_deflated else None
            what = f"member {name!r}"
            found.append(ranges.Range(self._offsets[name], member.packed_size, checksum, what))
        return found

    def _directory(self) -> dict[str, Member]:
        try:
            with zipfile.ZipFile(_File(self)) as file:
                entries, directory = file.infolist(), file.start_dir
        except _Passing as error:
            raise error.args[0] from error.args[0].__cause__
        except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError) as error:
            if "not a zip file" in str(error):
                reason = (
                    f"it is cut short at {self.size:,} bytes, before the directory that ends it"
                )
                raise MalformedError(reason) from None
            raise MalformedError(f"its directory is malformed ({cause(error)})") from None
        entries.sort(key=lambda entry: entry.header_offset)
        starts = [*(entry.header_offset for entry in entries), min(directory, self.size)]
        members = {
            entry.filename: _member(entry, end) for entry, end in zip_exactly(entries, starts[1:])
        }
        check_expansion(sum(entry.file_size for entry in entries), self.size)
        return members

    def _locate(self, names: Iterable[str]) -> None:
        """Reads the members' own headers, since only those tell where their bytes start."""
        for _ in range(2):  # A fault may lie in one read, so it has to show twice.
            if not (names := [name for name in names if name not in self._offsets]):
                return
            members = [self.members[name] for name in names]
            places = [Range(each.start, _HEADER.size + len(each.raw_name)) for each in members]
            headers = ranges.peek(self.store, self.file, places)
            for name, member, header in zip_exactly(names, members, headers):
                magic, name_size, extras_size = _HEADER.unpack_from(header)
                offset = member.start + _HEADER.size + name_size + extras_size
                is_own = magic == MAGIC and header[_HEADER.size :] == member.raw_name
                if is_own and offset + member.packed_size <= member.end:
                    self._offsets[name] = offset
        with explained(self.store, self.file):
            for name in itertools.filterfalse(self._offsets.__contains__, names):
                raise MalformedError(f"the header of member {quoted(name)} is malformed")

    def _is_streamed(self, name: str) -> bool:
        """Small deflated members are fetched together, and a large one a piece at a time."""
        return self.members[name].is_deflated and self.members[name].packed_size > _TAIL

    def _inflate(self, name: str, packed: Array | None, keep: bool = True) -> Array:
        whole = np.empty(self.members[name].size * keep, np.uint8)

        def drain(pieces: Iterator[Array]) -> Array:
            filled = 0
            for piece in pieces:
                if keep:
                    whole[filled : (filled := filled + len(piece))] = piece
            return whole

        with contextlib.suppress(DamagedError):  # A fault has to show twice.
            first = self.chunks(name) if packed is None else self._inflated(name, iter([packed]))
            return drain(first)
        return drain(self.chunks(name))

    def _inflated(self, name: str, packed: Iterator[Array]) -> Iterator[Array]:
        member, inflater = self.members[name], zlib.decompressobj(-15)
        size = checksum = 0
        with self._inflating(name):
            for chunk in packed:
                rest: bytes | memoryview = chunk.data
                while not inflater.eof and (piece := inflater.decompress(rest, _PIECE)):
                    rest, size = inflater.unconsumed_tail, size + len(piece)
                    if size > member.size:
                        raise MalformedError(f"member {quoted(name)} is longer than it says")
                    checksum = crc.crc32(piece, checksum)
                    yield np.frombuffer(piece, np.uint8)
            if size < member.size or member.crc not in (0, checksum):
                raise MalformedError(f"member {quoted(name)} fails its checksum")

    @contextlib.contextmanager
    def _inflating(self, name: str) -> Iterator[None]:
        with explained(self.store, self.file):
            try:
                yield
            except zlib.error:
                raise MalformedError(f"member {quoted(name)} cannot be decompressed") from None


def _member(entry: zipfile.ZipInfo, end: int) -> Member:
    name, method, start = entry.orig_filename, entry.compress_type, entry.header_offset
    if entry.flag_bits & _ENCRYPTED or method in _OTHER_METHODS:
        how = "a password" if entry.flag_bits & _ENCRYPTED else _OTHER_METHODS[method]
        remedy = "Unzip it, and zip it again with the default settings."
        raise RefusedError(f"member {quoted(name)} was zipped with {how}", remedy=remedy)
    size, packed_size = entry.file_size, entry.compress_size
    raw_name = name.encode("utf-8" if entry.flag_bits & _UTF8 or name.isascii() else "cp437")
    if is_deflated := method == zipfile.ZIP_DEFLATED:
        is_possible = size <= packed_size * _BEST_DEFLATE
    else:
        is_possible = size == packed_size and method == zipfile.ZIP_STORED
    if not (is_possible and 0 <= start <= end - _HEADER.size - len(raw_name) - packed_size):
        raise MalformedError(f"member {quoted(name)} does not fit where the directory puts it")
    return Member(size, packed_size, entry.CRC, is_deflated, start, end, raw_name)


class _Passing(Exception):
    """Carries an error through `zipfile`, which would take any `OSError` for a malformed file."""


class _File(io.RawIOBase):
    """What `zipfile` reads the directory from."""

    def __init__(self, archive: Archive) -> None:
        self._archive, self._position = archive, 0
        self._tail_start = max(0, archive.size - _TAIL)
        self._tail = self._fetch(self._tail_start, archive.size - self._tail_start)

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._archive.size)[whence]
        if position < 0:
            raise OSError("it points before the start of the file")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        start, left = self._position, max(0, self._archive.size - self._position)
        size = left if size < 0 else min(size, left)
        self._position += size
        if start >= self._tail_start:
            return self._tail[start - self._tail_start :][:size]
        # The entries are counted before `zipfile` spends time and memory on each.
        if (
            size > MAX_DIRECTORY
            or (data := self._fetch(start, size)).count(b"PK\1\2") > MAX_MEMBERS
        ):
            limit = f"{MAX_MEMBERS:,} members or {byte_size(MAX_DIRECTORY)}"
            raise _Passing(RefusedError(f"its directory is over the limit of {limit}"))
        return data

    def _fetch(self, offset: int, size: int) -> bytes:
        data = bytearray(size)
        try:
            ranges.fill(self._archive.store, self._archive.file, offset, memoryview(data))
        except SurefootError as error:
            raise _Passing(error) from None
        return bytes(data)
