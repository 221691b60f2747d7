"""The small files in `.surefoot`. Each is checksummed JSON, and all but one are written once."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

from surefoot.catalog import names
from surefoot.codec.crc import crc32c
from surefoot.codec.manifest import decode_metrics, dump_json, encode_metrics, parse_json
from surefoot.codec.wire import MalformedError
from surefoot.errors import SaveError
from surefoot.formats.base import Reference
from surefoot.formats.read_errors import explained
from surefoot.formats.tensorflow.v1 import stem
from surefoot.runtime import clock
from surefoot.runtime.wording import cause, quoted
from surefoot.storage import FileInfo, Store, processes, read_bytes, write_bytes

MAX_SIZE = 256 << 10
_CHECK_SIZE = 9  # a newline and the checksum


def write(
    store: Store, file: str, value: Any, *, flush: bool = True, limit: int = MAX_SIZE
) -> None:
    if len(data := encode(value)) > limit:
        size = len(data) - _CHECK_SIZE
        raise ValueError(f"That is {size} bytes as JSON, and the limit is {limit >> 10} KiB.")
    write_bytes(store, names.private(file), data, flush=flush)


def encode(value: Any, size: int = 0) -> bytes:
    """The JSON, filled with spaces so that with its checksum it has at least `size` bytes."""
    text = dump_json(value).ljust(size - _CHECK_SIZE)
    return text + b"\n%08x" % crc32c(text)


def read(store: Store, file: str, size: int = MAX_SIZE) -> Any:
    """None if it is gone, still being written, or damaged. Raises `OSError` if unreadable."""
    try:
        text, _, check = read_bytes(store, names.private(file), 0, size).rpartition(b"\n")
        return parse_json(text) if check == b"%08x" % crc32c(text) else None
    except (FileNotFoundError, MalformedError):
        return None


def list_all(store: Store) -> dict[str, FileInfo]:
    with explained(store, names.PRIVATE):
        return store.list(names.PRIVATE)


def sign(store: Store, file: str) -> None:
    """Writes a file that names this process, for `is_alive`."""
    write(store, file, processes.identity(), flush=False)


def is_alive(store: Store, file: str) -> bool | None:
    """Whether the process that signed a file is running; None where there is no telling."""
    with contextlib.suppress(OSError):
        return processes.is_alive(read(store, file))
    return None


class Reports:
    """Metrics that arrive after a commit, from any process. Each file is read once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._files: dict[str, list[str]] = {}  # by stem, oldest first
        self._read: dict[str, dict[str, float]] = {}

    def refresh(self, files: Iterable[str] | None = None) -> Reports:
        """Takes in a listing of `.surefoot`, or makes one."""
        self._files = {}
        listed = sorted(list_all(self._store) if files is None else files)
        for file in listed:
            if report := names.parse_report(file):
                self._files.setdefault(report[0], []).append(file)
        self._read = {file: self._read[file] for file in listed if file in self._read}
        return self

    def files(self, prefix: str) -> list[str]:
        return self._files.get(stem(prefix), []) if self._files else []

    def metrics(self, prefix: str) -> dict[str, float]:
        """A later report overrides an earlier one. One that does not verify is passed over."""
        merged: dict[str, float] = {}
        for file in self.files(prefix):
            if file not in self._read:
                with (
                    explained(self._store, names.private(file)),
                    contextlib.suppress(MalformedError),
                ):
                    self._read[file] = decode_metrics(read(self._store, file))
            merged |= self._read.get(file, {})
        return merged


def report(reference: Reference, metrics: Mapping[str, float]) -> None:
    store, prefix = reference.store, stem(reference.prefix)
    try:
        earlier = filter(None, map(names.parse_report, store.list(names.PRIVATE)))
        # It orders above every report that can be seen, whatever this host's clock says.
        order = max([clock.now_ns(), *(n + 1 for subject, n in earlier if subject == prefix)])
        write(store, names.report_file(prefix, order), encode_metrics(metrics))
    except OSError as error:
        raise SaveError(
            f"Could not report metrics for {quoted(reference.path)}: {cause(error)}.",
            path=reference.path,
            remedy="Reporting needs write access to the run's folder.",
        ) from error
