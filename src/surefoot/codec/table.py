"""LevelDB's sorted table: the container of an index, and of a whole V1 checkpoint."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from surefoot.codec.crc import crc32c, mask, masked_crc
from surefoot.codec.wire import MalformedError, read_varint, varint

MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER_SIZE = 48
_TRAILER_SIZE = 5
_BLOCK_SIZE = 256 << 10
_RAW, _SNAPPY = 0, 1
_MAX_SNAPPY_RATIO = 32  # Snappy cannot exceed a ratio of 22.
_MAX_KEY_RATIO = 256  # Keys share prefixes, so a small block could spell out enormous ones.

Handle = tuple[int, int]  # a block's offset and size


class Blocks(NamedTuple):
    """A table's data blocks, back to back and without their checksums."""

    data: bytes
    ends: list[tuple[bytes, int]]  # each block's last key, and where the block ends


def blocks_of(items: Iterable[tuple[bytes, bytes]]) -> tuple[Blocks, dict[bytes, int]]:
    """Also gives where each key's value ends, so that a caller can change values in place."""
    data, ends, value_ends = bytearray(), [], dict[bytes, int]()
    for group in _grouped(sorted(items)):
        block, positions = _block(group)
        value_ends.update((key, len(data) + end) for (key, _), end in zip(group, positions))
        data += block
        ends.append((group[-1][0], len(data)))
    return Blocks(bytes(data), ends), value_ends


def build(items: Iterable[tuple[bytes, bytes]] | Blocks, meta: Mapping[bytes, bytes]) -> bytes:
    """A table of `items`. Each value of `meta` is a block that TensorFlow's reader passes over."""
    data, ends = items if isinstance(items, Blocks) else blocks_of(items)[0]
    out = bytearray()

    def add(block: bytes) -> bytes:
        handle = varint(len(out)) + varint(len(block))
        out.extend(block + struct.pack("<BI", _RAW, mask(crc32c(b"\0", crc32c(block)))))
        return handle

    starts = [0, *(end for _, end in ends)]
    index = [(key, add(data[start:end])) for start, (key, end) in zip(starts, ends)]
    metaindex = sorted((name, add(value)) for name, value in meta.items())
    footer = _footer(add(_block(metaindex)[0]) + add(_block(index)[0]))
    return bytes(out) + footer


def _footer(handles: bytes) -> bytes:
    return handles.ljust(_FOOTER_SIZE - len(MAGIC), b"\0") + MAGIC


def _grouped(items: list[tuple[bytes, bytes]]) -> Iterator[list[tuple[bytes, bytes]]]:
    start = size = 0
    for end, (key, value) in enumerate(items, 1):
        size += len(key) + len(value)
        if size >= _BLOCK_SIZE or end == len(items):
            yield items[start:end]
            start, size = end, 0


def _block(items: list[tuple[bytes, bytes]]) -> tuple[bytes, list[int]]:
    """Also where each item ends. Keys are written whole, since sharing prefixes takes time."""
    out, restarts = bytearray(), []
    for key, value in items:
        restarts.append(len(out))
        sizes = 0, len(key), len(value)
        out += bytes(sizes) if max(sizes) < 0x80 else b"".join(map(varint, sizes))
        out += key
        out += value
    ends, restarts = [*restarts[1:], len(out)], restarts[::16] or [0]
    return bytes(out) + struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts)), ends


class Table:
    """Parses a table through `read(offset, size)`, checking each block as it is fetched."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read = read
        self._end = size - _FOOTER_SIZE
        if self._end < 0:
            raise MalformedError(f"it is only {size} bytes long")
        footer = read(self._end, _FOOTER_SIZE)
        if len(footer) != _FOOTER_SIZE or not footer.endswith(MAGIC):
            raise MalformedError("it does not end as a checkpoint does, so it may be cut short")
        self._metaindex, position = _handle(footer, 0)
        self._index = _handle(footer, position)[0]
        # No checksum covers the footer, but it has only one spelling.
        if footer != _footer(b"".join(map(varint, self._metaindex + self._index))):
            raise MalformedError("its footer is overwritten")

    def meta(self) -> dict[bytes, Handle]:
        return {name: _handle(value, 0)[0] for name, value in self.items_in(self._metaindex)}

    def data_blocks(self) -> list[tuple[bytes, Handle]]:
        """Each block, after a key that is at or above all of its own."""
        blocks, end = [], 0
        for key, value in self.items_in(self._index):
            offset, size = _handle(value, 0)[0]
            if offset < end:
                raise MalformedError("its blocks overlap")
            blocks.append((key, (offset, size)))
            end = offset + size + _TRAILER_SIZE
        return blocks

    def items(self) -> Iterator[tuple[bytes, bytes]]:
        for _, handle in self.data_blocks():
            yield from self.items_in(handle)

    def block(self, handle: Handle) -> bytes:
        offset, size = handle
        fits = offset + size + _TRAILER_SIZE <= self._end
        stored = self._read(offset, size + _TRAILER_SIZE) if fits else b""
        if len(stored) != size + _TRAILER_SIZE:
            raise MalformedError(f"the block at offset {offset} runs past the end")
        kind, expected = struct.unpack_from("<BI", stored, size)
        if masked_crc(memoryview(stored)[: size + 1]) != expected:
            raise MalformedError(f"the block at offset {offset} fails its checksum")
        if kind not in (_RAW, _SNAPPY):
            raise MalformedError(f"the block at offset {offset} has unknown compression {kind}")
        return _unsnap(stored[:size]) if kind == _SNAPPY else stored[:size]

    def items_in(self, handle: Handle) -> Iterator[tuple[bytes, bytes]]:
        block = self.block(handle)
        end = len(block) - 4 - 4 * int.from_bytes(block[-4:], "little")
        if end < 0:
            raise MalformedError(f"the block at offset {handle[0]} is malformed")
        key, position, allowance = b"", 0, _MAX_KEY_RATIO * len(block)
        while position < end:
            shared, unshared, size = block[position : position + 3]
            if shared | unshared | size < 0x80:
                position += 3
            else:
                shared, position = read_varint(block, position)
                unshared, position = read_varint(block, position)
                size, position = read_varint(block, position)
            start = position + unshared
            allowance -= shared
            if shared > len(key) or start + size > end or allowance < 0:
                raise MalformedError(f"the block at offset {handle[0]} is malformed")
            key = key[:shared] + block[position:start]
            position = start + size
            yield key, block[start:position]


def _handle(data: bytes, position: int) -> tuple[Handle, int]:
    offset, position = read_varint(data, position)
    size, position = read_varint(data, position)
    return (offset, size), position


def _unsnap(stored: bytes) -> bytes:
    import cramjam

    if read_varint(stored, 0)[0] > _MAX_SNAPPY_RATIO * len(stored):
        raise MalformedError("a compressed block claims an impossible size")
    try:
        return bytes(cramjam.snappy.decompress_raw(stored))
    except cramjam.DecompressionError:
        raise MalformedError("a compressed block does not unpack") from None
