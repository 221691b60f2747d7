"""A JSON object that carries its format's version and a checksum of its own values."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from surefoot.codec.crc import crc32c
from surefoot.codec.wire import MalformedError, NewerFormatError


def encode(version: int, fields: Mapping[str, Any]) -> bytes:
    body = {"version": version, **fields}
    return json.dumps({**body, "crc32c": _checksum(body)}).encode() + b"\n"


def decode(data: bytes, versions: Sequence[int]) -> dict[str, Any]:
    """Returns the fields and the version, which must be one of `versions`."""
    try:
        body = json.loads(data)
        is_intact = body.pop("crc32c") == _checksum(body)
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError):
        is_intact = False
    if not is_intact:
        raise MalformedError("it is cut short, or fails its checksum")
    if body.get("version") not in versions:
        raise NewerFormatError("it has a later version of the format")
    return dict(body)


def _checksum(body: dict[str, Any]) -> int:
    """Of the values, so that a change of line ends or indentation is no damage."""
    return crc32c(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())
