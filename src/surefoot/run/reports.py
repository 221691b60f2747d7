"""Metrics that arrive after a commit, from any process."""

import contextlib
import time
from collections.abc import Iterable, Mapping

from surefoot._text import cause, quoted
from surefoot.codec.manifest import decode_metrics, encode_metrics
from surefoot.codec.wire import MalformedError
from surefoot.errors import SaveError
from surefoot.run import names, notes, reading
from surefoot.storage import Store


def add(store: Store, prefix: str, metrics: Mapping[str, float]) -> None:
    try:
        earlier = [names.parse_report(file) for file in store.list(names.PRIVATE)]
        # Above every report that can be seen, whatever this host's clock says.
        order = max([time.time_ns(), *(r[1] + 1 for r in earlier if r and r[0] == prefix)])
        notes.write(store, names.report_file(prefix, order), encode_metrics(metrics))
    except OSError as error:
        raise SaveError(
            f"Could not report metrics for {quoted(store.locate(prefix))}: {cause(error)}. "
            "Reporting needs write access to the run's folder."
        ) from error


class Reports:
    """A folder's reports as of the last `refresh`. Each file is read once, when it is needed."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.files: dict[str, list[str]] = {}  # by prefix, oldest first
        self._read: dict[str, dict[str, float]] = {}

    def refresh(self, private_files: Iterable[str] | None = None) -> "Reports":
        if private_files is None:
            with reading.explained(self._store, names.PRIVATE):
                private_files = self._store.list(names.PRIVATE)
        self.files = {}
        for file in sorted(private_files):
            if report := names.parse_report(file):
                self.files.setdefault(report[0], []).append(file)
        self._read = {f: self._read[f] for fs in self.files.values() for f in fs if f in self._read}
        return self

    def metrics(self, prefix: str) -> dict[str, float]:
        """A later report overrides an earlier one. One that does not verify is passed over."""
        merged: dict[str, float] = {}
        for file in self.files.get(prefix, ()):
            if file not in self._read:
                with (
                    reading.explained(self._store, names.private(file)),
                    contextlib.suppress(MalformedError),
                ):
                    self._read[file] = decode_metrics(notes.read(self._store, file))
            merged |= self._read.get(file, {})
        return merged
