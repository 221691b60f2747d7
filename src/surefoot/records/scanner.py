"""Walks one file, giving its good records and every gap between them.

Where a length is damaged, nobody can tell how many records the gap held. It counts as one, and
later numbers follow from that. The search for the next record can land on TFRecord data that is
nested inside the damaged one.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from surefoot.codec import framing
from surefoot.codec.crc import crc32c
from surefoot.codec.framing import HEADER, OVERHEAD
from surefoot.records import streams
from surefoot.records.files import RecordFile
from surefoot.runtime.wording import byte_size, quoted

MAX_RECORD_BYTES = 256 << 20
# This many bytes are split at a time, so that they stay in the processor's cache.
_SPAN = 512 << 10
_SEARCH = 64 << 10
_MAX_DEFLATE_RATIO = 1032


class Stretch(NamedTuple):
    """Good records in a row. Records are numbered from 0, and offsets are of uncompressed bytes."""

    record: int
    offset: int
    records: list[bytes]


@dataclasses.dataclass(frozen=True)
class Gap:
    path: str
    record: int
    offset: int
    reason: str
    lost: int = 1  # This counts records. Where the framing is lost too, it is a lower bound.

    def __str__(self) -> str:
        return (
            f"{quoted(self.path)} is damaged at record {self.record}, offset {self.offset}: "
            f"{self.reason}"
        )


def scan(
    file: RecordFile, limit: int = MAX_RECORD_BYTES, record: int = 0, offset: int = 0
) -> Iterator[Stretch | Gap]:
    """Goes on to the end whatever the damage, in bounded memory. Checks the file's count too."""
    stream, inflater = streams.open_stream(file, offset, streams.BLOCK)
    reread_at, rereads = -1, True
    while True:
        head = stream.peek(HEADER)
        at_end, length = not head, framing.length_at(head)
        size = OVERHEAD + (length or 0)
        whole = False
        most = file.size * (_MAX_DEFLATE_RATIO if inflater else 1)
        if length is not None and length <= limit and offset + size <= most:
            span = stream.peek(size)[: max(size, _SPAN)]
            whole = len(span) >= size
            records, used = framing.split(span, limit)
            if records:
                yield Stretch(record, offset, records)
                stream.advance(used)
                record, offset = record + len(records), offset + used
                continue
        if at_end and not (inflater and inflater.fault):
            break
        # One read may have gone wrong, so damage counts only if a second read shows it too.
        if rereads and reread_at != offset:
            stream, inflater = streams.open_stream(file, offset, streams.BLOCK)
            reread_at = offset
            continue
        # A compressed file is read again only once, since each time starts at its beginning.
        rereads = not inflater

        if whole:
            yield Gap(file.path, record, offset, "the record fails its checksum")
            stream.advance(size)
        else:
            fault = inflater.fault if inflater else None
            reason = _reason(len(stream.peek(HEADER)), length, limit, offset, fault)
            yield Gap(file.path, record, offset, reason)
            if not _find_next(stream):
                record, offset = record + 1, stream.offset
                break
        record, offset = record + 1, stream.offset

    if file.count and record < file.count.records and _is_the_file_counted(file, limit):
        count_file = quoted(file.count.name_for(file.name))
        reason = (
            f"it ends here, but was written with {file.count.records} records "
            f"(if it was shortened on purpose, delete {count_file})"
        )
        yield Gap(file.path, record, offset, reason, file.count.records - record)


def _reason(held: int, length: int | None, limit: int, offset: int, fault: str | None) -> str:
    if length is not None and length > limit:
        return (
            f"the record claims {length} bytes, over the limit of {byte_size(limit)} "
            "(if that is its real size, raise max_record_bytes)"
        )
    if length is not None or held < HEADER:
        return fault or "the file ends inside the record"
    if offset == 0:
        return "the record's length fails its checksum, or this is not a TFRecord file"
    return "the record's length fails its checksum"


def _find_next(stream: streams.Stream) -> bool:
    """Moves on by at least a byte, to the next header. False if the stream ends first."""
    stream.advance(len(stream.peek(1)[:1]))
    while len(span := stream.peek(HEADER)[:_SEARCH]) >= HEADER:
        if (place := framing.find_header(span)) is not None:
            stream.advance(place)
            return True
        stream.advance(len(span) - HEADER + 1)
    stream.advance(len(span))
    return False


def _is_the_file_counted(file: RecordFile, limit: int) -> bool:
    """False if another program has since written other records under the name."""
    first = next(scan(dataclasses.replace(file, count=None), limit), None)
    if isinstance(first, Stretch) and file.count:
        return crc32c(first.records[0]) == file.count.first
    return True
