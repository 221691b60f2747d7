"""Copies the local folder to the mirror, a generation at a time."""

from __future__ import annotations

import posixpath

from surefoot.codec.seal import SEAL
from surefoot.formats import seals
from surefoot.protection.disposal import mirrored
from surefoot.protection.mirror import plans, records, trees
from surefoot.protection.mirror.folder import Folder
from surefoot.protection.mirror.instants import Instants
from surefoot.protection.mirror.records import OWN, Base, Entry, Version
from surefoot.protection.mirror.remote import Remote
from surefoot.protection.mirror.trees import Kind, Tree
from surefoot.runtime import clock, waits
from surefoot.runtime.logging import log
from surefoot.runtime.wording import quoted, some
from surefoot.storage import pinned_files
from surefoot.storage.pinned_files import ChangedError, Pins


class Copier:
    def __init__(self, folder: Folder, mirror: Remote, owner: int = 0) -> None:
        self._folder, self._store, self.mirror = folder, folder.store, mirror
        self.instants = Instants(folder, owner)
        self._logs_due = clock.monotonic() + waits.MIRROR_LOG
        self._rival = mirror.number, 0.0  # a record of work under way, and until when it may be
        self._tried: dict[str, pinned_files.Stamp] = {}  # the last that were read, sent or not
        self._said: set[str] = set()
        self.files = self.bytes = 0  # that were copied
        self.problem = ""  # why a file was last left out

    def behind(self) -> list[str]:
        return sorted(self._folder.changed(self.instants.tree))

    def warn(self, problem: str) -> None:
        self.problem = problem
        if problem not in self._said:
            self._said.add(problem)
            log.warning("%s", problem)

    def copy(self, *, is_last: bool = False) -> None:
        """Sends the folder if this is an instant for it, and else its logs if they are due."""
        instants, folder = self.instants, self._folder
        is_whole = instants.look(is_last=is_last)
        if names := instants.tree.passed_over:
            self.warn(f"{quoted(names[0])} is not mirrored: it leads out, or cannot be read.")
            self.problem = ""
        is_due = is_last or clock.monotonic() >= self._logs_due
        is_news = any(self._tried.get(n) != instants.tree.files[n] for n in instants.changed)
        if not (instants.changed and (is_due or (is_whole and is_news))):
            return
        self._logs_due = clock.monotonic() + waits.MIRROR_LOG
        self.mirror.refresh()
        base = folder.base.against(self.mirror.record, self.mirror.number)
        there = self.mirror.record.generation()

        def wanted(tree: Tree) -> set[str]:
            return {
                name
                for name, found in tree.files.items()
                if (is_whole or instants.is_log(name))
                and (found != base.stamps.get(name) or base.files.get(name) != there.get(name))
            }

        try:
            pins = instants.pin(wanted, is_whole=is_whole, is_last=is_last)
        except ChangedError:
            self.problem = "Something is still writing to the folder."
            return
        with pins:
            tried = {name: instants.tree.files[name] for name in wanted(instants.tree)}
            try:
                self._send(self._read({*tried}, pins, base), base, pins, is_last)
            except ChangedError:
                instants.volatile |= {n for n in tried if n in pins and pins.was_written_into(n)}
                self.problem = "Something is still writing to the folder."
                if pins.gave_way:
                    self.warn(
                        "The local disk is nearly full, so a copy to the mirror was given up."
                    )
            else:
                self._tried = tried

    def _read(self, names: set[str], pins: Pins, base: Base) -> plans.Instant:
        tree, there = self.instants.tree, self.mirror.record.generation()
        taken, doubted, saved = {}, set(), set()
        for name in names:
            found, is_log = tree.files[name], self.instants.is_log(name)
            if not self._can_take(name, pins, base):
                doubted |= set() if is_log else {name}
                continue
            version = (
                Version(0, 0, found.link) if found.link else records.version_of(pins.chunks(name))
            )
            taken[name] = Entry(version, found.modified, None if found.link else found.permissions)
            if not (is_log or found.link):
                if pins.was_written_into(name):
                    raise ChangedError
                if version.size and version not in (base.files.get(name), there.get(name)):
                    saved.add(name)
        gone = {
            name
            for name in base.files.keys() - tree.files.keys()
            if not tree.is_unfinished(name) and self._is_deleted(name)
        }
        doubted |= self._unlike_their_seals(taken)
        return plans.Instant(base.files, taken, saved, doubted, gone, self._folder.spared)

    def _is_deleted(self, name: str) -> bool:
        """A listing may lag, so the name itself is looked at."""
        tree = self.instants.tree
        found = name not in tree.deleted and pinned_files.stamp(self._store, name)
        return not found or found.is_folder

    def _can_take(self, name: str, pins: Pins, base: Base) -> bool:
        store, old = self.mirror.store, base.files.get(name)
        is_open = name in self.instants.streams and name not in self.instants.inherited
        if not store.allows(name) or (store.is_remote and not name.isprintable()):
            self.warn(f"No file in the mirror can have the name {quoted(name)}. Rename it.")
        elif name not in pins:
            if self.instants.tree.files[name].link:
                return True
            if name in pins.refused:
                self.warn(f"{quoted(self._store.locate(name))} may not be read. Check its mode.")
        elif old and is_open and trees.may_be_checkpoint(name):
            # Unless it has only grown, it may be a slow save that is half-way over a whole one.
            if records.version_of(pins.chunks(name, old.size)) == old:
                return True
            self.problem = "Something is still writing to the folder."
        else:
            return True
        return False

    def _unlike_their_seals(self, taken: dict[str, Entry]) -> set[str]:
        """A sealed file that is absent is no damage: the script may have deleted it on purpose."""
        found = set()
        for folder in {posixpath.dirname(n) for n in self.instants.tree.files if n.endswith(SEAL)}:
            seal = posixpath.join(folder, SEAL) in taken and seals.read_seal(
                self._store.child(folder)
            )
            for base, sealed in seal.files.items() if seal else ():
                entry = taken.get(name := posixpath.join(folder, base))
                differs = entry and entry.version != Version(sealed.size, sealed.crc32c)
                if differs and trees.may_be_checkpoint(name):
                    found.add(name)
        return self._still_there(found)

    def _cut_short(self, instant: plans.Instant) -> set[str]:
        names = (
            n for n, e in instant.taken.items() if not (e.version.link or self.instants.is_log(n))
        )
        checkpoints = (name for name in names if trees.kind(name) == Kind.CHECKPOINT)
        return self._still_there(
            {n for n in checkpoints if trees.is_whole(self._store, n) is False}
        )

    def _still_there(self, names: set[str]) -> set[str]:
        """These were judged by name, which says nothing of a pin once the name is saved over."""
        files = self.instants.tree.files
        return {n for n in names if pinned_files.stamp(self._store, n, follow=True) == files[n]}

    def _send(self, instant: plans.Instant, base: Base, pins: Pins, is_last: bool) -> None:
        mirror = self.mirror
        if not is_last and self._must_wait(instant):
            return
        if (
            instant.is_save()
            and mirror.record.owner > mirror.run
            and instant.has_rival(mirror.record)
        ):
            self.mirror = Remote(mirror.store.child(mirrored.new_shelf(mirror.store)), mirror.run)
            where, shelf = (quoted(each.store.locate()) for each in (mirror, self.mirror))
            log.warning("A later run has saved to %s, so this one's saves go to %s.", where, shelf)
            pins.close()
            return self.copy(is_last=is_last)
        mirror.settle()
        there = mirror.record.generation()
        torn = self._cut_short(instant)
        spoiling = [
            n for n in sorted(torn & there.keys()) if trees.is_whole(mirror.store, n) is not False
        ]
        if spoiling:
            self.warn(f"{some(spoiling)} is cut short or damaged. The mirror keeps the one before.")
            if is_last:  # It was a kill, and the generation before it is the better one to resume.
                return
        instant.doubted.update(spoiling, torn - there.keys())
        plan = plans.generation(mirror.record, mirror.number, mirror.run, instant, is_last=is_last)
        now = plan.generation()
        agreed = {n: e.version for n, e in instant.taken.items() if now.get(n) == e.version}
        sent = {name: version for name, version in agreed.items() if there.get(name) != version}
        if plan != mirror.record:
            self._folder.remember(base._replace(sent=sent))
            mirror.send(plan, [name for name, version in sent.items() if not version.link], pins)
            self.files += len(sent)
            self.bytes += sum(version.size for version in sent.values())
        for name in agreed.keys() - sent.keys():
            if (entry := plan.files[name]).state == OWN and entry.mode:
                pinned_files.dress(mirror.store, name, entry.mode | 0o600)
        self._folder.spared -= agreed.keys()
        dropped = instant.gone - now.keys()
        stamps = base.stamps | {name: self.instants.tree.files[name] for name in agreed}
        files = {n: v for n, v in (base.files | agreed).items() if n not in dropped}
        stamps = {name: each for name, each in stamps.items() if name not in dropped}
        self._folder.remember(Base(plan.mirror, mirror.number, files, stamps, {}))

    def _must_wait(self, instant: plans.Instant) -> bool:
        """A record makes another run begin its upload again, which only a later run's save may."""
        mirror, writer = self.mirror, self.mirror.record.writer
        if writer in ("", mirror.run) or (instant.is_save() and writer < mirror.run):
            return False
        if self._rival[0] != mirror.number:
            self._rival = mirror.number, clock.monotonic() + waits.MIRROR_RIVAL
        return clock.monotonic() < self._rival[1]
