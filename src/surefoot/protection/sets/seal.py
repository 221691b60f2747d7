"""The steps by which one process seals a folder, or takes it back to its earlier set.

    1. `.surefoot-unsealed` is flushed. It lists the files that were there.
    2. Those are kept in `.surefoot-previous`.
    3. The library writes under its own names, and the files are flushed.
    4. `.surefoot-seal` is replaced by one with this save's id, which commits.
    5. The kept files go, and then the marker.

Whoever finds the marker of a dead writer goes back if step 4 was not reached, and on if it was.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import posixpath
from collections.abc import Callable, Sequence

from surefoot import _threads
from surefoot._text import quoted
from surefoot.codec import seal as codec
from surefoot.codec.seal import PREVIOUS, SEAL, UNSEALED, Seal, Unsealed
from surefoot.formats import seals
from surefoot.protection.session import session
from surefoot.storage import FileInfo, files, patterns, processes, retry
from surefoot.storage.local import LocalStore, cannot_rename, is_leftover

# Every writer of these replaces the file and never writes into it, so a hard link keeps the old.
LINKED = ".safetensors"

_COPIED_SIZE = 1 << 20
_TOUCH_SECONDS = 0.5
_SILENT_SECONDS = (
    30.0  # A writer on another host is dead once it has not touched its marker so long.
)
_CONTESTED = f"{PREVIOUS}/.surefoot-contested"
_CHECKSUM_THREADS = 4

_own_saves: set[str] = set()


class Save:
    def __init__(self, folder: LocalStore, names: Sequence[str], save_id: str) -> None:
        """Takes steps 1 and 2. Raises `FileExistsError` if another writer has the folder."""
        self._folder = folder
        self._is_new_folder = not folder.find("")
        folder.make_folders("")
        before = patterns.matching(folder, names)
        self._earlier = seals.read_seal(folder)
        stamps = {name: (info.size, info.modified) for name, info in before.items()}
        replaces = bool(before or self._earlier)
        self._marker = Unsealed(save_id, processes.identity(), list(names), stamps, replaces)
        self._stand_ins: dict[str, FileInfo] = {}
        self._ended = _threads.Latch()
        _own_saves.add(save_id)
        try:
            folder.write(UNSEALED, codec.encode(self._marker), flush=True)
        except BaseException:
            self.let_go()
            raise
        try:
            self._began = folder.stat(UNSEALED).modified
            _threads.start(self._keep_touching, "unsealed", daemon=True)
            if folder.find(PREVIOUS):
                folder.remove_scratch(PREVIOUS)
            self._keep(before)
        except BaseException:
            self.abandon()
            raise

    def _keep_touching(self) -> None:
        while not self._ended.wait(_TOUCH_SECONDS):
            files.set_modified(self._folder.locate(UNSEALED))

    def _keep(self, before: dict[str, FileInfo]) -> None:
        folder, moved = self._folder, []
        for name, info in before.items():
            if folder.is_link(name):
                continue  # What it leads to is not this folder's to move.
            kept = f"{PREVIOUS}/{name}"
            folder.make_folders(posixpath.dirname(kept))
            if name.endswith(LINKED) and files.hard_link(folder.locate(name), folder.locate(kept)):
                continue
            if info.size > _COPIED_SIZE and self._move(name, kept):
                moved.append(name)
            else:
                with contextlib.suppress(FileNotFoundError):  # A second writer has deleted it.
                    self._copy(name, kept, info)
        _flush_folders(folder, [f"{PREVIOUS}/{name}" for name in before] + moved)
        # The library finds the names that it expects, and may write, delete or ignore each.
        for name in moved:
            with contextlib.suppress(FileExistsError):  # A second writer has made it.
                folder.write(name, b"", flush=False)
                files.copy_permissions(folder.locate(f"{PREVIOUS}/{name}"), folder.locate(name))
                self._stand_ins[name] = folder.stat(name)

    def _move(self, name: str, kept: str) -> bool:
        try:
            self._folder.rename(name, kept, patient=False)
        except OSError as error:
            if retry.is_passing(error):
                raise
            return False
        return True

    def _copy(self, name: str, kept: str, info: FileInfo) -> None:
        folder = self._folder
        with folder.replace(kept) as sink:
            buffer, offset = memoryview(bytearray(min(info.size, 4 << 20))), 0
            while count := folder.read_into(name, offset, buffer):
                sink.write(buffer[:count])
                offset += count
        files.copy_permissions(folder.locate(name), folder.locate(kept))
        files.set_modified(folder.locate(kept), info.modified)

    def seal(self) -> None:
        """Takes the steps from the flush on."""
        folder, marker = self._folder, self._marker
        if seals.read_unsealed(folder) != marker:
            raise OSError(errno.ENOENT, "Another process has taken the folder over")
        folder.catch_up()
        found = patterns.matching(folder, marker.patterns)
        ignored = [name for name, info in self._stand_ins.items() if found.get(name) == info]
        for name in ignored:
            folder.rename(f"{PREVIOUS}/{name}", name)
        written = [n for n, info in found.items() if n not in ignored and self._wrote(n, info)]
        if folder.find(_CONTESTED):
            flush(folder, written)
            folder.delete(SEAL, flush=True)
        elif written:
            sealed = {**self._others_sealed(), **self._flush_and_checksum(written)}
            _flush_folders(folder, [*written, *ignored, *marker.before.keys() - found.keys()])
            modified = max(folder.stat(name).modified for name in written)
            _write_seal(folder, Seal(marker.save, modified, sealed))
        with contextlib.suppress(OSError):  # The save stands, and the next one here tidies up.
            go_on(folder)
        self.let_go()

    def _wrote(self, name: str, info: FileInfo) -> bool:
        # A coarse clock may give two saves in a row the same time.
        was_sealed = bool(self._earlier and name in self._earlier.files)
        is_recent = was_sealed and info.modified >= self._began
        return is_recent or self._marker.before.get(name) != info[:2]

    def _others_sealed(self) -> dict[str, codec.SealedFile]:
        """An adapter that is saved beside a model leaves the model under seal."""
        earlier = self._earlier.files if self._earlier else {}
        return {
            name: sealed
            for name, sealed in earlier.items()
            if not patterns.matches(self._marker.patterns, name)
            and (info := self._folder.find(name))
            and self._earlier
            and info.modified <= self._earlier.modified
        }

    def _flush_and_checksum(self, names: list[str]) -> dict[str, codec.SealedFile]:
        sealed, left, errors = {}, list(names), []

        def checksum_some() -> None:
            try:
                with contextlib.suppress(IndexError):
                    while name := left.pop():
                        sealed[name] = seals.checksum(self._folder, name)
            except OSError as error:
                errors.append(error)

        tasks = [_threads.start(checksum_some, "seal") for _ in names[:_CHECKSUM_THREADS]]
        flush(self._folder, names)
        checksum_some()
        for task in filter(None, tasks):
            task.join()
        if errors:
            raise errors[0]
        return {name: sealed[name] for name in sorted(names)}

    def abandon(self) -> None:
        """The save has failed, and nobody is writing any more."""
        folder, marker = self._folder, self._marker
        with contextlib.suppress(OSError):  # The marker stays, so the next to come tries again.
            if seals.read_unsealed(folder) != marker or folder.find(_CONTESTED):
                pass
            elif is_committed(folder, marker):
                go_on(folder)
            elif marker.replaces or not seals.changed_since(folder, marker):
                go_back(folder, marker)
                if self._is_new_folder:
                    folder.remove_if_empty("")
        self.let_go()

    def let_go(self) -> None:
        self._ended.set()
        _own_saves.discard(self._marker.save)


def amend(folder: LocalStore, seal: Seal, before: dict[str, FileInfo]) -> None:
    """Seals anew the sealed files that differ from `before`, and leaves out those that are gone."""
    if not ((now := seals.read_seal(folder)) and now.save == seal.save):
        return
    found = {name: info for name in seal.files if (info := folder.find(name))}
    changed = [name for name, info in found.items() if info != before.get(name)]
    gone = (seal.files.keys() & before.keys()) - found.keys()
    if not (changed or gone):
        return
    flush(folder, changed)
    _flush_folders(folder, [*changed, *gone])
    sealed = {name: each for name, each in seal.files.items() if name not in gone}
    sealed.update({name: seals.checksum(folder, name) for name in changed})
    modified = max([seal.modified, *(found[name].modified for name in changed)])
    _write_seal(folder, Seal(seal.save, modified, sealed))


def release(folder: LocalStore, name: str) -> None:
    if (seal := seals.read_seal(folder)) and name in seal.files:
        kept = {file: sealed for file, sealed in seal.files.items() if file != name}
        _write_seal(folder, seal._replace(files=kept))


def _write_seal(folder: LocalStore, seal: Seal) -> None:
    with folder.replace(SEAL) as sink:
        sink.write(codec.encode(seal))
    files.set_modified(folder.locate(SEAL), seal.modified)  # A copy can then be told from it.


def flush(folder: LocalStore, names: Sequence[str]) -> None:
    for name in names:
        with contextlib.suppress(FileNotFoundError):  # It was another worker's temporary file.
            folder.flush(name)


def _flush_folders(folder: LocalStore, names: Sequence[str]) -> None:
    """Flushes every folder on the way to these files."""
    ways = {"/".join(name.split("/")[:n]) for name in names for n in range(name.count("/") + 1)}
    for way in sorted(ways, reverse=True):
        with contextlib.suppress(FileNotFoundError):
            folder.flush_folder(way)


def contest(folder: LocalStore) -> None:
    """Tells the writer that has the folder that a second one is writing there too."""
    with contextlib.suppress(OSError):
        folder.write(_CONTESTED, b"", flush=False)


def is_committed(folder: LocalStore, marker: Unsealed) -> bool:
    return bool((seal := seals.read_seal(folder)) and seal.save == marker.save)


def is_being_written(folder: LocalStore, marker: Unsealed) -> bool:
    if marker.writer is None:
        return False
    if (is_alive := processes.is_alive(marker.writer)) is not None:
        return is_alive and (marker.writer["pid"] != os.getpid() or marker.save in _own_saves)
    touched = functools.partial(_last_touched, folder)
    first = touched()
    left = min(_SILENT_SECONDS, first + _SILENT_SECONDS - folder.now()) if first else 0
    return any(touched() != first for _ in retry.attempts(left, longest=_TOUCH_SECONDS))


def _last_touched(folder: LocalStore) -> float | None:
    try:
        folder.read(UNSEALED, 1)  # NFS asks its server for a file's time when the file is opened.
        return folder.stat(UNSEALED).modified
    except FileNotFoundError:
        return None


def go_on(folder: LocalStore) -> None:
    if folder.find(PREVIOUS):
        folder.remove_scratch(PREVIOUS)
    for name in folder.names():
        if is_leftover(name, of=SEAL) or is_leftover(name, of=UNSEALED):
            folder.delete_leftover(name)
    folder.delete(UNSEALED)
    folder.flush_folder("")


def go_back(folder: LocalStore, marker: Unsealed) -> None:
    """Each step can be repeated, so this may be interrupted, or run by several ranks at once."""
    added = [name for name in seals.changed_since(folder, marker) if name not in marker.before]
    for name in added:
        folder.delete(name)
    for name, (size, _) in marker.before.items():
        kept = f"{PREVIOUS}/{name}"
        with contextlib.suppress(FileNotFoundError):
            if folder.stat(kept).size == size:
                folder.make_folders(posixpath.dirname(name))
                _put_back(folder, kept, name)
    _flush_folders(folder, [*added, *marker.before])
    go_on(folder)


def _put_back(folder: LocalStore, kept: str, name: str) -> None:
    try:
        folder.rename(kept, name)
    except OSError as error:
        if not cannot_rename(error):
            raise
        folder.delete(name)
        folder.copy(kept, name)


def recover(folder: LocalStore, is_saved_over: Callable[[Unsealed], bool]) -> Unsealed | None:
    """Deals with a dead writer's marker. Returns one that stays: a live one, or a first save's."""
    marker = seals.read_unsealed(folder)
    if not marker or is_being_written(folder, marker):
        return marker
    if is_committed(folder, marker):
        with contextlib.suppress(OSError):  # The folder may be read-only, and is whole as it is.
            go_on(folder)
    elif is_saved_over(marker):
        with contextlib.suppress(OSError):
            folder.delete(SEAL, flush=True)
            go_on(folder)
    elif marker.replaces:
        go_back(folder, marker)
        path = quoted(folder.locate())
        session.report.warn(f"A save to {path} was interrupted, so the one before it is put back.")
    else:
        return marker
    return None


def empty(folder: LocalStore) -> None:
    """Deletes a folder's files, under a marker that is the first to come and the last to go."""
    deletion = Unsealed(os.urandom(8).hex(), None, ["**"], {}, replaces=False)
    with folder.replace(UNSEALED) as sink:
        sink.write(codec.encode(deletion))
    for name, is_folder in list(folder.walk()):
        if is_folder:
            folder.remove_folder(name)
        elif name != UNSEALED:
            folder.delete(name, patient=False, trash=folder.trash_folder(""))
    folder.flush_folder("")
    folder.delete(UNSEALED)
