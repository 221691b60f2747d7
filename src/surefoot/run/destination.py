"""Finds out before step 1 whether saving to a folder will work."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from surefoot.catalog import names
from surefoot.catalog.entries import Scan
from surefoot.catalog.scan import Catalog
from surefoot.errors import PathError
from surefoot.formats.bundle import INDEX
from surefoot.runtime.logging import log
from surefoot.runtime.wording import byte_size, cause, quoted, remedy
from surefoot.storage import Store, find, open_store, outages, paths, read_bytes, retry, write_bytes
from surefoot.storage.paths import PathArgument

_LITTLE_SPACE = 100_000_000
_SYNCED = re.compile(
    r"[/\\](OneDrive(?: ?-[^/\\]*)?|Dropbox(?: \([^/\\]*)?|Google ?Drive(?:-[^/\\]*)?|My ?Drive"
    r"|iCloud ?Drive|Mobile Documents|Nextcloud|Box Sync)(?:[/\\]|$)",
    re.IGNORECASE,
)
_REMEDIES = {
    errno.EACCES: "Choose a folder that you may write to, or change its permissions.",
    errno.EPERM: "Choose a folder that you may write to, or change its permissions.",
    errno.EROFS: "Choose a folder on a writable disk, or mount this one for writing.",
    errno.ENOSPC: "Free some space, or choose another disk.",
    errno.EDQUOT: "Free some of your quota, or choose another disk.",
    errno.ENAMETOOLONG: "Choose a shorter path.",
    errno.EINVAL: "This file system may forbid a character in the path; choose a plainer one.",
    errno.ENOENT: "Check that the drive, share or link target exists.",
}


@dataclasses.dataclass(frozen=True)
class Report:
    """A folder that can be saved to."""

    path: str  # absolute
    free_bytes: int | None  # None where the storage does not say
    warnings: tuple[str, ...]


class Concern(NamedTuple):
    """Something about a folder that does not keep saving from working."""

    topic: str
    reason: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.reason} {self.remedy}"


class Checked(NamedTuple):
    scan: Scan
    free_bytes: int | None
    concerns: list[Concern]


def check(path: PathArgument) -> Report:
    """Makes the folder, then tries a real write, read and delete in it.

    Args:
        path: A folder, or the URL of one in a bucket.

    Raises:
        PathError: Saving there would fail. The error gives the remedy.

    Example:
        >>> surefoot.check("runs/a").free_bytes > 0
        True
    """
    store = open_store(path, writing=True)
    checked = check_store(store)
    return Report(store.locate(), checked.free_bytes, tuple(map(str, checked.concerns)))


def open_folder(store: Store) -> Scan:
    """`check` for a writer that is opening, whose warnings are logged."""
    checked = outages.wait_out(lambda: check_store(store))
    for concern in checked.concerns:
        log.warning("%s", concern)
    return checked.scan


def check_store(store: Store) -> Checked:
    try:
        if not store.list():  # What is wrong with a bucket shows here, and is not retried later.
            _refuse_prefix(store)
        # Another writer may collect the probe as garbage.
        probe = retry.again(lambda: _probe(store), when=FileNotFoundError, pauses=(0,) * 9)
    except PathError:
        raise
    except OSError as error:
        raise _refusal(store, error) from error
    concerns = []
    try:
        store.delete(probe)
    except OSError as error:
        reason = f"A new file in {quoted(store.locate())} could not be deleted: {cause(error)}."
        advice = "Saving works, but old checkpoints pile up until deleting does."
        concerns.append(Concern("folder", reason, advice))
    scan, free = Catalog(store).scan(indexes=False, activity=False), store.free_space()
    return Checked(scan, free, [*concerns, *_concerns(scan, free)])


def _concerns(scan: Scan, free: int | None) -> Iterator[Concern]:
    store = scan.listing.store
    where = quoted(store.locate())
    if paths.is_temporary(store.locate()):
        yield Concern(
            "temporary folder",
            f"{where} is in a temporary folder, which the system may empty.",
            "Choose a lasting one for checkpoints that matter.",
        )
    if (synced := _SYNCED.search(store.locate())) and not store.is_remote:
        yield Concern(
            "folder",
            f"{where} is in a synced folder ({quoted(synced[1])}), where the sync program holds "
            "files open and uploads every checkpoint.",
            "Saving works, but another folder is better.",
        )
    if kind := scan.state.foreign:
        yield Concern(
            "state file",
            f"{where} has a {kind} named 'checkpoint', where TensorFlow's state file belongs.",
            "It is left alone and saving works, but TensorFlow's tools will not find the latest "
            "checkpoint until you rename it.",
        )
    largest = max((entry.size for entry in scan.entries if entry.name), default=0)
    if free is not None and free < max(_LITTLE_SPACE, 2 * largest):
        compared = f", and a checkpoint there takes {byte_size(largest)}" if largest else ""
        yield Concern(
            "space",
            f"{where} has only {byte_size(free)} of space free{compared}.",
            "A save needs room beside the checkpoints that are kept; free some space.",
        )


def _refuse_prefix(store: Store) -> None:
    """A new folder beside the checkpoint that was meant would start from scratch, and hide it."""
    above, name = store.parent()
    try:
        index = find(above, name + INDEX)
    except OSError as error:
        if retry.is_passing(error):
            raise
        return  # The folder above is closed to this user, or the longer name is too long.
    if index and not index.is_folder:
        raise PathError(
            f"Cannot save to {quoted(store.locate())}: that is one checkpoint, not a folder.",
            path=store.locate(),
            remedy=f"Open {quoted(above.locate())}, and pass the checkpoint to `resume`.",
        )


def _probe(store: Store, *, may_be_held: bool = True) -> str:
    """Writes a file, reads it back, and returns its name."""
    name, content, is_written = names.probe_file(), os.urandom(32), False
    try:
        write_bytes(store, name, content)
        is_written = True
        if read_bytes(store, name, 0, 64) != content:
            raise OSError(errno.EIO, "A file that was just written reads back differently")
    except OSError as error:
        with contextlib.suppress(OSError):
            store.delete(name)
        if is_written and may_be_held and retry.may_be_held(error):
            return _probe(store, may_be_held=False)  # A scanner may keep that one file closed.
        raise
    return name


def _refusal(store: Store, error: OSError) -> PathError:
    usual = _REMEDIES.get(error.errno or 0, "Check the disk or connection, or choose another.")
    reason, advice = cause(error), remedy(error, usual)
    above, name = store.parent()
    while name and not (store.is_remote or retry.is_passing(error)):
        with contextlib.suppress(OSError):
            if not above.stat(name).is_folder:
                reason = f"{quoted(above.locate(name))} is a file, where a folder is needed"
                advice = "Move the file, or choose another path."
        above, name = above.parent()
    path = store.locate()
    return PathError(f"Cannot save to {quoted(path)}: {reason}.", path=path, remedy=advice)
