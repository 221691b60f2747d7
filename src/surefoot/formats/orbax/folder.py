"""The files of an Orbax checkpoint, and the OCDBT databases among them."""

from __future__ import annotations

import contextlib
import posixpath
import re
from typing import Any

from surefoot.codec import documents, ocdbt
from surefoot.codec.wire import MalformedError, RefusedError
from surefoot.formats import folders, read_errors
from surefoot.formats.base import Reference
from surefoot.runtime.wording import quoted
from surefoot.storage import find, read_bytes

ABOUT, TREE, MANIFEST = "_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt"
OLD_TREE, SHARDING, STRINGS = "checkpoint", "_sharding", "_strings.json"
COMMITTED, TEMPORARY = "commit_success.txt", ".orbax-checkpoint-tmp"
_PLAIN_PATH = re.compile(r"([\w-][\w.-]{0,200}/)*[\w-][\w.-]{0,200}", re.ASCII)


class Folder:
    """A checkpoint's files. A name that its metadata gives is read only if it stays inside."""

    def __init__(self, reference: Reference) -> None:
        self.reference, self.store = reference, reference.store
        self.names = dict.fromkeys(folders.names_in(reference))
        self._sizes: dict[str, int] = {}

    def incomplete(self, reason: str) -> Exception:
        return folders.incomplete(self.reference, "Orbax", reason)

    def explained(self, name: str) -> contextlib.AbstractContextManager[None]:
        return read_errors.explained(self.store, self.file(name))

    def file(self, name: str) -> str:
        return posixpath.join(self.reference.prefix, name)

    def size(self, name: str) -> int:
        if name not in self._sizes:
            with self.explained(name):
                is_inside = name in self.names or _PLAIN_PATH.fullmatch(name)
                info = find(self.store, self.file(name)) if is_inside else None
            if not info or info.is_folder:
                raise self.incomplete(f"it has no {quoted(name)}")
            self._sizes[name] = info.size
        return self._sizes[name]

    def whole(self, name: str) -> bytes:
        return folders.read_whole(self.store, self.file(name))

    def json(self, name: str) -> dict[str, Any]:
        with self.explained(name):
            return documents.parse_object(self.whole(name))

    def require(self, place: ocdbt.Place) -> None:
        if (size := self.size(place.file)) < (end := place.offset + place.size):
            with self.explained(place.file):
                raise MalformedError(f"it is cut short, with {size:,} of {end:,} bytes")

    def read(self, place: ocdbt.Place) -> bytes:
        self.require(place)
        return read_bytes(self.store, self.file(place.file), place.offset, place.size)

    def database(self, manifest: str, *, every_version: bool = False) -> dict[str, Any]:
        """Each key's value, or its place, which is known to lie within a file of the folder."""
        folder, found, seen = posixpath.dirname(manifest), {}, set()

        def inside(place: ocdbt.Place) -> ocdbt.Place:
            if not _PLAIN_PATH.fullmatch(place.file):
                with self.explained(manifest):
                    raise MalformedError(f"it names {quoted(place.file)}, which is not within it")
            self.require(place := place._replace(file=posixpath.join(folder, place.file)))
            return place

        with self.explained(manifest):
            roots = ocdbt.roots(self.whole(manifest))
        nodes = [(b"", root) for root in (roots if every_version else roots[-1:]) if root]
        while nodes:
            prefix, node = nodes.pop()
            if (node := inside(node)) in seen:
                continue
            seen.add(node)
            with self.explained(node.file):
                if node.size > ocdbt.MAX_NODE:
                    raise RefusedError(f"it has a node of over {ocdbt.MAX_NODE >> 20} MiB")
                below, values = ocdbt.children(self.read(node), node.base)
            nodes += [(prefix + start, place) for start, place in below]
            for key, value in values.items():
                name = (prefix + key).decode(errors="replace")
                found[name] = value if isinstance(value, bytes) else inside(value)
        return found
