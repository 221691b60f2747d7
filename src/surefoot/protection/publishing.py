"""A save is staged, flushed, then published. One that a holder keeps out waits in its stage."""

import contextlib
import errno
import os
from collections.abc import Iterator

from surefoot import _exit
from surefoot._text import byte_size, cause, quoted, remedy
from surefoot.errors import SaveError, SurefootError
from surefoot.protection import backlog, deleting, report
from surefoot.protection.destinations import identity
from surefoot.storage import retry, staging
from surefoot.storage.staging import HeldError, Stage

STATE_FILES = ("checkpoint", "checkpoint.state")
GRAPHS = ("saved_model.pb", "saved_model.pbtxt")

_NEARLY_FULL = 1 << 20
_FULL_WORDS = ("No space left", "not enough space", "Disk full", "quota exceeded")


class Waiting:
    """A whole, flushed set, whose names another process holds."""

    def __init__(self, stage: Stage, blocker: str, *, ours: bool) -> None:
        self.stage, self.path, self.blocker = stage, stage.path, blocker
        self.subject = stage.target(stage.subject)
        self.identity = identity(self.subject)
        self.lent = False  # The script has been given a staged path, and may read it at any time.
        # The state file is only a hint, and what an earlier process left is not this one's loss.
        self.is_work = ours and stage.subject not in STATE_FILES

    def attempt(self, *, last: bool) -> bool:
        stage = self.stage
        if stage.is_sealed():
            if not stage.claim():
                return False
            if stage.is_overtaken():
                set_aside(stage)
                _exit.settle(self)
                return True
            try:
                stage.publish(patient=False, keep=self.lent and not last)
            except HeldError as held:
                self.blocker = held.path
                return False
        _exit.settle(self)
        clean_up(stage, at_exit=self.lent and not last)
        return True

    def withdraw(self) -> None:
        self.stage.unseal()
        _exit.settle(self)
        backlog.drop(self)
        clean_up(self.stage)

    def give_up(self) -> None:
        say = report.error if self.is_work else report.warn
        if not self.blocker:
            where = quoted(self.stage.path)
            return say(f"The next protected run puts {quoted(self.subject)} in place from {where}.")
        say(
            f"{quoted(self.subject)} is still the OLD version, because "
            f"{report.holder(self.blocker)} has {quoted(self.blocker)} open. The new one is whole "
            f"at {quoted(self.stage.staged(self.stage.subject))}. Close that program; the next "
            "protected run that uses the path puts the new one in place."
        )


class _Litter:
    def __init__(self, stage: Stage, at_exit: bool) -> None:
        self.stage, self.path, self.at_exit = stage, stage.path, at_exit

    def attempt(self, *, last: bool) -> bool:
        return (last or not self.at_exit) and self.stage.discard()

    def give_up(self) -> None:
        """A later process sweeps it."""


def clean_up(stage: Stage, *, at_exit: bool = False) -> None:
    if at_exit or not (backlog.files().answers(stage.path) and stage.discard()):
        backlog.add(_Litter(stage, at_exit))


def set_aside(stage: Stage) -> None:
    """Neither publishes nor deletes a set that may be older, or newer, than what is in place."""
    report.warn(
        f"{quoted(stage.target(stage.subject))} or its staged copy has changed since a save was "
        f"staged at {quoted(stage.path)}, so that save stays there. Delete the folder if you do "
        "not need it."
    )


def is_in_hand(path: str) -> bool:
    """Whether this process is already looking after a stage."""
    jobs = list(backlog.jobs)
    return any(isinstance(job, (Waiting, _Litter)) and job.stage.path == path for job in jobs)


def waiting() -> list[Waiting]:
    """Newest first."""
    return [job for job in reversed(list(backlog.jobs)) if isinstance(job, Waiting)]


def is_staged(path: str) -> bool:
    return any(staging.NAME.fullmatch(part) for part in path.split(os.sep))


def publish(stage: Stage) -> None:
    with backlog.locked():
        backlog.retry()
        subject = identity(stage.target(stage.subject))
        for job in backlog.jobs:  # Whoever was lent an older version would now see this one anyway.
            if (
                isinstance(job, _Litter)
                and identity(job.stage.target(job.stage.subject)) == subject
            ):
                job.at_exit = False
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
    backlog.add(job)
    report.warn(
        f"{quoted(blocker)} is open in {report.holder(blocker)}. The new version is safe beside "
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
    try:
        is_unexpected = not (makes_folders or backlog.files().stat(folder))
        stage = Stage.begin(backlog.files(), folder, subject, clean_up)
    except OSError as error:
        raise refusal(path, error) from error
    if is_unexpected:
        report.warn(
            f"Made the folder {quoted(folder)}, which did not exist. If it belongs on a drive or "
            "a share, check that this is mounted."
        )
    try:
        yield stage
    except BaseException as error:
        free = backlog.files().free_space(folder)
        clean_up(stage)
        if _is_full(error, free):
            raise refusal(path, OSError(errno.ENOSPC, "The disk is full")) from error
        raise
    try:
        stage.flush(lone_file=lone_file)
        publish(stage)
    except OSError as error:
        kept = stage if _must_stay(stage, error) else None
        if kept:  # In the backlog, a later save of the same name withdraws it.
            backlog.add(Waiting(stage, "", ours=False))
        else:
            clean_up(stage)
        raise refusal(path, error, kept) from error
    except (KeyboardInterrupt, SystemExit):
        # The script may carry on and load this, or end and leave it to unprotected programs.
        if not stage.is_sealed():
            clean_up(stage)
        elif not is_in_hand(stage.path):
            backlog.add(Waiting(stage, path, ours=True))
            backlog.retry()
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
    return little or any(words in str(error) for words in _FULL_WORDS)


def refusal(path: str, error: OSError, kept: Stage | None = None) -> SaveError:
    free = backlog.files().free_space(os.path.dirname(path))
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


def withdraw(path: str) -> bool:
    """The script deletes a file or a folder: what waits to appear there no longer should."""
    found, wanted = False, os.path.join(identity(path), "")
    for job in waiting():
        stage = job.stage
        for name in list(stage.sizes):
            if os.path.join(identity(stage.target(name)), "").startswith(wanted):
                found = True
                del stage.sizes[name]
        if not stage.sizes:
            job.withdraw()
    return found


def rename(source: str, target: str) -> None:
    """Gives a file a name that may be taken. Unlike TensorFlow's own, it never loses both."""
    files = backlog.files()
    flushed = files.is_link(source) or files.flush(source)
    with backlog.locked():
        backlog.retry()
        if flushed and not any(job.identity == identity(target) for job in waiting()):
            try:
                files.rename(source, target)
                return files.flush_folder(files.parent(target))
            except OSError as error:
                if not (files.is_held(error, target) and files.is_held(error, source)):
                    raise
        with staged(target, lone_file=True) as stage:
            files.copy(source, stage.staged(stage.subject))
        deleting.delete(source)


def rename_folder(source: str, target: str) -> None:
    files = backlog.files()
    if any(files.stat(files.join(source, name)) for name in GRAPHS):  # This publishes an export.
        for name, is_folder in files.walk(source, complete=not files.is_read_only(source)):
            if not (is_folder or files.is_link(files.join(source, name))):
                with contextlib.suppress(FileNotFoundError):
                    files.flush(files.join(source, name))
    with backlog.locked():
        backlog.retry()
        newer = _waiting_inside(source)
        if not (newer or deleting.is_deleted(target)):
            try:
                files.rename(source, target)
                return files.flush_folder(files.parent(target))
            except OSError as error:
                if not files.is_held(error, source) or files.stat(target):
                    raise
        elif newer and files.stat(target) and not deleting.is_deleted(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target)
        with staged(target) as stage:
            copy = stage.staged(stage.subject)
            _copy_folder(source, copy, newer)
            # If the copy is held as well, its files are published one by one.
            with contextlib.suppress(OSError):
                files.rename(copy, target)
        deleting.revive_folder(target)
        withdraw(source)
        deleting.delete_tree(source)


def _waiting_inside(folder: str) -> dict[str, str]:
    """Where each waiting file is, by the name that it is to have in the folder."""
    root, found = os.path.join(os.path.realpath(folder), ""), {}
    for job in reversed(waiting()):
        for name in job.stage.sizes:
            path = os.path.realpath(job.stage.target(name))
            if os.path.normcase(path).startswith(os.path.normcase(root)):
                found[path[len(root) :].replace(os.sep, "/")] = job.stage.staged(name)
    return found


def _copy_folder(source: str, target: str, newer: dict[str, str]) -> None:
    files, contents = backlog.files(), {}
    files.make_folders(target)
    for name, is_folder in files.walk(source, complete=True):
        if staging.is_private(name):
            continue
        if is_folder:
            files.make_folders(files.join(target, name))
        elif not deleting.is_deleted(files.join(source, name)):
            contents[name] = files.join(source, name)
    for name, path in (contents | newer).items():
        files.copy(path, files.join(target, name))
