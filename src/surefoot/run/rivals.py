"""Notices a second writer in a folder, and proves a former one dead."""

import contextlib
import os

from surefoot._logging import log
from surefoot._text import quoted
from surefoot.run import names, notes
from surefoot.run.folder import Folder
from surefoot.storage import Store, processes


class Rivals:
    """A writer shows itself by a note naming its process, or from any host by saving."""

    def __init__(self, folder: Folder, writer: str) -> None:
        self._store = folder.store
        self._writer = writer
        self._pid = os.getpid()
        self._known = set(folder.saves)
        self.seen = False
        self.dead: set[str] = set()

    def announce(self) -> None:
        with contextlib.suppress(OSError):
            notes.write(self._store, names.WRITER + self._writer, processes.identity(), flush=False)

    def withdraw(self) -> None:
        if os.getpid() == self._pid:  # A forked child ends without speaking for its parent.
            with contextlib.suppress(OSError):
                self._store.delete(self._note(self._writer))

    def accept(self, folder: Folder) -> None:
        """Takes what is there for the past: a job's predecessor may save once more as it stops."""
        self._known.update(folder.saves)

    def look(self, folder: Folder, private_files: list[str]) -> list[str]:
        """Updates `seen` and `dead`. Returns the notes that prove nobody alive."""
        stale = []
        noted = [f.removeprefix(names.WRITER) for f in private_files if f.startswith(names.WRITER)]
        for writer in set(noted) - {self._writer}:
            alive = _is_alive(self._store, names.WRITER + writer)
            if alive:
                self._saw(writer)
            else:
                stale.append(self._note(writer))
            if alive is False:
                self.dead.add(writer)
        for name in folder.saves:
            if name.writer != self._writer and name not in self._known:
                self._saw(name.writer)
        return stale

    def _saw(self, writer: str) -> None:
        if not self.seen:
            log.warning(
                "Another Run (%s) is saving to %s. From now on this one deletes only its own "
                "checkpoints. Close the other, or give each a folder of its own.",
                quoted(writer),
                quoted(self._store.locate()),
            )
        self.seen = True

    @staticmethod
    def _note(writer: str) -> str:
        return names.private(names.WRITER + writer)


def _is_alive(store: Store, note: str) -> bool | None:
    try:
        return processes.is_alive(notes.read(store, note))
    except OSError:
        return None
