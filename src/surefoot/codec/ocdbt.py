"""TensorStore's OCDBT, in which Orbax keeps arrays: a manifest, and a B-tree of where values lie.

TensorStore decodes each piece from memory. It never gets a path, so none that a node names can
lead it anywhere. Manifests and nodes have a CRC-32C, and the values outside them have none.
"""

from __future__ import annotations

from typing import Any, NamedTuple
from urllib.parse import unquote

from surefoot.codec import optional_imports
from surefoot.codec.wire import MalformedError, NewerFormatError

MAX_NODE = 256 << 20  # Orbax keeps a node under 100 MB.


class Place(NamedTuple):
    """A node or a value. The paths in a node start at the `base` by which it was reached."""

    file: str
    base: str
    offset: int
    size: int


def roots(manifest: bytes) -> list[Place | None]:
    """The trees of the versions that a manifest holds itself, the current one last."""
    found = _decode("manifest.ocdbt", manifest, None, "manifest")
    if not found.get("versions"):
        raise NewerFormatError("it keeps its versions in numbered manifests")
    locations = [version["root"].get("location") for version in found["versions"]]
    return [_place(location, "") if location else None for location in locations]


def children(
    node: bytes, base: str
) -> tuple[list[tuple[bytes, Place]], dict[bytes, Place | bytes]]:
    """The nodes below a node, each with the start of all its keys, and the node's own values."""
    found = _decode("node", node, f"btreenode::node:0:{len(node)}", "node")
    entries = found["entries"]
    if found["height"]:
        return [(e["subtree_common_prefix"], _place(e["location"], base)) for e in entries], {}
    return [], {
        e["key"]: e["inline_value"] if "inline_value" in e else _place(e["indirect_value"], base)
        for e in entries
    }


def _decode(key: str, data: bytes, location: str | None, what: str) -> Any:
    tensorstore = optional_imports.tensorstore()
    memory = tensorstore.KvStore.open({"driver": "memory"}).result()
    memory[key] = data
    try:
        return tensorstore.ocdbt.dump(memory, location).result()
    except ValueError:
        raise MalformedError(f"its {what} is cut short, or fails its checksum") from None


def _place(location: str, base: str) -> Place:
    _, own_base, path, offset, size = map(unquote, location.split(":"))
    return Place(base + own_base + path, base + own_base, int(offset), int(size))
