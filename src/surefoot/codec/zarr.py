"""Zarr arrays, as Orbax writes them without OCDBT: a description, and a file for each chunk."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from surefoot._zipping import zip_exactly
from surefoot.codec import crc
from surefoot.codec.wire import MalformedError

DESCRIPTIONS = (".zarray", "zarr.json")

_ZSTD = b"\x28\xb5\x2f\xfd"

Read = Callable[[int, int], bytes]  # takes an offset and a size, and falls short at the end


class Layout(NamedTuple):
    chunks: int
    is_zstd: bool = False
    size: int = 0  # of a chunk that is not compressed
    index_size: int = 0  # of the table that ends a chunk in version 3, with its checksum


def layout(description: dict[str, Any]) -> Layout:
    try:
        if "chunk_grid" in description:
            chunk = description["chunk_grid"]["configuration"]["chunk_shape"]
            count, codec = _count(description["shape"], chunk), description["codecs"][0]
            if codec["name"] != "sharding_indexed":
                return Layout(count, description["codecs"][-1]["name"] == "zstd")
            inner = _count(chunk, codec["configuration"]["chunk_shape"])
            return Layout(count, index_size=16 * inner + 4)
        chunk, compressor = description["chunks"], description["compressor"]
        count = _count(description["shape"], chunk)
        if compressor:
            return Layout(count, compressor["id"] == "zstd")
        width = re.fullmatch(r"[<>|][biufc]([0-9]{1,2})", description["dtype"])
        return Layout(count, size=math.prod(chunk) * int(width[1] if width else 1))
    except (LookupError, TypeError, ValueError, ZeroDivisionError):
        raise MalformedError("it does not describe an array") from None


def _count(shape: list[int], chunk: list[int]) -> int:
    if len(shape) > 64 or not all(type(n) is int and 0 <= n < 1 << 63 for n in [*shape, *chunk]):
        raise ValueError
    return math.prod(-(-whole // part) for whole, part in zip_exactly(shape, chunk))


def check_chunk(layout: Layout, read: Read, size: int) -> None:
    if size < max(1, layout.size, layout.index_size) or (layout.is_zstd and not _ends(read, size)):
        raise MalformedError("it is cut short")
    if 0 < layout.index_size <= 64 << 20:
        index = read(size - layout.index_size, layout.index_size)
        if crc.crc32c(index[:-4]).to_bytes(4, "little") != index[-4:]:
            raise MalformedError("it is cut short, or the table that ends it fails its checksum")


def _ends(read: Read, size: int) -> bool:
    """Whether the blocks of a Zstandard frame lead to a last one that lies within the file."""
    if len(head := read(0, 5)) < 5 or head[:4] != _ZSTD:
        return False
    flags = head[4]
    is_one_segment = flags >> 5 & 1
    position = 6 - is_one_segment + (0, 1, 2, 4)[flags & 3] + (is_one_segment, 2, 4, 8)[flags >> 6]
    while position + 3 <= size and (block := int.from_bytes(read(position, 3), "little")):
        position += 3 + (1 if block >> 1 & 3 == 1 else block >> 3)
        if block & 1:
            return position + (flags & 4) <= size
    return False
