"""Varints, and the errors that parsers raise."""

from __future__ import annotations

from surefoot.errors import DamagedError, SurefootError


class MalformedError(DamagedError):
    """Gives only the cause. The caller knows the file, and adds its path and the remedy."""


class RefusedError(SurefootError):
    """Past a limit, or of a kind that is not read. The file may be healthy, so it is not damage."""


class NewerFormatError(SurefootError):
    """Written by a later release. It is not damage, so nothing falls back past it."""


class UnknownFormatError(SurefootError):
    """Of no format that Surefoot knows. The file may be healthy, so nothing falls back past it."""


def varint(value: int) -> bytes:
    out = bytearray()
    while value > 0x7F:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    out.append(value)
    return bytes(out)


def read_varint(data: bytes | memoryview, position: int) -> tuple[int, int]:
    """Returns the value and the position after it."""
    value = shift = 0
    while position < len(data) and shift < 64:
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
    raise MalformedError("a number runs past its end")
