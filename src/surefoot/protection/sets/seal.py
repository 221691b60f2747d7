"""The steps on disk by which a folder is sealed, or goes back to its earlier set.

    1. `.surefoot-unsealed` is flushed. It lists the earlier set's files.
    2. Those move into `.surefoot-previous-ID`, so that the folder never holds two saves.
    3. The library writes under its own names, and the files are flushed.
    4. `.surefoot-seal` is replaced by one with this save's id, which commits.
    5. The earlier files go, and then the marker.

Readers take none of these steps. A save that was cut off is settled by the next, or by `repair`.
"""

from __future__ import annotations

import contextlib
import functools
import os
import posixpath
import shutil
from collections.abc import Callable, Iterable, Sequence

from surefoot.codec import seal as codec
from surefoot.codec.seal import PREVIOUS, SEAL, UNSEALED, Seal, SealedFile, Unsealed
from surefoot.formats import sealed_files, seals
from surefoot.protection import disposal
from surefoot.protection.session import session
from surefoot.protection.sets import verify
from surefoot.runtime import threads
from surefoot.runtime.wording import quoted
from surefoot.storage import FileInfo, drafts, file_kinds, patterns, processes
from surefoot.storage.local import LocalStore, cannot_rename
from surefoot.storage.private_names import is_leftover

_CONTESTED = ".surefoot-contested"
_THREADS = 4


class Save:
    """One save that its library writes in place, as its leading rank sees it."""

    def __init__(
        self, folder: LocalStore, wanted: Sequence[str], needs: Sequence[str], save_id: str
    ) -> None:
        """Takes step 1, and of step 2 enough that the folder no longer passes for whole."""
        self._folder, self._wanted = folder, wanted
        self._is_new_folder = not folder.find("")
        folder.make_folders("")
        begun = settle(folder)
        self._stamps = patterns.matching(folder, wanted)
        self._earlier = seals.read_seal(folder)
        sealed, named = self._earlier.files if self._earlier else {}, patterns.named(wanted)
        before = [name for name in self._stamps if name in sealed or patterns.matches(named, name)]
        made = begun.made if begun else "" if folder.names() else folder.parent()[1]
        facts = before, bool(before) and not begun, list(needs), made
        self.marker = Unsealed(save_id, processes.identity(), list(wanted), *facts)
        self.unmoved: set[str] = set()
        _write(folder, UNSEALED, self.marker)
        if before:
            folder.make_folders(self.marker.previous)
            self.unmoved = move_earlier(folder, self.marker.previous, {*needs[:1]} & {*before})

    def move_earlier(self) -> None:
        rest = [name for name in self.marker.before if name not in self.unmoved]
        self.unmoved |= move_earlier(self._folder, self.marker.previous, rest)

    def seal(self, claimed: dict[str, SealedFile]) -> None:
        """Takes the steps from the flush on. The ranks have flushed what they have `claimed`."""
        folder, marker = self._folder, self.marker
        folder.catch_up()
        found = patterns.matching(folder, self._wanted)
        moved = {*marker.before} - self.unmoved
        # A listing may lag, and an earlier file must not be put back over a new one.
        found |= {name: info for name in moved - found.keys() if (info := folder.find(name))}
        written = [n for n, info in found.items() if n in moved or info != self._stamps.get(n)]
        sealed = {name: claimed[name] for name in written if name in claimed}
        sealed |= flush_and_checksum(folder, [name for name in written if name not in claimed])
        if seals.read_unsealed(folder) != marker:
            return session.report.warn(
                f"Another process began to save in {quoted(folder.locate())} during this save."
            )
        # Plain Python would have left the files that this save did not write again.
        for name in moved - found.keys() - claimed.keys():
            _put_back(folder, marker, name)
        _flush_folders(folder, [*written, *moved])
        if folder.find(_CONTESTED):
            _unseal(folder)
        elif sealed:
            kept = still_sealed(folder, self._earlier, self._wanted)
            _write(folder, SEAL, Seal(marker.save, kept | sealed))
        with contextlib.suppress(OSError):  # The save stands, and the next one here tidies up.
            _tidy(folder, marker)
            for name in written:
                disposal.drop_versions(folder.locate(name))

    def abandon(self, own: Iterable[str]) -> None:
        """The save has failed, and nobody writes any more. This process wrote the files `own`."""
        folder, marker = self._folder, self.marker
        with contextlib.suppress(OSError):  # The marker stays, so the next save tries again.
            if seals.unfinished_save(folder) != marker or folder.find(_CONTESTED):
                return
            for name in {*own} - self.unmoved:
                if not folder.is_folder(name):
                    disposal.delete_own(folder.locate(name))
            if marker.replaces or patterns.matching(folder, self._wanted) == self._stamps:
                _go_back(folder, marker)
                if self._is_new_folder:
                    disposal.delete_if_empty(folder.locate())


def move_earlier(folder: LocalStore, previous: str, names: Iterable[str]) -> set[str]:
    """Step 2. Returns the names that stay, where the library meets them as it would have."""
    stay, moved = set(), []
    for name in names:
        if folder.is_link(name) or folder.is_read_only(name):
            stay.add(name)
            continue
        try:
            if "/" in name:
                folder.make_folders(posixpath.dirname(f"{previous}/{name}"))
            folder.rename(name, f"{previous}/{name}")
        except FileNotFoundError:
            continue  # It has been moved already.
        except OSError as error:
            if not (cannot_rename(error) or folder.is_held(error, name)):
                raise
            stay.add(name)
            with (
                folder.replace(f"{previous}/{name}") as sink,
                drafts.reading(folder.locate(name)) as file,
            ):
                shutil.copyfileobj(file, sink, 4 << 20)
        moved.append(name)
    _flush_folders(folder, [f"{previous}/{name}" for name in moved])
    _flush_folders(folder, moved)
    return stay


def flush_and_checksum(folder: LocalStore, names: Sequence[str]) -> dict[str, SealedFile]:
    sealed = {}

    def checksum(name: str) -> None:
        sealed[name] = sealed_files.checksum(folder, name)

    def take(step: Callable[[], object]) -> None:
        with contextlib.suppress(FileNotFoundError):  # It was another rank's temporary file.
            step()

    steps = [functools.partial(step, name) for name in names for step in (folder.flush, checksum)]
    threads.for_each(take, steps, _THREADS)
    return dict(sorted(sealed.items()))


def still_sealed(
    folder: LocalStore, earlier: Seal | None, wanted: Sequence[str]
) -> dict[str, SealedFile]:
    """An adapter that is saved beside a model leaves the model under seal."""
    others = earlier.files.items() if earlier else ()
    return {n: file for n, file in others if not patterns.matches(wanted, n) and folder.find(n)}


def contest(folder: LocalStore) -> None:
    """Tells the live writer that has the folder that no seal of its own would hold."""
    with contextlib.suppress(OSError):
        folder.write(_CONTESTED, b"", flush=False)


def has_live_writer(marker: Unsealed) -> bool:
    """This process knows its own saves, and does not ask about one that is still open."""
    return bool(processes.is_alive(marker.writer)) and marker.writer["pid"] != os.getpid()


def settle(folder: LocalStore) -> Unsealed | None:
    """Deals with what an earlier save left. Its writer may be on another host, so no file of the
    library's is deleted unless a seal has superseded it.

    Returns the marker of a first save that never finished. That stays, with its files.
    """
    marker = seals.read_unsealed(folder)
    if not (marker and seals.unfinished_save(folder)):
        _tidy(folder, marker)
    elif verify.counts(folder, marker):
        _unseal(folder)
        _tidy(folder, None)
    elif marker.replaces:
        _go_back(folder, marker)
        path = quoted(folder.locate())
        session.report.warn(f"A save to {path} was interrupted, so the one before it is put back.")
    else:
        _set_previous_aside(folder)
        return marker
    return None


def _go_back(folder: LocalStore, marker: Unsealed) -> None:
    """Each step can be repeated. The file that is written last leaves first, and arrives last."""
    if folder.is_real_folder(marker.previous):  # Without it, the marker is a copy.
        earlier = [name for name in marker.before if folder.find(f"{marker.previous}/{name}")]
        own = patterns.matching(folder, patterns.named(marker.patterns)).keys() - marker.before
        names = sorted([*earlier, *own], key=lambda name: name in (marker.needs or ()))
        if in_the_way := [name for name in reversed(names) if folder.find(name)]:
            for name in in_the_way:
                disposal.set_aside(folder.locate(name), disposal.UNFINISHED)
            where = quoted(folder.locate(disposal.ASIDE))
            session.report.warn(f"The files of a save that did not finish are in {where}.")
        for name in names:
            _put_back(folder, marker, name)
        _flush_folders(folder, names)
    _tidy(folder, None)


def _put_back(folder: LocalStore, marker: Unsealed, name: str) -> None:
    if folder.find(kept := f"{marker.previous}/{name}"):
        folder.make_folders(posixpath.dirname(name))
        disposal.move(folder.locate(kept), folder.locate(name))


def _tidy(folder: LocalStore, committed: Unsealed | None) -> None:
    """Step 5. Only the save whose seal is here has superseded its earlier files."""
    if committed and folder.is_real_folder(committed.previous):
        for name in committed.before:  # A file that is written over in place keeps its mode.
            file_kinds.copy_permissions(*map(folder.locate, (f"{committed.previous}/{name}", name)))
        disposal.delete_own(folder.locate(committed.previous))
    _set_previous_aside(folder)
    for name in folder.names():
        if name == _CONTESTED or is_leftover(name, of=SEAL) or is_leftover(name, of=UNSEALED):
            disposal.delete_own(folder.locate(name))
    if folder.find(UNSEALED):
        disposal.delete_record(folder.locate(UNSEALED))


def _set_previous_aside(folder: LocalStore) -> None:
    for previous in folder.names():
        if previous.startswith(PREVIOUS) and folder.is_real_folder(previous):
            for name in patterns.matching(folder.child(previous), ["**"]):
                source = folder.locate(f"{previous}/{name}")
                disposal.set_aside(folder.locate(name), disposal.EARLIER, source=source)
            # Only empty folders go, since the listing may have missed a file.
            for name, is_folder in [*folder.walk(previous), ("", True)]:
                if is_folder:
                    disposal.delete_if_empty(folder.child(previous).locate(name))


def _unseal(folder: LocalStore) -> None:
    disposal.delete_record(folder.locate(SEAL))


def accept(folder: LocalStore, names: Sequence[str]) -> None:
    """Seals these files as they are."""
    _write(folder, SEAL, Seal(os.urandom(8).hex(), flush_and_checksum(folder, names)))
    _tidy(folder, None)


def amend(folder: LocalStore, seal: Seal, before: dict[str, FileInfo]) -> None:
    """Seals anew the sealed files that differ from `before`, and leaves out those that are gone."""
    if not ((now := seals.read_seal(folder)) and now.save == seal.save):
        return
    found = {name: info for name in seal.files if (info := folder.find(name))}
    changed = [name for name, info in found.items() if info != before.get(name)]
    gone = (seal.files.keys() & before.keys()) - found.keys()
    if changed or gone:
        sealed = {name: each for name, each in seal.files.items() if name not in gone}
        sealed |= flush_and_checksum(folder, changed)
        _flush_folders(folder, [*changed, *gone])
        _write(folder, SEAL, Seal(seal.save, sealed))


def leave_out(folder: LocalStore, names: Sequence[str]) -> None:
    """Takes files out of the seal, by their patterns, before something else saves over them."""
    if seal := seals.read_seal(folder):
        kept = {n: file for n, file in seal.files.items() if not patterns.matches(names, n)}
        if kept != seal.files:
            _write(folder, SEAL, seal._replace(files=kept))


def empty(folder: LocalStore) -> None:
    """Deletes a folder's files, under a marker that is the first to come and the last to go."""
    _write(folder, UNSEALED, Unsealed(os.urandom(8).hex(), None, [], [], False, [], ""))
    disposal.delete_all_but(folder.locate(), UNSEALED)
    disposal.delete_record(folder.locate(UNSEALED))


def _write(folder: LocalStore, name: str, marker: Seal | Unsealed) -> None:
    with folder.replace(name) as sink:
        sink.write(codec.encode(marker))


def _flush_folders(folder: LocalStore, names: Sequence[str]) -> None:
    """Flushes every folder on the way to these files."""
    ways = {"/".join(name.split("/")[:n]) for name in names for n in range(name.count("/") + 1)}
    for way in sorted(ways, key=len, reverse=True):
        with contextlib.suppress(FileNotFoundError):
            folder.flush_folder(way)
