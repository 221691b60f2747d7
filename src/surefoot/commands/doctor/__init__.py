"""`doctor`: whether saving to a folder will work, and what to do if not."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator

from surefoot.catalog import lookup, names
from surefoot.catalog.scan import Catalog
from surefoot.commands import aside
from surefoot.commands.doctor import resume_point
from surefoot.commands.doctor.checkpoints import leftovers, other_checkpoints, own_checkpoints
from surefoot.commands.doctor.findings import Diagnosis, Finding, from_error
from surefoot.commands.doctor.holders import held_files
from surefoot.commands.progress import Progress
from surefoot.errors import PathError, SurefootError
from surefoot.formats.base import Reference
from surefoot.formats.tensorflow import state
from surefoot.run import destination
from surefoot.runtime import clock
from surefoot.runtime.wording import byte_size, cause, quoted, remedy
from surefoot.storage import Store, local, open_store, rescue
from surefoot.storage.local import LocalStore

SPEED_TEST_BYTES = 64 << 20
_DRIVE_RELATIVE = re.compile(r"[A-Za-z]:(?![/\\])")


def diagnose(path: str, progress: Progress) -> Diagnosis:
    result = Diagnosis(path)
    try:
        store = _folder_meant(path)
    except PathError as error:
        result.findings += [from_error("problem", "path", error), *_drive_relative(path)]
        result.findings += _rescued(None)
        return result
    result.path = store.locate()
    result.findings += [*_drive_relative(path), *_rescued(store)]
    examined = resume_point.examine(store, progress)
    # Much of the advice is about TensorFlow, and means nothing to a folder of PyTorch's.
    is_foreign = bool(examined.checkpoints) and not examined.has_ours
    with _leaving_no_folder(store):
        try:
            checked = destination.check_store(store)
        except PathError as error:
            result.findings.append(from_error("problem", "path", error))
            result.free_bytes = store.free_space()
        else:
            result.writable, result.free_bytes = True, checked.free_bytes
            if is_foreign:
                concerns = (each for each in checked.concerns if each.topic != "state file")
                result.findings += (Finding("warning", *concern) for concern in concerns)
            else:
                result.findings += map(_from_check, checked.concerns)
            result.findings += _measure_speed(store, result)
    try:
        scan = Catalog(store).scan()
        result.findings += held_files(scan, is_foreign=is_foreign)
        if not is_foreign:
            result.findings += own_checkpoints(scan, result, progress)
        result.findings += other_checkpoints(examined, result)
        result.findings += leftovers(scan)
        result.aside = aside.search(scan.listing, resume_point.MOST_FOLDERS).rows
    except SurefootError as error:
        if result.writable:  # Otherwise this is the same fault again.
            result.findings.append(from_error("problem", "path", error))
    result.findings.sort(key=lambda each: ("problem", "warning", "note").index(each.level))
    return result


def _folder_meant(path: str) -> Store:
    """A checkpoint's prefix, or the state file, stands for its folder."""
    store = open_store(path, writing=True)
    with contextlib.suppress(SurefootError):
        if isinstance(found := lookup.resolve(store.locate()), Reference):
            return found.store
        if store.parent()[1] == state.NAME and found.locate() == store.parent()[0].locate():
            return found
    return store


def _from_check(concern: destination.Concern) -> Finding:
    """Adds what the concern means for a script that does not save with Surefoot."""
    topic, reason, advice = concern
    if topic == "temporary folder":
        reason += (
            " Other hosts cannot see it either, so a job on several fails at its first save with "
            "'Not found'."
        )
        advice += (
            " If you did not choose it, the script may have ignored a flag, such as --train_dir "
            "for --model_dir; `surefoot run` catches that."
        )
    elif topic == "state file":
        reason += (
            " Surefoot saves all the same, but TensorFlow cannot find the latest checkpoint, and "
            "over a folder its own saves end in 'Failed to rename'."
        )
        return Finding(
            "problem", topic, reason, "Rename it, then run `surefoot repair` on the folder."
        )
    return Finding("warning", topic, reason, advice)


def _rescued(store: Store | None) -> Iterator[Finding]:
    """All on this machine, since the folder that one belongs in may be gone."""
    for meant, folder in rescue.find_all():
        is_here = store and (meant + "/").startswith(
            (store.locate() + "/", store.locate() + os.sep)
        )
        for name in local.by_path().names(folder):
            yield Finding(
                "warning" if is_here else "note",
                "rescued",
                f"A save for {quoted(meant)} was rescued to {quoted(os.path.join(folder, name))}.",
                "The next run there takes it back in, unless that folder has moved on or been "
                "cleared. Delete it if you do not need it.",
            )


def _drive_relative(path: str) -> Iterator[Finding]:
    if _DRIVE_RELATIVE.match(path):
        meant = re.sub(r"^(.:)(\.(/|\\|$))?", r"\1/", path)
        yield Finding(
            "problem",
            "path",
            f"{quoted(path)} has no slash after its drive, so Windows takes it as relative to that "
            "drive's current folder. TensorFlow stops at the first save with 'Failed to create a "
            "directory'.",
            f"On Windows, write {quoted(meant)} if that is what you mean, or use `surefoot run`.",
        )


@contextlib.contextmanager
def _leaving_no_folder(store: Store) -> Iterator[None]:
    absent = []
    while isinstance(store, LocalStore) and store.parent()[1] and not store.find(""):
        absent.append(store)
        store = store.parent()[0]
    try:
        yield
    finally:
        for folder in absent:
            if not folder.is_link(""):
                folder.remove_if_empty("")


def _measure_speed(store: Store, result: Diagnosis) -> Iterator[Finding]:
    """Up to the flush, as a save is. A nearly full disk is left to whoever is saving there."""
    if result.free_bytes is not None and result.free_bytes < 4 * SPEED_TEST_BYTES:
        return
    name, block = names.probe_file(), os.urandom(SPEED_TEST_BYTES // 16)
    try:
        start = clock.stopwatch()
        with store.create(name, SPEED_TEST_BYTES) as sink:
            for _ in range(16):
                sink.write(block)
        result.write_bytes_per_second = SPEED_TEST_BYTES / (clock.stopwatch() - start)
    except OSError as error:
        message = f"A file of {byte_size(SPEED_TEST_BYTES)} could not be written: {cause(error)}."
        yield Finding("problem", "space", message, remedy(error, "Check the quota and the disk."))
    finally:
        with contextlib.suppress(OSError):
            store.delete(name)
