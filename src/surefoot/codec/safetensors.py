"""The header of a safetensors file: its length, then JSON that places each tensor after it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from surefoot.codec import documents, dtypes
from surefoot.codec.dtypes import TensorInfo
from surefoot.codec.manifest import parse_json
from surefoot.codec.wire import MalformedError
from surefoot.runtime.wording import quoted

LENGTH_BYTES = 8
MAX_HEADER = 100_000_000  # the format's own limit
MOST_VALUES = 3_000_000  # A tensor takes about ten.

_MAX_AXES = 32  # the most that every NumPy can hold
_TYPES = {each.safetensors: each.name for each in dtypes.BY_NAME.values() if each.safetensors}
_TYPES |= {"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"}


class Placed(NamedTuple):
    offset: int  # from the end of the header
    size: int
    info: TensorInfo
    unknown_type: str | None = None  # If this is set, `info` describes the tensor's bytes.


class Header(NamedTuple):
    tensors: dict[str, Placed]
    metadata: dict[str, Any]
    data_size: int


def parse(text: bytes) -> Header:
    documents.require_few_values(text, MOST_VALUES)
    fields = parse_json(text)
    if not isinstance(fields, dict):
        raise MalformedError("its header is not a JSON object")
    metadata = fields.pop("__metadata__", None)
    tensors = {name: _placed(name, entry) for name, entry in fields.items()}
    end = 0
    for name, placed in sorted(tensors.items(), key=lambda item: item[1][:2]):
        if placed.offset != end:
            raise MalformedError(f"tensor {quoted(name)} does not follow the one before it")
        end += placed.size
    return Header(tensors, metadata if isinstance(metadata, dict) else {}, end)


def _placed(name: str, entry: Any) -> Placed:
    try:
        code, shape, (start, end) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
        is_valid = type(code) is str and len(shape) <= _MAX_AXES
        is_valid &= all(type(n) is int and 0 <= n < 1 << 63 for n in (*shape, start, end))
    except (KeyError, TypeError, ValueError):
        is_valid = False
    # NumPy refuses even an empty array whose other axes multiply to too much.
    if not is_valid or start > end or math.prod(filter(None, shape)) >= 1 << 59:
        raise MalformedError(f"the header's entry for {quoted(name)} is malformed")
    if code not in _TYPES:
        return Placed(start, end - start, TensorInfo("uint8", (end - start,)), code)
    if dtypes.byte_count(_TYPES[code], shape) != end - start:
        raise MalformedError(f"the shape of tensor {quoted(name)} does not fit its bytes")
    return Placed(start, end - start, TensorInfo(_TYPES[code], shape))
