"""Surefoot's own format: a bundle with a manifest, under a name that is never used twice."""

from __future__ import annotations

import bisect
import collections
import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from surefoot.codec import dtypes, strings
from surefoot.codec.bundle import Piece, alignment, safetensors_header
from surefoot.codec.crc import crc32c, mask, masked_crc
from surefoot.codec.manifest import Shard
from surefoot.codec.tensors import Source
from surefoot.formats import bundle
from surefoot.formats.base import Listing, Reference
from surefoot.storage import Store

_PREFIX = re.compile(r"ckpt\.(\d{4}|[1-9]\d{4,18})\.([0-9a-z]{6})-(0|[1-9]\d{0,18})", re.ASCII)
_STRIDE = 512 << 10  # So much is checksummed and then written while it is in the processor's cache.
_SAMPLE_BYTES = 128 << 10  # looked at for NaN, shared evenly by the tensors
_WIDEST = 16  # bytes in an element
_FLOATS = {name for name in dtypes.BY_NAME if "float" in name or "complex" in name}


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


def write_shard(
    store: Store, file: str, number: int, tensors: Mapping[str, Source]
) -> tuple[Shard, list[Piece], set[str]]:
    """Writes and flushes a data file, checksumming on the way. Also names the tensors with NaN."""
    ranks = {dtype: -alignment(dtype) for dtype in dtypes.BY_NAME}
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
    header = safetensors_header(layout)
    pieces, offset = [], len(header)
    total = sum(size for *_, size in layout)
    sampler = _Sampler(len(layout) + total // _STRIDE)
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


class _Sampler:
    """Notices NaN in the tensors that are being written, from a sample of each.

    A diverged run has NaN nearly everywhere, so a little from each stretch of a tensor shows it.
    The samples are gathered and tested together, since a call to NumPy for each tensor would take
    a tenth as long as saving a small one does.
    """

    def __init__(self, stretches: int) -> None:
        self._size = max(1, _SAMPLE_BYTES // max(1, stretches) // _WIDEST) * _WIDEST
        self._samples: dict[str, bytearray] = collections.defaultdict(bytearray)
        self._owners: dict[str, list[tuple[int, str]]] = collections.defaultdict(list)

    def add(self, name: str, dtype: str, stretch: memoryview) -> None:
        samples = self._samples[dtype]
        samples += stretch[: self._size]
        self._owners[dtype].append((len(samples), name))

    def found(self) -> set[str]:
        """The names of the tensors whose samples hold NaN."""
        names = set()
        for dtype in _FLOATS & self._samples.keys():
            values = np.frombuffer(self._samples[dtype], dtypes.numpy_dtype(dtype))
            with np.errstate(invalid="ignore"):
                offsets = (np.flatnonzero(np.isnan(values)) * values.itemsize).tolist()
            first = 0
            for end, name in self._owners[dtype] if offsets else ():
                if (following := bisect.bisect_left(offsets, end)) > first:
                    names.add(name)
                first = following
        return names
