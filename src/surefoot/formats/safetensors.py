"""A safetensors file. It has no checksum, so all that can be proved is that it is complete."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from surefoot.codec import blocks, dtypes, safetensors
from surefoot.codec.dtypes import Array
from surefoot.codec.safetensors import LENGTH_BYTES, MAX_HEADER
from surefoot.codec.trees import Plain, Slot
from surefoot.codec.wire import MalformedError
from surefoot.formats import ranges, read_errors
from surefoot.formats.base import Reference
from surefoot.formats.foreign import FileFormat, ForeignReader, Sample, Summary, recorded_step
from surefoot.runtime.compatibility import zip_exactly
from surefoot.runtime.logging import log
from surefoot.runtime.wording import quoted
from surefoot.storage import Store, read_bytes

_ORIGINS = {"pt": "torch", "flax": "jax", "np": "numpy"}


class _Safetensors(FileFormat):
    name = "safetensors"

    def claims(self, sample: Sample) -> bool:
        length = int.from_bytes(sample.head[:LENGTH_BYTES], "little")
        if not 0 < length <= MAX_HEADER:
            return False
        return sample.head[LENGTH_BYTES:].startswith(b'{"') or sample.ends_with(".safetensors")

    def open(self, reference: Reference) -> ForeignReader:
        with read_errors.explained(reference.store, reference.index_file):
            return _Reader(reference)


SAFETENSORS = _Safetensors()


class _Reader(ForeignReader):
    def __init__(self, reference: Reference) -> None:
        super().__init__(reference)
        self._store, self._file = store, file = reference.store, reference.index_file
        self._size = size = store.stat(file).size
        length = int.from_bytes(read_bytes(store, file, 0, LENGTH_BYTES), "little")
        self._start = LENGTH_BYTES + length
        if length > MAX_HEADER:
            raise MalformedError(f"it claims a header of over {MAX_HEADER:,} bytes")
        if self._start > size:
            raise MalformedError(f"it is cut short in its header, at {size} bytes")
        header = safetensors.parse(read_bytes(store, file, LENGTH_BYTES, length))
        if size < (wanted := self._start + header.data_size):
            raise MalformedError(f"it is cut short, at {size} bytes of {wanted}")
        if size > wanted:
            raise MalformedError(f"it has {size - wanted} bytes after its last tensor")
        self._placed = header.tensors
        self.tensors = {name: placed.info for name, placed in header.tensors.items()}
        origin = _ORIGINS.get(str(header.metadata.get("format")))
        self.tree = Plain({name: Slot(name, origin) for name in self.tensors})
        numbers = {key: int(text) for key, text in header.metadata.items() if _is_count(text)}
        self.summary = Summary("safetensors", False, recorded_step(numbers))

    def read(self, names: Iterable[str]) -> dict[str, Array]:
        wanted = read_errors.known_names(self.path, names, self.tensors)
        if unknown := sorted({self._placed[name].unknown_type or "" for name in wanted} - {""}):
            types = ", ".join(map(quoted, unknown[:3]))
            log.warning(
                "The tensors of type %s in %s are given as bytes.", types, quoted(self.path)
            )
        memory = ranges.read(self._store, self._file, list(map(self._span, wanted)))
        return {
            name: self._typed(name, raw).reshape(self.tensors[name].shape)
            for name, raw in zip_exactly(wanted, memory)
        }

    def verify(self, copy: Store | None = None) -> None:
        ranges.verify(self._store, self._file, [ranges.Range(0, self._size)])

    def blocks(self, name: str) -> Iterator[Array]:
        (dtype, shape), offset = self.tensors[name], self._span(name).offset
        for count in blocks.sizes(shape):
            span = ranges.Range(offset, dtypes.byte_count(dtype, (count,)))
            yield self._typed(name, *ranges.read(self._store, self._file, [span]))
            offset += span.size

    def _span(self, name: str) -> ranges.Range:
        return ranges.Range(self._start + self._placed[name].offset, self._placed[name].size)

    def _typed(self, name: str, raw: Array) -> Array:
        return raw.view(dtypes.numpy_dtype(self.tensors[name].dtype))


def _is_count(text: object) -> bool:
    return isinstance(text, str) and text.isascii() and text.isdigit() and len(text) < 19
