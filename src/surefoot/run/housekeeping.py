"""What follows a commit: the state file, pruning and sweeping. None of it can fail a save."""

import contextlib
from collections.abc import Collection, Iterator

from surefoot._logging import log
from surefoot._text import cause, quoted
from surefoot.codec import state_file
from surefoot.codec.manifest import Manifest
from surefoot.codec.wire import MalformedError
from surefoot.errors import DamagedError, PathError, SurefootError
from surefoot.run import commit, leases, names, reading
from surefoot.run.bundle_reader import BundleReader
from surefoot.run.checkpoint import Location
from surefoot.run.folder import Folder, Save
from surefoot.run.names import Name
from surefoot.run.pruning import Pruner
from surefoot.run.reports import Reports
from surefoot.run.retention import Keep
from surefoot.run.rivals import Rivals
from surefoot.storage import local, write_bytes

_STATE_FILE = "update the state file"
_DELETE = "delete"
_LOOK = "look through"
_FILES_PER_GLANCE = 20


class Housekeeper:
    def __init__(self, folder: Folder, writer: str, keep: Keep | None) -> None:
        self._store = folder.store
        self._writer = writer
        self._pruner = keep and Pruner(self._store, keep)
        self._reports = Reports(self._store)
        self.rivals = Rivals(folder, writer)
        self._damaged: set[str] = set()
        self._named: set[str] = set()  # by the state file, as last seen
        self._newest: tuple[Name, Manifest] | None = None
        self._glances_left = 0
        self._failing: set[str] = set()
        self._warned: set[str] = set()

    def note_damage(self, location: Location) -> None:
        """Keeps a checkpoint out of retention's count and hands, in later processes too."""
        if names.parse(location.prefix) and location.prefix not in self._damaged:
            self._damaged.add(location.prefix)
            with contextlib.suppress(OSError):
                write_bytes(self._store, names.private(names.DAMAGED + location.prefix), b"")

    def is_damaged(self, prefix: str) -> bool:
        return prefix in self._damaged

    def note_sound(self, location: Location) -> None:
        """Takes back a note of damage: someone has mended the checkpoint, or the fault passed."""
        if location.store.locate() == self._store.locate():
            self._damaged.discard(location.prefix)
            with contextlib.suppress(OSError):
                self._store.delete(names.private(names.DAMAGED + location.prefix))

    def before_first_save(self, folder: Folder) -> None:
        """Frees the room that killed writers left, lest a full disk keep every save from ending."""
        self.rivals.announce()
        with self._chore(_LOOK, ""):
            self._take_in(folder, self._store.list(names.PRIVATE))
            self._read_state_file(folder)
            for save in folder.saves.values():
                if save.pending and save.name.writer in self.rivals.dead:
                    self._sweep(save)

    def after_commit(self, folder: Folder, name: Name, committed: Manifest) -> None:
        self._newest = name, committed
        if folder.is_glance:
            self._update_state_file(folder, name)
            self._delete(name.prefix + names.PENDING)
        else:
            self._tidy(folder, name, committed)
            self._glances_left = 0 if self._pruner else len(folder.entries) // _FILES_PER_GLANCE

    def may_glance(self, last_tried: int) -> bool:
        """Whether the next save need not list the folder, which takes longer as it grows.

        Only where nothing is pruned, nothing has gone wrong, and nobody else has committed.
        """
        self._glances_left -= 1
        if self._glances_left < 0 or self._failing or self.rivals.seen or not self._newest:
            return False
        return self._newest[0].commit == last_tried and self.state_file_is_unchanged()

    def state_file_is_unchanged(self) -> bool:
        """Whether it still names this writer's last commit, and that is still there."""
        if self._newest:
            prefix = self._newest[0].prefix
            with contextlib.suppress(SurefootError):
                glance = Folder(self._store, [state_file.NAME, prefix + names.INDEX])
                state = glance.read_state_file()
                return bool(state and state.latest == prefix)
        return False

    def close(self) -> None:
        """Tidies once more, since holders and readers may have left and no later save will."""
        if self._newest:
            with self._chore(_LOOK, ""):
                folder = Folder(self._store)
                save = folder.saves.get(self._newest[0])
                if save and save.index_size and save.has_all_data(self._newest[1]):
                    self._tidy(folder, *self._newest)

    def _tidy(self, folder: Folder, newest: Name, committed: Manifest) -> None:
        self._failing = set()
        with self._chore(_LOOK, ""):
            self._update_state_file(folder, newest)
            private = self._store.list(names.PRIVATE)
            stale = self._take_in(folder, private)
            older = [
                save
                for save in folder.saves.values()
                if save.name < newest and (save.name.writer == self._writer or not self.rivals.seen)
            ]
            for save in older:
                self._sweep(save)
            now = self._store.stat(newest.prefix + names.INDEX).modified
            claims = leases.live(self._store, private, now)
            if self._pruner:
                sound = [save for save in older if save.name.prefix not in self._damaged]
                for name in self._pruner.surplus(sound, newest, committed, self._reports):
                    # One listing can miss a lease that is being renewed, or has just been taken.
                    if not leases.covered(name, claims) and not leases.covered(
                        name, leases.live(self._store, self._store.list(names.PRIVATE), now)
                    ):
                        self._remove(folder.saves[name])
            stale += [file for file in folder.others if is_litter(file)]
            expired = [file for file in private if names.parse_lease(file) and file not in claims]
            for file in [*map(names.private, expired), *([] if self.rivals.seen else stale)]:
                self._delete(file)
        # Last, since to a watcher that is starting, the mark means that pruning may be going on.
        self._delete(newest.prefix + names.PENDING)
        self._warned &= self._failing

    def _take_in(self, folder: Folder, private: Collection[str]) -> list[str]:
        """Notes what other processes left in `.surefoot`, and returns what is out of date."""
        stale = self.rivals.look(folder, list(private))
        for file in private:
            prefix = file.removeprefix(names.DAMAGED)
            if prefix != file and names.parse(prefix) in folder.saves:
                self._damaged.add(prefix)
            elif prefix != file or is_litter(file):
                stale.append(names.private(file))
        for prefix, files in self._reports.refresh(private).files.items():
            name = names.parse(prefix)
            if name and name not in folder.saves and name < max(folder.saves, default=name):
                stale += map(names.private, files)
        return stale

    def _update_state_file(self, folder: Folder, newest: Name) -> None:
        if self._named == {newest.prefix}:
            return
        with self._chore(_STATE_FILE, state_file.NAME):
            if not self._named and folder.state_file_is_foreign(sure=True):
                return  # The user's own, of which `check` has warned.
            with self._store.replace(state_file.NAME) as sink:
                sink.write(state_file.render([newest.prefix]))
            self._named = {newest.prefix}
            return
        self._read_state_file(folder)

    def _read_state_file(self, folder: Folder) -> None:
        with contextlib.suppress(MalformedError, PathError):
            if state := folder.read_state_file():
                self._named = {state_file.base_name(path) for path in (state.latest, *state.all)}

    def _sweep(self, save: Save) -> None:
        """Clears away a save that never finished, or that pruning got only partway through."""
        # A writer that only glances may have committed since the listing. If it commits after the
        # look below, it finds the state file changed, and saves again: provided that it is changed.
        may_commit = save.pending and save.name.writer not in {self._writer, *self.rivals.dead}
        if may_commit and _STATE_FILE in self._failing:
            return
        if save.index_size is None:
            if not self._has_index(save):
                self._remove(save)
        elif save.pending:
            try:
                BundleReader(self._store, save.name.prefix)
            except DamagedError:
                self._remove(save)
            except SurefootError:
                return  # Unreadable, or newer than this release: neither proves anything.
            else:
                self._delete(save.name.prefix + names.PENDING)

    def _has_index(self, save: Save) -> bool:
        try:
            self._store.stat(save.name.prefix + names.INDEX)
        except FileNotFoundError:
            return False
        return True

    def _remove(self, save: Save) -> None:
        prefix = save.name.prefix
        if prefix not in self._named and prefix not in self._damaged:
            files = [prefix + names.INDEX] if save.index_size is not None else list(save.data)
            with self._chore(_DELETE, next(iter(files), prefix + names.PENDING)):
                commit.remove(self._store, prefix, list(save.data))
                for report in self._reports.files.get(prefix, ()):
                    self._store.delete(names.private(report))

    def _delete(self, file: str) -> None:
        with self._chore(_DELETE, file):
            self._store.delete(file)

    @contextlib.contextmanager
    def _chore(self, what: str, file: str) -> Iterator[None]:
        """Turns a failure into one warning for as long as that kind of chore keeps failing."""
        try:
            yield
        except Exception as error:
            self._failing.add(what)
            if what not in self._warned:
                self._warned.add(what)
                log.warning(
                    "Could not %s %s: %s%s. No checkpoint is harmed, and it will be tried again "
                    "after the next save.",
                    what,
                    quoted(self._store.locate(file)),
                    cause(error),
                    reading.held_by(self._store, file, error),
                    exc_info=not isinstance(error, (OSError, SurefootError)),
                )


def is_litter(file: str) -> bool:
    return file.startswith(names.PROBE) or local.is_leftover(file, of=state_file.NAME)
