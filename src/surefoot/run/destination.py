"""Finds out before step 1 whether saving to a folder will work."""

import contextlib
import dataclasses
import errno
import os
import re
import tempfile

from surefoot._logging import log
from surefoot._text import byte_size, cause, quoted, remedy
from surefoot.codec import state_file
from surefoot.errors import PathError
from surefoot.run import names
from surefoot.run.folder import Folder
from surefoot.storage import Store, is_bucket, open_store, read_bytes, write_bytes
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


def check(path: PathArgument) -> Report:
    """Makes the folder, then tries a real write, read and delete in it.

    Raises `PathError`, with the remedy, if saving there would fail.
    """
    return check_store(open_store(path, writing=True))[0]


def checked_folder(store: Store) -> Folder:
    """For a writer that is opening: the warnings are logged."""
    report, folder = check_store(store)
    for warning in report.warnings:
        log.warning("%s", warning)
    return folder


def check_store(store: Store) -> tuple[Report, Folder]:
    if is_bucket(store):  # What is wrong shows at once here, and later steps would each retry it.
        try:
            store.list()
        except OSError as error:
            raise _refusal(store, error) from error
    _refuse_prefix(store)
    warnings = _probe(store)
    folder, where, free = Folder(store), quoted(store.locate()), store.free_space()
    if is_temporary(store.locate()):
        warnings.append(
            f"{where} is in a temporary folder, which the system may empty. "
            "Choose a lasting one for checkpoints that matter."
        )
    if (synced := _SYNCED.search(store.locate())) and not is_bucket(store):
        warnings.append(
            f"{where} is in a synced folder ({quoted(synced[1])}), where the sync program holds "
            "files open and uploads every checkpoint. Saving works, but another folder is better."
        )
    if folder.state_file_is_foreign():
        kind = "file of another kind" if folder.has_file(state_file.NAME) else "folder"
        warnings.append(
            f"{where} has a {kind} named 'checkpoint', where TensorFlow's state file belongs. It "
            "is left alone and saving works, but TensorFlow's tools will not find the latest "
            "checkpoint until you rename it."
        )
    largest = max((sum(save.data.values()) for save in folder.saves.values()), default=0)
    if free is not None and free < max(_LITTLE_SPACE, 2 * largest):
        compared = f", and a checkpoint there takes {byte_size(largest)}" if largest else ""
        warnings.append(
            f"{where} has only {byte_size(free)} of space free{compared}. A save needs room "
            "beside the checkpoints that are kept; free some space."
        )
    return Report(store.locate(), free, tuple(warnings)), folder


def is_temporary(path: str) -> bool:
    # Not `tempfile.gettempdir()`, which writes a file, and may settle on the working directory.
    roots = [tempfile.tempdir, *map(os.environ.get, ("TMPDIR", "TEMP", "TMP"))]
    roots += ["/tmp", "/var/tmp", "/dev/shm"] if os.name == "posix" else []
    inside = tuple(map(_comparable, filter(None, roots)))
    return os.path.isabs(path) and _comparable(path).startswith(inside)


def _comparable(folder: str) -> str:
    with contextlib.suppress(OSError):  # Windows cannot resolve every path that it can use.
        folder = os.path.realpath(folder)
    return os.path.join(os.path.normcase(folder), "")


def _refuse_prefix(store: Store) -> None:
    """A new folder beside the checkpoint that was meant would start from scratch, and hide it."""
    above, name = store.parent()
    try:
        is_prefix = not above.stat(name + names.INDEX).is_folder and not store.list()
    except OSError:
        return
    if is_prefix:
        raise PathError(
            f"Cannot save to {quoted(store.locate())}: that is one checkpoint, not a folder. Open "
            f"{quoted(above.locate())}, and pass the checkpoint to `resume`."
        )


def _probe(store: Store) -> list[str]:
    content = os.urandom(32)
    for tries_left in (2, 1, 0):  # Another writer may sweep the probe away as litter.
        # As long as a data file's name, so that a limit on the length of paths shows now.
        name = f"{names.PROBE}{os.urandom(17).hex()}"
        try:
            write_bytes(store, name, content)
            if read_bytes(store, name, 0, 64) != content:
                raise OSError(errno.EIO, "A file that was just written reads back differently")
            break
        except OSError as error:
            with contextlib.suppress(OSError):
                store.delete(name)
            if not (tries_left and isinstance(error, FileNotFoundError)):
                raise _refusal(store, error) from error
    try:
        store.delete(name)
    except OSError as error:
        return [
            f"A new file in {quoted(store.locate())} could not be deleted: {cause(error)}. Saving "
            "works, but old checkpoints pile up until deleting does."
        ]
    return []


def _refusal(store: Store, error: OSError) -> PathError:
    start = f"Cannot save to {quoted(store.locate())}"
    above, name = store.parent()
    while name and not is_bucket(store):
        with contextlib.suppress(OSError):
            if not above.stat(name).is_folder:
                return PathError(
                    f"{start}: {quoted(above.locate(name))} is a file, where a folder is needed. "
                    "Move the file, or choose another path."
                )
        above, name = above.parent()
    usual = _REMEDIES.get(error.errno or 0, "Check the disk or connection, or choose another.")
    return PathError(f"{start}: {cause(error)}. {remedy(error, usual)}")
