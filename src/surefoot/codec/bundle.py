"""TensorFlow's V2 checkpoint: an index of where each tensor lies in the data files."""

from __future__ import annotations

import functools
import json
import math
import re
from collections.abc import Iterable, Iterator
from json.encoder import encode_basestring_ascii as _json_string
from typing import Any, NamedTuple

from surefoot.codec import dtypes, protos, slices
from surefoot.codec.dtypes import TensorInfo
from surefoot.codec.wire import MalformedError, NewerFormatError, varint
from surefoot.runtime.wording import quoted

MAX_RANK = 64
MAX_SHARDS = 99_999
_HEADER_ALIGNMENT = 64
# An entry of the first data file: its type and short shape, and then its offset, size and checksum.
_DESCRIPTION = re.compile(rb"\x08[\x00-\x7f]\x12[\x00-\x7f]")
_VARINT = rb"([\x80-\xff]{0,7}[\x00-\x7f])"
_PLACE = re.compile(rb"\x20%b\x28%b\x35(.{4})" % (_VARINT, _VARINT), re.DOTALL)


class Piece(NamedTuple):
    """A whole tensor, or one slice of a tensor, as a run of bytes in a data file."""

    shard: int
    offset: int
    size: int
    crc: int  # masked
    dtype: str
    shape: tuple[int, ...]
    name: str
    extents: slices.Extents | None = None  # None for a whole tensor

    @property
    def what(self) -> str:
        return f"tensor {quoted(self.name)}" if self.name else "its header"


class Contents(NamedTuple):
    shard_count: int
    tensors: dict[str, TensorInfo]
    pieces: dict[str, list[Piece]]
    big_endian: bool = False


def ties_in(contents: Contents) -> dict[str, str]:
    """For each name that stands for the same bytes as an earlier one, that earlier name.

    Strings are never tied, since each name's would be decoded anew.
    """
    if len({each[0][:2] for each in contents.pieces.values()}) == len(contents.pieces):
        return {}
    firsts: dict[Any, str] = {}
    ties = {}
    for name, pieces in contents.pieces.items():
        if not dtypes.BY_NAME[pieces[0].dtype].width:
            continue
        place = contents.tensors[name], *((*piece[:6], piece.extents) for piece in pieces)
        if (first := firsts.setdefault(place, name)) != name:
            ties[name] = first
    return ties


def alignment(dtype: str) -> int:
    """Writing tensors in falling order of this keeps each aligned, with no gaps between them."""
    return dtypes.BY_NAME[dtype].width or 1


def safetensors_header(
    tensors: Iterable[tuple[str, str, tuple[int, ...], int]], metadata: dict[str, str] | None = None
) -> bytes:
    """The start of a data file, given each tensor's name, type, shape and size in file order."""
    # The JSON is built by hand: with thousands of tensors, `json.dumps` is slower than the disk.
    entries, offset = [f'"__metadata__":{json.dumps(metadata)}'] if metadata else [], 0
    for name, dtype, shape, size in tensors:
        start, offset = offset, offset + size
        entries.append(
            f"{_json_string(name)}:{_declaration(dtype, shape, size)}[{start},{offset}]}}"
        )
    text = f"{{{','.join(entries)}}}".encode()
    text += b" " * (-(len(text) + 8) % _HEADER_ALIGNMENT)
    return len(text).to_bytes(8, "little") + text


@functools.lru_cache(maxsize=1024)
def _declaration(dtype: str, shape: tuple[int, ...], size: int) -> str:
    known = dtypes.BY_NAME[dtype].safetensors
    sizes = ",".join(map(str, shape if known else (size,)))
    return f'{{"dtype":"{known or "U8"}","shape":[{sizes}],"data_offsets":'


def index_items(contents: Contents) -> Iterator[tuple[bytes, bytes]]:
    """The keys and values of the index's table."""
    header = protos.checkpoint.Header(num_shards=contents.shard_count)
    header.version.producer = 1
    yield b"", header.SerializeToString()

    # Messages concatenate, and models repeat their shapes, so each is encoded only once.
    described: dict[tuple[str, tuple[int, ...]], bytes] = {}
    make_entry = protos.checkpoint.Entry
    place = make_entry()

    def describe(dtype: str, shape: tuple[int, ...]) -> bytes:
        if (dtype, shape) not in described:
            dims = {"dim": [{"size": size} for size in shape]}
            entry = make_entry(dtype=dtypes.BY_NAME[dtype].code, shape=dims)
            described[dtype, shape] = entry.SerializeToString()
        return described[dtype, shape]

    for name, pieces in contents.pieces.items():
        key, parts = name.encode(), []
        for shard, offset, size, crc, dtype, shape, _, extents in pieces:
            place.shard_id, place.offset, place.size, place.crc32c = shard, offset, size, crc
            value = describe(dtype, shape) + place.SerializeToString()
            if extents is None:
                yield key, value
            else:
                yield slices.key(key, extents), value
                parts.append({"extent": [{"start": a, "length": n} for a, n in extents]})
        if parts:
            whole = describe(*contents.tensors[name])
            yield key, whole + make_entry(slices=parts).SerializeToString()


def parse_index(items: Iterable[tuple[bytes, bytes]]) -> Contents:
    values = dict(items)
    if b"" not in values:
        raise MalformedError("it has no header")
    header = protos.parse(protos.checkpoint.Header, values.pop(b""))
    if header.version.min_consumer > 1:
        raise NewerFormatError("it is in a later version of TensorFlow's format")
    if not 0 <= header.num_shards <= MAX_SHARDS:
        raise MalformedError(f"it claims {header.num_shards} data files")
    contents = Contents(header.num_shards, {}, {}, header.endianness == 1)
    shards, make = header.num_shards, tuple.__new__
    # Models repeat their shapes, so an entry is matched against those that began the same way.
    known: dict[bytes, tuple[TensorInfo, int, bytes]] = {}
    for key, stored in [item for item in values.items() if item[0][:1] != b"\0"]:
        name = key.decode("utf-8", "surrogateescape")
        start = stored[: 4 + stored[3]] if len(stored) > 3 else b""
        if (seen := known.get(start)) and (rest := _PLACE.fullmatch(stored, len(start))):
            info, size, encoded_size = seen
            if rest[2] == encoded_size and shards:
                offset, crc = _number(rest[1]), int.from_bytes(rest[3], "little")
                contents.tensors[name] = info
                contents.pieces[name] = [make(Piece, (0, offset, size, crc, *info, name, None))]
                continue
        entry = protos.parse(protos.checkpoint.Entry, stored)
        info = contents.tensors[name] = tensor_info(entry.dtype, entry.shape)
        if not entry.slices:
            contents.pieces[name] = [_piece(name, entry, info, None, header.num_shards)]
            if _PLACE.fullmatch(stored, len(start)) and _DESCRIPTION.match(start):
                known[start] = info, entry.size, varint(entry.size)
            continue
        contents.pieces[name] = []
        for extents in map(slices.extents_of, entry.slices):
            shape = slices.shape_of(slices.region(extents, info.shape))
            value = values.pop(slices.key(key, extents), None)
            if value is None:
                raise MalformedError(f"a slice of {quoted(name)} is missing")
            part = protos.parse(protos.checkpoint.Entry, value)
            piece = _piece(name, part, TensorInfo(info.dtype, shape), extents, header.num_shards)
            contents.pieces[name].append(piece)
    return contents


def _number(encoded: bytes) -> int:
    value = 0
    for byte in encoded[::-1]:
        value = value << 7 | byte & 0x7F
    return value


def decode_name(key: bytes) -> str:
    return key.decode("utf-8", "surrogateescape")


def tensor_info(code: int, shape_message: Any) -> TensorInfo:
    if len(shape_message.dim) > MAX_RANK:
        raise MalformedError("a tensor has an impossible shape")
    return _checked_info(code, tuple([dim.size for dim in shape_message.dim]))


@functools.lru_cache(maxsize=1024)
def _checked_info(code: int, shape: tuple[int, ...]) -> TensorInfo:
    # TensorFlow adds 100 to the code of a reference type.
    dtype = dtypes.BY_CODE.get(code - 100 if code > 100 else code)
    if dtype is None:
        if code > max(dtypes.BY_CODE):
            raise NewerFormatError(f"it uses TensorFlow's element type {code}")
        raise MalformedError(f"it uses the impossible element type {code}")
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) >> 58:
        raise MalformedError("a tensor has an impossible shape")
    return TensorInfo(dtype.name, shape)


def _piece(
    name: str, entry: Any, info: TensorInfo, extents: slices.Extents | None, shard_count: int
) -> Piece:
    piece = Piece(entry.shard_id, entry.offset, entry.size, entry.crc32c, *info, name, extents)
    count, width = math.prod(info.shape), dtypes.BY_NAME[info.dtype].width
    if piece.size != count * width if width else piece.size < count:
        raise MalformedError(f"the size of {quoted(name)} does not fit its shape")
    if piece.offset < 0 or not 0 <= piece.shard < shard_count:
        raise MalformedError(f"{quoted(name)} lies outside the data files")
    return piece
