"""Reads a V1 checkpoint: one or several tables with the values inside."""

import bisect
import functools
from collections.abc import Callable, Iterable

from surefoot._text import quoted
from surefoot.codec import slices, v1
from surefoot.codec.dtypes import Array, TensorInfo
from surefoot.codec.table import Table
from surefoot.codec.wire import MalformedError
from surefoot.errors import NotFoundError
from surefoot.run import names, reading
from surefoot.storage import Store


def _listing(table: Table) -> list[v1.Listed]:
    key, value = next(table.items(), (None, b""))
    if key != b"" or value[:1] not in (b"\x0a", b""):
        raise MalformedError("it has no list of tensors")
    return v1.parse_listing(value)


class V1Reader:
    tree = None

    def __init__(self, store: Store, pattern: str) -> None:
        self._store = store
        self._files = names.v1_files(pattern)
        self.path = store.locate(pattern)
        self.tensors: dict[str, TensorInfo] = {}
        self._listings: dict[str, list[v1.Listed]] = {}
        for file in self._files:
            try:
                self._listings[file] = reading.from_table(store, file, _listing)
            except NotFoundError:
                if len(self._files) == 1:
                    raise
                raise reading.damage(store, pattern, f"{quoted(file)} is missing") from None
            for name, info, _ in self._listings[file]:
                if self.tensors.setdefault(name, info) != info:
                    raise reading.damage(store, file, f"its files disagree on {quoted(name)}")

    def read(self, names: Iterable[str]) -> dict[str, Array]:
        wanted = reading.known_names(self.path, names, self.tensors)
        parts: dict[str, dict[bytes, tuple[slices.Region, Array]]] = {name: {} for name in wanted}

        def take(name: str, key: bytes, region: slices.Region, values: Array) -> None:
            parts[name][key] = region, values

        self._visit(set(wanted), take)
        with reading.explained(self._store, self._files[0]):
            return {
                name: reading.assemble(name, list(parts.pop(name).values()), self.tensors[name])
                for name in wanted
            }

    def verify(self) -> None:
        regions: dict[str, list[slices.Region]] = {name: [] for name in self.tensors}
        self._visit(set(regions), lambda name, _key, region, _values: regions[name].append(region))
        with reading.explained(self._store, self._files[0]):
            for name, info in self.tensors.items():
                reading.require_cover(name, regions[name], info.shape)

    def _visit(
        self, wanted: set[str], take: Callable[[str, bytes, slices.Region, Array], None]
    ) -> None:
        def visit_file(listing: list[v1.Listed], table: Table) -> None:
            left = {key: t for t in listing if t.name in wanted for key in t.parts}
            blocks = table.data_blocks()
            last_keys = [key for key, _ in blocks]
            needed = {bisect.bisect_left(last_keys, key) for key in left} - {len(blocks)}
            for number in sorted(needed):
                for key, value in table.items_in(blocks[number][1]):
                    if tensor := left.pop(key, None):
                        region = tensor.parts[key]
                        values = v1.parse_slice(value, tensor.info.dtype, slices.shape_of(region))
                        take(tensor.name, key, region, values)
            if left:
                raise MalformedError(f"a slice of {quoted(left.popitem()[1].name)} is missing")

        for file, listing in self._listings.items():
            reading.from_table(self._store, file, functools.partial(visit_file, listing))
