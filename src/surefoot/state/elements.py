"""Names for every NumPy element type, including those that a data file has no code for."""

from __future__ import annotations

import ast
import functools
import re
from typing import Any

import numpy as np

from surefoot.codec.dtypes import Array
from surefoot.state.places import Refusal

_PLAIN_NAME = re.compile(r"[<>|]?\w+(\[([1-9]\d*)?[A-Za-z]+\])?", re.ASCII)
_FREE_PADDING, _MAX_PADDING_RATIO = 16 << 20, 4096


@functools.lru_cache(256)
def name_of(dtype: np.dtype[Any]) -> str:
    """The usual name, or for a record the description that a .npy file would hold."""
    if not dtype.hasobject and dtype.itemsize:
        little = dtype.newbyteorder("<") if dtype.byteorder != "|" or dtype.names else dtype
        name = dtype.name
        if dtype.names:
            name = repr(np.lib.format.dtype_to_descr(little))
        elif issubclass(dtype.type, np.void):
            name = dtype.str
        found = find(name)
        # TensorFlow 2.10 registers a bfloat16 of its own, with the same bits as ml_dtypes'.
        if found is not None and (found == little or name == "bfloat16"):
            return name
    raise Refusal(f"has elements of type {dtype}.", "Convert it to numbers or strings.")


@functools.lru_cache(256)
def find(name: str) -> np.dtype[Any] | None:
    """None for a type that this NumPy lacks, such as one that only PyTorch has."""
    dtype: np.dtype[Any]
    try:
        if name.startswith("["):
            dtype = np.lib.format.descr_to_dtype(_vetted(ast.literal_eval(name)))
        else:
            dtype = np.dtype(_vetted(name))
    except TypeError:
        import ml_dtypes  # The import waits until here, since most states never need it.

        scalar_type = getattr(ml_dtypes, name, None)
        if not (isinstance(scalar_type, type) and issubclass(scalar_type, np.generic)):
            return None
        dtype = np.dtype(scalar_type)
    if dtype.hasobject:  # Bytes from a file must never be taken for pointers.
        raise ValueError(f"{name!r} is not a type of plain data")
    return dtype


def _vetted(description: Any) -> Any:
    """Admits only what `name_of` writes. NumPy takes more, and `M8[s/0]` kills the process."""
    if isinstance(description, list):
        for _name, *type_and_shape in description:
            _vetted(tuple(type_and_shape))
    elif isinstance(description, tuple):
        for part in description:
            _vetted(part)
    elif not (isinstance(description, (int, str)) and _PLAIN_NAME.fullmatch(str(description))):
        raise ValueError(f"{description!r} is not a type of plain data")
    return description


def from_bytes(array: Array, name: str) -> Array:
    """Undoes storing a type as `uint8`, with one more axis for each element's bytes."""
    dtype = find(name)
    if dtype is None:
        return array
    return np.frombuffer(np.ascontiguousarray(array).reshape(-1), dtype).reshape(array.shape[:-1])


def string_style(array: Array) -> str:
    """How an array holds its strings: 'U5', 'S5', 'T', or as objects, 'str' or 'bytes'."""
    if array.dtype.kind != "O":
        return "T" if array.dtype.kind == "T" else array.dtype.str[1:]
    for style in (bytes, str):
        if all(isinstance(item, style) for item in array.flat):
            return style.__name__
    raise Refusal("is an array of objects that are not all str or all bytes.", "Use a list.")


def from_strings(array: Array, style: str) -> Array:
    """Turns stored `bytes` objects back into an array of the given `string_style`."""
    if style == "bytes":
        return array
    if not style.startswith("S"):
        text = [item.decode("utf-8", "surrogatepass") for item in array.flat]
        array = np.array(text, object).reshape(array.shape)
    if style == "str" or (style == "T" and np.__version__.startswith("1.")):
        return array
    # Padding is not stored, so a small file could ask for any amount of it.
    lengths = list(map(len, array.flat))
    width = 0 if style == "T" else int(style[1:]) or max(lengths, default=0)
    padded = array.size * width * (4 if style[0] == "U" else 1)
    if padded > _FREE_PADDING + _MAX_PADDING_RATIO * (array.size + sum(lengths)):
        return array
    return array.astype(style)


def from_scalar(value: Any, name: str) -> Array | None:
    """A 0-d array of a number, or None if more than a float's rounding would be lost."""
    dtype = None if name == "string" else find(name)
    if dtype is None or not isinstance(value, (int, float, complex, np.generic)):
        return None
    if np.iscomplexobj(value) and dtype.kind != "c":
        return None
    try:
        with np.errstate(all="ignore"):
            array = np.asarray(value).astype(dtype)
        if "float" in name or "complex" in name:
            return array if np.isfinite(array) == np.isfinite(complex(value)) else None
        return array if array[()] == value else None
    except (OverflowError, TypeError, ValueError):
        return None
