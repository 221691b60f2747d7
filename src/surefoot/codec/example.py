"""Example and SequenceExample, one at a time. Reads every form; writes the one TensorFlow does."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any, Union

import numpy as np

from surefoot.codec import protos
from surefoot.codec.dtypes import Array
from surefoot.codec.wire import read_varint
from surefoot.runtime.wording import cause, quoted

# A feature is a flat array, or None if it has no type. A feature list is a list of features.
Value = Union[Array, "list[Array | None]", None]

# An Example is a SequenceExample without feature lists. Maps are spelt as their entries,
# whose key is written even if it is empty: TensorFlow rejects a record that lacks one.
messages = protos.define(
    BytesList="1 value bytes*",
    FloatList="1 value float*",
    Int64List="1 value int64*",
    Feature="1 bytes_list BytesList?; 2 float_list FloatList?; 3 int64_list Int64List?",
    Entry="1 key bytes?; 2 value Feature",
    Features="1 entries Entry*",
    Steps="1 steps Feature*",
    ListEntry="1 key bytes; 2 value Steps",
    Lists="1 entries ListEntry*",
    Example="1 features Features; 2 lists Lists",
)


def name_of(key: bytes) -> str:
    return key.decode("utf-8", "surrogateescape")


def objects(items: Sequence[bytes]) -> Array:
    """NumPy's own string types would drop trailing zero bytes."""
    return np.fromiter(items, object, len(items))


def decode(record: bytes, wanted: Container[str] | None = None) -> dict[str, Value]:
    """A feature list that shares its name with a context feature is given as `name[]`."""
    example = protos.parse(messages.Example, record)
    context = {name_of(entry.key): entry.value for entry in example.features.entries}
    found: dict[str, Value] = {
        name: _values(feature)
        for name, feature in context.items()
        if wanted is None or name in wanted
    }
    for entry in example.lists.entries:
        name = name_of(entry.key)
        name += "[]" if name in context else ""
        if wanted is None or name in wanted:
            found[name] = [_values(step) for step in entry.value.steps]
    return found


def _values(feature: Any) -> Array | None:
    kind = feature.WhichOneof("kind")
    if kind == "bytes_list":
        return objects(feature.bytes_list.value)
    if kind == "int64_list":
        return np.array(feature.int64_list.value, np.int64)
    if kind is None:
        return None
    floats = feature.float_list.value
    # Only recent protobuf has `__array__`.
    if not (count := len(floats)) or hasattr(floats, "__array__"):
        return np.array(floats, np.float32)
    # Serialized floats are one packed run, which spares making a Python float of each.
    packed = feature.float_list.SerializeToString()
    return np.frombuffer(packed, "<f4", count, read_varint(packed, 1)[1]).astype(np.float32)


def encode(features: Mapping[str, Any]) -> bytes:
    example = messages.Example()
    example.features.SetInParent()
    for name, value in features.items():
        if not isinstance(name, str):
            raise TypeError(f"A feature's name must be text, not {name!r}.")
        try:
            values = flat(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(
                f"Cannot write feature {quoted(name)}: {cause(error)}. Pass bytes, text, whole "
                "numbers or floats: one, or a list or array of one kind."
            ) from None
        feature = example.features.entries.add(key=name.encode("utf-8", "surrogateescape")).value
        feature.SetInParent()  # TensorFlow rejects an entry that lacks its value.
        if values is None:
            continue
        if values.dtype == np.float32:
            feature.float_list.SetInParent()
            packed = messages.BytesList(value=[values.astype("<f4").tobytes()])
            feature.float_list.MergeFromString(packed.SerializeToString())
        else:
            target = feature.bytes_list if values.dtype == object else feature.int64_list
            target.SetInParent()
            target.value.extend(values.tolist())
    return bytes(example.SerializeToString())


def flat(value: Any) -> Array | None:
    """What a user passed, as a feature. An empty list has no type."""
    if isinstance(value, (bytes, bytearray, memoryview, str)):
        return objects([_as_bytes(value)])
    if isinstance(value, (list, tuple)) and not value:
        return None
    array = np.asarray(value, object) if _starts_with_text(value) else np.asarray(value)
    if array.dtype.kind in "OSU":
        return objects([_as_bytes(item) for item in np.asarray(value, object).flat])
    if array.dtype.kind in "biu":
        if array.dtype == np.uint64 and array.size and array.max() >= 1 << 63:
            raise ValueError(f"{array.max()} does not fit in int64")
        return array.astype(np.int64).ravel()
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise TypeError(f"an Example cannot hold {array.dtype}")
    # NumPy makes floats of whole numbers that no one integer type can hold.
    if isinstance(value, (list, tuple)) and all(isinstance(item, int) for item in value):
        raise ValueError(f"{max(value)} does not fit in int64")
    with np.errstate(over="ignore"):
        floats = array.astype(np.float32).ravel()
    if np.isinf(floats).sum() > np.isinf(array).sum():
        raise ValueError("a value is too large for float32")
    return floats


def _starts_with_text(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and isinstance(value[0], (bytes, bytearray, str))


def _as_bytes(item: Any) -> bytes:
    if isinstance(item, str):
        return item.encode()
    if isinstance(item, (bytes, bytearray, memoryview)):
        return bytes(item)
    if isinstance(item, int) and not -(1 << 63) <= item < 1 << 63:
        raise ValueError("a whole number does not fit in int64")
    raise TypeError(f"it holds a {type(item).__name__} that is not in a list of numbers alone")
