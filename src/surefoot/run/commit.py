"""Writes one checkpoint. The index is the commit."""

import contextlib
import errno
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from surefoot.codec import bundle, dtypes, manifest, strings, table
from surefoot.codec.bundle import Piece
from surefoot.codec.crc import crc32c, mask, masked_crc
from surefoot.codec.manifest import Manifest, Shard
from surefoot.codec.tensors import Source
from surefoot.run import names
from surefoot.run.folder import Folder
from surefoot.run.names import Name
from surefoot.run.nan import Sampler
from surefoot.storage import Store, write_bytes

_STRIDE = 512 << 10  # Checksummed and then written while it is still in the processor's cache.


def size_of(tensors: Mapping[str, Source]) -> int:
    """Roughly the bytes that a checkpoint takes."""
    return sum(dtypes.byte_count(t.dtype, t.shape) + 2 * len(n) + 128 for n, t in tensors.items())


class Written(NamedTuple):
    """Data files that are flushed, and all that the index is to say of them."""

    shards: tuple[Shard, ...]
    contents: bundle.Contents
    tree: Any
    nan: Collection[str]


def write_alone(store: Store, name: Name, tensors: Mapping[str, Source], tree: Any) -> Written:
    shard, pieces, nan = write_shard(store, names.data_file(name.prefix, 0, 1), 0, tensors)
    # Only sliced tensors need a description beyond their pieces'.
    return Written((shard,), bundle.Contents(1, {}, {p.name: [p] for p in pieces}), tree, nan)


def commit(
    store: Store,
    name: Name,
    about: Manifest,
    write: Callable[[], Written],
    workers: int = 1,
    *,
    glance: bool = False,
) -> tuple[Manifest, list[Piece], Folder]:
    """Returns once the checkpoint is on the device and lists at its right sizes."""
    prefix = name.prefix
    files = [names.data_file(prefix, number, workers) for number in range(workers)]
    try:
        # Tells an index that a crash tore from one that was damaged later, which is kept. The
        # data's flush makes it durable; should it be lost all the same, the torn index is kept.
        write_bytes(store, prefix + names.PENDING, b"", flush=False)
        # A crash up to here or in here leaves no index, and readers see nothing.
        shards, contents, tree, nan = write()
        about = about._replace(shards=shards, nan=tuple(sorted(nan)))
        index = table.build(bundle.index_items(contents), manifest.blocks(about, tree))
        # The data is flushed, so an index that parses always has its data.
        write_bytes(store, prefix + names.INDEX, index)
        own = [*files, prefix + names.INDEX, prefix + names.PENDING]
        # By name, since a listing may lag behind.
        sizes = [store.stat(file).size for file in own[:-1]]
        if sizes != [*(shard.size for shard in shards), len(index)]:
            raise OSError(errno.EIO, "The storage accepted the files, but does not list them whole")
        folder = Folder(store, own if glance else None)
    except BaseException:
        with contextlib.suppress(OSError):  # What stays is swept after the next commit.
            # A late worker may yet write, and its data alone would look like a lost checkpoint.
            remove(store, prefix, files, stays_pending=workers > 1)
        raise
    return about, [piece for pieces in contents.pieces.values() for piece in pieces], folder


def remove(
    store: Store, prefix: str, data_files: list[str], *, stays_pending: bool = False
) -> None:
    """Deletes a save, stopping at the first file that will not go."""
    # The index goes first, and for good: without its data it would be a damaged checkpoint.
    store.delete(prefix + names.INDEX, flush=True)
    for file in data_files if stays_pending else [*data_files, prefix + names.PENDING]:
        store.delete(file)


def write_shard(
    store: Store, file: str, number: int, tensors: Mapping[str, Source]
) -> tuple[Shard, list[Piece], set[str]]:
    """Writes and flushes a data file, checksumming on the way. Also names the tensors with NaN."""
    ranks = {dtype: -bundle.alignment(dtype) for dtype in dtypes.BY_NAME}
    encoded: dict[str, tuple[bytes, int]] = {}
    layout = []
    for name in sorted(tensors, key=lambda name: ranks[tensors[name].dtype]):
        source = tensors[name]
        size = dtypes.byte_count(source.dtype, source.shape)
        if not size and not dtypes.BY_NAME[source.dtype].width:
            items = [item for chunk in source.chunks() for item in chunk]
            encoded[name] = strings.encode(source.dtype, items)
            size = len(encoded[name][0])
        layout.append((name, source.dtype, source.shape, size))
    header = bundle.safetensors_header(layout)
    pieces, offset = [], len(header)
    total = sum(size for *_, size in layout)
    sampler = Sampler(len(layout) + total // _STRIDE)
    with store.create(file, len(header) + total) as sink:
        sink.write(header)
        for name, dtype, shape, size in layout:
            if name in encoded:
                data, checksum = encoded.pop(name)
                sink.write(data)
            else:
                crc = written = 0
                for chunk in tensors[name].chunks():
                    view = chunk.data
                    written += len(view)
                    while len(view) > _STRIDE:
                        crc = crc32c(view[:_STRIDE], crc)
                        sampler.add(name, dtype, view)
                        sink.write(view[:_STRIDE])
                        view = view[_STRIDE:]
                    crc = crc32c(view, crc)
                    sampler.add(name, dtype, view)
                    sink.write(view)
                if written != size:
                    raise ValueError(f"Tensor {name!r} changed size while it was being saved")
                checksum = mask(crc)
            pieces.append(Piece(number, offset, size, checksum, dtype, shape, name))
            offset += size
    return Shard(offset, len(header), masked_crc(header)), pieces, sampler.found()
