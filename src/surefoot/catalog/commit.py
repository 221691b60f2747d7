"""Puts a checkpoint in place. The index is the commit."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from surefoot.catalog import collect
from surefoot.catalog.scan import Catalog
from surefoot.codec import bundle, manifest, table
from surefoot.codec.manifest import Manifest, Shard
from surefoot.codec.tensors import Source
from surefoot.formats import native
from surefoot.formats.base import Reference
from surefoot.formats.bundle import PENDING
from surefoot.storage import find, write_bytes


def commit(
    target: Reference, write_data: Callable[[], Mapping[str, int]], write_index: Callable[[], int]
) -> float:
    """Returns once the checkpoint is on the device, with the time of that by the storage's clock.

    Both functions flush what they write, and return its size. The caller takes the pending mark
    away with `collect`, when it has finished with the folder.
    """
    store = target.store
    if native.parse(target.prefix):
        # The mark tells an index that a crash tore from one that was damaged later, which is kept.
        # The data's flush makes it durable; should it be lost all the same, the torn index is kept.
        with contextlib.suppress(FileExistsError):  # A copy is going on from where it was cut off.
            write_bytes(store, target.prefix + PENDING, b"", flush=False)
    # A crash before the data is flushed leaves no index, and readers see nothing.
    sizes = {**write_data(), target.index_file: write_index()}
    # One listing saves a request for each worker's file. It may lag, so the rest go by name.
    found = store.list() if len(sizes) > 2 else {}
    for file, size in sizes.items():
        listed = found.get(file)
        info = listed if listed and listed.size == size else find(store, file)
        if not info or info.size != size:
            raise OSError(errno.EIO, "The storage accepted the files, but does not list them whole")
        found[file] = info
    return found[target.index_file].modified


class Written(NamedTuple):
    """Data files that are flushed, and all that the index is to say of them."""

    shards: tuple[Shard, ...]
    entries: table.Blocks
    tree: Any
    nan: Collection[str]
    digest: int | None  # equal for two saves of the same tensors; None where there are none


class Saved(NamedTuple):
    reference: Reference
    about: Manifest
    digest: int | None
    time: float  # by the storage's clock


def write_alone(target: Reference, tensors: Mapping[str, Source], tree: Any) -> Written:
    written = native.write_shards(target.store, target.files[:-1], tensors)
    if len(written) == 1:
        shard, layout, checksums, nan = written[0]
        digest = hash((shard, *checksums)) if checksums else None
        return Written((shard,), layout.index(checksums), tree, nan, digest)
    pieces = [p for n, each in enumerate(written) for p in each.layout.pieces(n, each.checksums)]
    contents = bundle.Contents(len(written), {}, {piece.name: [piece] for piece in pieces})
    nan = {name for each in written for name in each.nan}
    return described(tuple(each.shard for each in written), contents, tree, nan)


def described(
    shards: tuple[Shard, ...], contents: bundle.Contents, tree: Any, nan: Collection[str]
) -> Written:
    """For several data files."""
    pieces = [piece for each in contents.pieces.values() for piece in each]
    digest = hash(tuple((each.name, each.size, each.crc) for each in pieces)) if pieces else None
    return Written(shards, table.blocks_of(bundle.index_items(contents))[0], tree, nan, digest)


def save(
    catalog: Catalog,
    target: Reference,
    about: Manifest,
    write: Callable[[], Written],
    workers: int = 1,
) -> Saved:
    """Commits a new checkpoint, whose data files `write` makes. After an error, it removes them."""
    written: Written
    index = b""

    def write_data() -> dict[str, int]:
        nonlocal written, about, index
        written = write()
        about = about._replace(shards=written.shards, nan=tuple(sorted(written.nan)))
        blocks = manifest.blocks(about, written.tree)
        index = table.build(written.entries, blocks)
        return {file: shard.size for file, shard in zip(target.files, about.shards)}

    def write_index() -> int:
        write_bytes(target.store, target.index_file, index)
        return len(index)

    try:
        time = commit(target, write_data, write_index)
    except BaseException:
        undoing = collect.removal(target)
        if workers > 1:
            # A late worker may yet write, and its data alone would look like a lost checkpoint.
            undoing.files.remove(target.prefix + PENDING)
        collect.apply(target.store, [undoing])  # Whatever stays is collected after the next commit.
        raise
    catalog.remember(target, about, len(index))
    return Saved(target, about, written.digest, time)
