"""Record files whose every record tells its number."""

import gzip
import struct
import zlib

import surefoot
from surefoot.codec.crc import masked_crc
from surefoot.codec.framing import frame
from surefoot.records import files, scanner

COMPRESS = {None: bytes, "gzip": gzip.compress, "zlib": zlib.compress}


def numbered(count, start=0):
    return [b"%d:" % n + b"x" * (n % 23) for n in range(start, start + count)]


def framed(records):
    return b"".join(map(frame, records))


def header(length):
    packed = struct.pack("<Q", length)
    return packed + struct.pack("<I", masked_crc(packed))


def write(path, records, **options):
    with surefoot.RecordWriter(path, **options) as writer:
        for record in records:
            writer.write(record)
    return path


def read(paths, **options):
    return list(surefoot.read_records(paths, **options))


def losses_in(path):
    """For each damaged stretch of one file, its first record's number and how many it held."""
    (file,) = files.find_files(path)
    return [(gap.record, gap.lost) for gap in scanner.scan(file) if isinstance(gap, scanner.Gap)]
