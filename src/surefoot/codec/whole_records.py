"""Whether a file begins with a whole record: one pickle, array, archive or the like.

Only lengths and opcodes are read. Nothing in the file is built or run, and no length that it gives
is allocated for.
"""

from __future__ import annotations

import ast
import functools
import importlib
import io
import json
import math
import pickletools
import re
import struct
import zlib
from typing import IO, Any, NamedTuple

_COMPRESSED = {b"\x1f\x8b\x08": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "lzma"}
_ZLIB = (b"x\x01", b"x^", b"x\x9c", b"x\xda")  # as joblib compresses by default
_LEGACY_TORCH = b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"  # five pickles, then raw bytes
_LONGEST_HEADER = 100_000_000
_CHUNK = 1 << 20

_OPCODES = {op.code.encode("latin-1"): op.arg.n if op.arg else 0 for op in pickletools.opcodes}
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}


class Record(NamedTuple):
    is_whole: bool  # False only on proof: a file of no known format is whole unless it is empty.
    end: int | None = None  # where a whole one ends, if the format says
    # Its writer closes it on the way out of an exception, so it may be whole with parts missing.
    is_archive: bool = False
    resume: int = 0  # for a second look at an unfinished one, once more has been written

    @property
    def is_useless(self) -> bool:
        """The first members of an archive can be salvaged."""
        return not (self.is_whole or self.is_archive)


UNKNOWN = Record(True)
_TORN = Record(False)


def first_record(file: IO[bytes], resume: int = 0) -> Record:
    """Raises only if `file` cannot be read."""
    file.seek(0)
    head = file.read(16)
    if head.startswith((b"PK\3\4", b"PK\5\6")):
        return _zip(file)
    for magic, module in _COMPRESSED.items():
        if head.startswith(magic):
            return _compressed(file, module)
    return _zlib(file) if head.startswith(_ZLIB) else _bare(file, head, resume)


def _bare(file: IO[bytes], head: bytes, resume: int = 0) -> Record:
    try:
        if head.startswith(_LEGACY_TORCH):
            return Record(True, is_archive=True)
        if re.match(rb"\x80[\2-\5]", head):
            return _pickle(file, resume)
        if re.match(rb"\x93NUMPY[\1-\3]\0", head):
            return _npy(file, 2 if head[6] == 1 else 4)
        if head[4:10] == b'\0\0\0\0{"':
            return _safetensors(file)
    except EOFError:
        return _TORN
    except (ValueError, TypeError, LookupError, SyntaxError, RecursionError, OverflowError):
        return UNKNOWN  # It only began like that format.
    return UNKNOWN if head else _TORN


def _take(file: IO[bytes], count: int) -> bytes:
    if count > _LONGEST_HEADER:
        raise ValueError
    data = b""
    while len(data) < count:
        if not (more := file.read(min(count - len(data), _CHUNK))):
            raise EOFError
        data += more
    return data


def _number(file: IO[bytes], width: int) -> int:
    return int.from_bytes(_take(file, width), "little")


def _skip(file: IO[bytes], count: int) -> int:
    """Returns the new position."""
    if not 0 <= count < 1 << 43:  # Some file systems refuse to seek much further.
        raise ValueError
    if count:
        file.seek(count - 1, io.SEEK_CUR)
        _take(file, 1)
    return file.tell()


def _pickle(file: IO[bytes], start: int) -> Record:
    file.seek(start)
    try:
        while (code := _take(file, 1)) != b".":
            if code == b"\x95":  # A frame holds whole opcodes, so most need not be looked into.
                if (length := _number(file, 8)) <= _CHUNK:
                    frame = _take(file, length)
                    if frame.endswith(b".") and _pickle(io.BytesIO(frame), 0).is_whole:
                        break
            elif b"\1" <= code <= b"\x10":  # joblib's padding, before an array's raw bytes
                return _joblib(file, code[0])
            elif (width := _OPCODES[code]) == pickletools.UP_TO_NEWLINE:
                for _ in range(2 if code in b"ci" else 1):
                    file.readline(_CHUNK)
            else:
                _skip(file, width if width >= 0 else _number(file, _LENGTH_BYTES[width]))
            start = file.tell()
    except EOFError:
        return Record(False, resume=start)
    return Record(True, file.tell())


def _joblib(file: IO[bytes], padding: int) -> Record:
    """Only running the pickle would give its arrays' lengths, but its last byte is STOP."""
    if _take(file, padding).strip(b"\xff"):
        raise ValueError
    file.seek(-1, io.SEEK_END)
    return Record(file.read(1) == b".", is_archive=True)


def _npy(file: IO[bytes], width: int) -> Record:
    file.seek(8)
    if (length := _number(file, width)) > 1 << 16:
        raise ValueError
    text = _take(file, length).decode("latin-1")
    if "'|O'" in text:
        return _pickle(file, file.tell())._replace(resume=0)
    header = _npy_header(text)
    return Record(True, _skip(file, _item_size(header["descr"]) * _count(header["shape"])))


@functools.lru_cache(maxsize=16)  # A data set's files have the same one.
def _npy_header(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except MemoryError:  # So Python's parser refuses what is nested too deeply.
        raise ValueError from None


def _count(shape: Any) -> int:
    return math.prod(map(int, shape))


def _item_size(kind: Any) -> int:
    if not isinstance(kind, str):  # fields, each a name, a type and perhaps a shape
        return sum(_item_size(each) * math.prod(map(_count, shape)) for _, each, *shape in kind)
    return int(kind[2:].partition("[")[0]) * (4 if kind[1] == "U" else 1)


def _safetensors(file: IO[bytes]) -> Record:
    file.seek(0)
    header = json.loads(_take(file, _number(file, 8)))
    ends = [int(header[name]["data_offsets"][1]) for name in header if name != "__metadata__"]
    return Record(True, _skip(file, max(ends, default=0)))


def _zip(file: IO[bytes]) -> Record:
    """The directory comes last. A member that is itself a zip has one whose offset is not ours."""
    size = file.seek(0, io.SEEK_END)
    start = file.seek(max(size - 22 - 0xFFFF, 0))
    tail = file.read(size - start)
    if 0 <= (at := tail.rfind(b"PK\5\6")) <= len(tail) - 22:
        length, offset = struct.unpack_from("<2I", tail, at + 12)
        if offset + length == start + at or tail[at - 20 : at - 16] == b"PK\6\7":
            return Record(True, size, is_archive=True)
    return Record(False, is_archive=True)


def _compressed(file: IO[bytes], module: str) -> Record:
    """What it holds decides."""
    file.seek(0)
    try:
        with importlib.import_module(module).open(file) as inner:
            head = inner.read(16)
            if head.startswith(b"PK\3\4"):
                return Record(True, is_archive=True)
            found = _bare(inner, head)
    except EOFError:
        found = _TORN
    except Exception as error:  # Each has errors of its own, and Python may be built without it.
        if isinstance(error, OSError) and error.errno:
            raise
        return UNKNOWN
    # The compressor may still hold the rest of a record, as an unfinished archive's writer does.
    return Record(found.is_whole, is_archive=found.is_archive or not found.is_whole)


def _zlib(file: IO[bytes]) -> Record:
    """Two bytes prove nothing, so it has to hold a pickle. joblib ends it on its way out."""
    file.seek(0)
    try:
        head = zlib.decompressobj().decompress(file.read(1 << 16), 2)
    except zlib.error:
        return UNKNOWN
    return Record(True, is_archive=head.startswith(b"\x80"))
