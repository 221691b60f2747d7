"""Where a tensor's elements lie in a run of bytes, and how they become an array."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from surefoot.codec.dtypes import BY_NAME, Array, TensorInfo, numpy_dtype
from surefoot.codec.trees import Slot
from surefoot.codec.wire import MalformedError, RefusedError
from surefoot.runtime.compatibility import zip_exactly
from surefoot.runtime.wording import quoted

MAX_AXES = 31  # NumPy 1 allows 32, and a type that is kept as bytes takes one of them.

# NumPy takes more than this, and `M8[s/0]` kills the process.
_TYPE_CODE = re.compile(
    r"[<>|=]?([biufcSUV]\d{1,8}|[mM]8(\[([1-9]\d{0,8})?[A-Za-z]{1,2}\])?)", re.A
)


@dataclass
class View:
    source: str | bytes  # the name of a run of bytes in the file, or the bytes themselves
    type: str  # as in `TensorInfo`, or as `state.elements` names the types that are not there
    stored: np.dtype[Any]  # as wide as an element, and in the file's byte order
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None  # in elements; None for C order
    offset: int = 0  # in bytes
    origin: str | None = None
    conjugated: bool = False
    negated: bool = False

    def __post_init__(self) -> None:
        strides = self.shape if self.strides is None else self.strides
        if max(len(self.shape), len(strides)) > MAX_AXES:
            raise RefusedError(f"a tensor is over the limit of {MAX_AXES} axes")
        numbers = (self.offset, *self.shape, *strides)
        if (
            len(strides) != len(self.shape)
            or set(map(type, numbers)) != {int}
            or not 0 <= min(numbers) <= max(numbers) < 1 << 62
            or math.prod(filter(None, self.shape)) * max(8, self.stored.itemsize) >> 62
        ):
            raise MalformedError("a tensor has an impossible shape")
        if self.strides is not None and _is_c_order(self.shape, self.strides):
            self.strides = None

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.stored.itemsize

    @property
    def extent(self) -> int:
        """How many bytes lie from its first element to the end of its last."""
        if self.strides is None:
            return self.size
        last = sum((n - 1) * stride for n, stride in zip_exactly(self.shape, self.strides))
        return (last + 1) * self.stored.itemsize

    @property
    def info(self) -> TensorInfo:
        if self.type in BY_NAME:
            return TensorInfo(self.type, self.shape)
        return TensorInfo("uint8", (*self.shape, self.stored.itemsize))

    def slot(self, name: str) -> Slot:
        strings = self.stored.str[1:] if self.type == "string" else "bytes"
        return Slot(name, self.origin, None if self.type in BY_NAME else self.type, strings)

    def array(self, raw: Array, may_keep: bool) -> Array:
        """The tensor as `info` describes it, from the bytes that start at its first element."""
        if not self.size:
            array = np.zeros(self.shape, self.stored if self.stored.itemsize else "S1")
        elif self.strides is None:
            array = raw[: self.size].view(self.stored).reshape(self.shape)
        else:
            steps = zip_exactly(self.shape, self.strides)
            strides = [stride * self.stored.itemsize * (n > 1) for n, stride in steps]
            array = np.ndarray(self.shape, self.stored, raw, 0, strides)
        if not (may_keep and self.strides is None and array.flags.aligned and self.stored.isnative):
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        _check_text(array)
        if self.type == "string":
            return _strings(array)
        if self.type not in BY_NAME:
            return array.reshape(-1).view(np.uint8).reshape(self.info.shape)
        array = array.view(numpy_dtype(self.type))
        if self.conjugated and array.dtype.kind == "c":
            np.conjugate(array, out=array)
        if self.negated and array.dtype.kind != "b":
            np.negative(array, out=array)
        return array


def of_numpy(
    source: str | bytes, dtype: np.dtype[Any], shape: Any, is_fortran: bool, offset: int = 0
) -> View:
    little = dtype.newbyteorder("<")
    if dtype.kind in "SU":
        name = "string"
    elif not dtype.itemsize or dtype.subdtype:
        raise RefusedError("an array has elements of no size, or that are arrays themselves")
    elif dtype.names is not None:
        name = repr(np.lib.format.dtype_to_descr(little))
    else:
        name = dtype.str if dtype.type is np.void else little.name
    view = View(source, name, dtype, shape, None, offset)
    if not is_fortran:
        return view
    strides = tuple(math.prod(shape[:axis]) for axis in range(len(shape)))
    return View(source, name, dtype, shape, strides, offset)


def of_type_name(source: str | bytes, name: str, shape: Any, offset: int = 0) -> View:
    """Numbers in C order, whose type has a name such as `bfloat16` or a code such as `<f4`."""
    if name in BY_NAME and BY_NAME[name].width:
        return View(source, name.removeprefix("q"), numpy_dtype(name), shape, None, offset)
    if (dtype := plain_dtype(name)).kind not in "biufc":
        raise RefusedError(f"an array has elements of type {quoted(name)}")
    return of_numpy(source, dtype.newbyteorder("="), shape, False, offset)


def plain_dtype(code: str) -> np.dtype[Any]:
    """The type that a code such as `<f4` stands for. It never holds pointers."""
    try:
        if _TYPE_CODE.fullmatch(code):
            return np.dtype(code)
    except (TypeError, ValueError):
        pass
    raise RefusedError(f"an array has elements of type {quoted(code[:40])}")


def _is_c_order(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    expected = 1
    for size, stride in zip_exactly(shape[::-1], strides[::-1]):
        if size > 1 and stride != expected:
            return 0 in shape
        expected *= size
    return True


def _check_text(array: Array) -> None:
    """NumPy raises `SystemError` on meeting a code point that is too large."""
    for name in array.dtype.names or ():
        _check_text(array[name])
    is_text = array.dtype.kind == "U" and array.nbytes
    if is_text and array.ravel().view(np.uint32).max() > 0x10FFFF:
        raise MalformedError("an array of text holds what is not Unicode")


def _strings(array: Array) -> Array:
    flat = array.reshape(-1)
    if array.dtype.kind == "S":
        return flat.astype(object).reshape(array.shape)
    encoded = [item.encode("utf-8", "surrogatepass") for item in flat.tolist()]
    return np.array(encoded, object).reshape(array.shape)
