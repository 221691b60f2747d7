"""`tf.train.Example` messages, spelt out field by field."""

import numpy as np

from surefoot.codec.wire import varint


def field(number, *parts):
    data = b"".join(parts)
    return bytes([number << 3 | 2]) + varint(len(data)) + data


def entry(key, *value):
    return field(1, field(1, key), field(2, *value))


def ints(*values):
    return field(3, field(1, bytes(values)))


def plain(value):
    """Comparable, types included."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.tolist() if value.dtype == object else value.tobytes()
    return value
