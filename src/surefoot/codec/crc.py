"""CRC-32C, masked as TensorFlow stores it."""

import functools
from collections.abc import Callable
from typing import Any

import fastcrc

# `crc32c(data, checksum_so_far=0)` takes any buffer, and releases the GIL.
crc32c: Callable[..., int] = fastcrc.crc32.iscsi

_POLYNOMIAL = 0x82F63B78
_ONE = 1 << 31  # Polynomials are stored with their lowest power in the highest bit.


def mask(crc: int) -> int:
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def masked_crc(data: Any) -> int:
    return mask(crc32c(data))


def combine(first: int, second: int, second_size: int) -> int:
    """The checksum of two pieces in a row, from theirs, so that threads can share one tensor."""
    return _multiply(first, _x_to_the(8 * second_size)) ^ second if first else second


def _multiply(a: int, b: int) -> int:
    product = 0
    for bit in range(31, -1, -1):
        if a >> bit & 1:
            product ^= b
        b = (b >> 1) ^ (_POLYNOMIAL if b & 1 else 0)
    return product


@functools.lru_cache(maxsize=1024)
def _x_to_the(power: int) -> int:
    if power < 32:
        return _ONE >> power
    return _multiply(_x_to_the(power // 2), _x_to_the(power - power // 2))
