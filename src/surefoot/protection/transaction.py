"""Puts a script's save in place: it is staged, flushed, then published.

A save that a holder keeps out waits in its stage. Placeholders and files in read-only folders
cannot be replaced, so the hooks write those in place instead.
"""

import contextlib
import errno
import os
from collections.abc import Iterator

from surefoot import _exit
from surefoot._text import byte_size, cause, quoted, remedy
from surefoot.errors import SaveError, SurefootError
from surefoot.protection.backlog import Garbage
from surefoot.protection.destinations import identity
from surefoot.protection.report import holder
from surefoot.protection.session import session
from surefoot.storage import retry, staging
from surefoot.storage.staging import HeldError, Stage

STATE_FILES = ("checkpoint", "checkpoint.state")

_NEARLY_FULL = 1 << 20
_FULL_WORDS = ("No space left", "not enough space", "Disk full", "quota exceeded")


class Waiting:
    """A whole, flushed set, whose names another process holds."""

    def __init__(self, stage: Stage, blocker: str, *, ours: bool) -> None:
        self.stage, self.path, self.blocker = stage, stage.path, blocker
        self.subject = stage.target(stage.subject)
        self.identity = identity(self.subject)
        # A stage is pinned once the script has been given a path in it, which it may read later.
        self.is_pinned = False
        # The state file is only a hint, and what an earlier process left is not this one's loss.
        self.is_work = ours and stage.subject not in STATE_FILES

    def attempt(self, *, last: bool) -> bool:
        stage = self.stage
        if stage.is_sealed():
            try:
                outcome = staging.finish(stage, patient=False, keep=self.is_pinned and not last)
            except HeldError as held:
                self.blocker = held.path
                return False
            if outcome == "claimed":
                return False
            if outcome == "outdated":
                set_aside(stage)
                _exit.settle(self)
                return True
        _exit.settle(self)
        clean_up(stage, pinned_as=self.identity if self.is_pinned and not last else None)
        return True

    def withdraw(self) -> None:
        self.stage.unseal()
        _exit.settle(self)
        session.backlog.drop(self)
        clean_up(self.stage)

    def give_up(self) -> None:
        say = session.report.error if self.is_work else session.report.warn
        if not self.blocker:
            where = quoted(self.stage.path)
            return say(f"The next protected run puts {quoted(self.subject)} in place from {where}.")
        say(
            f"{quoted(self.subject)} is still the OLD version, because "
            f"{holder(self.blocker)} has {quoted(self.blocker)} open. The new one is whole "
            f"at {quoted(self.stage.staged(self.stage.subject))}. Close that program; the next "
            "protected run that uses the path puts the new one in place."
        )


def clean_up(stage: Stage, *, pinned_as: str | None = None) -> None:
    if pinned_as or not (session.disk.answers(stage.path) and stage.discard()):
        session.backlog.add(Garbage(stage.path, stage.discard, pinned_as))


def set_aside(stage: Stage) -> None:
    """Neither publishes nor deletes a set that may be older, or newer, than what is in place."""
    session.report.warn(
        f"{quoted(stage.target(stage.subject))} or its staged copy has changed since a save was "
        f"staged at {quoted(stage.path)}, so that save stays there. Delete the folder if you do "
        "not need it."
    )


def is_tracked(path: str) -> bool:
    """Whether this process is already looking after a stage."""
    jobs = list(session.backlog.jobs)
    return any(isinstance(job, (Waiting, Garbage)) and job.path == path for job in jobs)


def waiting() -> list[Waiting]:
    """Newest first."""
    return [job for job in reversed(list(session.backlog.jobs)) if isinstance(job, Waiting)]


def is_staged(path: str) -> bool:
    return any(staging.NAME.fullmatch(part) for part in path.split(os.sep))


def _publish(stage: Stage) -> None:
    with session.backlog.lock:
        session.backlog.retry()
        subject = identity(stage.target(stage.subject))
        for job in session.backlog.jobs:
            # The script reads the new save from now on, so an older one need not stay pinned.
            if isinstance(job, Garbage) and job.pinned_as == subject:
                job.pinned_as = None
        earlier = [job for job in waiting() if job.identity == subject]
        blocker = None
        # An earlier set's journal must be outranked by a later journal before names change.
        if stage.sizes and (earlier or not stage.replace_at_once(patient=True)):
            stage.seal()
            stage.supersedes = bool(earlier)
            for job in earlier:
                job.withdraw()
            if not (earlier and stage.replace_at_once(patient=False)):
                try:
                    # A lone file has had its wait, and so has a holder that was there last time.
                    stage.publish(patient=not earlier and len(stage.sizes) > 1)
                except HeldError as held:
                    blocker = held.path
        if blocker:
            wait(stage, blocker, ours=True)
        else:
            clean_up(stage)


def wait(stage: Stage, blocker: str, *, ours: bool) -> None:
    job = Waiting(stage, blocker, ours=ours)
    if job.is_work:
        _exit.owe(job)
    session.backlog.add(job)
    session.report.warn(
        f"{quoted(blocker)} is open in {holder(blocker)}. The new version is safe beside "
        "it, and takes its name when that is free. Until then other programs see the old one."
    )


@contextlib.contextmanager
def staged(
    path: str, *, inside: bool = False, lone_file: bool = False, makes_folders: bool = True
) -> Iterator[Stage]:
    """Publishes whatever the block writes at or beside `stage.staged(stage.subject)`.

    `inside` is for a folder that exists, which may be a mount or have a parent that is read-only.
    `lone_file` says that the block writes only the subject, so that no listing is needed.
    `makes_folders` says whether the saver would have made a missing folder by itself.
    """
    folder, subject = (path, "") if inside else os.path.split(path)
    stage = Stage(session.disk.child(folder))
    try:
        is_unexpected = not (makes_folders or session.disk.find(folder))
        stage.begin(subject)
    except OSError as error:
        clean_up(stage)
        raise refusal(path, error) from error
    if is_unexpected:
        session.report.warn(
            f"Made the folder {quoted(folder)}, which did not exist. If it belongs on a drive or "
            "a share, check that this is mounted."
        )
    try:
        yield stage
    except BaseException as error:
        free = session.disk.child(folder).free_space()
        clean_up(stage)
        if _is_full(error, free):
            raise refusal(path, OSError(errno.ENOSPC, "The disk is full")) from error
        raise
    try:
        stage.flush(lone_file=lone_file)
        _publish(stage)
    except OSError as error:
        kept = stage if _must_stay(stage, error) else None
        if kept:  # In the backlog, a later save of the same name withdraws it.
            session.backlog.add(Waiting(stage, "", ours=False))
        else:
            clean_up(stage)
        raise refusal(path, error, kept) from error
    except (KeyboardInterrupt, SystemExit):
        # The script may carry on and load this, or end and leave it to unprotected programs.
        if not stage.is_sealed():
            clean_up(stage)
        elif not is_tracked(stage.path):
            session.backlog.add(Waiting(stage, path, ours=True))
            session.backlog.retry()
        raise


def _must_stay(stage: Stage, error: OSError) -> bool:
    """A sealed stage outlasts an outage. Once an earlier save has made way, it is the only copy."""
    try:
        return stage.is_sealed() and (
            retry.is_passing(error) or stage.supersedes or stage.replaces_files()
        )
    except OSError:
        return bool(stage.sealed_at)


def _is_full(error: BaseException, free: int | None) -> bool:
    """Savers wrap the system's error in their own, and PyTorch leaves its cause out."""
    if isinstance(error, SurefootError) or not isinstance(error, Exception):
        return False
    little = free is not None and free < _NEARLY_FULL and isinstance(error, (OSError, RuntimeError))
    return retry.is_full(error) or little or any(words in str(error) for words in _FULL_WORDS)


def refusal(path: str, error: OSError, kept: Stage | None = None) -> SaveError:
    free = session.disk.child(os.path.dirname(path)).free_space()
    advice = remedy(error, "Check the folder's permissions and its disk, or choose another path.")
    if retry.is_full(error):
        room = "" if free is None else f" ({byte_size(free)} free)"
        advice = f"A save needs room beside the one it replaces{room}; free some space."
    outcome = "Earlier saves are untouched."
    if kept:
        outcome = f"It is whole in {quoted(kept.path)}, and will be tried again; leave that there."
    reason = f"Cannot save {quoted(path)}: {cause(error)}. {outcome}"
    refused = SaveError(reason, path=path, remedy=advice)
    refused.errno = error.errno
    return refused


@contextlib.contextmanager
def as_save_error(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise refusal(path, error) from error


def withdraw(path: str) -> None:
    """The script deletes a file or a folder: what waits to appear there no longer should."""
    wanted = os.path.join(identity(path), "")
    for job in waiting():
        stage = job.stage
        for name in list(stage.sizes):
            if os.path.join(identity(stage.target(name)), "").startswith(wanted):
                del stage.sizes[name]
        if not stage.sizes:
            job.withdraw()
