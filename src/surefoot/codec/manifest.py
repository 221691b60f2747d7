"""What Surefoot adds to an index, as JSON in blocks that TensorFlow passes over."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from surefoot.codec.table import Table
from surefoot.codec.wire import MalformedError, NewerFormatError

FORMAT_VERSION = 1
# A checkpoint that lacks its frozen parameters says so, or an earlier release would export it.
_WITHOUT_BASE_VERSION = 2
# Two blocks, so that listing a folder need not parse the trees.
_MANIFEST, _TREE = b"surefoot.manifest", b"surefoot.tree"


class Shard(NamedTuple):
    """One data file. The index's own checksums cover every byte after the header."""

    size: int
    header_size: int
    header_crc: int  # masked


class Superseded(NamedTuple):
    """The checkpoints that one supersedes, apart from its own writer's."""

    through: int  # every commit up to this number
    writers: dict[str, int]  # and each of these writers' commits up to its number


class Manifest(NamedTuple):
    history: str
    step: int
    time: float
    metrics: dict[str, float]
    shards: tuple[Shard, ...]
    keep: Any = None  # the writer's retention rule as JSON, for `retention.from_json`
    nan: tuple[str, ...] = ()  # the tensors in which the writer found inf or NaN
    supersedes: Superseded | None = None  # None stands for all that have a lower name.


def blocks(manifest: Manifest, tree: Any) -> dict[bytes, bytes]:
    seen, text = manifest.supersedes, dump_json(tree)
    lacks_base = b'{"kind":"frozen"' in text  # Inside a string, the quotes would be escaped.
    fields = {
        "format": _WITHOUT_BASE_VERSION if lacks_base else FORMAT_VERSION,
        **manifest._asdict(),
        "metrics": encode_metrics(manifest.metrics),
        "shards": [shard._asdict() for shard in manifest.shards],
        "supersedes": seen and {name: value for name, value in seen._asdict().items() if value},
    }
    return {_TREE: text, _MANIFEST: dump_json(fields)}


def read(table: Table) -> Manifest | None:
    """None for an index that TensorFlow wrote."""
    handle = table.meta().get(_MANIFEST)
    if handle is None:
        return None
    fields = parse_json(table.block(handle))
    try:
        if (version := _count(fields["format"])) > _WITHOUT_BASE_VERSION:
            raise NewerFormatError(f"it is in Surefoot's format {version}")
        shards = tuple(Shard(*(_count(s[f]) for f in Shard._fields)) for s in fields["shards"])
        history, step, time = str(fields["history"]), _count(fields["step"]), float(fields["time"])
        metrics = decode_metrics(fields["metrics"])
        nan = tuple(map(str, fields.get("nan", ())))
        supersedes = None
        if (seen := fields.get("supersedes")) is not None:
            writers = {writer: _count(last) for writer, last in seen.get("writers", {}).items()}
            supersedes = Superseded(_count(seen.get("through", 0)), writers)
        return Manifest(history, step, time, metrics, shards, fields.get("keep"), nan, supersedes)
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        raise MalformedError("its manifest is malformed") from None


def read_tree(table: Table) -> Any:
    handle = table.meta().get(_TREE)
    tree = parse_json(table.block(handle)) if handle else None
    if tree is None:
        raise MalformedError("its manifest has no tree")
    return tree


def encode_metrics(metrics: Mapping[str, float]) -> dict[str, float | str]:
    """JSON has no infinity and no NaN, so those are written as text."""
    return {name: value if math.isfinite(value) else str(value) for name, value in metrics.items()}


def decode_metrics(fields: Any) -> dict[str, float]:
    try:
        return {
            name: v if type(v) is int and abs(v) < 1e308 else float(v) for name, v in fields.items()
        }
    except (AttributeError, TypeError, ValueError, OverflowError):
        raise MalformedError("its metrics are malformed") from None


def dump_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False, check_circular=False).encode()


def parse_json(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        raise MalformedError("its JSON does not parse") from None


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 63:
        raise ValueError(value)
    return value
