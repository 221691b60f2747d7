"""One file beside its entry in a seal: it is the same, it is new, or it is neither."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from surefoot.codec import crc, documents
from surefoot.codec.seal import BLOCKS, LARGEST, SealedFile
from surefoot.codec.wire import MalformedError
from surefoot.errors import NotFoundError, PathError, SurefootError
from surefoot.formats.archive import Archive
from surefoot.formats.base import Reference
from surefoot.formats.safetensors import SAFETENSORS
from surefoot.storage import Store, read_bytes
from surefoot.storage.local import LocalStore

_SEGMENT = 1 << 19  # One read is checksummed while it is still in the processor's cache.
_TEXT = (".json", ".txt", ".md", ".jinja", ".py", ".yaml", ".yml")


def checksum(folder: Store, name: str) -> SealedFile:
    size = folder.stat(name).size
    lengths = _lengths(size)
    blocks, whole = _checksums(folder, name, lengths), 0
    for block, length in zip(blocks, lengths):
        whole = crc.combine(whole, block, length)
    return SealedFile(size, whole, blocks)


def _lengths(size: int) -> list[int]:
    step = max(1, -(-size // BLOCKS))
    return [min(step, size - start) for start in range(0, size, step)]


def _checksums(folder: Store, name: str, lengths: list[int]) -> tuple[int, ...]:
    buffer, sums = memoryview(bytearray(min(_SEGMENT, sum(lengths)))), [0] * len(lengths)

    def views() -> Iterator[memoryview]:
        for number, length in enumerate(lengths):
            sums[number] = 0
            for start in range(0, length, _SEGMENT):
                yield (view := buffer[: min(_SEGMENT, length - start)])
                sums[number] = crc.crc32c(view, sums[number])

    # On a cluster's file system, each opening of a file is a call to one server.
    if not (isinstance(folder, LocalStore) and folder.read_along(name, 0, views)):
        offset = 0
        for view in views():
            count = folder.read_into(name, offset, view)
            view[count:] = bytes(len(view) - count)
            offset += count
    return tuple(sums)


def matches(folder: Store, name: str, sealed: SealedFile) -> bool:
    return folder.stat(name).size == sealed.size and checksum(folder, name)[:2] == sealed[:2]


def is_text_that_parses(folder: Store, name: str) -> bool:
    if not (name.endswith(_TEXT) and 0 < (size := folder.stat(name).size) <= LARGEST):
        return False
    data = read_bytes(folder, name, 0, size)
    try:
        data.decode()
        if name.endswith(".json"):
            documents.parse_json(data)
        elif name.endswith(".jinja"):
            documents.check_template(data)
    except (MalformedError, UnicodeDecodeError):
        return False
    return b"\0" not in data


def is_new(folder: Store, name: str, sealed: SealedFile) -> bool:
    """Whether the contents show that a later save wrote the file, as no damage would.

    They do if the file passes checksums of its own, parses as weights of another size, or is new in
    every eighth with none of them zeros. The times of files show nothing.
    """
    if name.endswith(_TEXT) or matches(folder, name, sealed):
        return False
    size = folder.stat(name).size
    try:
        if read_bytes(folder, name, 0, min(size, 4)) == b"PK\3\4" and not name.endswith(".distcp"):
            (archive := Archive(folder, name)).verify()
            if archive.checksummed:
                return True
        elif name.endswith(".safetensors"):
            SAFETENSORS.open(Reference(SAFETENSORS, folder, name, (name,)))
            if size != sealed.size:  # Its header gives the new size.
                return True
    except (NotFoundError, PathError):
        raise
    except SurefootError:
        return False
    return _is_new_throughout(folder, name, size, sealed)


def _is_new_throughout(folder: Store, name: str, size: int, sealed: SealedFile) -> bool:
    lengths = _lengths(sealed.size)
    if len(sealed.blocks) != BLOCKS or size <= sum(lengths[:-1]):
        return False
    lengths[-1] = min(lengths[-1], size - sum(lengths[:-1]))
    found = zip(_checksums(folder, name, lengths), sealed.blocks, lengths)
    return all(block not in (old, _checksum_of_zeros(length)) for block, old, length in found)


def _checksum_of_zeros(length: int) -> int:
    zeros, total = memoryview(bytes(_SEGMENT)), 0
    for count in (*itertools.repeat(_SEGMENT, length // _SEGMENT), length % _SEGMENT):
        total = crc.crc32c(zeros[:count], total)
    return total
