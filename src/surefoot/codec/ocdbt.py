"""TensorStore's OCDBT, in which Orbax keeps arrays: a manifest, and a B-tree of where values lie.

Manifests and nodes have a CRC-32C. The values that lie outside nodes have none.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from surefoot._zipping import zip_exactly
from surefoot.codec import crc
from surefoot.codec.wire import MalformedError, NewerFormatError, RefusedError, read_varint

MAX_NODE = 256 << 20  # Orbax keeps a node under 100 MB.

_MANIFEST, _NODE = b"\x0c\xdb\x3a\x2a", b"\x0c\xdb\x20\xde"
_MAX_ENTRIES = 2_000_000
_MAX_PATH = 1024
_NO_ROOT = (1 << 64) - 1


class Place(NamedTuple):
    """A node or a value. The paths in a node start at the `base` by which it was reached."""

    file: str
    base: str
    offset: int
    size: int


def roots(manifest: bytes) -> list[Place]:
    """The trees of the versions that a manifest holds itself, the current one last."""
    body = _Cursor(_unwrapped(manifest, _MANIFEST, "manifest"))
    body.take(16)
    if body.numbers(3)[0]:
        raise NewerFormatError("it keeps its versions in numbered manifests")
    body.take(1)
    if body.number():  # The level of compression follows.
        body.take(4)
    files = body.files("")
    body.numbers(count := body.number())
    body.take(count)
    return body.places(files, count)


def children(node: bytes, base: str) -> tuple[list[Place], list[Place]]:
    """The nodes and the values that a node refers to."""
    body = _Cursor(_unwrapped(node, _NODE, "node"))
    height, files, count = body.take(1)[0], body.files(base), body.number()
    body.numbers(count - 1)
    keys_size = sum(body.numbers(count))
    if height:
        body.numbers(count)
    body.take(keys_size)
    if height:
        return body.places(files, count), []
    sizes = body.numbers(count)
    sizes = [size for size, is_outside in zip_exactly(sizes, body.numbers(count)) if is_outside]
    return [], body.places(files, len(sizes), sizes)


def _unwrapped(data: bytes, magic: bytes, what: str) -> memoryview:
    if len(data) < max(18, int.from_bytes(data[4:12], "little") * data.startswith(magic)):
        raise MalformedError(f"its {what} is cut short")
    if not data.startswith(magic) or crc.crc32c(data[:-4]).to_bytes(4, "little") != data[-4:]:
        raise MalformedError(f"its {what} fails its checksum")
    version, compression, body = data[12], data[13], data[14:-4]
    if version or compression > 1:
        raise NewerFormatError(f"its {what} is of a later version of OCDBT")
    if not compression:
        return memoryview(body)
    import cramjam

    for room in (MAX_NODE >> 8, MAX_NODE >> 4, MAX_NODE):  # The frame need not say its size.
        buffer = np.empty(room, np.uint8).data
        try:
            return buffer[: cramjam.zstd.decompress_into(body, buffer)]
        except cramjam.DecompressionError:
            continue
    raise RefusedError(f"its {what} does not decompress to under {MAX_NODE >> 20} MiB")


class _Cursor:
    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def take(self, size: int) -> memoryview:
        if size > len(self._data) - self._position:
            raise MalformedError("a field runs past its end")
        self._position += size
        return self._data[self._position - size : self._position]

    def number(self) -> int:
        value, self._position = read_varint(self._data, self._position)
        return value

    def numbers(self, count: int) -> list[int]:
        if count > _MAX_ENTRIES:
            raise RefusedError(f"it has a table of over {_MAX_ENTRIES:,} entries")
        return [self.number() for _ in range(count)]

    def files(self, base: str) -> list[tuple[str, str]]:
        """Each file's path and base. A path is stored without what it shares with the last."""
        count, path, files = self.number(), b"", []
        columns = [0, *self.numbers(count - 1)], self.numbers(count), self.numbers(count)
        for shared, own, base_size in zip(*columns):
            if len(base) + shared + own > _MAX_PATH:
                raise MalformedError("it names a file by an overlong path")
            path = path[:shared] + self.take(own)
            file, folder = (
                base + part.decode(errors="replace") for part in (path, path[:base_size])
            )
            files.append((file, folder))
        return files

    def places(
        self, files: list[tuple[str, str]], count: int, sizes: list[int] | None = None
    ) -> list[Place]:
        numbers, offsets = self.numbers(count), self.numbers(count)
        rows = zip_exactly(numbers, offsets, self.numbers(count) if sizes is None else sizes)
        if any(number >= len(files) for number in numbers):
            raise MalformedError("it refers to a file that it does not name")
        return [Place(*files[n], offset, size) for n, offset, size in rows if size != _NO_ROOT]
