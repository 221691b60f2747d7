"""Changes to a set that is already there: by the script, by its library, or by `repair`."""

from __future__ import annotations

import contextlib
import glob
import os
from collections.abc import Iterator, Sequence
from typing import Any

from surefoot.codec.seal import SEAL, UNSEALED
from surefoot.errors import SaveError, SurefootError
from surefoot.protection import disposal, failures
from surefoot.protection.session import session
from surefoot.protection.sets.begin import EVERYTHING
from surefoot.protection.sets.choose import existing, seal_places
from surefoot.runtime.wording import quoted
from surefoot.storage import patterns
from surefoot.storage.local import LocalStore


@contextlib.contextmanager
def amending(folder: Any) -> Iterator[None]:
    """What the block replaces or deletes in a sealed set is meant, so the seal follows it."""
    from surefoot.formats import seals
    from surefoot.protection.sets import seal

    store, earlier, before = None, None, {}
    with contextlib.suppress(OSError):  # The save stands, whatever the storage says now.
        if store := existing(folder):
            # The seal is read now, since a file that the block saves again leaves it.
            before, earlier = patterns.matching(store, EVERYTHING), seals.read_seal(store)
    yield
    if store and earlier:
        with failures.as_save_error(store.locate()):
            seal.amend(store, earlier, before)


def release(path: str) -> None:
    """The script is about to save over this one file, which a seal must then not call damage."""
    for folder, name in seal_places(path):
        release_all(folder, [glob.escape(name)])


def release_all(folder: str, files: Sequence[str]) -> None:
    store = session.disk.child(folder)
    with contextlib.suppress(OSError, SurefootError):  # The save itself will meet the fault.
        if store.find(SEAL) and not store.find(UNSEALED):
            from surefoot.protection.sets import seal

            seal.leave_out(store, files)


def sealed_names(folder: str) -> list[str]:
    """The files that the last save there wrote."""
    from surefoot.formats import seals

    seal = seals.read_seal(store) if (store := existing(folder)) else None
    return [*seal.files] if seal else []


def is_only_begun(folder: str) -> bool:
    """Whether the folder was made for a save that has not finished, or is partly deleted."""
    if not ((store := existing(folder)) and store.find(UNSEALED)):
        return False
    from surefoot.formats import seals
    from surefoot.protection.sets import verify

    marker = seals.unfinished_save(store)
    # A marker may have been copied here, from a folder of another name.
    is_its_own = marker and (marker.made == store.parent()[1] or not marker.writer)
    return bool(marker and is_its_own and not verify.counts(store, marker))


def is_abandoned(folder: str) -> bool:
    """Whether it `is_only_begun`, and no other process is known to be saving there."""
    from surefoot.formats import seals
    from surefoot.protection.sets import seal

    marker = is_only_begun(folder) and seals.unfinished_save(session.disk.child(folder))
    return bool(marker and not seal.has_live_writer(marker))


def prune(folder: Any, *, keep_folder: bool = False) -> None:
    """Deletes a folder so that no part of it is ever taken for whole. What will not go, stays."""
    from surefoot.protection.sets import seal

    with contextlib.suppress(OSError):
        if (store := existing(folder)) and not store.is_link(""):
            seal.empty(store)
            if not keep_folder:
                disposal.delete_if_empty(store.locate())


def settle(folder: str) -> str | None:
    """Settles a save that was cut off, and says how. Raises `SaveError` if it is still going on."""
    from surefoot.formats import seals
    from surefoot.protection.sets import seal, verify

    store, path = _without_writer(folder), quoted(folder)
    if is_only_begun(folder):
        where = quoted(disposal.set_aside(store.locate(), disposal.KEPT))
        return f"The save in {path} never finished, so the folder is now at {where}."
    marker = seals.unfinished_save(store)
    counts = marker and verify.counts(store, marker)
    if seal.settle(store):
        disposal.delete_record(store.locate(UNSEALED))
        return (
            f"{path} had the marker of a save that never finished. Its files are left as they are."
        )
    if counts:
        return f"The last save in {path} got no seal, but has all of its files, and stays."
    return marker and f"The last save in {path} never finished, so the one before it is put back."


def accept(folder: str) -> None:
    """Seals the set in a folder as it is."""
    from surefoot.protection.sets import seal, verify

    store = _without_writer(folder)
    if not (names := [*filter(store.find, {*sealed_names(folder), *verify.format_files(store)})]):
        reason = f"{quoted(folder)} holds no checkpoint that one call saved, so it gets no seal."
        raise SaveError(reason, path=folder, remedy="Pass the checkpoint's own folder.")
    seal.accept(store, names)


def _without_writer(folder: str) -> LocalStore:
    from surefoot.formats import seals
    from surefoot.protection.sets import seal

    store = session.disk.child(os.path.abspath(folder))
    if (marker := seals.unfinished_save(store)) and seal.has_live_writer(marker):
        reason = f"Process {marker.writer['pid']} is saving in {quoted(folder)}."
        raise SaveError(reason, path=folder, remedy="Wait for it, or end it first.")
    return store
