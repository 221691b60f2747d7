"""Copies what the script has published, and drops what it has pruned."""

import contextlib
import time

from surefoot._logging import log
from surefoot._text import cause, quoted, remedy, some
from surefoot.codec.seal import UNSEALED
from surefoot.errors import DamagedError, PathError, SurefootError
from surefoot.formats import seals
from surefoot.protection.mirror import plans, remote, trees
from surefoot.protection.mirror.folder import Folder
from surefoot.protection.mirror.plans import Kind
from surefoot.protection.mirror.records import INCOMING, Entry, Version
from surefoot.protection.mirror.remote import Remote
from surefoot.storage import FileInfo, outages, pinning
from surefoot.storage.pinning import ChangedError

LOG_SECONDS = 30.0  # between copies of a log that grows
_SETTLING_SECONDS = 3.0  # that files which keep changing wait for a pause
_SAVING_SECONDS = 30.0  # that they wait for a file beside them, which may be of the same save
_RETRY_SECONDS = 30.0  # after a failure that is no outage
_OVERDUE_SECONDS = 60.0


class Copier:
    def __init__(self, folder: Folder, mirror: Remote, owner: int = 0) -> None:
        """`owner` is the process whose end is waited for. What it has open by then is final."""
        self._folder, self._store, self._mirror, self._owner = folder, folder.store, mirror, owner
        self._tree = folder.look()
        self._seen: dict[str, FileInfo] = {}  # at the look before this one
        self._changed_since: dict[str, float] = {}
        self._gone_since: dict[str, float] = {}
        self._failed: dict[str, tuple[FileInfo | None, float]] = {}
        self._said: set[str] = set()
        self._gone_at_once: set[str] = set()  # as if the folder had been emptied, and not pruned
        self._is_saving = False
        self.copied: dict[str, int] = {"files": 0, "bytes": 0}
        self.problem = ""  # the last that was no outage

    def copy(self, *, is_last: bool = False, ended_well: bool = False) -> bool:
        """Copies the most urgent batch that is ready, or else drops. Returns whether to go on."""
        changed = self._look(is_last)
        ready = self._ready(changed, is_last)
        if not (ready or self._gone_since):
            return False
        self._is_saving = any(self._kind(name) == Kind.CHECKPOINT for name in changed)
        if not ready:
            return self._drop(is_last, ended_well)
        if self._gone_since:  # A slow mirror always has something waiting, and would fill up.
            self._drop(False, ended_well=False)
        for batch in plans.batches(ready, self._tree.files, self._tree.units):
            if self._attempt(batch, is_last):
                return True
        return is_last

    def behind(self) -> list[str]:
        """The files that the mirror lacked at the last look."""
        changed = plans.changed(self._tree.files, self._folder.base)
        return sorted(changed - self._being_written(changed, is_last=True))

    def look_again(self) -> None:
        self._look(is_last=True)

    def try_again(self) -> None:
        self._failed.clear()

    def _kind(self, name: str) -> Kind:
        return plans.kind(name, self._tree.units[name])

    def _look(self, is_last: bool) -> set[str]:
        self._seen = self._tree.files
        tree = self._tree = self._folder.look(recover=is_last)
        base, now = self._folder.base, time.monotonic()
        changed = plans.changed(tree.files, base)
        self._folder.spared -= tree.files.keys()
        absent = base.files.keys() - tree.files.keys() - self._folder.spared
        gone = [name for name in absent if not tree.is_unsealed(name)]
        self._gone_at_once &= absent
        if len(gone) > 1 and base.files.keys().isdisjoint(tree.files):
            self._gone_at_once |= absent
        self._changed_since = {name: self._changed_since.get(name, now) for name in changed}
        self._gone_since = {name: self._gone_since.get(name, now) for name in gone}
        if tree.linked and "links" not in self._said:
            self._said.add("links")
            log.warning("Links to folders, such as %s, are not mirrored.", quoted(tree.linked[0]))
        return changed

    def _ready(self, changed: set[str], is_last: bool) -> set[str]:
        tree, now = self._tree, time.monotonic()

        def has_failed(name: str) -> bool:
            info, moment = self._failed.get(name, (None, None))
            if moment is None or not (is_last or info == tree.files[name]):
                return False
            return is_last or now < moment + _RETRY_SECONDS

        ready = {name for name in changed if not has_failed(name)}
        if not is_last:
            waited = {name: now - self._changed_since[name] for name in ready}
            logs = {name for name in ready if self._kind(name) == Kind.LOG}
            unsettled = {
                _folder_of(name)
                for name in ready - logs
                if (self._seen.get(name) != tree.files[name] and waited[name] < _SETTLING_SECONDS)
                or (_folder_of(name) in tree.staging and waited[name] < _SAVING_SECONDS)
            }
            ready = {
                name
                for name in ready
                if (
                    waited[name] >= LOG_SECONDS
                    if name in logs
                    else _folder_of(name) not in unsettled
                )
                or tree.units[name] in tree.seals  # A seal says that its files are finished.
            }
        held_up = {tree.units[name] for name in self._being_written(ready, is_last)}
        held_up |= {tree.units[name] for name in changed - ready}
        return {name for name in ready if tree.units[name] not in held_up}

    def _being_written(self, names: set[str], is_last: bool) -> set[str]:
        paths = {self._store.locate(n): n for n in names if self._kind(n) != Kind.LOG}
        found = pinning.being_written(paths, but_by=self._owner if is_last else 0)
        return {paths[path] for path in found}

    def _refresh(self) -> set[str]:
        """Returns the logs that another machine is writing to the mirror."""
        mirror = self._mirror
        mirror.refresh()
        record = mirror.record
        base = plans.rebased(self._folder.base, record, mirror.number)
        theirs = {n for n, entry in record.files.items() if base.files.get(n) != entry.version}
        if saves := sorted(n for n in theirs if plans.kind(n, record.files[n].unit) != Kind.LOG):
            where = mirror.store.locate()
            raise PathError(
                f"Another run has since copied {some(saves)} to the mirror {quoted(where)}.",
                path=where,
                remedy="Give each run, and each machine of a run, a mirror of its own.",
            )
        files = {name: version for name, version in base.files.items() if name in record.files}
        whole = files.keys() - {*record.lost}
        modified = {name: moment for name, moment in base.modified.items() if name in whole}
        self._folder.remember(base._replace(files=files, modified=modified))
        return theirs

    def _attempt(self, batch: list[str], is_last: bool) -> bool:
        """Whether any of the files arrived."""
        try:
            with contextlib.ExitStack() as closing:
                return self._send(batch, closing)
        except (ChangedError, trees.MismatchedError):
            if is_last:
                self._fail(batch, "Something is still writing to the folder.")
        except (OSError, SurefootError) as error:
            if outages.is_outage(error):
                raise
            self._fail(batch, explained(error, self._mirror.store.locate()))
        return False

    def _fail(self, names: list[str], problem: str) -> None:
        now, self.problem = time.monotonic(), problem
        self._failed |= {name: (self._tree.files.get(name), now) for name in names}
        if problem not in self._said:
            self._said.add(problem)
            log.warning("Could not copy %s to the mirror. %s", some(names), problem)

    def _send(self, batch: list[str], closing: contextlib.ExitStack) -> bool:
        tree, mirror = self._tree, self._mirror
        theirs = self._refresh()
        if not self._changed_since.keys() >= plans.changed(tree.files, self._folder.base):
            return True  # The mirror has lost files, so the batches are planned again.
        record = mirror.record
        pinned: dict[str, pinning.Pinned] = {}
        versions: dict[str, Version] = {}
        gone: list[str] = []
        # All are opened before any is read, so that they are of one save.
        groups = plans.grouped(batch, tree.units)
        for unit, names in list(groups.items()):
            try:
                if theirs.intersection(names):
                    raise PathError("Another run is writing the same log to it.")
                for name in names:
                    remote.require_inside(mirror.store, name)
                self._require_whole(unit, names)
                pinned |= {
                    name: pinning.Pinned(self._store.locate(name), closing) for name in names
                }
            except (PermissionError, SurefootError) as error:
                if outages.is_outage(error):
                    raise
                self._fail(groups.pop(unit), explained(error, mirror.store.locate()))
        for name, file in pinned.items():
            versions[name] = trees.version_of(file.chunks())
            if self._kind(name) != Kind.LOG and file.was_written_into():
                raise ChangedError
        for unit in groups.keys() & tree.seals.keys():
            self._require_sealed(unit, {name: versions[name] for name in groups[unit]})
            if any(pinned[name].info != tree.files[name] for name in groups[unit]):
                raise ChangedError
            if unit in versions:  # A set that is saved again may have fewer files.
                gone += [
                    n
                    for n in self._gone_since
                    if n in record.files and record.files[n].unit == unit
                ]

        there = {name: v for name, v in record.versions().items() if name not in record.lost}
        entries = {
            name: Entry(version, pinned[name].info.modified, tree.units[name], there.get(name))
            for name, version in versions.items()
            if version != there.get(name)
        }
        base = self._folder.base
        if entries:
            self._folder.remember(base._replace(sent={name: versions[name] for name in entries}))
            mirror.send(entries, {name: pinned[name].chunks for name in entries}, gone)
            self.copied["files"] += len(entries)
            self.copied["bytes"] += sum(entry.version.size for entry in entries.values())
        modified = base.modified | {name: file.info.modified for name, file in pinned.items()}
        base = base._replace(number=mirror.number, files=base.files | versions, modified=modified)
        self._folder.remember(base)
        for name in versions:
            del self._changed_since[name]
        return bool(versions)

    def _require_whole(self, unit: str, names: list[str]) -> None:
        """What is cut short, or lacks a file, never replaces what the mirror has."""
        store, record = self._store, self._mirror.record
        replacing = [n for n in names if n in record.files and n not in record.lost]
        if unit in self._tree.seals:
            if unit in replacing and not self._tree.is_complete(unit):
                seals.in_force(store.child(_folder_of(unit)))
            return
        for name in replacing:
            try:
                if self._kind(name) == Kind.LOG or not trees.would_spoil(
                    store, self._mirror.store, name
                ):
                    continue
            except FileNotFoundError:
                raise ChangedError from None
            if store.find(name) != self._tree.files[name]:
                raise ChangedError
            reason = f"{quoted(store.locate(name))} is cut short or damaged."
            raise DamagedError(reason, remedy="The mirror keeps the version before it.")

    def _require_sealed(self, unit: str, versions: dict[str, Version]) -> None:
        folder, sealed = self._store.child(_folder_of(unit)), self._tree.seals[unit]
        if folder.find(UNSEALED):
            raise ChangedError
        members = self._tree.members(unit, sealed)
        if any(version != members.get(name, version) for name, version in versions.items()):
            try:
                if seal := seals.in_force(folder):  # An edited text file is no damage.
                    seals.verify(folder, seal)
            except DamagedError:
                if folder.find(UNSEALED) or self._store.find(unit) != self._tree.files[unit]:
                    raise ChangedError from None
                raise

    def _drop(self, is_last: bool, ended_well: bool) -> bool:
        # A folder that is being deleted must not pass for one that was pruned, so two looks agree.
        if not all(name in self._tree.files for name in self._seen) and not self._is_saving:
            if is_last:
                time.sleep(0.1)
            return is_last
        if (
            self._droppable(ended_well)
            or self._gone_since.keys() - self._mirror.record.files.keys()
        ):
            try:
                self._refresh()
                if names := self._droppable(ended_well):
                    self._mirror.send({}, {}, names)
                    self._failed.clear()  # There may be room now.
                    self._refresh()
            except (OSError, SurefootError) as error:
                if outages.is_outage(error) and not is_last:
                    raise
                if (problem := explained(error, self._mirror.store.locate())) not in self._said:
                    self._said.add(problem)
                    log.warning("Could not prune the mirror. %s", problem)
        return False

    def _droppable(self, ended_well: bool) -> list[str]:
        tree, record, now = self._tree, self._mirror.record, time.monotonic()
        whole = set(filter(tree.is_complete, {*tree.units.values()}))
        here = tree.files.keys() - self._changed_since.keys() - {*record.lost}
        arrived = {n: e for n, e in record.files.items() if n in here and tree.units[n] in whole}
        gone = {name: record.files[name] for name in self._gone_since.keys() & record.files.keys()}
        overdue = {n for n in gone if ended_well or now > self._gone_since[n] + _OVERDUE_SECONDS}

        def is_loose(name: str) -> bool:
            return not (self._is_saving or name in self._gone_at_once)

        if self._gone_at_once and not tree.files:
            return []
        return plans.droppable(gone, arrived, overdue, is_loose)


def _folder_of(name: str) -> str:
    return name.rpartition("/")[0]


def explained(error: BaseException, where: str) -> str:
    if isinstance(error, SurefootError):
        return str(error)
    path = getattr(error, "filename", None)
    path = path if isinstance(path, str) and INCOMING not in path else where
    advice = remedy(error, "Check its space, its permissions and its connection.")
    return f"Cannot use {quoted(path)}: {cause(error)}. {advice}"
