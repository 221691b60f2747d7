"""Finishes what a killed process left in a folder, and finds the newest version of a path."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

from surefoot._text import cause, quoted
from surefoot.errors import SurefootError
from surefoot.protection import backlog, deleting, destinations, publishing, report
from surefoot.storage import local, retry, staging
from surefoot.storage.explaining import unreadable
from surefoot.storage.staging import HeldError, Stage

_FEW_NAMES = 1000

_visited: set[str] = set()
# Folders that are cheap to list again, with their time when they last had no stage in them.
_small: dict[str, float | None] = {}


def _modified(folder: str) -> float | None:
    entry = backlog.files().stat(folder)
    return entry.modified if entry else None


def recover(folder: str, *, again: bool = False) -> None:
    """Lists the folder only once, unless `again`: some hold a file for every sample."""
    if (folder in _visited and not again) or publishing.is_staged(folder):
        return
    files = backlog.files()
    with backlog.locked():
        _visited.discard(folder)
        try:
            sealed, modified, names = [], _modified(folder), files.names(folder)
        except OSError as error:
            if not retry.is_refusal(error):
                raise
            _visited.add(folder)  # Its files may be readable, though it may not be listed.
            return
        if len(names) > _FEW_NAMES:
            _small.pop(folder, None)
        else:
            _small[folder] = None if any(map(staging.NAME.fullmatch, names)) else modified
        for name in names:
            if name.startswith(".") and name.endswith(deleting.TOMBSTONE):
                # Only the process that left it knows whether the state file is stale.
                deleting.adopt(folder, name, _is_named_as_latest)
            elif local.is_leftover(name, of=""):
                files.remove_leftover(files.join(folder, name))
            elif staging.NAME.fullmatch(name):
                stage = Stage(files, folder, name)
                if publishing.is_in_hand(stage.path) or files.is_link(stage.path):
                    continue
                try:
                    if stage.read_journal():
                        sealed.append(stage)
                    elif stage.is_abandoned():
                        stage.discard()
                except staging.JournalError as error:
                    report.warn(
                        f"An earlier process left a save in {quoted(stage.path)}, which stays "
                        f"there, since {error}. What is in {quoted(folder)} may be older. Move "
                        "its files into place yourself, or delete it if you do not need it."
                    )
                except OSError as error:
                    _cannot_finish(stage, error)
        sealed.sort(key=lambda stage: stage.sealed_at)
        newest = {stage.subject: n for n, stage in enumerate(sealed) if stage.is_whole()}
        outranked = [stage for n, stage in enumerate(sealed) if n < newest.get(stage.subject, n)]
        # The outranked go first, or a crash here would leave them to be published later.
        for stage in sorted(sealed, key=lambda stage: stage not in outranked):
            try:
                _finish(stage, outranked=stage in outranked)
            except OSError as error:
                _cannot_finish(stage, error)
        backlog.retry()
        _visited.add(folder)


def _finish(stage: Stage, *, outranked: bool) -> None:
    if not stage.claim():
        deadline = time.monotonic() + 2 * retry.PATIENCE_SECONDS
        while stage.is_sealed() and stage.is_half_published() and time.monotonic() < deadline:
            time.sleep(0.01)
    elif outranked:
        publishing.clean_up(stage)
    elif stage.is_overtaken() or not stage.is_whole():
        publishing.set_aside(stage)
    else:
        try:
            stage.publish(patient=True)
        except HeldError as held:
            return publishing.wait(stage, held.path, ours=False)
        publishing.clean_up(stage)
        subject = quoted(stage.target(stage.subject))
        report.averted(f"Finished the save of {subject} that an earlier process left.")


def _cannot_finish(stage: Stage, error: OSError) -> None:
    if retry.is_passing(error):  # The stage may hold the newest save, so nobody may go on.
        raise error
    report.warn(
        f"An earlier process left a save in {quoted(stage.path)}, which cannot be put in place: "
        f"{cause(error)}. What is in {quoted(stage.folder)} may be older. Run again with leave to "
        "write there."
    )


def is_named_by_stale_state(path: str) -> bool:
    """While the state file is held, other programs still need the checkpoint that it names."""
    folder = os.path.dirname(path)
    waiting = [job.stage.subject for job in publishing.waiting() if job.stage.folder == folder]
    return _is_named_as_latest(path, [name for name in publishing.STATE_FILES if name in waiting])


def _is_named_as_latest(path: str, state_files: Sequence[str] = publishing.STATE_FILES) -> bool:
    if not state_files:  # Nearly every deletion, which need not import the parser.
        return False
    from surefoot.codec import state_file
    from surefoot.codec.wire import MalformedError
    from surefoot.run import names

    folder, name = os.path.split(path)
    prefix, _ = names.split(name)
    for file in state_files:
        try:
            entry = backlog.files().stat(os.path.join(folder, file))
            if not entry or entry.is_folder:
                continue
            text = backlog.files().read(os.path.join(folder, file), state_file.MAX_SIZE)
            if state_file.base_name(state_file.parse(text).latest) == prefix:
                return True
        except OSError:
            return True  # A state file that cannot be read may name it.
        except MalformedError:
            if state_file.resembles(text[:4096]):
                return True
    return False


def recover_around(path: str, *, again: bool = False) -> None:
    """Looks wherever a stage for `path` could be."""
    folder = os.path.dirname(path)
    if os.path.basename(folder) == "variables":  # part of a SavedModel
        recover_around(os.path.dirname(folder), again=again)
    recover(folder, again=again)
    if backlog.files().is_folder(path):
        recover(path, again=again)


def staged_version(path: str, *, lend: bool = True) -> str | None:
    """Where a file, a checkpoint's prefix or an export is, while it waits for its name."""
    if not publishing.waiting():
        return None
    with backlog.locked():
        backlog.retry()
        wanted = destinations.identity(path)
        for job in publishing.waiting():
            stage = job.stage
            names = {stage.subject, *stage.sizes, *(n.removesuffix(".index") for n in stage.sizes)}
            for name in names:
                if destinations.identity(stage.target(name)) == wanted:
                    job.lent |= lend
                    return stage.staged(name)
    return None


def readable(path: Any) -> Any:
    """What to give a library's loader in place of `path`: as a rule, `path` itself."""
    path = destinations.respelt(path)
    if not (text := destinations.local_text(path)):
        return path
    whole = destinations.absolute(text)
    with as_path_error(whole, unless_refused=True):
        entry, folder = backlog.files().stat(whole), os.path.dirname(whole)
        has_changed = folder in _small and _small[folder] != _modified(folder)
        recover_around(whole, again=has_changed or not entry or entry.is_folder)
    return staged_version(whole) or path


@contextlib.contextmanager
def as_path_error(path: str, *, unless_refused: bool = False) -> Iterator[None]:
    """With `unless_refused`, a refusal ends the block quietly, for the library to report."""
    try:
        yield
    except OSError as error:
        if isinstance(error, SurefootError):
            raise
        if not (unless_refused and retry.is_refusal(error)):
            failure = unreadable(local.LocalStore(error.filename or path, local.SYSTEM), "", error)
            failure.errno = error.errno
            raise failure from error
