"""Before the script starts, brings back what the local folder lacks or has an older version of."""

import contextlib
import errno
import os

from surefoot._logging import log
from surefoot._text import byte_size, counted, quoted, some
from surefoot._zipping import zip_exactly
from surefoot.errors import DamagedError, PathError
from surefoot.formats import seals
from surefoot.protection.mirror import plans, remote, trees
from surefoot.protection.mirror.folder import Folder
from surefoot.protection.mirror.plans import Kind
from surefoot.protection.mirror.records import BASE, INCOMING, Base, Entry, Version
from surefoot.protection.mirror.remote import Remote
from surefoot.protection.sets import seal as sealing
from surefoot.storage import files, find, local, pinning, retry
from surefoot.storage.explaining import explain
from surefoot.storage.local import LocalStore
from surefoot.storage.protocol import failure


class _MismatchedFileError(Exception):
    pass


def restore(folder: Folder, mirror: Remote) -> None:
    """Raises if both sides have changed, and then neither has lost anything."""
    if isinstance(mirror.store, LocalStore):
        _refuse_bare_mount_point(folder, mirror.store)
        mirror.store.make_folders("")
        mirror.store.all_names()
    else:
        mirror.store.now()  # This proves that it can be written to.
    doubted: set[str] = set()
    while True:
        try:
            return _Restoration(folder, mirror).run(doubted)
        except _MismatchedFileError as error:
            if (name := error.args[0]) in doubted:
                path = mirror.store.locate(name)
                reason = f"{quoted(path)} is different each time that it is read."
                remedy = "Stop whatever is writing to it, and check its disk or connection."
                raise DamagedError(reason, path=path, remedy=remedy) from None
            doubted.add(name)


def _refuse_bare_mount_point(folder: Folder, store: LocalStore) -> None:
    """The system knows only the usual mount points, but an earlier run has seen this one."""
    folder.look()
    path = store.locate()
    mount = local.SYSTEM.mount_of(local.SYSTEM.resolve(path)).point
    earlier_path, earlier, *_ = *folder.base.place, "", ""
    if earlier_path == path and len(earlier) > len(mount) and not store.list():
        raise failure(
            errno.ENOTCONN,
            f"The storage that was mounted at {quoted(earlier)} is no longer there",
            "Mount it again or, if the mirror is now meant to be a plain folder, delete "
            f"{quoted(folder.store.locate(BASE))}.",
        )
    folder.place = path, mount


class _Restoration:
    def __init__(self, folder: Folder, mirror: Remote) -> None:
        self._folder, self._store, self._mirror = folder, folder.store, mirror
        mirror.refresh()
        self._tree = folder.look(recover=True)
        self._base = plans.rebased(folder.base, mirror.record, mirror.number)
        self._found = trees.Tree(mirror.store)
        self._here: dict[str, Version | None] = {}
        self._known = dict(self._base.files)
        changed = plans.changed(self._tree.files, self._base)
        named = {*self._known, *mirror.record.files, *self._found.files}
        for name in self._tree.files:
            if name not in changed:
                self._here[name] = self._known[name]
            elif name not in named:
                self._here[name] = None
            else:
                with contextlib.suppress(FileNotFoundError):  # Another rank's script is running.
                    self._here[name] = version = trees.version_of(trees.chunks(self._store, name))
                    if version == self._base.fetched.get(name):
                        self._known[name] = version

    def run(self, doubted: set[str]) -> None:
        mirror, here, tree = self._mirror, self._here, self._tree
        missing = self._inspect(doubted)
        there = mirror.record.versions()
        spoilt = [name for name in here.keys() & there.keys() if self._is_cut_short(name)]
        for name in spoilt:
            del here[name]
        plan = plans.start(here, tree.units, self._known, mirror.record)
        if plan.ours:
            raise self._conflict(plan)
        for unit, names in plan.passed_over.items():
            self._pass_over(unit, names, missing)
        # A set that was being saved or pruned here is left, unless the mirror has a later one.
        fetch = [
            n for n in plan.fetch if not (tree.is_unsealed(n) and there[n] == self._known.get(n))
        ]
        for name in fetch:
            remote.require_inside(self._store, name)
        for name in spoilt:
            remote.set_aside(self._store, name, "is cut short, and the mirror's is whole")
        fetch += self._settle_logs(plan.rival_logs)
        self._fetch(fetch)
        remote.remove(self._store, plan.stale)

        modified = {n: tree.files[n].modified for n, v in here.items() if v and v == there.get(n)}
        modified |= {name: self._store.stat(name).modified for name in fetch}
        for name in mirror.record.lost:
            modified.pop(name, None)
        base = Base(mirror.record.mirror, mirror.number, mirror.record.versions(), modified, {}, {})
        self._folder.remember(base)
        if fetch:
            size = byte_size(sum(there[name].size for name in fetch))
            what, where = counted(len(fetch), "file"), quoted(mirror.store.locate())
            log.warning("brought back %s (%s) from %s.", what, size, where)
        if plan.stale:
            log.warning("deleted %s, which a later run has pruned.", some(plan.stale))

    def _inspect(self, doubted: set[str]) -> set[str]:
        """Makes the record true of what is in the mirror. Returns the files that are not there."""
        mirror, found, missing = self._mirror, self._found, set()
        entries, lost = dict(mirror.record.files), set()
        for name in sorted(entries.keys() | found.files.keys()):
            entry, info = entries.get(name), found.files.get(name) or find(mirror.store, name)
            is_untouched = info and info.modified <= mirror.recorded_at and name not in doubted
            was_lost = name in mirror.record.lost
            if entry and info and is_untouched and info.size == entry.version.size and not was_lost:
                continue
            if not (info and (version := mirror.version_of(name))):
                missing.add(name)
            elif not entry:
                entries[name] = Entry(version, info.modified, found.units[name])
                continue
            elif version == entry.version:
                continue
            elif self._may_stand(name, entry, version):
                entries[name] = entry._replace(version=version, earlier=None)
                continue
            if entry:
                lost.add(name)
        self._was_lost = set(mirror.record.lost)
        if (record := mirror.record._replace(files=entries, lost=sorted(lost))) != mirror.record:
            mirror.commit(record)
        return missing

    def _may_stand(self, name: str, entry: Entry, version: Version) -> bool:
        """Whether a file that is not the one recorded is good to use all the same."""
        store, here = self._mirror.store, self._here.get(name)
        has_better = here == entry.version or (here and self._known.get(name) == entry.version)
        if version == entry.earlier:
            why, stands = "is one save older than recorded", entry.unit == name and not has_better
        elif name.endswith(".json"):
            why, stands = "has been edited", bool(trees.is_complete(store, name))
        else:
            why, stands = "has changed", plans.kind(name, entry.unit) == Kind.LOG and not has_better
        if stands:
            log.warning("%s %s, and is taken as it is.", quoted(store.locate(name)), why)
        return stands

    def _is_cut_short(self, name: str) -> bool:
        record = self._mirror.record
        differs = self._here[name] not in (record.files[name].version, self._known.get(name))
        return (
            differs
            and name not in record.lost
            and plans.kind(name, self._tree.units[name]) != Kind.LOG
            and not plans.is_seal(self._tree.units[name])
            and not pinning.being_written([self._store.locate(name)])
            and trees.would_spoil(self._store, self._mirror.store, name)
        )

    def _conflict(self, plan: plans.Start) -> PathError:
        here, there = quoted(self._store.locate()), quoted(self._mirror.store.locate())
        ours, theirs = (self._shown(names) for names in (plan.ours, plan.theirs))
        return PathError(
            f"Both {here} and its mirror {there} have changed since they last agreed: {ours} here, "
            f"and {theirs} there.",
            path=self._store.locate(),
            remedy=f"To go on from the mirror, move {here} away. To go on from this machine, name "
            "a new mirror, or move those files out of this one.",
        )

    def _shown(self, names: list[str]) -> str:
        units = {**self._tree.units, **{n: e.unit for n, e in self._mirror.record.files.items()}}
        sets = (plans.is_seal(units[name]) and units[name].rpartition("/")[0] for name in names)
        return some([*dict.fromkeys(each or name for each, name in zip_exactly(sets, names))])

    def _pass_over(self, unit: str, names: list[str], missing: set[str]) -> None:
        mirror = self._mirror
        first = next(name for name in names if name in mirror.record.lost)
        path = mirror.store.locate(first)
        reason = f"{quoted(path)} {'is missing' if first in missing else 'fails its checksum'}."
        is_deleted = missing.issuperset(names)
        if not (is_deleted or plans.has_stand_in(unit, self._tree.units.values(), mirror.record)):
            raise DamagedError(
                f"The mirror has nothing whole to bring back as {self._shown(names)}: {reason}",
                path=path,
                remedy=f"To go on without it, move it out of the mirror. {mirror.as_it_is}",
            )
        if not (is_deleted and self._was_lost.issuperset(names)):
            log.warning("%s is not brought back: %s", self._shown(names), reason)

    def _settle_logs(self, names: list[str]) -> list[str]:
        """Keeps both versions of each, and returns those for which the mirror's takes the name."""
        mirror, why = self._mirror, "has changed both here and in the mirror"
        # A shell may have opened the log for this very run, and could not follow a new file.
        in_use = pinning.being_written([self._store.locate(name) for name in names])
        ours = [name for name in names if self._store.locate(name) in in_use]
        if ours:  # The next copy sets aside what is lost.
            mirror.commit(mirror.record._replace(lost=sorted({*mirror.record.lost, *ours})))
        theirs = [name for name in names if name not in ours]
        for name in theirs:
            remote.set_aside(self._store, name, why)
        return theirs

    def _fetch(self, names: list[str]) -> None:
        store, entries = self._store, self._mirror.record.files
        if store.find(INCOMING):
            store.remove_scratch(INCOMING)
        if not names:
            return
        try:
            store.make_folders(INCOMING)
            fetched = {name: entries[name].version for name in names}
            times = {n: t for n, t in self._base.modified.items() if n not in self._base.fetched}
            base = self._base._replace(files=self._known, modified=times, fetched=fetched)
            self._folder.remember(base)
            for group in plans.grouped(names, {n: entries[n].unit for n in names}).values():
                hidden = [self._download(name, entries[name]) for name in group]
                self._clear_unsealed(group)
                for path, name in zip_exactly(hidden, group):
                    remote.move(store, path, name)
        except OSError as error:
            if retry.is_full(error):
                advice = "Free some space, or mirror a folder on a larger disk."
                raise explain(
                    PathError, "Cannot bring files back to", store, "", error, advice
                ) from error
            raise
        finally:
            store.remove_scratch(INCOMING)

    def _download(self, name: str, entry: Entry) -> str:
        hidden = f"{INCOMING}/{os.urandom(8).hex()}"
        try:
            with self._store.create(hidden) as sink:
                for part in trees.checked(trees.chunks(self._mirror.store, name), entry.version):
                    sink.write(part)
        except (trees.MismatchedError, FileNotFoundError):
            raise _MismatchedFileError(name) from None
        with contextlib.suppress(OverflowError, ValueError):
            files.set_modified(self._store.locate(hidden), entry.modified)
        return hidden

    def _clear_unsealed(self, names: list[str]) -> None:
        """A first save that never finished here gives way to the one that finished elsewhere."""
        for folder in self._tree.unsealed:
            start, store = f"{folder}/".lstrip("/"), self._store.child(folder)
            if any(name.startswith(start) and self._tree.is_unsealed(name) for name in names):
                if not (marker := seals.read_unsealed(store)):
                    sealing.go_on(store)
                elif not sealing.is_being_written(store, marker):
                    sealing.go_back(store, marker)
                else:
                    reason = f"Another process is saving to {quoted(store.locate())}."
                    raise PathError(reason, path=store.locate(), remedy="Let it end first.")
