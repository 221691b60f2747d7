"""Element types, and what TensorFlow, safetensors and NumPy call each."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from surefoot.errors import SurefootError

Array = NDArray[Any]


class DType(NamedTuple):
    name: str
    code: int  # in TensorFlow's DataType enum
    width: int  # bytes per element; 0 where elements differ in length
    safetensors: str | None = None


_ALL = (
    DType("float32", 1, 4, "F32"),
    DType("float64", 2, 8, "F64"),
    DType("int32", 3, 4, "I32"),
    DType("uint8", 4, 1, "U8"),
    DType("int16", 5, 2, "I16"),
    DType("int8", 6, 1, "I8"),
    DType("string", 7, 0),
    DType("complex64", 8, 8, "C64"),
    DType("int64", 9, 8, "I64"),
    DType("bool", 10, 1, "BOOL"),
    DType("qint8", 11, 1),
    DType("quint8", 12, 1),
    DType("qint32", 13, 4),
    DType("bfloat16", 14, 2, "BF16"),
    DType("qint16", 15, 2),
    DType("quint16", 16, 2),
    DType("uint16", 17, 2, "U16"),
    DType("complex128", 18, 16),
    DType("float16", 19, 2, "F16"),
    DType("variant", 21, 0),
    DType("uint32", 22, 4, "U32"),
    DType("uint64", 23, 8, "U64"),
    DType("float8_e5m2", 24, 1, "F8_E5M2"),
    DType("float8_e4m3fn", 25, 1, "F8_E4M3"),
    DType("float8_e4m3fnuz", 26, 1),
    DType("float8_e4m3b11fnuz", 27, 1),
    DType("float8_e5m2fnuz", 28, 1),
    DType("int4", 29, 1),
    DType("uint4", 30, 1),
    DType("int2", 31, 1),
    DType("uint2", 32, 1),
    DType("float4_e2m1fn", 33, 1),
)
BY_NAME = {dtype.name: dtype for dtype in _ALL}
BY_CODE = {dtype.code: dtype for dtype in _ALL}


class TensorInfo(NamedTuple):
    """A tensor's element type, by name, and its shape."""

    dtype: str
    shape: tuple[int, ...]


def byte_count(dtype: str, shape: tuple[int, ...]) -> int:
    """The size of a tensor of fixed-width elements; 0 for strings and variants."""
    return math.prod(shape) * BY_NAME[dtype].width


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """Strings and variants are objects (`bytes`), and quantized types are plain integers."""
    if not BY_NAME[name].width:
        return np.dtype(object)
    name = name.removeprefix("q")
    if hasattr(np, "bool_" if name == "bool" else name):
        return np.dtype(name)
    import ml_dtypes  # The import waits until here, since most checkpoints never need it.

    if not hasattr(ml_dtypes, name):
        raise SurefootError(
            f"The installed ml_dtypes has no {name}.", remedy="Upgrade ml_dtypes to read it."
        )
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype
