"""Surefoot's own format: a bundle with a manifest, under a name that is never used twice."""

from __future__ import annotations

import functools
import heapq
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from surefoot.codec import dtypes, strings
from surefoot.codec.crc import crc32c, mask
from surefoot.codec.finite import is_finite
from surefoot.codec.manifest import Shard
from surefoot.codec.tensors import Dense, Source, untie
from surefoot.formats import bundle, ranges
from surefoot.formats.base import Listing, Reference
from surefoot.formats.bundle.format import BundleFormat
from surefoot.formats.layout import Layout, layout_of
from surefoot.runtime import threads
from surefoot.storage import Store
from surefoot.storage.protocol import Buffer

_SPREAD_BYTES = 10**9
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

    def at(self, store: Store, files: int = 1) -> Reference:
        data = (bundle.data_file(self.prefix, number, files) for number in range(files))
        return Reference(NATIVE, store, self.prefix, (*data, self.prefix + bundle.INDEX))


@functools.lru_cache(maxsize=1 << 14)
def parse(prefix: str) -> Name | None:
    match = _PREFIX.fullmatch(prefix)
    return Name(int(match[1]), match[2], int(match[3])) if match else None


class _Native(BundleFormat):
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


def file_count(store: Store, tensors: Mapping[str, Source]) -> int:
    """How many data files a lone writer is to use. Writes to one file do not scale with threads.

    A bucket takes the parts of one file side by side.
    """
    sizes = list(
        {id(t): t.size if type(t) is Dense else _size_of(t) for t in tensors.values()}.values()
    )
    if sum(sizes) < _SPREAD_BYTES or store.is_remote or not _are_thread_safe(tensors):
        return 1
    return min(threads.cores(), round(sum(sizes) / max(sizes)))


def write_shards(
    store: Store, files: Sequence[str], tensors: Mapping[str, Source]
) -> list[WrittenShard]:
    """Writes and flushes data files, checksumming and looking for inf and NaN on the way."""
    shards = [_Shard(share) for share in _spread(tensors, len(files))]
    outgoing = [
        ranges.Outgoing(file, shard.layout.size, shard.ranges())
        for file, shard in zip(files, shards)
    ]
    ranges.write(store, outgoing, threaded=_are_thread_safe(tensors))
    return [shard.written() for shard in shards]


def _size_of(source: Source) -> int:
    return dtypes.byte_count(source.dtype, source.shape)


def _are_thread_safe(tensors: Mapping[str, Source]) -> bool:
    return all(type(t) is Dense or getattr(t, "is_thread_safe", True) for t in tensors.values())


def _spread(tensors: Mapping[str, Source], count: int) -> list[Mapping[str, Source]]:
    """The largest first, each to the file that has least so far, and with all its names."""
    if count == 1:
        return [tensors]
    loads, numbers = [(0, number) for number in range(count)], {}
    for source in sorted(untie(tensors)[0].values(), key=_size_of, reverse=True):
        load, numbers[id(source)] = loads[0]
        heapq.heapreplace(loads, (load + _size_of(source), loads[0][1]))
    return [{n: t for n, t in tensors.items() if numbers[id(t)] == k} for k in range(count)]


class _Shard:
    """One data file on its way out."""

    def __init__(self, tensors: Mapping[str, Source]) -> None:
        self._tensors, self._ties = untie(tensors)
        self._encoded: dict[str, tuple[bytes, int]] = {}
        self._checksums: list[int] = []
        self._nan: set[str] = set()
        described = [
            (name, t.dtype, t.shape, t.size if type(t) is Dense else self._measure(name, t))
            for name, t in self._tensors.items()
        ]
        self.layout = layout_of(tuple(described), tuple(self._ties.items()))

    def _measure(self, name: str, source: Source) -> int:
        if dtypes.BY_NAME[source.dtype].width:
            return _size_of(source)
        items = [item for chunk in source.chunks() for item in chunk]
        self._encoded[name] = strings.encode(source.dtype, items)
        return len(self._encoded[name][0])

    def written(self) -> WrittenShard:
        shard = Shard(self.layout.size, len(self.layout.header), self.layout.header_crc)
        tied = {name for name, first in self._ties.items() if first in self._nan}
        return WrittenShard(shard, self.layout, self._checksums, self._nan | tied)

    def ranges(self) -> Iterator[Buffer]:
        yield self.layout.header
        for dtype, names, spans, is_packed in self.layout.groups:
            if names[0] in self._encoded:
                data, checksum = self._encoded.pop(names[0])
                self._checksums.append(checksum)
                yield data
            elif is_packed:
                yield self._packed(dtype, names, spans)
            else:
                yield from self._large(names[0], spans[0].stop)

    def _packed(self, dtype: str, names: list[str], spans: list[slice]) -> memoryview:
        view = memoryview(b"".join([_bytes_of(self._tensors[name]) for name in names]))
        _require_size(names[0], len(view), spans[-1].stop)
        sums = np.array(list(map(crc32c, map(view.__getitem__, spans))), np.uint64)
        self._checksums += mask(sums).tolist()  # type: ignore[arg-type, attr-defined]
        if not is_finite(view, dtype):
            self._nan.update(n for n, span in zip(names, spans) if not is_finite(view[span], dtype))
        return view

    def _large(self, name: str, size: int) -> Iterator[memoryview]:
        source, stride, crc, found = self._tensors[name], ranges.stride(), 0, 0
        for chunk in source.chunks():
            found += len(chunk)
            for view in _cut(chunk.data, 8 * stride):
                for stretch in _cut(view, stride):
                    crc = crc32c(stretch, crc)
                    if name not in self._nan and not is_finite(stretch, source.dtype):
                        self._nan.add(name)
                yield view
        _require_size(name, found, size)
        self._checksums.append(mask(crc))


def _cut(view: memoryview, size: int) -> Iterator[memoryview]:
    return (view[start : start + size] for start in range(0, len(view), size))


def _bytes_of(source: Source) -> Any:
    if type(source) is Dense:
        return source.memory
    return b"".join([chunk.tobytes() for chunk in source.chunks()])


def _require_size(name: str, found: int, size: int) -> None:
    if found != size:
        raise ValueError(f"Tensor {name!r} or a neighbour changed size while it was being saved")
