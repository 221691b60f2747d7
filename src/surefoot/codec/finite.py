"""Whether stored elements are all finite, told from their bits at the speed of the cache."""

from __future__ import annotations

import numpy as np

# The width of a number, and the lowest bits that are inf or NaN. All above them are too.
_FIRST_NOT_FINITE = {
    "float64": (8, 0x7FF0 << 48),
    "complex128": (8, 0x7FF0 << 48),
    "float32": (4, 0x7F80 << 16),
    "complex64": (4, 0x7F80 << 16),
    "bfloat16": (2, 0x7F80),
    "float16": (2, 0x7C00),
    "float8_e5m2": (1, 0x7C),
    "float8_e4m3fn": (1, 0x7F),
}


def is_finite(data: memoryview, dtype: str) -> bool:
    """`data` is little-endian. A type that has neither inf nor NaN is always finite."""
    if dtype.endswith("fnuz"):  # Their only NaN stands where other types have minus zero.
        return not (np.frombuffer(data, "u1") == 0x80).any()
    if dtype not in _FIRST_NOT_FINITE or not data:
        return True
    width, first = _FIRST_NOT_FINITE[dtype]
    # As signed integers the positive numbers are the highest, and as unsigned ones the negative.
    # Unlike `np.isfinite`, this allocates nothing, and is as fast for the narrow types.
    return (
        int(np.frombuffer(data, f"<i{width}").max()) < first
        and int(np.frombuffer(data, f"<u{width}").max()) < first | 1 << 8 * width - 1
    )
