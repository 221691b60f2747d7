"""NumPy's files: a `.npy` is a header and one array, and a `.npz` is a zip of those."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from surefoot.codec import pickles, unpickler, views
from surefoot.codec.wire import MalformedError, RefusedError
from surefoot.formats import archive, ranges
from surefoot.formats.archive import Archive
from surefoot.formats.base import Reference
from surefoot.formats.foreign import VAGUE_SUFFIXES, FileFormat, ForeignReader, Sample, Summary
from surefoot.formats.read_errors import explained, twice
from surefoot.formats.view_reader import PlainRuns, Runs, ViewReader
from surefoot.runtime.compatibility import zip_exactly
from surefoot.runtime.wording import byte_size

MAGIC = b"\x93NUMPY"
MAX_HEADERS = 128 << 10  # for all that are longer than usual, as those of records are

_USUAL_HEADER = 256
_MAX_NESTING = 8  # of records in records
_PYTHON_2_LONG = re.compile(r"(?<=[( ][0-9])L(?=[,)])|(?<=[0-9]{2})L(?=[,)])")
_LITERAL = re.compile(
    r"""(?:[\s\d,:{(\[]|[})\]](?!\s*[(\[])|True|False"""
    r"""|'(?:[^'\\]|\\[\\'nrtxuU])*'|"(?:[^"\\]|\\[\\nrtxuU])*")*"""
)


class NpyFormat(FileFormat):
    name = "npy"

    def claims(self, sample: Sample) -> bool:
        return _starts_like(sample, MAGIC, ".npy")

    def open(self, reference: Reference) -> ForeignReader:
        store, file = reference.store, reference.index_file

        def attempt() -> ForeignReader:
            size = store.stat(file).size
            runs = PlainRuns(store, file, size, {"": ranges.Range(0, size)})

            def head(count: int) -> bytes:
                return ranges.read(store, file, [ranges.Range(0, min(size, count))])[0].tobytes()

            value = _Arrays(runs).value("", head(_USUAL_HEADER), head)
            return _Reader(reference, runs, value, "NumPy .npy", False)

        with explained(store, file):
            return twice(attempt)


class NpzFormat(FileFormat):
    name = "npz"

    def claims(self, sample: Sample) -> bool:
        if sample.ends_with(".npz"):
            starts = archive.MAGIC, b"PK\5\6"  # A zip with no members has only its end.
            return any(_starts_like(sample, start, ".npz") for start in starts)
        is_vague = sample.ends_with(".zip", *VAGUE_SUFFIXES)
        return not is_vague and (archive.first_name(sample.head) or "").endswith(".npy")

    def open(self, reference: Reference) -> ForeignReader:
        def attempt() -> ForeignReader:
            zipped = Archive(reference.store, reference.index_file)
            arrays, value = _Arrays(zipped), {}
            names = [name for name in zipped.members if not name.endswith("/")]
            for name, head in zip_exactly(names, zipped.heads(names, _USUAL_HEADER)):
                if name.endswith(".npy") or head.startswith(MAGIC):
                    more = functools.partial(_head, zipped, name)
                    value[name.removesuffix(".npy")] = arrays.value(name, head, more)
                else:  # NumPy gives any other member as bytes.
                    shape = (zipped.sizes[name],)
                    value[name] = views.View(name, "uint8", np.dtype("u1"), shape, origin="bytes")
            return _Reader(reference, zipped, value, "NumPy .npz", zipped.checksummed or not names)

        with explained(reference.store, reference.index_file):
            return twice(attempt)


def _starts_like(sample: Sample, magic: bytes, suffix: str) -> bool:
    is_cut = bool(sample.head) and magic.startswith(sample.head) and sample.ends_with(suffix)
    return is_cut or sample.head.startswith(magic)


def _head(zipped: Archive, name: str, size: int) -> bytes:
    return zipped.heads([name], size)[0]


class _Arrays:
    """Reads the headers of one file, whose arrays share the limits on pickles and on headers."""

    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._converter = pickles.Converter(runs.size)
        self._instructions = unpickler.MAX_INSTRUCTIONS
        self._pickled = self._long_headers = 0

    def value(self, run: str, head: bytes, more: Callable[[int], bytes]) -> Any:
        size = self._runs.sizes[run]
        start = 10 if head[6:7] == b"\1" else 12
        end = start + int.from_bytes(head[8:start], "little")
        if not MAGIC.startswith(head[:6]) or head[6:7] not in b"\1\2\3":
            raise MalformedError("an array does not start as NumPy's do")
        if end > size:
            raise MalformedError(f"it is cut short at {size:,} bytes, in an array's header")
        if end > len(head):
            self._long_headers += end
            if self._long_headers > MAX_HEADERS:
                raise RefusedError(f"its headers are over the limit of {byte_size(MAX_HEADERS)}")
            head = more(end)
        dtype, shape, is_fortran = _parse(head[start:end], "utf-8" if head[6] == 3 else "latin-1")
        if dtype is None:
            return self._objects(run, end)
        view = views.of_numpy(run, dtype, shape, is_fortran, end)
        if end + view.size > size:
            raise MalformedError(f"an array is cut short at {size:,} of {end + view.size:,} bytes")
        return view

    def _objects(self, run: str, start: int) -> Any:
        self._pickled += self._runs.sizes[run]
        pickles.check_size(self._pickled, self._runs.size)
        found = unpickler.unpickle(self._runs.read([run])[0].tobytes(), start, self._instructions)
        self._instructions -= found.instructions
        return self._converter.convert(found.value)


@functools.lru_cache(256)  # The arrays of a model have few shapes between them.
def _parse(header: bytes, encoding: str) -> tuple[np.dtype[Any] | None, tuple[int, ...], bool]:
    """The type is None for an array that holds objects, which is a pickle."""
    try:
        text = _PYTHON_2_LONG.sub("", header.decode(encoding))
        # Python's parser can overflow its stack on operators, and warns of unknown escapes.
        if not _LITERAL.fullmatch(text):
            raise ValueError
        fields = ast.literal_eval(text.strip())
        description, shape, is_fortran = fields["descr"], fields["shape"], fields["fortran_order"]
        if type(shape) is not tuple or type(is_fortran) is not bool:
            raise TypeError
        holds_objects = _holds_objects(description, 0)
        return (
            None if holds_objects else np.lib.format.descr_to_dtype(description),
            shape,
            is_fortran,
        )
    except (*unpickler.WRONG_FORM, SyntaxError, RecursionError, MemoryError):
        raise MalformedError("an array's header is malformed") from None


def _holds_objects(description: Any, depth: int) -> bool:
    """Also raises for a type that NumPy is not to be given."""
    if type(description) is str:
        return description == "|O" or views.plain_dtype(description).hasobject
    if depth > _MAX_NESTING:
        raise RefusedError(f"an array's records are nested past the limit of {_MAX_NESTING}")
    if type(description) is not list:
        raise TypeError
    found = False
    for name, field, *shape in description:
        if type(name) is not str:
            raise RefusedError("an array's fields have titles")
        if any(type(n) is not int for each in shape for n in each):
            raise TypeError
        found |= _holds_objects(field, depth + 1)
    return found


class _Reader(ViewReader):
    def __init__(
        self, reference: Reference, runs: Runs, value: Any, kind: str, checksummed: bool
    ) -> None:
        super().__init__(reference, runs, value)
        self.summary = Summary(kind, checksummed, self.recorded_step(), "numpy.load({})")


NPY, NPZ = NpyFormat(), NpzFormat()
