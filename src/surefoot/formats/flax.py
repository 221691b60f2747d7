"""Flax's msgpack files, in which older releases of Orbax also kept a checkpoint's tree."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from surefoot.codec import optional_imports, trees, views
from surefoot.codec.dtypes import Array
from surefoot.codec.views import View
from surefoot.codec.wire import MalformedError, RefusedError, UnknownFormatError
from surefoot.errors import SurefootError
from surefoot.formats import foreign, ranges
from surefoot.formats.base import Listing, Reference
from surefoot.formats.foreign import FileFormat, ForeignReader, Sample, Summary
from surefoot.formats.read_errors import explained, twice
from surefoot.formats.view_reader import PlainRuns, ViewReader
from surefoot.runtime.wording import byte_size, quoted
from surefoot.storage import Store, read_bytes

MAX_PLAIN = 16 << 20  # one text, or one run of bytes that is no array

# A dict whose first key is text. A TFRecord file may start alike, but goes on with zeros.
_START = re.compile(rb"(?!.{4}\0{4})([\x81-\x8f]|\xde..|\xdf....)([\xa1-\xbf]|\xd9.)[ -~]", re.S)
ARRAY_TYPE = re.compile(rb"[\xa4-\xa8](b?float|u?int)(8|16|32|64)[\xc4-\xc6]")
_DICTS, _LISTS = (*range(0x80, 0x90), 0xDE, 0xDF), (*range(0x90, 0xA0), 0xDC, 0xDD)
_LENGTH_BYTES = {0xC4: 1, 0xC5: 2, 0xC6: 4, 0xC7: 1, 0xC8: 2, 0xC9: 4}  # of bytes, and extensions
_EXTENSIONS = (0xC7, 0xC8, 0xC9, *range(0xD4, 0xD9))
_ARRAY, _COMPLEX, _SCALAR, _TUPLE = 1, 2, 3, 4
_CHUNKED = "__msgpack_chunked_array__"
_FIRST_VALUES = 20_000
_WINDOW = 16 << 10


class _Flax(FileFormat):
    name = "Flax"

    def claims(self, sample: Sample) -> bool:
        if sample.ends_with(".msgpack") or foreign.FLAX_NAME.fullmatch(sample.name):
            is_pickle = sample.head.startswith(b"\x80") and sample.size > 1
            return bool(sample.head) and sample.head[0] in (*_DICTS, *_EXTENSIONS) and not is_pickle
        # Samples of data under a vague name may start with anything.
        is_vague = sample.ends_with(*foreign.VAGUE_SUFFIXES)
        return starts_like(sample.head) and not (is_vague and not ARRAY_TYPE.search(sample.head))

    def discover(self, listing: Listing) -> list[Reference]:
        """Data is kept in msgpack too, and only an array shows that a file is Flax's."""
        found = super().discover(listing)
        return [r for r in found if foreign.FLAX_NAME.fullmatch(r.prefix) or _may_hold_arrays(r)]

    def open(self, reference: Reference) -> ForeignReader:
        with explained(reference.store, reference.index_file):
            return twice(lambda: _Reader(reference, *parse(reference.store, reference.index_file)))


def _may_hold_arrays(reference: Reference) -> bool:
    try:
        with explained(reference.store, reference.index_file):
            return _Parser(reference.store, reference.index_file).meets_an_array()
    except SurefootError as error:  # Opening it reports any other.
        return not isinstance(error, UnknownFormatError)


def starts_like(head: bytes) -> bool:
    return bool(_START.match(head))


def parse(store: Store, file: str) -> tuple[PlainRuns, Any]:
    """The file's runs, and its tree with a `View` for each array. No array is read."""
    with explained(store, file):
        parser = _Parser(store, file)
        value = parser.whole()
        return _Runs(store, file, parser), value


class _Seen(Exception):
    """Ends a look at the start of a file."""


class _Parser:
    """msgpack decodes the values, but would read every array to get past it, so this seeks."""

    def __init__(self, store: Store, file: str) -> None:
        self._msgpack = optional_imports.library("msgpack")
        self._store, self._file, self.size = store, file, store.stat(file).size
        self.places: dict[str, ranges.Range] = {}
        self.joined: dict[str, list[str]] = {}  # Flax cuts an array of over 1 GiB into chunks.
        self._position = self._count = self._window_start = 0
        self._window, self._is_looking = b"", False

    def whole(self) -> Any:
        try:
            value = self._value(0)
        except (MalformedError, OSError):
            raise
        except (LookupError, TypeError, ValueError):
            raise self._misfit() from None
        if self._position < self.size:
            raise self._unknown() if self._peek(1)[0] in _DICTS else self._misfit()
        return value

    def _misfit(self) -> SurefootError:
        """It is damage if the file shows an array of Flax's, or zeros. Other msgpack is unknown."""
        near = read_bytes(self._store, self._file, max(0, self._position - 1), _WINDOW)
        if self.places or ARRAY_TYPE.search(self._window + near) or not any(near[:8]):
            return MalformedError(f"it is malformed near offset {self._position:,}")
        return self._unknown()

    def meets_an_array(self) -> bool:
        """Whether there is one among the first values."""
        self._is_looking = True
        with contextlib.suppress(_Seen):
            self.whole()
        return bool(self.places)

    def _unknown(self) -> UnknownFormatError:
        path = self._store.locate(self._file)
        reason = f"{quoted(path)} is msgpack, but not a checkpoint of a kind that Surefoot knows."
        return UnknownFormatError(reason, path=path, remedy="Use the library that wrote it.")

    def _peek(self, size: int) -> bytes:
        start = self._position - self._window_start
        if start + size > len(self._window):
            wanted = max(0, min(max(size, _WINDOW), self.size - self._position))
            self._window = read_bytes(self._store, self._file, self._position, wanted)
            self._window_start, start = self._position, 0
        if not (data := self._window[start : start + size]):
            raise self._cut_short()
        return data

    def _cut_short(self) -> MalformedError:
        return MalformedError(f"it is cut short at {self.size:,} bytes")

    def _unpack(self, method: str = "unpack") -> Any:
        for size in (128, _WINDOW, MAX_PLAIN):
            unpacker = self._msgpack.Unpacker(read_size=256, max_buffer_size=2 * MAX_PLAIN)
            unpacker.feed(data := self._peek(size))
            with contextlib.suppress(self._msgpack.OutOfData):
                value = getattr(unpacker, method)()
                self._position += unpacker.tell()
                return value
            if len(data) < size:
                raise self._cut_short()
        raise RefusedError(f"a value that is no array is over the limit of {byte_size(MAX_PLAIN)}")

    def _length(self) -> int:
        """Passes the header of an extension or of bytes, but for an extension's code."""
        head = self._peek(5)
        width = _LENGTH_BYTES.get(head[0], 0)
        length = int.from_bytes(head[1 : 1 + width], "big") if width else 1 << head[0] - 0xD4
        self._position += 1 + width
        if self._position + length > self.size:
            raise self._cut_short()
        return length

    def _value(self, depth: int) -> Any:
        self._count += 1
        if self._is_looking and (self.places or self._count > _FIRST_VALUES):
            raise _Seen
        if depth > trees.MAX_DEPTH:
            raise trees.too_deep()
        if self._count > trees.MAX_VALUES:
            raise trees.too_many()
        if (first := self._peek(1)[0]) in _LISTS:
            return [self._value(depth + 1) for _ in range(self._unpack("read_array_header"))]
        if first in _DICTS:
            return self._dict(depth + 1)
        return self._extension(depth + 1) if first in _EXTENSIONS else self._unpack()

    def _dict(self, depth: int) -> Any:
        found: dict[Any, Any] = {}
        for _ in range(self._unpack("read_map_header")):
            # Zeros read as the key 0, and no tree that JAX can sort has that beside text.
            if (key := self._value(depth)) in found or (key == 0 and str in map(type, found)):
                raise ValueError
            found[key] = self._value(depth)
        if _CHUNKED not in found:
            return found
        shape, chunks = (
            [found[key][str(n)] for n in range(len(found[key]))] for key in ("shape", "chunks")
        )
        if not all(type(each) is View and each.type == chunks[0].type for each in chunks):
            raise TypeError
        view = dataclasses.replace(chunks[0], source=f"+{len(self.joined)}", shape=tuple(shape))
        if math.prod(shape) != sum(math.prod(each.shape) for each in chunks):
            raise ValueError
        self.joined[view.source] = [each.source for each in chunks if each.source in self.places]
        return view

    def _extension(self, depth: int) -> Any:
        length, code = self._length(), self._peek(1)[0]
        self._position += 1
        end = self._position + length
        if code not in (_ARRAY, _COMPLEX, _SCALAR, _TUPLE):
            raise ValueError
        if code in (_COMPLEX, _TUPLE):
            parts = self._value(depth)
            value: Any = complex(*parts) if code == _COMPLEX else tuple(parts)
        else:
            value = self._array(depth)
        if self._position != end:
            raise ValueError
        return value

    def _array(self, depth: int) -> View:
        count = self._unpack("read_array_header")
        shape, name = self._value(depth), self._value(depth)
        if count != 3 or self._peek(1)[0] not in (0xC4, 0xC5, 0xC6):
            raise ValueError
        view = views.of_type_name(run := str(len(self.places)), name, tuple(shape))
        if self._length() != view.size:
            raise ValueError
        self.places[run] = ranges.Range(self._position, view.size)
        self._position += view.size
        return view


class _Runs(PlainRuns):
    def __init__(self, store: Store, file: str, parser: _Parser) -> None:
        super().__init__(store, file, parser.size, parser.places)
        self._joined = parser.joined
        self.sizes |= {
            run: sum(map(self.sizes.__getitem__, of)) for run, of in self._joined.items()
        }

    def span(self, name: str) -> Any:
        return None if name in self._joined else super().span(name)

    def read(self, names: Sequence[str]) -> list[Array]:
        plain = iter(super().read([name for name in names if name not in self._joined]))
        return [self._join(name) if name in self._joined else next(plain) for name in names]

    def chunks(self, name: str) -> Iterator[Array]:
        return itertools.chain.from_iterable(map(super().chunks, self._joined.get(name, [name])))

    def _join(self, name: str) -> Array:
        whole, filled = np.empty(self.sizes[name], np.uint8), 0
        for chunk in self.chunks(name):
            whole[filled : (filled := filled + len(chunk))] = chunk
        return whole


class _Reader(ViewReader):
    dialect = "jax"

    def __init__(self, reference: Reference, runs: PlainRuns, value: Any) -> None:
        super().__init__(reference, runs, value)
        resume = "flax.training.checkpoints.restore_checkpoint({}, target)"
        self.summary = Summary("Flax", False, self.recorded_step(), resume)


FLAX = _Flax()
