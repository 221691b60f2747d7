"""Carries one writer's saves through: names, retries, the commit and the housekeeping."""

import contextlib
import errno
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from surefoot._logging import log
from surefoot._text import byte_size, cause, quoted
from surefoot.codec.bundle import Piece
from surefoot.codec.manifest import Manifest
from surefoot.errors import PathError, SaveError
from surefoot.run import commit, fallback, finding, names
from surefoot.run.checkpoint import Checkpoint, Location
from surefoot.run.folder import Folder
from surefoot.run.housekeeping import Housekeeper
from surefoot.run.names import Name
from surefoot.run.retention import Keep
from surefoot.state import Captured, capture
from surefoot.state.workers import ALONE
from surefoot.storage import retry
from surefoot.storage.paths import PathArgument


class OvertakenError(Exception):
    """A signal handler made a later save in the middle of this one, which must now not commit."""


class HopelessError(Exception):
    """Why a save failed, where trying again at once would not help."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason)
        self.remedy = remedy


class Saver:
    """Not for two threads at once; `Run` has one save in flight."""

    def __init__(self, folder: Folder, keep: Keep | None, writer: str | None = None) -> None:
        self._store = folder.store
        self._writer = writer or names.new_id()
        self._writers = {self._writer}  # whose saves the last listing showed
        self._history: str | None = None
        self._commit = max((name.commit for name in folder.saves), default=0)
        self._committed: Name | None = None
        self._had_checkpoints = any(s.index_size and not s.pending for s in folder.saves.values())
        self._previous: Manifest | None = None
        self._begun = self._glancing = False
        self._last: tuple[int, int] | None = None  # a step, and a digest of its tensors
        self._stale = False
        self.housekeeper = Housekeeper(folder, self._writer, keep)
        # A notebook drops its Run without closing it, and the next must not take it for a rival.
        self._withdraw = weakref.finalize(self, self.housekeeper.rivals.withdraw)

    def resume(
        self, state: Any, given: "Checkpoint | PathArgument | None"
    ) -> tuple[Checkpoint, Any] | None:
        return self._resume(given, lambda checkpoint: checkpoint._load(state, ALONE))

    def turn(self) -> AbstractContextManager[None]:
        """Surrounds all that may keep a call of `Run.save` from going on to `save`."""
        return contextlib.nullcontext()

    def capture(self, state: Any) -> Captured:
        return capture(state)

    def _resume(
        self, given: "Checkpoint | PathArgument | None", use: Callable[[Checkpoint], Any]
    ) -> tuple[Checkpoint, Any] | None:
        found: tuple[Checkpoint, Any] | None
        if isinstance(given, Checkpoint):
            found = given, use(given)
        elif given is not None:
            found = finding.use_path(given, use)
        else:
            self.housekeeper.rivals.accept(Folder(self._store))
            found = fallback.use_newest(self._store, use, self.housekeeper.note_damage)
            if not found and self._had_checkpoints:
                raise PathError(
                    f"The checkpoints in {quoted(self._store.locate())} have vanished since this "
                    "Run was opened.",
                    path=self._store.locate(),
                    remedy="Put them back, or open a new Run to start over.",
                )
        if found:
            self.housekeeper.note_sound(found[0]._location)
            self._continue_from(found[0])
        return found

    def _continue_from(self, checkpoint: Checkpoint) -> None:
        """A checkpoint from elsewhere starts a history: many runs may start from that one."""
        folder, location = Folder(self._store), checkpoint._location
        self._previous = checkpoint._manifest
        later = [s.name for s in folder.saves.values() if s.index_size and not s.pending]
        later = [n for n in later if not self.housekeeper.is_damaged(n.prefix)]
        if (
            later
            and names.parse(location.prefix) in folder.saves
            and (name := max(later, key=lambda name: name.step)).step > checkpoint.step
        ):
            log.warning(
                "Resuming from step %d, though step %d is there too. To go on from that one "
                "instead, call run.resume(state, %r).",
                checkpoint.step,
                name.step,
                self._store.locate(name.prefix),
            )
        if names.parse(location.prefix) in folder.saves:
            self._history = checkpoint._manifest.history or None
        elif folder.has_file(location.prefix + names.INDEX) and not folder.saves:
            self._history = self._history or _new_history()  # One of TensorFlow's, in this folder.

    def save(
        self, captured: Captured, about: Manifest, overtaken: Callable[[], bool]
    ) -> Checkpoint:
        """Raises `SaveError` once the retries are spent."""
        pauses = list(retry.PAUSES)
        while True:
            try:
                return self._attempt(captured, about, overtaken)
            except Exception as error:
                if overtaken():
                    raise OvertakenError from error
                if not (pauses and isinstance(error, OSError)):
                    raise self._failure(captured, about.step, error) from error
                log.info("Saving step %d failed, and will be retried: %s", about.step, error)
            time.sleep(pauses.pop(0))

    def close(self) -> None:
        self.housekeeper.close()
        self._withdraw()

    def _attempt(
        self, captured: Captured, about: Manifest, overtaken: Callable[[], bool]
    ) -> Checkpoint:
        self._glancing = self.housekeeper.may_glance(self._commit)
        # A new name for every try: the last one's files may be held, or may yet appear.
        self._commit = max(0 if self._glancing else self._look(), self._commit) + 1
        name = Name(self._commit, self._writer, about.step)
        if overtaken():  # Only now: a save that begins after this line gets a higher number.
            raise OvertakenError
        self._history = self._history or _new_history()
        about, pieces, folder = self._commit_as(
            name, captured, about._replace(history=self._history)
        )
        if folder.is_glance and not self.housekeeper.state_file_is_unchanged():
            folder = Folder(self._store)
        if any(each > name and each.writer not in self._writers for each in folder.saves):
            # It may take this save for a dead writer's, and sweep it. It will know the next name.
            raise OSError(errno.EAGAIN, "Another Run began saving there meanwhile")
        self._acknowledge(name)
        if not overtaken():
            self.housekeeper.after_commit(folder, name, about)
        self._warn_if_stale(about.step, pieces)
        if self._previous and (new := sorted(set(about.nan) - set(self._previous.nan))):
            log.warning(
                "Step %d has NaN in %s, which had none at step %d. That checkpoint is spared.",
                about.step,
                quoted(new[0]),
                self._previous.step,
            )
        self._previous = about
        return Checkpoint(Location(self._store, name.prefix), about)

    def _acknowledge(self, name: Name) -> None:
        self._committed = name

    def _look(self) -> int:
        """Lists the folder, and returns its highest commit number."""
        folder = Folder(self._store)
        if not self._begun:
            self._begin(folder)
        self._writers = {self._writer, *(name.writer for name in folder.saves)}
        highest = max((name.commit for name in folder.saves), default=0)
        if self._committed and self._committed.commit > highest:
            self._committed = None
            log.warning(
                "The last checkpoint has vanished from %s. Saving goes on there; check that the "
                "folder was not moved, and that its disk is still mounted.",
                quoted(self._store.locate()),
            )
        return highest

    def _commit_as(
        self, name: Name, captured: Captured, about: Manifest
    ) -> tuple[Manifest, list[Piece], Folder]:
        def write() -> commit.Written:
            return commit.write_alone(self._store, name, captured.tensors, captured.tree)

        return commit.commit(self._store, name, about, write, glance=self._glancing)

    def _begin(self, folder: Folder) -> None:
        self._begun = True
        self.housekeeper.before_first_save(folder)
        earlier = sum(file.endswith(names.INDEX) for file in folder.others) + sum(
            save.index_size is not None and not save.pending for save in folder.saves.values()
        )
        if earlier and self._history is None:
            log.warning(
                "%s already holds %d checkpoint(s), and this run did not resume from them. It "
                "starts a new history, and leaves those alone. To continue them, call "
                "run.resume(state) before saving.",
                quoted(self._store.locate()),
                earlier,
            )

    def _warn_if_stale(self, step: int, pieces: list[Piece]) -> None:
        digest = hash(tuple((piece.name, piece.size, piece.crc) for piece in pieces))
        same = bool(pieces) and self._last is not None and self._last[1] == digest
        if same and self._last and self._last[0] != step and not self._stale:
            self._stale = True
            log.warning(
                "Steps %d and %d in %s have identical tensors, so the state is probably stale. "
                "Pass the live objects, or build the state again for each save.",
                self._last[0],
                step,
                quoted(self._store.locate()),
            )
        self._stale &= same
        self._last = step, digest

    def _failure(self, captured: Captured, step: int, error: Exception) -> SaveError:
        remedy = "Check the folder's permissions and its disk or connection."
        remedy = getattr(error, "remedy", remedy)
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            free = self._store.free_space()
            remedy = (
                f"It needs {byte_size(commit.size_of(captured.tensors))}, and "
                f"{'an unknown amount' if free is None else byte_size(free)} is free. "
                "Free some space or quota, or keep fewer checkpoints."
            )
        elif isinstance(error, HopelessError):
            remedy = error.remedy
        elif not isinstance(error, OSError):
            remedy = "The state could not be read; leave it unchanged until `save` returns."
        return SaveError(
            f"Could not save step {step} to {quoted(self._store.locate())}: {cause(error)}. "
            f"{remedy} Earlier checkpoints are untouched."
        )


def _new_history() -> str:
    return names.new_id() + names.new_id()
