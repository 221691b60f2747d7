"""Small checksummed JSON files in `.surefoot`. Each is written once, under a name of its own."""

from typing import Any

from surefoot.codec.crc import crc32c
from surefoot.codec.manifest import dump_json, parse_json
from surefoot.codec.wire import MalformedError
from surefoot.run import names
from surefoot.storage import Store, read_bytes, write_bytes

MAX_SIZE = 256 << 10


def write(
    store: Store, file: str, value: Any, *, flush: bool = True, limit: int = MAX_SIZE
) -> None:
    text = dump_json(value)
    if len(text) + 9 > limit:
        raise ValueError(f"That is {len(text)} bytes as JSON, and the limit is {limit >> 10} KiB.")
    write_bytes(store, names.private(file), text + b"\n%08x" % crc32c(text), flush=flush)


def read(store: Store, file: str, size: int = MAX_SIZE) -> Any:
    """None if it is gone, still being written, or damaged. Raises `OSError` if unreadable."""
    try:
        text, _, check = read_bytes(store, names.private(file), 0, size).rpartition(b"\n")
        return parse_json(text) if check == b"%08x" % crc32c(text) else None
    except (FileNotFoundError, MalformedError):
        return None
