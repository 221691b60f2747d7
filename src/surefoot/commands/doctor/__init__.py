"""`doctor`: whether saving to a folder will work, and what to do if not."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from surefoot.catalog import collect, divergence, lookup, names
from surefoot.catalog.entries import Entry, Scan
from surefoot.catalog.scan import Catalog
from surefoot.commands import aside, targets, unmerged_saves
from surefoot.commands.aside import Aside
from surefoot.commands.doctor import resume_point
from surefoot.commands.foreign_checkpoints import Unchecked
from surefoot.commands.progress import Progress
from surefoot.errors import PathError, SurefootError
from surefoot.formats import bundle
from surefoot.formats.base import Reference
from surefoot.formats.tensorflow import state
from surefoot.run import destination
from surefoot.runtime import clock
from surefoot.runtime.wording import byte_size, cause, counted, quoted, remedy, some
from surefoot.storage import Store, local, open_store, private_names, rescue
from surefoot.storage.local import LocalStore

SPEED_TEST_BYTES = 64 << 20
MOST_FILES = 20_000  # whose holders are asked for, since the path may be a whole disk
_DRIVE_RELATIVE = re.compile(r"[A-Za-z]:(?![/\\])")
MOST_DAMAGE = 20  # findings about other libraries' checkpoints
_REPAIR = "Run `surefoot repair` on the folder."


class Finding(NamedTuple):
    level: str  # problem, warning or note
    topic: str
    message: str
    remedy: str


@dataclasses.dataclass
class Diagnosis:
    path: str
    writable: bool = False
    free_bytes: int | None = None
    write_bytes_per_second: float | None = None
    checkpoints: int = 0
    latest: str | None = None
    latest_bytes: int | None = None
    findings: list[Finding] = dataclasses.field(default_factory=list)
    others: int = 0  # other libraries' checkpoints, here and below
    headers_only: int = 0  # those of them whose data was not read
    newest: list[resume_point.Newest] = dataclasses.field(default_factory=list)
    unchecked: Unchecked = dataclasses.field(default_factory=Unchecked)
    aside: list[Aside] = dataclasses.field(default_factory=list)


def diagnose(path: str, progress: Progress) -> Diagnosis:
    result = Diagnosis(path)
    try:
        store = _folder_meant(path)
    except PathError as error:
        result.findings += [_finding("problem", "path", error), *_drive_relative(path)]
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
            result.findings.append(_finding("problem", "path", error))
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
        result.findings += _holders(scan, is_foreign=is_foreign)
        if not is_foreign:
            result.findings += _checkpoints(scan, result, progress)
        result.findings += _others(examined, result)
        result.findings += _leftovers(scan)
        result.aside = aside.search(scan.listing, resume_point.MOST_FOLDERS).rows
    except SurefootError as error:
        if result.writable:  # Otherwise this is the same fault again.
            result.findings.append(_finding("problem", "path", error))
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


def _finding(level: str, topic: str, error: SurefootError) -> Finding:
    return Finding(level, topic, error.reason, error.remedy)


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


def _holders(scan: Scan, *, is_foreign: bool) -> Iterator[Finding]:
    if not isinstance(store := scan.listing.store, LocalStore):
        return
    below = {store.locate(n): n for n in itertools.islice(_files_below(store), MOST_FILES)}
    if len(below) == MOST_FILES:
        message = f"Only the {MOST_FILES:,} nearest files were checked for holders."
        yield Finding("note", "held file", message, "To check others, pass their folder.")
    groups: dict[tuple[str, str], list[str]] = {}
    for path, holders in sorted(store.holders_of(list(below)).items()):
        for holder in holders:
            groups.setdefault((holder, _role(below[path])), []).append(below[path])
    # Elsewhere an open file is in nobody's way, unless the folder is an SMB share.
    level, where = (
        ("problem", "On Windows") if local.SYSTEM.windows else ("warning", "On Windows shares")
    )
    for (holder, role), held in groups.items():
        start = f"{quoted(holder)} has {some(held)} open. {where}"
        protect = "Close that program, or start training with `surefoot run`, which saves past it."
        if is_foreign:
            effect = "such a file cannot be replaced or deleted meanwhile."
            yield Finding("note", "held file", f"{start}, {effect}", "Close that program first.")
        elif role == "state":
            effect = "TensorFlow's next save then ends in 'Failed to rename: Access is denied'."
            yield Finding(level, "held file", f"{start}, {effect}", protect)
        elif role == "checkpoint":
            effect = (
                "TensorFlow then cannot save that step again, as a resumed run does. "
                "TensorBoard's projector holds a checkpoint like this for good."
            )
            yield Finding(level, "held file", f"{start}, {effect}", protect)
        else:
            effect = "the folder cannot be deleted meanwhile."
            advice = (
                "Close that program first. TensorFlow's reader leaves its last record file open; "
                "`surefoot.read_records` does not, and `surefoot run` deletes past it."
            )
            yield Finding("note", "held file", f"{start}, {effect}", advice)


def _files_below(store: LocalStore) -> Iterator[str]:
    """The nearest first. Links to folders are not followed, and closed folders are passed over."""
    folders = [""]
    for folder in folders:  # The list grows as it is read.
        with contextlib.suppress(PermissionError):
            for name, info in sorted(store.list(folder).items()):
                below = f"{folder}/{name}".lstrip("/")
                if not info.is_folder:
                    yield below
                elif not store.is_link(below):
                    folders.append(below)


def _role(file: str) -> str:
    if file.rpartition("/")[2] == state.NAME:
        return "state"
    return "checkpoint" if bundle.split(file)[1] else "other"


def _checkpoints(scan: Scan, result: Diagnosis, progress: Progress) -> Iterator[Finding]:
    """Reads every index, and the data of the checkpoint that a run would resume from."""
    entries = scan.finished
    whole = [entry for entry in entries if not entry.error]
    found, damaged = Catalog.newest_among(whole, progress.verify)
    result.checkpoints, latest = len(entries), found and found[0]
    if latest:
        result.latest, result.latest_bytes = latest.prefix, latest.size
        for entry in whole[: whole.index(latest)]:
            if entry.failed_before:
                damaged |= Catalog.newest_among([entry], progress.verify)[1]
    errors = [entry.error or damaged.get(entry) for entry in reversed(entries)]
    for error in filter(None, [*errors, *scan.losses()]):
        yield _finding("problem", "damage", error)
    if latest and (diverged := divergence.of(scan, latest.prefix)):
        yield Finding("warning", "diverged", diverged.reason, diverged.remedy)
    yield from _state_file(scan, latest)
    if latest:
        yield from _room(latest.size, result, "Free some space; `surefoot prune` can help.")
    if not local.SYSTEM.windows and re.search(r"\[.+\]", result.path):
        yield Finding(
            "warning",
            "path",
            "TensorFlow takes the brackets in this path for a pattern, so it finds no checkpoint "
            "here, and may delete those of a folder with a similar name.",
            "Rename the folder.",
        )


def _room(size: int, result: Diagnosis, advice: str) -> Iterator[Finding]:
    if (free := result.free_bytes) is not None and free < size:
        message = f"A checkpoint takes {byte_size(size)}, and only {byte_size(free)} is free."
        yield Finding("problem", "space", message, advice)


def _others(examined: resume_point.Examination, result: Diagnosis) -> Iterator[Finding]:
    result.others, result.headers_only = examined.checkpoints, examined.headers_only
    result.newest, result.unchecked = examined.newest, examined.unchecked
    yield from (_finding("problem", "damage", error) for error in examined.errors[:MOST_DAMAGE])
    if rest := examined.errors[MOST_DAMAGE:]:
        message = f"{len(rest):,} more cannot be used."
        yield Finding("problem", "damage", message, "`surefoot verify` lists them all.")
    for folder in sorted({*examined.unsealed} - {error.path for error in examined.errors}):
        message = f"The last save in {quoted(folder)} has no seal, and was probably cut off."
        advice = "Unless another host is saving there, run `surefoot repair` on that folder."
        yield Finding("problem", "damage", message, advice)
    for found in examined.half_saved.values():
        yield Finding("warning", "half saved", found.reason, found.remedy)
    if examined.hopeless:
        message = f"No checkpoint in {some(examined.hopeless)} is whole."
        yield Finding("note", "damage", message, "Restore one from a copy, or start over.")
    if examined.newest and not examined.has_ours:
        yield from _room(examined.newest[0].bytes, result, "Free some space.")
    if not examined.is_complete:
        message = (
            f"Only the {resume_point.MOST_FOLDERS:,} nearest folders were searched for checkpoints."
        )
        yield Finding("note", "unchecked", message, "To check others, pass their folder.")


def _state_file(scan: Scan, latest: Entry | None) -> Iterator[Finding]:
    where = quoted(scan.listing.store.locate(state.NAME))
    references = scan.under_state_file
    if scan.state.foreign:
        return  # `check` has told of it.
    is_named = latest and latest.reference.format.uses_state_file
    if latest and is_named and (fault := state.fault(scan.listing, references, latest.reference)):
        message = f"TensorFlow will not resume as it should from {where}: {fault}."
        # Surefoot itself goes by the listing.
        yield Finding("warning" if latest.name else "problem", "state file", message, _REPAIR)
    elif scan.state.error:
        yield _finding("problem", "state file", scan.state.error)
    elif scan.state.broken and not scan.checkpoints:
        message = f"{where} is broken, and no checkpoint is beside it."
        yield Finding("problem", "state file", message, "Delete it to start over.")
    elif warning := targets.overlooked(scan):
        yield _finding("warning", "state file", warning)


def _leftovers(scan: Scan) -> Iterator[Finding]:
    for folder in unmerged_saves.temp_folders(scan):
        message = f"{quoted(folder)} holds a save of TensorFlow's that is under way or was cut off."
        advice = "If nothing is saving, run `surefoot repair` on the folder, then delete this one."
        yield Finding("warning", "leftovers", message, advice)
    for stage in unmerged_saves.waiting_stages(scan.listing.store):
        message = f"A whole save of {quoted(stage.subject)} waits in {quoted(stage.path)}."
        yield Finding("warning", "leftovers", message, _REPAIR)
    ours, found = (
        collect.plan(scan, {}, collect.Collector(clock.now(), tensorflow=tensorflow)).removals
        for tensorflow in (False, True)
    )
    if found:
        size = byte_size(sum(removal.bytes for removal in found))
        message = f"Interrupted saves left {counted(len(found), 'item')}, {size} in all."
        flag = " --tensorflow" * (len(found) > len(ours))
        yield Finding("warning", "leftovers", message, f"Run `surefoot prune{flag}` on the folder.")
    for file in scan.other_files:
        if file.endswith(private_names.STAGED) and not collect.is_temporary(file):
            size = byte_size(scan.listing.entries[file].size)
            message = f"{quoted(file)} ({size}) is a file in the making, or one that was cut off."
            advice = "Delete it, unless a copy, an export or a RecordWriter is at work here."
            yield Finding("warning", "leftovers", message, advice)
    if any(scan.writers.values()):
        message = "A Run is saving here now."
        yield Finding("note", "writer", message, "Give any other run a folder of its own.")
