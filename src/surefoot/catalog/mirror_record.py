"""A folder's record of what has reached its mirror, so that nobody need ask the mirror itself."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from surefoot.catalog import names, sidecars
from surefoot.storage import Store

_MOST = 4000  # prefixes, which is what a sidecar has room for


class Record(NamedTuple):
    path: str  # of the mirror
    mount: str | None  # the mount point that it was under; None for a bucket
    prefixes: list[str]  # of this folder's checkpoints that were there too, oldest first


def read(store: Store) -> tuple[str, Record] | None:
    """The newest record that verifies, and its file in `.surefoot`."""
    for file in reversed(_files(store)):
        with contextlib.suppress(OSError):
            fields = sidecars.read(store, file)
            found = fields if isinstance(fields, dict) else {}
            path, mount, prefixes = (found.get(name) for name in Record._fields)
            if (
                isinstance(path, str)
                and isinstance(mount or "", str)
                and isinstance(prefixes, list)
            ):
                return file, Record(path, mount, [p for p in prefixes if isinstance(p, str)])
    return None


def write(store: Store, record: Record) -> None:
    """Takes the place of the earlier records."""
    earlier = _files(store)
    order = 1 + max(filter(None, map(names.parse_mirror, earlier)), default=0)
    fields = record._replace(prefixes=record.prefixes[-_MOST:])._asdict()
    sidecars.write(store, names.mirror_file(order), fields, flush=False)
    for file in earlier:
        store.delete(names.private(file))


def _files(store: Store) -> list[str]:
    return sorted(filter(names.parse_mirror, sidecars.list_all(store)))
