"""Puts a script's save in place: it is staged, flushed, then published.

A save that a holder keeps out waits in its stage. `staged` is for a block that writes once, `begin`
for a write that ends in a later call, and `save` for a saver that can be called again.

A replaced file is a new file, so hard links to the old one keep the old contents. While several
files are renamed, an unprotected reader may find nothing, but never a mix. Near Windows' limit of
260 characters, a saver of several files needs room for 19 more.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

from surefoot.errors import SaveError, SurefootError
from surefoot.protection import disposal, failures
from surefoot.protection.backlog import Garbage
from surefoot.protection.destinations import identity
from surefoot.protection.report import holder
from surefoot.protection.session import session
from surefoot.protection.stage import room
from surefoot.runtime import exit_status
from surefoot.runtime.wording import cause, quoted
from surefoot.storage import file_kinds, local, private_names, retry, staging
from surefoot.storage.staging import HeldError, Stage

T = TypeVar("T")

STATE_FILES = ("checkpoint", "checkpoint.state")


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
                outcome = finish(stage, patient=False, keep=self.is_pinned and not last)
            except HeldError as held:
                self.blocker = held.path
                return False
            if outcome == "claimed":
                return False
            if outcome == "outdated":
                set_aside(stage)
                exit_status.settle(self)
                return True
        exit_status.settle(self)
        clean_up(stage, pinned_as=self.identity if self.is_pinned and not last else None)
        return True

    def withdraw(self) -> None:
        self.stage.unseal()
        exit_status.settle(self)
        session.backlog.drop(self)
        clean_up(self.stage)

    def give_up(self) -> None:
        say = session.report.error if self.is_work else session.report.warn
        if not self.blocker:
            where = quoted(self.stage.files)
            return say(f"The next protected run puts {quoted(self.subject)} in place from {where}.")
        say(
            f"{quoted(self.subject)} is still the OLD version, because "
            f"{holder(self.blocker)} has {quoted(self.blocker)} open. The new one is whole "
            f"at {quoted(self.stage.staged(self.stage.subject))}. Close that program; the next "
            "protected run that uses the path puts the new one in place."
        )


def finish(stage: Stage, *, patient: bool = True, keep: bool = False) -> str:
    """`staging.finish`. A file's time cannot show that it is older than the save, so it is kept."""

    def keep_strangers() -> None:
        for path in map(stage.target, stage.strangers()):
            where = disposal.set_aside(path, disposal.EARLIER, link=not stage.overwrites)
            session.report.warn(
                f"The file that a waiting save replaces is kept at {quoted(where)}."
            )

    return staging.finish(stage, patient=patient, keep=keep, before_publishing=keep_strangers)


def clean_up(stage: Stage, *, pinned_as: str | None = None) -> None:
    delete = functools.partial(disposal.delete_stage, stage)
    if pinned_as or not (session.disk.answers(stage.path) and delete()):
        session.backlog.add(Garbage(stage.path, delete, pinned_as))


def set_aside(stage: Stage) -> None:
    """Neither publishes nor deletes a set that may be older, or newer, than what is in place."""
    where = stage.files
    if not stage.is_elsewhere:  # Its disk has no room for it.
        where = disposal.set_aside(stage.path, disposal.KEPT)
    session.report.warn(
        f"{quoted(stage.target(stage.subject))} may be newer than a save that was waiting for that "
        f"name, so the save is kept in {quoted(where)}."
    )


def is_tracked(path: str) -> bool:
    """Whether this process is already looking after a stage."""
    jobs = list(session.backlog.jobs)
    return any(isinstance(job, (Waiting, Garbage)) and job.path == path for job in jobs)


def waiting() -> list[Waiting]:
    """Newest first."""
    return [job for job in reversed(list(session.backlog.jobs)) if isinstance(job, Waiting)]


def waiting_inside(folder: str, *, pin: bool = False) -> dict[str, str]:
    """Where each waiting file is, by the name that it is to have in the folder."""
    root, found = os.path.join(os.path.realpath(folder), ""), {}
    for job in reversed(waiting()):
        for name in job.stage.sizes:
            path = os.path.realpath(job.stage.target(name))
            if os.path.normcase(path).startswith(os.path.normcase(root)):
                found[path[len(root) :].replace(os.sep, "/")] = job.stage.staged(name)
                job.is_pinned |= pin
    return found


def is_staged(path: str) -> bool:
    return any(private_names.STAGE.fullmatch(part) for part in path.split(os.sep))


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
            for name in stage.sizes:
                disposal.drop_versions(stage.target(name))


def wait(stage: Stage, blocker: str, *, ours: bool) -> None:
    job = Waiting(stage, blocker, ours=ours)
    if job.is_work:
        exit_status.owe(job)
    session.backlog.add(job)
    session.report.warn(
        f"{quoted(blocker)} is open in {holder(blocker)}. The new version is safe beside "
        "it, and takes its name when that is free. Until then other programs see the old one."
    )


class Transaction:
    """A save that has begun. It ends with `commit` or `abort`, or with its `with` block."""

    def __init__(self, path: str, stage: Stage, *, lone_file: bool) -> None:
        self.path, self.stage, self._lone_file = path, stage, lone_file
        self.is_kept = False  # whether the save failed, and is whole in its stage
        self._being_handled = sys.exc_info()[1]  # Scripts save in `except` and `finally` too.

    def __enter__(self) -> Stage:
        return self.stage

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.commit()
            return
        try:  # It is judged first, since deleting the stage makes room on a disk that was full.
            refused = failures.save_failure(self.path, self.stage.files, error, self._being_handled)
            if refused and retry.is_full(refused):
                self.stage.release_space()
        finally:
            self.abort()
        if refused:
            raise refused from error
        if not isinstance(error, OSError) or isinstance(error, SurefootError):
            return
        if str(error.filename).startswith(self.stage.files):
            raise failures.refusal(self.path, error) from error

    def abort(self) -> None:
        """Leaves the old files as they are."""
        clean_up(self.stage)

    def commit(self) -> None:
        """Call once the new files are closed. Raises `SaveError`."""
        stage = self.stage
        try:
            if stage.subject and not stage.overwrites and not self._can_replace():
                stage.choose_overwriting()
            stage.flush(lone_file=self._lone_file)
            if stage.is_elsewhere and not stage.fits():
                raise OSError(errno.ENOSPC, "The disk is full")
            _publish(stage)
        except OSError as error:
            self.is_kept = _must_stay(stage, error)
            if self.is_kept:  # In the backlog, a later save of the same name withdraws it.
                session.backlog.add(Waiting(stage, "", ours=False))
            else:
                clean_up(stage)
            raise failures.refusal(self.path, error, stage if self.is_kept else None) from error
        except (KeyboardInterrupt, SystemExit):
            # The script may carry on and load this, or end and leave it to unprotected programs.
            if not stage.is_sealed():
                clean_up(stage)
            elif not is_tracked(stage.path):
                session.backlog.add(Waiting(stage, self.path, ours=True))
                session.backlog.retry()
            raise
        if stage.is_elsewhere:
            session.report.warn(
                f"The disk of {quoted(stage.folder)} has no room for a second copy, so saves there "
                f"are staged in {quoted(os.path.dirname(stage.files))}."
            )

    def _can_replace(self) -> bool:
        """Gives the new file the old one's permissions. A container may have mounted the old."""
        if not file_kinds.copy_permissions(self.path, self.stage.staged(self.stage.subject)):
            return False
        return not (
            file_kinds.size_of(self.path) and local.SYSTEM.mount_of(self.path).point == self.path
        )


def begin(
    path: str,
    *,
    inside: bool = False,
    lone_file: bool = False,
    makes_folders: bool = True,
    place: str | None = None,
) -> Transaction:
    """What is written at or beside `stage.staged(stage.subject)` is published by `commit`.

    `inside` is for a folder that exists, which may be a mount or have a parent that is read-only.
    `lone_file` says that only the subject is written, so that no listing is needed.
    `makes_folders` says whether the saver would have made a missing folder by itself.
    `place` is a folder on another disk to stage in, from `room.places`.
    """
    folder, subject = (path, "") if inside else os.path.split(path)
    stage = Stage(session.disk.child(folder))
    try:
        is_unexpected = not (makes_folders or session.disk.find(folder))
        stage.begin(subject, place)
    except OSError as error:
        clean_up(stage)
        raise failures.refusal(path, error) from error
    if is_unexpected:
        session.report.warn(
            f"Made the folder {quoted(folder)}, which did not exist. If it belongs on a drive or "
            "a share, check that this is mounted."
        )
    return Transaction(path, stage, lone_file=lone_file)


@contextlib.contextmanager
def staged(
    path: str, *, inside: bool = False, lone_file: bool = False, makes_folders: bool = True
) -> Iterator[Stage]:
    """`begin`, and `commit` if the block ends well."""
    with begin(path, inside=inside, lone_file=lone_file, makes_folders=makes_folders) as stage:
        yield stage


def save(
    path: str,
    write: Callable[[Stage], T],
    plainly: Callable[[], T],
    *,
    saver: str | None,
    size: int | None = None,
    measure: Callable[[], int] | None = None,
    **traits: bool,
) -> T:
    """Has `write` fill a stage, on another disk if need be, and counts that as a save by `saver`.

    `plainly` is the script's own call, for where no stage can be made. `size` is a guess at the
    new files' size, and `measure` finds it out without writing. `traits` are for `begin`.
    """
    is_inner = is_staged(path)  # The outer save chooses the place, and is the one that counts.

    def places() -> Iterator[str | None]:
        with failures.as_save_error(path):
            yield from room.places(os.path.join(path, "") if traits.get("inside") else path, size)
            if disposal.drop_unfinished(path):  # Plain Python would have had its room.
                yield None

    full = []
    for place in [None] if is_inner else places():
        try:
            transaction = begin(path, place=place, **traits)
        except SaveError as error:
            if failures.is_forbidden(error) and not place:
                return unprotected(error, plainly)
            if not (place or retry.is_full(error)):
                raise
            full.append(error)
            continue
        try:
            with transaction as stage:
                result = write(stage)
        except SaveError as error:
            if transaction.is_kept or not retry.is_full(error):
                raise
            full.append(error)
            if place and stage.sizes:  # It is the destination that lacks room.
                break
        else:
            if saver and not is_inner:
                session.report.saved(saver)
            return result
    if not (measure and file_kinds.size_of(path) and room.fits_in_place(path, measure())):
        raise full[0]  # Only this one is sure to have the library's own class.
    room.warn_in_place(path)
    with failures.as_save_error(path):
        result = plainly()
        session.disk.flush(path)
    return result


def unprotected(refused: SaveError, plainly: Callable[[], T]) -> T:
    """Lets the library try where no stage can be made. It may succeed, or has its own error."""
    try:
        result = plainly()
    except SaveError:
        raise
    except Exception as error:
        raise failures.also(refused, error) from error
    with contextlib.suppress(OSError):  # The path may be a folder's, or only a prefix.
        session.disk.flush(refused.filename)
    session.report.warn(
        f"{quoted(refused.path)} is saved unprotected, since nothing can be staged beside it: "
        f"{cause(refused)}."
    )
    return result


def _must_stay(stage: Stage, error: OSError) -> bool:
    """A sealed stage outlasts an outage. Once an earlier save has made way, it is the only copy."""
    try:
        return stage.is_sealed() and (
            retry.is_passing(error) or stage.supersedes or stage.replaces_files()
        )
    except OSError:
        return bool(stage.sealed_at)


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
