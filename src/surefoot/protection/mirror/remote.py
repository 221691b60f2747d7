"""The steps by which a generation arrives in the mirror, so that a kill leaves the old or the new.

    1. A record says who is writing, and which new names a bucket is about to take directly.
    2. The files are written, into INCOMING but for those.
    3. A record names the generation, which commits.
    4. The staged files take their names, a seal last, and the outgoing ones go.
    5. A record says that nothing is under way.

A reader takes each file from where it lies. Only the next writer finishes step 4, or undoes step 2.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable

from surefoot.codec.seal import SEAL
from surefoot.codec.wire import MalformedError, NewerFormatError
from surefoot.errors import DamagedError, PathError
from surefoot.protection.disposal import mirrored
from surefoot.protection.mirror import records, trees
from surefoot.protection.mirror.records import FOUND, INCOMING, OWN, RECORDS, Entry, Record, Version
from surefoot.runtime import threads
from surefoot.runtime.wording import quoted
from surefoot.storage import Store, find, pinned_files, read_bytes, write_bytes
from surefoot.storage.local import LocalStore

_RECORD = re.compile(r"([0-9]{8,18})\.json")
_RUN = re.compile(r"run-([0-9]{12})-[0-9a-f]{8}")
_RECORDS_KEPT = 3
_SMALL = 1 << 20  # Several such files are sent at once. A large one is split up by its store.


class OvertakenError(Exception):
    """Another process has written a record since this one loaded the mirror."""


class Remote:
    def __init__(self, store: Store, run: str = "") -> None:
        self.store, self.run = store, run
        self.record, self.number = Record.new(), 0
        self._numbers: list[int] = []
        self._is_loaded = False
        self.as_it_is = f"To take its files as they are, delete {quoted(store.locate(RECORDS))}."

    def take_number(self) -> None:
        """Names this run so that it sorts after every run that has started before it."""
        self.refresh()
        names = [*filter(_RUN.fullmatch, self.store.list(RECORDS))]
        found = filter(None, map(_RUN.fullmatch, [*names, self.record.owner]))
        number = 1 + max((int(match[1]) for match in found), default=0)
        self.run = f"run-{number:012}-{os.urandom(4).hex()}"
        write_bytes(self.store, f"{RECORDS}/{self.run}", b"")
        mirrored.delete_private(self.store, RECORDS, names)

    def refresh(self) -> None:
        """Loads the newest record that is whole, if there is a new one. It changes nothing."""
        if self._is_loaded and self._is_current():
            return
        store, self._is_loaded = self.store, False
        for folder in (RECORDS, INCOMING):
            mirrored.require_no_link(store, folder)
        if isinstance(store, LocalStore) and store.is_folder(RECORDS):
            store.all_names(RECORDS)  # A listing that lags would show an old record as the newest.
        self._numbers = self._listed()
        self.number = max(self._numbers, default=0)
        record = next(filter(None, map(self._read, reversed(self._numbers))), None)
        if not record and self.number > 1:
            path = store.locate(_path(self.number))
            reason = f"The mirror's record {quoted(path)} is damaged, and so is any before it."
            raise DamagedError(reason, path=path, remedy=self.as_it_is)
        self.record = record = record or Record.new()
        if pending := record.pending:
            if all(self.version_at(name) == entry.version for name, entry in pending.items()):
                record = record._replace(files=record.files | pending)
            outgoing = {name: entry for name, entry in pending.items() if name not in record.files}
            self.record = record._replace(outgoing=outgoing, pending={})
        self._is_loaded = True

    def _listed(self) -> list[int]:
        found = map(_RECORD.fullmatch, self.store.list(RECORDS))
        return sorted(int(match[1]) for match in found if match)

    def _read(self, number: int) -> Record | None:
        path = self.store.locate(name := _path(number))
        try:
            size = min(self.store.stat(name).size, records.LARGEST)
            return records.decode_record(read_bytes(self.store, name, 0, size))
        except FileNotFoundError:
            raise OvertakenError from None
        except NewerFormatError as error:
            reason = f"Cannot read {quoted(path)}: {error}."
            raise PathError(reason, path=path, remedy="Upgrade Surefoot.") from None
        except records.UnsafeError as error:
            reason = f"Cannot use {quoted(path)}: {error}."
            raise PathError(reason, path=path, remedy=self.as_it_is) from None
        except MalformedError:
            return None  # Nothing is done on the strength of a record until it is whole.

    def _is_current(self) -> bool:
        if not self.number:
            return not self._listed()
        own, later = (find(self.store, _path(self.number + n)) for n in (0, 1))
        return bool(own and not later)

    def require_current(self) -> None:
        if not self._is_current():
            raise OvertakenError

    def commit(self, record: Record) -> None:
        self.require_current()
        self._is_loaded = False  # A write that fails may yet arrive.
        try:
            write_bytes(self.store, _path(self.number + 1), records.encode(record))
        except FileExistsError:
            raise OvertakenError from None
        self.record, self.number, self._is_loaded = record, self.number + 1, True
        numbers = [*self._numbers, self.number]
        old, self._numbers = numbers[:-_RECORDS_KEPT], numbers[-_RECORDS_KEPT:]
        mirrored.delete_private(self.store, RECORDS, (f"{number:08}.json" for number in old))

    def source(self, name: str) -> str:
        """Where a file of the generation lies."""
        hidden = name in self.record.staged and f"{INCOMING}/{self.record.staged[name]}"
        return hidden if hidden and find(self.store, hidden) else name

    def version_at(self, name: str, entry: Entry | None = None) -> Version | None:
        """None unless a file is there. One that has not changed since `entry` is not read."""
        found = pinned_files.stamp(self.store, name)
        if not found or found.is_folder or found.link:
            return None
        if entry and (found.size, found.modified) == (entry.version.size, entry.seen):
            return entry.version
        with contextlib.suppress(FileNotFoundError):
            return records.version_of(mirrored.chunks(self.store, name))
        return None

    def send(self, plan: Record, names: list[str], pins: pinned_files.Pins) -> None:
        """Makes `plan` the mirror's record. `names` are its files that the mirror lacks."""
        store, files = self.store, dict(plan.files)
        # An object appears whole, and moving one takes a further copy.
        new = [n for n in names if store.is_remote and n not in plan.outgoing]
        direct = {name: files[name] for name in new if not find(store, name)}
        staged = {name: os.urandom(8).hex() for name in names if name not in direct}

        def upload(name: str) -> None:
            entry, path = files[name], f"{INCOMING}/{staged[name]}" if name in staged else name
            with store.create(path, entry.version.size) as sink:
                pinned_files.dress(store, path, entry.mode and entry.mode | 0o600)
                for part in records.checked(pins.chunks(name), entry.version):
                    sink.write(part)
            pinned_files.dress(store, path, None, entry.modified)

        self.commit(self.record._replace(writer=self.run, outgoing=direct))
        try:
            mirrored.delete_private(store, INCOMING)  # Their writer can no longer commit them.
            small = {n for n in names if files[n].version.size < _SMALL and not n.endswith(SEAL)}
            threads.for_each(upload, sorted(small), store.read_threads)
            for name in trees.in_order({*names} - small):
                upload(name)
            self.require_current()
        except BaseException:
            mirrored.delete_private(store, INCOMING, staged.values())  # It may be full.
            raise
        pins.close()
        self.commit(plan._replace(writer=self.run, staged=staged))
        self.settle(direct)

    def settle(self, arrived: Iterable[str] = ()) -> None:
        """Takes steps 4 and 5. Each can be repeated, by any run."""
        store, record, files = self.store, self.record, dict(self.record.files)
        if not (record.writer or record.staged or record.outgoing):
            return

        def is_proved(name: str) -> bool:
            if not ((old := record.outgoing.get(name)) and old.state == OWN):
                return False
            # A file that a person could edit within one tick of a coarse clock is always read.
            return self.version_at(name, old if old.version.size >= _SMALL else None) == old.version

        with mirrored.Changes(store) as changes:
            for name in trees.in_order(record.staged):
                if (hidden := self.source(name)) == name:
                    continue
                if (
                    not (is_ours := is_proved(name))
                    and self.version_at(name) == files[name].version
                ):
                    files[name] = files[name]._replace(state=FOUND)  # The same bytes were there.
                else:
                    changes.put(hidden, name, is_proved=is_ours)
                    files[name] = files[name]._replace(seen=store.stat(name).modified)
            for name in trees.in_order(record.outgoing.keys() - record.staged.keys()):
                found = not changes.in_the_way(name) and pinned_files.stamp(store, name)
                if found and not found.is_folder:
                    changes.remove(name, is_proved=is_proved(name))
        for name in arrived:
            files[name] = files[name]._replace(seen=store.stat(name).modified)
        self.commit(record._replace(files=files, writer="", staged={}, outgoing={}))
        mirrored.delete_private(store, INCOMING, record.staged.values())
        with contextlib.suppress(OSError):
            store.remove_folder(INCOMING)


def _path(number: int) -> str:
    return f"{RECORDS}/{number:08}.json"
