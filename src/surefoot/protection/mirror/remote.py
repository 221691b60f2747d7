"""The steps by which files arrive in the mirror, so that a kill leaves the old ones or the new.

    1. Files that a bucket takes under their own names are recorded as `pending`.
    2. The files are written, those that could spoil an older save into INCOMING.
    3. A record names them, which commits.
    4. The staged files take their names, a seal last, and `garbage` is deleted.
    5. A record says that nothing is under way.

Whoever loads the mirror goes back if step 3 was not reached, and on if it was.
"""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from surefoot._logging import log
from surefoot._text import quoted
from surefoot.codec.wire import MalformedError, NewerFormatError
from surefoot.errors import DamagedError, PathError
from surefoot.protection.mirror import plans, records, trees
from surefoot.protection.mirror.records import ASIDE, INCOMING, RECORDS, Entry, Record, Version
from surefoot.storage import Store, files, find, local, read_bytes, write_bytes
from surefoot.storage.local import LocalStore
from surefoot.storage.pinning import ChangedError

Source = Callable[[], Iterable["bytes | memoryview"]]

_RECORD = re.compile(r"([0-9]{8,18})\.json")


class OvertakenError(Exception):
    """Another process has written a record since this one loaded the mirror."""


class Remote:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.record, self.number = Record.new(), 0
        self.recorded_at = 0.0  # by the storage's clock, when the record was loaded
        self._numbers: list[int] = []
        self._is_loaded = False
        self.as_it_is = f"To take its files as they are, delete {quoted(store.locate(RECORDS))}."

    def refresh(self) -> None:
        """Loads the newest record, if there is a new one, and ends the work that it has begun."""
        record = self.record
        is_under_way = record.pending or record.staged or record.garbage
        if self._is_loaded and not is_under_way and self._is_current():
            return
        self._load()
        if self.record.pending:
            self._end_pending()
        if self.record.staged or self.record.garbage:
            self._go_on({})
        if litter := self.store.list(INCOMING):
            self.commit(self.record)  # A writer that is still alive must not commit these now.
            for name in litter:
                self.store.delete(f"{INCOMING}/{name}")
        self._is_loaded = True

    def _listed(self) -> list[int]:
        found = map(_RECORD.fullmatch, self.store.list(RECORDS))
        return sorted(int(match[1]) for match in found if match)

    def _is_current(self) -> bool:
        if not self.number:
            return not self._listed()
        own, later = (find(self.store, _path(self.number + n)) for n in (0, 1))
        return bool(own and not later)

    def _load(self) -> None:
        store, self._is_loaded = self.store, False
        if isinstance(store, LocalStore) and store.is_folder(RECORDS):
            store.all_names(RECORDS)  # A listing that lags would show an old record as the newest.
        self._numbers = self._listed()
        self.number = max(self._numbers, default=0)
        for number in reversed(self._numbers):
            with contextlib.suppress(MalformedError):  # Nothing is done until a record is whole.
                return self._read(_path(number))
        if self.number > 1:
            path = store.locate(_path(self.number))
            reason = f"The mirror's record {quoted(path)} is damaged, and so is any before it."
            raise DamagedError(reason, path=path, remedy=self.as_it_is)
        self.record = Record.new()

    def _read(self, name: str) -> None:
        path = self.store.locate(name)
        try:
            info = self.store.stat(name)
            data = read_bytes(self.store, name, 0, min(info.size, records.LARGEST))
            self.record, self.recorded_at = records.decode_record(data), info.modified
        except FileNotFoundError:
            raise OvertakenError from None
        except NewerFormatError as error:
            reason = f"Cannot read {quoted(path)}: {error}."
            raise PathError(reason, path=path, remedy="Upgrade Surefoot.") from None
        except records.UnsafeError as error:
            reason = f"Cannot use {quoted(path)}: {error}."
            raise PathError(reason, path=path, remedy=self.as_it_is) from None
        for name in {*self.record.pending, *self.record.staged, *self.record.garbage}:
            require_inside(self.store, name)

    def _require_current(self) -> None:
        if not self._is_current():
            raise OvertakenError

    def commit(self, record: Record) -> None:
        self._require_current()
        was_loaded, self._is_loaded = self._is_loaded, False  # A write that fails may yet arrive.
        try:
            write_bytes(self.store, _path(self.number + 1), records.encode(record))
        except FileExistsError:
            raise OvertakenError from None
        self.record, self.number, self._is_loaded = record, self.number + 1, was_loaded
        self._numbers.append(self.number)
        with contextlib.suppress(OSError):
            while len(self._numbers) > 2:
                self.store.delete(_path(self._numbers[0]))
                del self._numbers[0]

    def version_of(self, name: str) -> Version | None:
        try:
            return trees.version_of(trees.chunks(self.store, name))
        except FileNotFoundError:
            return None

    def send(
        self, entries: Mapping[str, Entry], sources: Mapping[str, Source], gone: Sequence[str]
    ) -> None:
        """Adds or replaces these files, and removes those that are `gone`, all or none."""
        names = plans.in_order(entries)
        self._clear([*names, *gone])
        replacing = [name for name in names if name in self.record.files]
        staged = names
        if self.store.is_remote:  # An object appears whole, and moving one means sending it again.
            seals = [name for name in names if plans.is_seal(name) and (replacing or gone)]
            staged = plans.in_order({*replacing, *seals}) if seals or len(replacing) > 1 else []
        direct = sorted((name for name in names if name not in staged), key=replacing.__contains__)
        hidden = {name: os.urandom(8).hex() for name in staged}
        try:
            if direct:
                self.commit(self.record._replace(pending=dict(entries)))
            for name in [*direct, *staged]:
                entry, path = (
                    entries[name],
                    f"{INCOMING}/{hidden[name]}" if name in hidden else name,
                )
                write = self.store.create if name in hidden else self.store.replace
                with write(path, entry.version.size) as sink:
                    for part in trees.checked(sources[name](), entry.version):
                        sink.write(part)
                    if name in replacing:
                        self._require_current()
                if not self.store.is_remote:  # Some libraries take the last written for the latest.
                    files.set_modified(self.store.locate(path), entry.modified)
            self.commit(self._with(entries, gone)._replace(staged=hidden))
        except BaseException:
            self._is_loaded = False
            raise
        if hidden or gone:
            self._go_on(sources)

    def _with(self, entries: Mapping[str, Entry], gone: Sequence[str] = ()) -> Record:
        record, settled = self.record, {*gone, *entries}
        kept = {name: entry for name, entry in record.files.items() if name not in settled}
        lost = [name for name in record.lost if name not in settled]
        return Record(record.mirror, {**kept, **entries}, lost, {}, {}, [*gone])

    def _clear(self, names: Sequence[str]) -> None:
        """A file that no copier put there may be somebody's work, so it is never written over."""
        for name in names:
            require_inside(self.store, name)
            entry, found = self.record.files.get(name), find(self.store, name)
            is_known = entry and found and entry.version.size == found.size
            if found and (not is_known or name in self.record.lost):
                set_aside(self.store, name, "is not what was last copied there")

    def _end_pending(self) -> None:
        record = self.record
        if all(self.version_of(name) == entry.version for name, entry in record.pending.items()):
            return self.commit(self._with(record.pending))
        self.commit(self._with({}, [name for name in record.pending if name not in record.files]))

    def _go_on(self, sources: Mapping[str, Source]) -> None:
        record, lost = self.record, {*self.record.lost}
        for name in plans.in_order(record.staged):
            hidden, version = f"{INCOMING}/{record.staged[name]}", record.files[name].version
            try:
                if find(self.store, hidden):
                    move(self.store, hidden, name, version, sources.get(name))
            except trees.MismatchedError:
                lost.add(name)
        remove(self.store, record.garbage)
        self.commit(record._replace(staged={}, garbage=[], lost=sorted(lost)))
        with contextlib.suppress(OSError):
            self.store.remove_folder(INCOMING)


def _path(number: int) -> str:
    return f"{RECORDS}/{number:08}.json"


def _folders_above(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[:count]) for count in range(len(parts) - 1, 0, -1)]


def require_inside(store: Store, name: str) -> None:
    """Raises `PathError` unless that name can be written, without leaving the folder."""
    if not store.allows(name) or (store.is_remote and not name.isprintable()):
        problem, remedy = "no file there can have that name", "Rename the file."
    elif link := next(filter(store.is_link, _folders_above(name)), None):
        problem = f"{quoted(link)} is a link, which may lead out of the folder"
        remedy = "Put a folder in the link's place."
    elif (found := not store.is_remote and find(store, name)) and found.is_folder:
        problem, remedy = "a folder has that name", "Move the folder away."
    else:
        return
    reason = f"Cannot copy {quoted(name)} into {quoted(store.locate())}: {problem}."
    raise PathError(reason, path=store.locate(), remedy=remedy)


def move(
    store: Store, old: str, new: str, version: Version | None = None, source: Source | None = None
) -> None:
    """Where nothing can be renamed, the bytes are copied, from `source` if it still has them."""
    if isinstance(store, LocalStore):
        store.make_folders(posixpath.dirname(new))
        try:
            return store.rename(old, new, flush=True)
        except OSError as error:
            if not local.cannot_rename(error):
                raise

    def copy(parts: Iterable[bytes | memoryview]) -> None:
        with store.replace(new, store.stat(old).size) as sink:
            for part in trees.checked(parts, version) if version else parts:
                sink.write(part)

    try:
        copy(source() if source else trees.chunks(store, old))
    except (trees.MismatchedError, ChangedError):
        if not source:
            raise
        copy(trees.chunks(store, old))
    store.delete(old)


def set_aside(store: Store, name: str, why: str) -> None:
    aside = f"{ASIDE}/{os.urandom(4).hex()}/{name}"
    move(store, name, aside)
    log.warning(
        "%s %s. It is kept at %s.", quoted(store.locate(name)), why, quoted(store.locate(aside))
    )


def remove(store: Store, names: Sequence[str]) -> None:
    """A seal goes last, so that what a kill leaves of a set is never taken for whole."""
    for name in plans.in_order(names):
        store.delete(name)
    for folder in sorted({each for name in names for each in _folders_above(name)}, reverse=True):
        with contextlib.suppress(OSError):
            store.remove_folder(folder)
