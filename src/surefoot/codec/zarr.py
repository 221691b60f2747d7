"""Zarr arrays, of version 2 or 3: a description, and chunks that TensorStore decodes in memory."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from surefoot.codec import documents, optional_imports, views
from surefoot.codec.dtypes import Array
from surefoot.codec.wire import MalformedError
from surefoot.runtime.compatibility import zip_exactly

DESCRIPTIONS = {".zarray": "zarr", "zarr.json": "zarr3"}  # each with TensorStore's driver
CHUNK = re.compile(r"c([./][0-9]{1,18})*|[0-9]{1,18}([./][0-9]{1,18})*")


class Layout:
    """Making one needs no library, and allocates nothing on the description's word."""

    def __init__(self, name: str, description: bytes) -> None:
        self._name, self._description = name, description
        fields = documents.parse_object(description)
        try:
            if name == ".zarray":
                chunk, code = fields["chunks"], fields["dtype"]
            else:
                grid = fields["chunk_grid"]["configuration"]
                chunk, code = grid["chunk_shape"], fields["data_type"]
            self.view = views.of_type_name("", code, tuple(fields["shape"]))
            self._chunk = views.of_type_name("", code, tuple(chunk))
            pairs = zip_exactly(self.view.shape, self._chunk.shape)
            self._grid = [-(-whole // part) for whole, part in pairs]
        except MalformedError:
            raise
        except (LookupError, TypeError, ValueError, ZeroDivisionError):
            raise MalformedError("it does not describe an array") from None
        self.chunks = math.prod(self._grid)
        self.padded_size = self.chunks * self._chunk.size
        # A writer may leave out a chunk that holds only this value.
        self.has_fill_value = fields.get("fill_value") is not None

    def position(self, key: str) -> tuple[int, ...] | None:
        """Which chunk has that key, if any."""
        numbers = tuple(map(int, re.findall("[0-9]+", key))) if self._grid else ()
        is_inside = len(numbers) == len(self._grid) and all(map(int.__lt__, numbers, self._grid))
        return numbers if is_inside and CHUNK.fullmatch(key) else None

    def decode(self, key: str, data: bytes, position: tuple[int, ...]) -> tuple[Any, Array]:
        """A chunk's region of the array, and its values."""
        axes = zip_exactly(position, self._chunk.shape, self.view.shape)
        region = tuple(slice(n * part, min((n + 1) * part, whole)) for n, part, whole in axes)
        return region, self._read({key: data}, region)

    def filled(self) -> Array:
        """The array as it is with no chunk stored."""
        first = self._read({}, tuple(slice(0, min(1, size)) for size in self.view.shape))
        return np.array(np.broadcast_to(first, self.view.shape), order="C")

    def _read(self, chunks: dict[str, bytes], region: tuple[slice, ...]) -> Array:
        tensorstore = optional_imports.tensorstore()
        context, kvstore = tensorstore.Context(), {"driver": "memory"}
        memory = tensorstore.KvStore.open(kvstore, context=context).result()
        for key, data in {self._name: self._description, **chunks}.items():
            memory[key] = data
        spec = {"driver": DESCRIPTIONS[self._name], "fill_missing_data_reads": not chunks}
        try:
            array = tensorstore.open(
                spec | {"kvstore": kvstore}, context=context, read=True
            ).result()
            values: Array = array[region].read(order="C").result()
        except (IndexError, ValueError):
            raise MalformedError("it is cut short, or does not fit its array") from None
        return values
