"""Reads a V1 checkpoint: one or several tables with the values inside."""

from __future__ import annotations

import bisect
import functools
import re
from collections.abc import Callable, Iterable, Iterator

from surefoot.codec import blocks, dtypes, slices, v1
from surefoot.codec.dtypes import Array, TensorInfo
from surefoot.codec.table import Table
from surefoot.codec.wire import MalformedError
from surefoot.errors import NotFoundError
from surefoot.formats import read_errors, table_files
from surefoot.runtime.wording import quoted
from surefoot.storage import Store

_SHARD = re.compile(r"(.+)-(?:\d{5}|\?{5})-of-(\d{5})", re.ASCII)


def pattern_of(file: str) -> str:
    """What TensorFlow takes for the prefix of the checkpoint that this file belongs to."""
    match = _SHARD.fullmatch(file)
    return f"{match[1]}-?????-of-{match[2]}" if match else file


def files_of(pattern: str) -> list[str]:
    match = _SHARD.fullmatch(pattern)
    count = int(match[2]) if match else 0
    return [f"{stem(pattern)}-{shard:05d}-of-{count:05d}" for shard in range(count)] or [pattern]


def stem(prefix: str) -> str:
    """A prefix without the shard numbers that it may end in."""
    match = _SHARD.fullmatch(prefix)
    return match[1] if match else prefix


def _listing(table: Table) -> list[v1.Listed]:
    key, value = next(table.items(), (None, b""))
    if key != b"" or value[:1] not in (b"\x0a", b""):
        raise MalformedError("it has no list of tensors")
    return v1.parse_listing(value)


class V1Reader:
    tree = None
    data_files = ()  # Each file holds its own checksums.

    def __init__(self, store: Store, pattern: str) -> None:
        self._store = store
        self._files = files_of(pattern)
        self.path = store.locate(pattern)
        self.tensors: dict[str, TensorInfo] = {}
        self._listings: dict[str, list[v1.Listed]] = {}
        for file in self._files:
            try:
                self._listings[file] = table_files.from_table(store, file, _listing)
            except NotFoundError:
                if len(self._files) == 1:
                    raise
                raise read_errors.damage(store, pattern, f"{quoted(file)} is missing") from None
            for name, info, _ in self._listings[file]:
                if self.tensors.setdefault(name, info) != info:
                    raise read_errors.damage(store, file, f"its files disagree on {quoted(name)}")

    def read(self, names: Iterable[str]) -> dict[str, Array]:
        wanted = read_errors.known_names(self.path, names, self.tensors)
        parts: dict[str, dict[bytes, tuple[slices.Region, Array]]] = {name: {} for name in wanted}

        def take(name: str, key: bytes, region: slices.Region, values: Array) -> None:
            parts[name][key] = region, values

        self._visit(set(wanted), take)
        with read_errors.explained(self._store, self._files[0]):
            return {
                name: slices.assemble(name, list(parts.pop(name).values()), self.tensors[name])
                for name in wanted
            }

    def stored_size(self, name: str) -> int:
        return dtypes.byte_count(*self.tensors[name])

    def blocks(self, name: str) -> Iterator[Array]:
        return blocks.of_array(self.read([name])[name])

    def verify(self, copy: Store | None = None) -> None:
        regions: dict[str, list[slices.Region]] = {name: [] for name in self.tensors}
        self._visit(set(regions), lambda name, _key, region, _values: regions[name].append(region))
        with read_errors.explained(self._store, self._files[0]):
            for name, info in self.tensors.items():
                slices.require_cover(name, regions[name], info.shape)

    def _visit(
        self, wanted: set[str], take: Callable[[str, bytes, slices.Region, Array], None]
    ) -> None:
        def visit_file(listing: list[v1.Listed], table: Table) -> None:
            left = {key: t for t in listing if t.name in wanted for key in t.parts}
            handles = table.data_blocks()
            last_keys = [key for key, _ in handles]
            needed = {bisect.bisect_left(last_keys, key) for key in left} - {len(handles)}
            for number in sorted(needed):
                for key, value in table.items_in(handles[number][1]):
                    if tensor := left.pop(key, None):
                        region = tensor.parts[key]
                        values = v1.parse_slice(value, tensor.info.dtype, slices.shape_of(region))
                        take(tensor.name, key, region, values)
            if left:
                raise MalformedError(f"a slice of {quoted(left.popitem()[1].name)} is missing")

        for file, listing in self._listings.items():
            table_files.from_table(self._store, file, functools.partial(visit_file, listing))
