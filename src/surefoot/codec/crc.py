"""CRC-32C, masked as TensorFlow stores it, and the CRC-32 of zip files."""

import functools
from collections.abc import Callable
from typing import Any

import fastcrc

# `crc32c(data, checksum_so_far=0)` takes any buffer, and releases the GIL.
crc32c: Callable[..., int] = fastcrc.crc32.iscsi
crc32: Callable[..., int] = fastcrc.crc32.iso_hdlc

CASTAGNOLI, ZIP = 0x82F63B78, 0xEDB88320  # their polynomials
_ONE = 1 << 31  # Polynomials are stored with their lowest power in the highest bit.


def mask(crc: int) -> int:
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def masked_crc(data: Any) -> int:
    return mask(crc32c(data))


def combine(first: int, second: int, second_size: int, polynomial: int = CASTAGNOLI) -> int:
    """The checksum of two pieces in a row, from theirs, so that threads can share one tensor."""
    if not first:
        return second
    return _multiply(first, _x_to_the(8 * second_size, polynomial), polynomial) ^ second


def _multiply(a: int, b: int, polynomial: int) -> int:
    product = 0
    for bit in range(31, -1, -1):
        if a >> bit & 1:
            product ^= b
        b = (b >> 1) ^ (polynomial if b & 1 else 0)
    return product


@functools.lru_cache(maxsize=1024)
def _x_to_the(power: int, polynomial: int) -> int:
    if power < 32:
        return _ONE >> power
    half = power // 2
    return _multiply(_x_to_the(half, polynomial), _x_to_the(power - half, polynomial), polynomial)
