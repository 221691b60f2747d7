"""Surefoot's own format: a bundle with a manifest, under a name that is never used twice."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from surefoot.codec import dtypes, strings
from surefoot.codec.crc import crc32c, mask
from surefoot.codec.finite import is_finite
from surefoot.codec.manifest import Shard
from surefoot.codec.tensors import Dense, Source, untie
from surefoot.formats import bundle
from surefoot.formats.base import Listing, Reference
from surefoot.formats.layout import STRIDE, Layout, layout_of
from surefoot.storage import Store
from surefoot.storage.protocol import Sink

_PREFIX = re.compile(r"ckpt\.(\d{4}|[1-9]\d{4,18})\.([0-9a-z]{6})-(0|[1-9]\d{0,18})", re.ASCII)


class Name(NamedTuple):
    """One attempt to save. Names compare in the order of commits, whatever their steps."""

    commit: int
    writer: str
    step: int

    @property
    def prefix(self) -> str:
        # TensorFlow's tools take what follows the last hyphen for the step.
        return f"ckpt.{self.commit:04d}.{self.writer}-{self.step}"

    def at(self, store: Store, workers: int = 1) -> Reference:
        data = (bundle.data_file(self.prefix, number, workers) for number in range(workers))
        return Reference(NATIVE, store, self.prefix, (*data, self.prefix + bundle.INDEX))


@functools.lru_cache(maxsize=1 << 14)
def parse(prefix: str) -> Name | None:
    match = _PREFIX.fullmatch(prefix)
    return Name(int(match[1]), match[2], int(match[3])) if match else None


class _Native(bundle.BundleFormat):
    name = "Surefoot"

    def discover(self, listing: Listing) -> list[Reference]:
        found = {
            name: self.reference(listing, prefix)
            for prefix, files in listing.derived(bundle.members).items()
            if (name := parse(prefix)) and files != [prefix + bundle.META]
        }
        return [found[name] for name in sorted(found)]

    def owns(self, prefix: str) -> bool:
        return parse(prefix) is not None

    def step_in(self, prefix: str) -> int:
        return int(prefix.rpartition("-")[2])

    def reference(self, listing: Listing, prefix: str) -> Reference:
        # A graph that someone has put beside a checkpoint is not Surefoot's to delete.
        found = super().reference(listing, prefix)
        return found._replace(files=tuple(f for f in found.files if f != prefix + bundle.META))


NATIVE = _Native()


class WrittenShard(NamedTuple):
    shard: Shard
    layout: Layout
    checksums: list[int]  # masked, in the file's order
    nan: set[str]  # the tensors that hold inf or NaN


def write_shard(store: Store, file: str, tensors: Mapping[str, Source]) -> WrittenShard:
    """Writes and flushes a data file, checksumming and looking for inf and NaN on the way."""
    encoded: dict[str, tuple[bytes, int]] = {}
    tensors, ties = untie(tensors)

    def size_of(name: str, source: Source) -> int:
        if dtypes.BY_NAME[source.dtype].width:
            return dtypes.byte_count(source.dtype, source.shape)
        items = [item for chunk in source.chunks() for item in chunk]
        encoded[name] = strings.encode(source.dtype, items)
        return len(encoded[name][0])

    layout = layout_of(
        tuple(
            (
                name,
                each.dtype,
                each.shape,
                each.size if type(each) is Dense else size_of(name, each),
            )
            for name, each in tensors.items()
        ),
        tuple(ties.items()),
    )
    checksums: list[int] = []
    nan: set[str] = set()
    with store.create(file, layout.size) as sink:
        sink.write(layout.header)
        for dtype, names, spans, is_packed in layout.groups:
            if names[0] in encoded:
                data, checksum = encoded.pop(names[0])
                sink.write(data)
                checksums.append(checksum)
            elif is_packed:
                view = memoryview(b"".join([_bytes_of(tensors[name]) for name in names]))
                _require_size(names[0], len(view), spans[-1].stop)
                sums = np.array(list(map(crc32c, map(view.__getitem__, spans))), np.uint64)
                checksums += mask(sums).tolist()  # type: ignore[arg-type, attr-defined]
                if not is_finite(view, dtype):
                    nan.update(
                        n for n, span in zip(names, spans) if not is_finite(view[span], dtype)
                    )
                sink.write(view)
            else:
                crc, finite = _write_large(sink, names[0], tensors[names[0]], spans[0].stop)
                checksums.append(mask(crc))
                if not finite:
                    nan.add(names[0])
    nan.update(name for name, first in ties.items() if first in nan)
    shard = Shard(layout.size, len(layout.header), layout.header_crc)
    return WrittenShard(shard, layout, checksums, nan)


def _bytes_of(source: Source) -> Any:
    if type(source) is Dense:
        return source.memory
    return b"".join([chunk.tobytes() for chunk in source.chunks()])


def _write_large(sink: Sink, name: str, source: Source, size: int) -> tuple[int, bool]:
    """Returns the checksum, and whether every element is finite."""
    crc, written, finite = 0, 0, True
    for chunk in source.chunks():
        view = chunk.data
        written += len(view)
        for start in range(0, len(view), STRIDE):
            stretch = view[start : start + STRIDE]
            crc = crc32c(stretch, crc)
            finite = finite and is_finite(stretch, source.dtype)
            sink.write(stretch)
    _require_size(name, written, size)
    return crc, finite


def _require_size(name: str, found: int, size: int) -> None:
    if found != size:
        raise ValueError(f"Tensor {name!r} or a neighbour changed size while it was being saved")
