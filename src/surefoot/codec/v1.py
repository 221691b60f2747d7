"""TensorFlow's V1 checkpoint, from before 2017: one table that holds the values themselves."""

import math
from typing import NamedTuple

import numpy as np

from surefoot.codec import bundle, dtypes, protos, slices
from surefoot.codec.dtypes import Array, TensorInfo
from surefoot.codec.wire import MalformedError

# The list that holds each type's values, and the NumPy type whose bytes they are.
_LISTS = {
    "float32": ("floats", "f4"),
    "float64": ("doubles", "f8"),
    "complex64": ("complex64s", "f4"),
    "complex128": ("complex128s", "f8"),
    "int64": ("int64s", "i8"),
    "uint32": ("uint32s", "u4"),
    "uint64": ("uint64s", "u8"),
    "bool": ("bools", "?"),
    "float16": ("halves", "u2"),
    "bfloat16": ("halves", "u2"),
}


class Listed(NamedTuple):
    name: str
    info: TensorInfo
    parts: dict[bytes, slices.Region]  # by table key


def parse_listing(value: bytes) -> list[Listed]:
    """What one file holds, from the value under its empty key."""
    listing = []
    for tensor in protos.parse(protos.checkpoint.SavedSlices, value).meta.tensors:
        info = bundle.tensor_info(tensor.dtype, tensor.shape)
        parts = {}
        for extents in map(slices.extents_of, tensor.slices):
            region = slices.region(extents, info.shape)
            parts[slices.key(tensor.name, extents)] = region
        listing.append(Listed(bundle.decode_name(tensor.name), info, parts))
    return listing


def parse_slice(value: bytes, dtype: str, shape: tuple[int, ...]) -> Array:
    values = protos.parse(protos.checkpoint.SavedSlices, value).data.values
    target = dtypes.numpy_dtype(dtype)
    flat: Array
    if target.hasobject:
        flat = np.array(list(values.strings), object)
    else:
        field, bits = _LISTS.get(dtype, ("ints", f"i{target.itemsize}"))
        flat = np.array(getattr(values, field)).astype(bits)
    if flat.nbytes != math.prod(shape) * target.itemsize:
        raise MalformedError("a slice has the wrong number of values")
    return (flat if target.hasobject else flat.view(target)).reshape(shape)
