"""An HDF5 file's superblock, which says how long the file is and whether it was closed."""

from __future__ import annotations

import struct
from collections.abc import Callable

from surefoot.codec.wire import MalformedError, NewerFormatError
from surefoot.runtime.compatibility import zip_exactly

SIGNATURE = b"\x89HDF\r\n\x1a\n"

_LONGEST = 160  # a superblock with addresses of 16 bytes
_MASK = 0xFFFFFFFF

Read = Callable[[int, int], bytes]  # takes an offset and a size, and falls short at the end


def find_superblock(read: Read, size: int) -> int | None:
    """A user's block may come first, whose length is a power of two from 512 on."""
    offsets = [0, *(1 << power for power in range(9, size.bit_length()))]
    return next((at for at in offsets if read(at, len(SIGNATURE)) == SIGNATURE), None)


def check(read: Read, size: int) -> None:
    if (start := find_superblock(read, size)) is None:
        raise MalformedError("it has no HDF5 superblock")
    block = read(start, _LONGEST)
    if len(block) < 24:
        raise MalformedError("it is cut short within its superblock")
    if (version := block[8]) > 3:
        raise NewerFormatError(f"its HDF5 superblock is of version {version}")
    # The addresses are the base, one that is not needed, the end, and at last the root group's.
    if version < 2:
        width, flags, first, count = block[13], block[20], 24 + 4 * version, 6
    else:
        width, flags, first, count = block[9], block[11], 12, 4
    if width not in (2, 4, 8, 16):
        raise MalformedError("its superblock is malformed")
    if len(block) < (stop := first + count * width) + 4:
        raise MalformedError("it is cut short within its superblock")
    if version >= 2 and lookup3(block[:stop]).to_bytes(4, "little") != block[stop : stop + 4]:
        raise MalformedError("its superblock fails its checksum")
    base, _, end, *_, root = (
        int.from_bytes(block[at : at + width], "little") for at in range(first, stop, width)
    )
    end += start - base  # A user's block may have been added or removed since.
    if size < end:
        raise MalformedError(f"it is cut short, with {size:,} of {end:,} bytes")
    # Old releases left this flag set in the versions before 3, so it takes a second sign there.
    if flags & 3 == 1 and (version == 3 or size > end):
        raise MalformedError("its writer has not closed it")
    if not (start + root < end and read(start + root, 4).startswith((b"\x01", b"OHDR"))):
        raise MalformedError("its root group was never written, or has been overwritten")


def lookup3(data: bytes) -> int:
    """Bob Jenkins's `hashlittle` with a seed of 0, for data that is not empty."""

    def rotated(word: int, bits: int) -> int:
        return (word << bits | word >> (32 - bits)) & _MASK

    words = [(0xDEADBEEF + len(data)) & _MASK] * 3
    for start in range(0, len(data), 12):
        added = struct.unpack("<3I", data[start : start + 12].ljust(12, b"\0"))
        a, b, c = ((word + more) & _MASK for word, more in zip_exactly(words, added))
        if start + 12 < len(data):
            for bits in (4, 6, 8, 16, 19, 4):
                a, b, c = b, (c + b) & _MASK, ((a - c) & _MASK) ^ rotated(c, bits)
        words = [a, b, c]
    for bits in (14, 11, 25, 16, 4, 14, 24):
        c, a, b = a, b, ((c ^ b) - rotated(b, bits)) & _MASK
    return int(b)
