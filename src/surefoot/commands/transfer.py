"""Copies and compares single files between any two stores, in bounded memory."""

import contextlib
import errno
from collections.abc import Collection, Iterator

from surefoot._text import quoted
from surefoot.codec.crc import crc32c
from surefoot.errors import PathError
from surefoot.run import reading
from surefoot.run.folder import Folder
from surefoot.storage import Store, is_bucket, local

STAGED = ".surefoot-new"  # ends the name of a file until it is whole
_CHUNK = 32 << 20  # A bucket fetches a read this large over several connections.


def is_taken(folder: Folder, name: str) -> bool:
    """The listing cannot tell by itself, since a disk may take `W.npz` for `w.npz`."""
    if name in folder.entries or is_bucket(folder.store):
        return name in folder.entries
    with reading.explained(folder.store, name), contextlib.suppress(FileNotFoundError):
        return bool(folder.store.stat(name))
    return False


def require_absent(folder: Folder, name: str, remedy: str) -> None:
    if not name or is_taken(folder, name):
        where = quoted(folder.store.locate(name))
        raise PathError(f"{where} exists, and is left alone. {remedy}")


def clear_interrupted(folder: Folder, targets: Collection[str]) -> None:
    """Deletes what a killed attempt to write any of `targets` left, which may be large."""
    for file in folder.others:
        if file.endswith(STAGED) and any(local.is_leftover(file, of=n) for n in targets):
            with contextlib.suppress(OSError):
                folder.store.delete(file)


def chunks(store: Store, name: str, size: int) -> Iterator[memoryview]:
    """The first `size` bytes. Each chunk is good until the next is asked for."""
    buffer = memoryview(bytearray(min(size, _CHUNK)))
    for offset in range(0, size, _CHUNK):
        chunk = buffer[: size - offset]
        with reading.explained(store, name):
            if store.read_into(name, offset, chunk) < len(chunk):
                raise OSError(errno.EIO, "It shrank while it was being read")
        yield chunk


def checksum(store: Store, name: str, size: int) -> int:
    crc = 0
    for chunk in chunks(store, name, size):
        crc = crc32c(chunk, crc)
    return crc


def same(first: Store, second: Store, name: str, size: int) -> bool:
    """Whether the first `size` bytes are."""
    pairs = zip(chunks(first, name, size), chunks(second, name, size), strict=True)
    return all(_equal(a, b) for a, b in pairs)


def _equal(a: memoryview, b: memoryview) -> bool:
    step = 1 << 20  # Views compare item by item, and bytes at the speed of memory.
    return all(bytes(a[n : n + step]) == bytes(b[n : n + step]) for n in range(0, len(a), step))


def copy(source: Store, name: str, size: int, target: Store, new_name: str) -> int:
    """Returns the checksum of what was read. The copy shows only once it is whole."""
    crc = 0
    with target.replace(new_name, size) as sink:
        for chunk in chunks(source, name, size):
            crc = crc32c(chunk, crc)
            sink.write(chunk)
    return crc


def copy_checked(source: Store, name: str, size: int, target: Store, new_name: str) -> None:
    """Reads the copy back, and takes it away again unless it is right."""
    crc = copy(source, name, size, target, new_name)
    if target.stat(new_name).size != size or checksum(target, new_name, size) != crc:
        target.delete(new_name)
        raise OSError(errno.EIO, "The copy reads back differently")
