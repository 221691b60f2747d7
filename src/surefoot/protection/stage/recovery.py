"""Finishes what a killed process left in a folder, and finds the newest version of a path."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from surefoot.errors import SurefootError
from surefoot.protection import destinations, disposal, outage
from surefoot.protection.session import session
from surefoot.protection.stage import transaction
from surefoot.runtime import waits
from surefoot.runtime.wording import cause, quoted
from surefoot.storage import drafts, local, private_names, retry, staging
from surefoot.storage.explanations import unreadable
from surefoot.storage.staging import HeldError, Stage

if TYPE_CHECKING:
    from surefoot.codec.whole_records import Record

_FEW_NAMES = 1000


def _modified(folder: str) -> float | None:
    entry = session.disk.find(folder)
    return entry.modified if entry else None


def recover(folder: str, *, again: bool = False, saving: bool = False) -> None:
    """Lists the folder only once, unless `again`: some hold a file for every sample.

    It finishes what is committed. Only a caller that is `saving` clears away what has failed.
    """
    if (folder in session.recovered_folders and not again) or transaction.is_staged(folder):
        return
    disk = session.disk
    with session.backlog.lock:
        session.recovered_folders.discard(folder)
        try:
            modified, names = _modified(folder), disk.names(folder)
        except OSError as error:
            if not retry.is_refusal(error):
                raise
            # The files may be readable, though the folder may not be listed.
            session.recovered_folders.add(folder)
            return
        if len(names) > _FEW_NAMES:
            session.small_folders.pop(folder, None)
        else:
            session.small_folders[folder] = (
                None if any(map(private_names.STAGE.fullmatch, names)) else modified
            )
        for name in names:
            if name.startswith(".") and name.endswith(disposal.TOMBSTONE):
                # Only the process that left it knows whether the state file is stale.
                disposal.adopt(folder, name, _is_named_as_latest)
            elif private_names.is_leftover(name, of=""):
                disposal.delete_own(disk.join(folder, name))
        stages = [n for n in names if private_names.STAGE.fullmatch(n)]
        stages = [n for n in stages if not transaction.is_tracked(disk.join(folder, n))]
        unfinished = _finish_committed(disk.child(folder), stages)
        for stage in unfinished if saving else ():
            _delete_if_failed(stage)
        session.backlog.retry()
        if saving or not unfinished:
            session.recovered_folders.add(folder)


def _finish_committed(store: local.LocalStore, names: list[str]) -> list[Stage]:
    """Returns the other stages."""
    sealed = staging.sealed_stages(store, _cannot_finish, names)
    outranked = staging.outranked(sealed)
    # The outranked go first, or a crash here would leave them to be published later.
    for stage in sorted(sealed, key=lambda stage: stage not in outranked):
        try:
            if stage not in outranked:
                _finish(stage)
            elif stage.claim():  # Only clocks have ranked it, so it is not deleted.
                transaction.set_aside(stage)
                stage.unseal()
        except OSError as error:
            _cannot_finish(stage, error)
    stages = (Stage(store, name) for name in names)
    return [stage for stage in stages if all(stage.path != each.path for each in sealed)]


def _delete_if_failed(stage: Stage) -> None:
    try:
        if stage.is_abandoned():
            disposal.delete_stage(stage)
    except (staging.JournalError, OSError) as error:
        _cannot_finish(stage, error)


def _finish(stage: Stage) -> None:
    try:
        outcome = transaction.finish(stage)
    except HeldError as held:
        return transaction.wait(stage, held.path, ours=False)
    if outcome == "claimed":
        for _ in retry.attempts(2 * waits.CALL):
            if not (stage.is_sealed() and stage.is_half_published()):
                break
    elif outcome == "outdated":
        transaction.set_aside(stage)
    else:
        transaction.clean_up(stage)
        subject = quoted(stage.target(stage.subject))
        session.report.averted(f"Finished the save of {subject} that an earlier process left.")


def _cannot_finish(stage: Stage, error: Exception) -> None:
    if not isinstance(error, OSError):
        problem = f"stays there, since {error}"
        advice = "Move its files into place yourself, or delete it if you do not need it."
    elif retry.is_passing(error):  # The stage may hold the newest save, so nobody may go on.
        raise error
    else:
        problem = f"cannot be put in place: {cause(error)}"
        advice = "Run again with permission to write there."
    session.report.warn(
        f"An earlier process left a save in {quoted(stage.path)}, which {problem}. What is in "
        f"{quoted(stage.folder)} may be older. {advice}"
    )


def is_named_by_stale_state(path: str) -> bool:
    """While the state file is held, other programs still need the checkpoint that it names."""
    folder = os.path.dirname(path)
    waiting = [job.stage.subject for job in transaction.waiting() if job.stage.folder == folder]
    return _is_named_as_latest(path, [name for name in transaction.STATE_FILES if name in waiting])


def _is_named_as_latest(path: str, state_files: Sequence[str] = transaction.STATE_FILES) -> bool:
    if not state_files:  # Nearly every deletion ends here, and need not import the parser.
        return False
    from surefoot.formats import bundle
    from surefoot.formats.tensorflow import state

    folder, name = os.path.split(path)
    states = (state.read(session.disk.child(folder), file) for file in state_files)
    return any(said.may_have_named(bundle.split(name)[0]) for said in states)


def recover_around(path: str, *, again: bool = False, saving: bool = False) -> None:
    """Looks wherever a stage for `path` could be."""
    folder = os.path.dirname(path)
    if os.path.basename(folder) == "variables":  # part of a SavedModel
        recover_around(os.path.dirname(folder), again=again, saving=saving)
    recover(folder, again=again, saving=saving)
    if session.disk.is_folder(path):
        recover(path, again=again, saving=saving)


def staged_version(path: str, *, pin: bool = True) -> str | None:
    """Where a file, a checkpoint's prefix or an export is, while it waits for its name.

    With `pin`, the path that is returned stays readable after the save is put in place.
    """
    if not transaction.waiting():
        return None
    with session.backlog.lock:
        session.backlog.retry()
        wanted = destinations.identity(path)
        for job in transaction.waiting():
            stage = job.stage
            names = {stage.subject, *stage.sizes, *(n.removesuffix(".index") for n in stage.sizes)}
            for name in names:
                if destinations.identity(stage.target(name)) == wanted:
                    job.is_pinned |= pin
                    return stage.staged(name)
    return None


def first_record(path: str) -> Record:
    """A file that cannot be read is of no known format, so nothing is deleted for its sake."""
    from surefoot.codec import whole_records

    try:
        with drafts.reading(path) as file:
            return whole_records.first_record(file)
    except OSError:
        return whole_records.UNKNOWN


def earlier_version(path: str) -> str | None:
    """Where the last clean version of a file lies aside, if the file has no whole record."""
    with contextlib.suppress(OSError):
        if (found := drafts.status(path)) and stat.S_ISLNK(found.st_mode):
            path = os.path.realpath(path)  # It was written through the link.
        if not drafts.status(os.path.join(os.path.dirname(path), disposal.ASIDE)):
            return None  # Nearly every read ends here, without the cost of asking the store.
        if path in session.being_written:  # The script expects what it has written so far.
            return None
        earlier = disposal.aside_version(path, disposal.EARLIER)
        if earlier and not first_record(path).is_whole and first_record(earlier).is_whole:
            session.report.warn(
                f"{quoted(path)} is unfinished, so its earlier version is read in its place, "
                f"from {quoted(earlier)}."
            )
            return earlier
    return None


def readable(path: Any) -> Any:
    """What to give a library's loader in place of `path`: as a rule, `path` itself."""
    path = destinations.respelt(path)
    if not (text := destinations.local_text(path)):
        return path
    whole = destinations.absolute(text)

    def look() -> None:
        with as_path_error(whole, unless_refused=True):
            entry, folder = session.disk.find(whole), os.path.dirname(whole)
            is_small = folder in session.small_folders
            has_changed = is_small and session.small_folders[folder] != _modified(folder)
            again = has_changed or not entry or entry.is_folder
            recover_around(whole, again=again)

    outage.outlast(whole, look)
    return staged_version(whole) or earlier_version(whole) or path


@contextlib.contextmanager
def as_path_error(path: str, *, unless_refused: bool = False) -> Iterator[None]:
    """With `unless_refused`, a refusal ends the block quietly, for the library to report."""
    try:
        yield
    except OSError as error:
        if isinstance(error, SurefootError):
            raise
        if not (unless_refused and retry.is_refusal(error)):
            failure = unreadable(session.disk, error.filename or path, error)
            failure.errno = error.errno
            raise failure from error
