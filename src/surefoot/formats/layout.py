"""Where each tensor goes in a data file.

A run saves the same structure again and again, so this is worked out once. With thousands of small
tensors it would otherwise take longer than the disk does.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from surefoot.codec import bundle, dtypes, table
from surefoot.codec.bundle import Piece
from surefoot.codec.crc import masked_crc
from surefoot.codec.dtypes import Array
from surefoot.codec.tensors import SMALL

_GROUP = 512 << 10  # So much is joined and checksummed while it is in the processor's cache.

Described = tuple[str, str, tuple[int, ...], int]  # a tensor's name, type, shape and size


class Group(NamedTuple):
    """One large tensor, or small ones of one type that lie back to back."""

    dtype: str
    names: list[str]
    spans: list[slice]  # within the group
    is_packed: bool


class Layout:
    def __init__(self, tensors: Sequence[Described], ties: Sequence[tuple[str, str]]) -> None:
        """`ties` are the further names of tensors, each with its first. Only the index has them."""
        ordered = sorted(tensors, key=lambda each: (-bundle.alignment(each[1]), each[1]))
        self.header = bundle.safetensors_header(ordered)
        self.header_crc = masked_crc(self.header)
        numbers = {each[0]: number for number, each in enumerate(ordered)} if ties else {}
        self._ties = [(name, numbers[first]) for name, first in ties]
        self.groups: list[Group] = []
        self._places: list[tuple[int, int]] = []
        self._ordered, self.size = ordered, len(self.header)
        for name, dtype, _, size in ordered:
            is_small = bool(size <= SMALL and dtypes.BY_NAME[dtype].width)
            last = self.groups[-1] if self.groups else None
            start = last.spans[-1].stop if last else 0
            joins = is_small and start + size <= _GROUP
            if not (joins and last and last.is_packed and last.dtype == dtype):
                self.groups.append(last := Group(dtype, [], [], is_small))
                start = 0
            last.names.append(name)
            last.spans.append(slice(start, start + size))
            self._places.append((self.size, size))
            self.size += size

    def pieces(self, shard: int, checksums: Sequence[int]) -> list[Piece]:
        make = tuple.__new__  # This is twice as fast as calling `Piece`.
        pieces = [
            make(Piece, (shard, offset, size, crc, dtype, shape, name, None))
            for (name, dtype, shape, _), (offset, size), crc in zip(
                self._ordered, self._places, checksums
            )
        ]
        return pieces + [pieces[number]._replace(name=name) for name, number in self._ties]

    def index(self, checksums: Sequence[int]) -> table.Blocks:
        """The entries of the index of a checkpoint that has only this data file."""
        blocks, places = self._index
        data = np.frombuffer(bytearray(blocks.data), np.uint8)
        checksums = [*checksums, *(checksums[number] for _, number in self._ties)]
        data[places] = np.array(checksums, "<u4").view(np.uint8).reshape(-1, 4)
        return blocks._replace(data=data.tobytes())

    @functools.cached_property
    def _index(self) -> tuple[table.Blocks, Array]:
        """With a stand-in for each checksum, which ends its entry; and where those are."""
        pieces = self.pieces(0, [1] * len(self._ordered))
        contents = bundle.Contents(1, {}, {piece.name: [piece] for piece in pieces})
        blocks, ends = table.blocks_of(bundle.index_items(contents))
        places = np.array([ends[piece.name.encode()] for piece in pieces], np.intp)
        return blocks, places[:, None] + np.arange(-4, 0)


# A process may save to two folders in turn, or rescue what it could not save.
layout_of = functools.lru_cache(maxsize=2)(Layout)
