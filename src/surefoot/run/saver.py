"""Carries one writer's saves through: names, retries, the commit and the housekeeping."""

import errno
import logging
import time
import weakref
from collections.abc import Callable

from surefoot._text import byte_size, cause, quoted
from surefoot.errors import SaveError
from surefoot.formats.bundle import Piece
from surefoot.formats.manifest import Manifest
from surefoot.run import commit, names
from surefoot.run.checkpoint import Checkpoint, Location
from surefoot.run.folder import Folder
from surefoot.run.housekeeping import Housekeeper
from surefoot.run.names import Name
from surefoot.run.retention import Keep
from surefoot.state import Captured

_log = logging.getLogger("surefoot")

RETRY_PAUSES = (0.1, 0.5)  # seconds before the second try and the third


class OvertakenError(Exception):
    """A signal handler made a later save in the middle of this one, which must now not commit."""


class Saver:
    """Not for two threads at once; `Run` has one save in flight."""

    def __init__(self, folder: Folder, keep: Keep | None) -> None:
        self._store = folder.store
        self._writer = names.new_id()
        self._history: str | None = None
        self._commit = max((name.commit for name in folder.saves), default=0)
        self._committed: Name | None = None
        self._begun = False
        self._last: tuple[int, int] | None = None  # a step, and a digest of its tensors
        self._stale = False
        self.housekeeper = Housekeeper(folder, self._writer, keep)
        # A notebook drops its Run without closing it, and the next must not take it for a rival.
        self._withdraw = weakref.finalize(self, self.housekeeper.rivals.withdraw)

    def continue_from(self, checkpoint: Checkpoint) -> None:
        """A checkpoint from elsewhere starts a history: many runs may start from that one."""
        folder, location = Folder(self._store), checkpoint._location
        if names.parse(location.prefix) in folder.saves:
            self._history = checkpoint._manifest.history or None
        elif folder.has_file(location.prefix + names.INDEX) and not folder.saves:
            self._history = self._history or _new_history()  # One of TensorFlow's, in this folder.

    def save(
        self, captured: Captured, about: Manifest, overtaken: Callable[[], bool]
    ) -> Checkpoint:
        """Raises `SaveError` once the retries are spent."""
        pauses = list(RETRY_PAUSES)
        while True:
            try:
                return self._attempt(captured, about, overtaken)
            except Exception as error:
                if overtaken():
                    raise OvertakenError from error
                if not (pauses and isinstance(error, OSError)):
                    raise self._failure(captured, about.step, error) from error
                _log.info("Saving step %d failed, and will be retried: %s", about.step, error)
            time.sleep(pauses.pop(0))

    def close(self) -> None:
        self.housekeeper.close()
        self._withdraw()

    def _attempt(
        self, captured: Captured, about: Manifest, overtaken: Callable[[], bool]
    ) -> Checkpoint:
        folder = Folder(self._store)
        if not self._begun:
            self._begin(folder)
        if self._committed and self._committed.commit > max(folder.saves, default=(0,))[0]:
            self._committed = None
            _log.warning(
                "The last checkpoint has vanished from %s. Saving goes on there; check that the "
                "folder was not moved, and that its disk is still mounted.",
                quoted(self._store.locate()),
            )
        # A new name for every try: the last one's files may be held, or may yet appear.
        self._commit = max([self._commit, *(name.commit for name in folder.saves)]) + 1
        name = Name(self._commit, self._writer, about.step)
        if overtaken():  # Only now: a save that begins after this line gets a higher number.
            raise OvertakenError
        self._history = self._history or _new_history()
        writers = {self._writer, *(each.writer for each in folder.saves)}
        about, pieces, folder = commit.commit(
            self._store,
            name,
            captured.tensors,
            captured.tree,
            about._replace(history=self._history),
        )
        if any(each > name and each.writer not in writers for each in folder.saves):
            # It may take this save for a dead writer's, and sweep it. It will know the next name.
            raise OSError(errno.EAGAIN, "Another Run began saving there meanwhile")
        self._committed = name
        if not overtaken():
            self.housekeeper.after_commit(folder, name, about)
        self._warn_if_stale(about.step, pieces)
        return Checkpoint(Location(self._store, name.prefix), about)

    def _begin(self, folder: Folder) -> None:
        self._begun = True
        self.housekeeper.before_first_save(folder)
        earlier = sum(file.endswith(names.INDEX) for file in folder.others) + sum(
            save.index_size is not None and not save.pending for save in folder.saves.values()
        )
        if earlier and self._history is None:
            _log.warning(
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
            _log.warning(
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
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            free = self._store.free_space()
            remedy = (
                f"It needs {byte_size(commit.size_of(captured.tensors))}, and "
                f"{'an unknown amount' if free is None else byte_size(free)} is free. "
                "Free some space or quota, or keep fewer checkpoints."
            )
        elif not isinstance(error, OSError):
            remedy = "The state could not be read; leave it unchanged until `save` returns."
        return SaveError(
            f"Could not save step {step} to {quoted(self._store.locate())}: {cause(error)}. "
            f"{remedy} Earlier checkpoints are untouched."
        )


def _new_history() -> str:
    return names.new_id() + names.new_id()
