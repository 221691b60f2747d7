"""Where a watcher has got to."""

import contextlib
from typing import Any

from surefoot._logging import log
from surefoot._text import cause, quoted
from surefoot.catalog import names, sidecars
from surefoot.formats import native, reading
from surefoot.formats.tensorflow import TENSORFLOW
from surefoot.storage import Store


def position(prefix: str) -> tuple[Any, ...]:
    """Sorts as a folder is watched: TensorFlow's own by step, then Surefoot's by commit."""
    name = native.parse(prefix)
    return (1, *name) if name else (0, TENSORFLOW.step_in(prefix), prefix)


class Cursor:
    """The last checkpoint that a watcher finished with. With a name, it outlives the process."""

    def __init__(self, store: Store, watcher: str | None) -> None:
        self._store = store
        self._start = None if watcher is None else names.cursor_start(watcher)
        self._files: list[str] = []
        self._warned = False
        self.prefix: str | None = None
        if self._start:
            with reading.explained(store, names.PRIVATE):
                self._files = [f for f in store.list(names.PRIVATE) if f.startswith(self._start)]
                stored = [sidecars.read(store, file) for file in self._files]
            self.prefix = max((p for p in stored if isinstance(p, str)), key=position, default=None)

    def is_before(self, prefix: str) -> bool:
        return self.prefix is None or position(self.prefix) < position(prefix)

    def advance(self, prefix: str) -> None:
        self.prefix = prefix
        if not self._start:
            return
        file = self._start + names.new_id()
        try:
            sidecars.write(self._store, file, prefix)
        except OSError as error:
            if not self._warned:
                log.warning(
                    "Could not store a watcher's place in %s: %s. After a restart it will see "
                    "some checkpoints again. Give it write access to the folder.",
                    quoted(self._store.locate()),
                    cause(error),
                )
            self._warned = True
            return
        # A crash here leaves several files, and the furthest wins.
        self._files = [*(old for old in self._files if not self._deleted(old)), file]

    def _deleted(self, file: str) -> bool:
        with contextlib.suppress(OSError):
            self._store.delete(names.private(file))
            return True
        return False
