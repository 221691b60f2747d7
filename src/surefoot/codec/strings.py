"""Tensors whose elements differ in length. Their checksum is not that of their stored bytes."""

from collections.abc import Sequence
from typing import Literal

from surefoot.codec.crc import crc32c, mask
from surefoot.codec.wire import MalformedError, read_varint, varint

_Order = Literal["little", "big"]


def encode(dtype: str, items: Sequence[bytes]) -> tuple[bytes, int]:
    """The stored bytes of a string or variant tensor, and its masked checksum."""
    if dtype == "string":
        crc = _lengths_crc([len(item) for item in items], "little")
        rest = b"".join([mask(crc).to_bytes(4, "little"), *items])
        return b"".join(varint(len(item)) for item in items) + rest, mask(crc32c(rest, crc))
    crc, parts = 0, []
    for item in items:
        crc = crc32c(item, crc32c(len(item).to_bytes(8, "little"), crc))
        check = mask(crc).to_bytes(4, "little")
        crc = crc32c(check, crc)
        parts += [varint(len(item)), item, check]
    return b"".join(parts), mask(crc)


def decode(dtype: str, data: memoryview, count: int, big_endian: bool) -> tuple[list[bytes], int]:
    """The elements, and the masked checksum that the index should have for them."""
    order: _Order = "big" if big_endian else "little"
    items, position, crc = [], 0, 0
    if dtype == "string":
        lengths = []
        for _ in range(count):
            length, position = read_varint(data, position)
            lengths.append(length)
        if position + 4 + sum(lengths) != len(data):
            raise MalformedError("the lengths of its strings do not add up")
        crc = crc32c(data[position:], _lengths_crc(lengths, order))
        position += 4
        for length in lengths:
            items.append(bytes(data[position : position + length]))
            position += length
        return items, mask(crc)
    for _ in range(count):
        length, position = read_varint(data, position)
        if position + length + 4 > len(data):
            raise MalformedError("the lengths of its elements do not add up")
        crc = crc32c(data[position : position + length + 4], crc32c(length.to_bytes(8, order), crc))
        items.append(bytes(data[position : position + length]))
        position += length + 4
    return items, mask(crc)


def _lengths_crc(lengths: list[int], order: _Order) -> int:
    return crc32c(b"".join(n.to_bytes(4 if n < 1 << 32 else 8, order) for n in lengths))
