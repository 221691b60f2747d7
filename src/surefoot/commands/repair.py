"""`repair`: mends by adding. Whatever it replaces is kept under another name."""

from __future__ import annotations

import contextlib
import dataclasses
import os

from surefoot.catalog import step_folders
from surefoot.catalog.entries import Entry, Scan
from surefoot.catalog.scan import Catalog
from surefoot.codec.seal import UNSEALED
from surefoot.commands import drafts, foreign_checkpoints, record_files, targets, unmerged_saves
from surefoot.commands.progress import Progress
from surefoot.errors import DamagedError, PathError, SaveError
from surefoot.formats import folders
from surefoot.formats.base import Listing, Reference
from surefoot.formats.tensorflow import TENSORFLOW, state
from surefoot.protection import disposal, sets
from surefoot.records.files import RecordFile
from surefoot.runtime.wording import quoted, some
from surefoot.storage import Store, find, local, open_store
from surefoot.storage.explanations import explaining
from surefoot.storage.private_names import PRIVATE
from surefoot.storage.staging import HeldError, Stage, finish, outranked

_ADVICE = "Close what holds it, or check permissions and free space."


@dataclasses.dataclass
class Repair:
    path: str
    done: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    problems: list[str] = dataclasses.field(default_factory=list)  # what still stops a restore


def repair(
    target: Store | Reference | RecordFile, output: str | None, progress: Progress
) -> Repair:
    """`output` is for a record file."""
    if isinstance(target, RecordFile):
        return Repair(target.path, record_files.salvage(target, output, progress))
    if isinstance(target, Reference) and target.format.is_foreign:
        raise foreign_checkpoints.refusal(target.path, "repair")
    store = target.store if isinstance(target, Reference) else target
    result = Repair(store.locate())
    with explaining(SaveError, "Cannot repair", store, "", _ADVICE):
        _repair_folder(Catalog(store), result, progress)
    return result


def accept(path: str) -> Repair:
    """Seals the set in a folder as it is."""
    store = open_store(path)
    if not isinstance(store, local.LocalStore):
        reason = f"{quoted(store.locate())} is in a bucket, and only a folder on a disk is sealed."
        raise PathError(reason, path=store.locate(), remedy="Accept a copy, and upload that.")
    with explaining(SaveError, "Cannot seal", store, "", _ADVICE):
        if not store.is_folder(""):
            raise targets.nothing_at(store, "folder")
        sets.accept(store.locate())
    return Repair(store.locate(), [f"Sealed {quoted(store.locate())} as it is."])


def _repair_folder(catalog: Catalog, result: Repair, progress: Progress) -> None:
    store = catalog.store
    _publish_waiting(store, result)
    drafts.name_all(store, result.done, result.notes)
    _settle_sets(store, result)
    _set_half_saved_aside(store, result)
    scan = before = catalog.scan()
    recovered = []
    for folder in (temp_folders := unmerged_saves.temp_folders(scan)):
        where = quoted(store.locate(folder))
        catalog.catch_up(folder)
        try:
            prefix, is_new = unmerged_saves.recover(scan, folder, progress)
        except DamagedError as error:
            result.notes.append(f"{error.reason} That save cannot be recovered, and is left alone.")
            continue
        if is_new:
            result.done.append(f"Recovered the save in {where} as {quoted(prefix)}.")
            scan = catalog.scan()
            if _is_newest(before, folder, TENSORFLOW.step_in(prefix)):
                recovered.append(prefix)
        result.notes.append(f"{quoted(prefix)} holds all that is in {where}, which you may delete.")
    if scan.checkpoints:
        for entry in scan.checkpoints:
            if entry.failed_before and not entry.error:
                with contextlib.suppress(DamagedError):
                    progress.verify(entry)
                    catalog.mark_sound(entry.prefix)
                    result.done.append(
                        f"{quoted(entry.prefix)} verifies again, and counts as sound."
                    )
        if scan.under_state_file:
            _mend_state_file(scan, recovered, result, progress)
        result.notes += map(str, filter(None, [targets.overlooked(catalog.scan())]))
    elif losses := scan.losses():
        result.problems += [loss.reason for loss in losses]
        result.problems.append("No other checkpoint is there. Restore the files from a copy.")
    elif files := list(targets.record_files(scan.listing)):
        for file in files:
            try:
                result.done += record_files.salvage(file, None, progress)
            except PathError as error:
                result.problems.append(str(error))
        if foreign_checkpoints.any_below(store):
            result.notes.append(
                f"{foreign_checkpoints.NEVER_CHANGED}; `surefoot doctor` checks them."
            )
    elif temp_folders:
        result.problems.append("No other checkpoint is there.")
    elif not (result.done or result.problems or result.notes):
        if foreign_checkpoints.any_below(store):
            raise foreign_checkpoints.refusal(store.locate(), "repair")
        raise targets.nothing_at(store, "checkpoint or record file")


def _settle_sets(store: Store, result: Repair) -> None:
    """The folder itself comes first, since its own set may have parts in the folders in it."""
    for name in ["", *folders.subfolders(Listing(store))]:
        if (name and store.is_link(name)) or not find(folder := store.child(name), UNSEALED):
            continue
        if not isinstance(folder, local.LocalStore):
            result.problems.append(
                f"The save in {quoted(folder.locate())} has not finished, and cannot be settled in "
                "a bucket. Repair a copy on a disk."
            )
            continue
        try:
            result.done += filter(None, [sets.settle(folder.locate())])
        except SaveError as error:
            result.problems.append(str(error))


def _set_half_saved_aside(store: Store, result: Repair) -> None:
    for found in step_folders.half_saved(Listing(store)):
        _publish_waiting(store.child(found.name), result)  # What it lacks may be whole in a stage.
    for found in step_folders.half_saved(Listing(store)):
        if not isinstance(store, local.LocalStore):
            result.problems.append(f"{found.reason} It is in a bucket, so move it away yourself.")
        elif holders := _holders(store.child(found.name)):
            result.problems.append(
                f"{found.reason} It is left alone, since {some(holders)} has a file open there."
            )
        else:
            where = disposal.set_aside(found.path, disposal.KEPT)
            result.done.append(
                f"{quoted(found.path)} lacked {some(found.missing)}, unlike the folders before it, "
                f"and is now at {quoted(where)}. If it was meant to be so, move it back."
            )


def _holders(folder: local.LocalStore) -> list[str]:
    """An unprotected writer leaves no other sign that it is at work."""
    files = [folder.locate(name) for name, is_folder in folder.walk() if not is_folder]
    return sorted({holder for each in folder.holders_of(files).values() for holder in each})


def _is_newest(scan: Scan, folder: str, step: int) -> bool:
    """A save may have been cut off long ago, in a run that has since gone on."""
    written = max(info.modified for info in scan.listing.store.list(folder).values())
    whole = [entry for entry in scan.by_age if not entry.error]
    return not whole or (step, written) >= (whole[-1].about.step, whole[-1].about.time)


def _mend_state_file(scan: Scan, recovered: list[str], result: Repair, progress: Progress) -> None:
    store = scan.listing.store
    where = quoted(store.locate(state.NAME))

    def newest(entries: list[Entry]) -> Entry | None:
        found, damaged = Catalog.newest_among(entries, progress.verify)
        result.notes += [f"{error.reason} It is left alone." for error in damaged.values()]
        return found and found[0]

    entries = [entry for entry in scan.finished if entry.reference.format.uses_state_file]
    entries.sort(key=lambda entry: (entry.name is not None, entry.prefix in recovered))
    if not (latest := newest(entries)):
        result.problems.append("No checkpoint there verifies. Restore one from a copy.")
    elif scan.state.foreign:
        kind = "a folder" if scan.state.data is None else "no state file"
        result.problems.append(
            f"{where} is {kind}, and is left alone. Rename it, then run `surefoot repair` again."
        )
    elif fault := state.fault(scan.listing, scan.under_state_file, latest.reference):
        # With Surefoot's own, only the newest is ever listed.
        earlier = {e.prefix: e for e in entries[: entries.index(latest)] if scan.is_here(e)}
        listed = [] if latest.name else scan.state.listed(earlier)
        prefixes = [prefix for prefix in listed if newest([earlier[prefix]])]
        prefixes.append(latest.prefix if scan.is_here(latest) else latest.path)
        with explaining(SaveError, "Cannot repair", store, state.NAME, _ADVICE):
            backup = state.rewrite(store, scan.state, prefixes, keep_ours=True)
        result.done.append(
            f"Rebuilt {where}, because {fault}. It now names {quoted(prefixes[-1])}."
            + (f" The old file is kept as {quoted(backup)}." if backup else "")
        )


def _publish_waiting(store: Store, result: Repair) -> None:
    stale = outranked(stages := unmerged_saves.waiting_stages(store))
    for stage in stages:
        _publish(stage, result, is_outranked=stage in stale)


def _publish(stage: Stage, result: Repair, *, is_outranked: bool) -> None:
    disk, subject = local.by_path(), quoted(stage.target(stage.subject))
    kept = None

    def keep_old_files() -> None:
        nonlocal kept
        kept = _keep_replaced(stage)

    try:
        outcome = "outdated" if is_outranked else finish(stage, before_publishing=keep_old_files)
    except HeldError as held:
        if kept:  # It is only a copy of what is still in place.
            disposal.delete_own(kept)
        who = ", ".join(map(quoted, disk.holders(held.path))) or "another process"
        result.problems.append(
            f"The save of {subject} waits for {quoted(held.path)}, which is open in {who}. "
            "Close that, then run `surefoot repair` again."
        )
        return
    if outcome == "claimed":
        result.notes.append(f"A running process is about to finish its save of {subject}.")
    elif outcome == "outdated":
        result.notes.append(f"{quoted(stage.path)} holds an outdated save, and is left alone.")
    else:
        stage.discard()
        result.done.append(
            f"Finished the save of {subject} that `surefoot run` left."
            + (f" What it replaced is kept in {quoted(kept)}." if kept else "")
        )


def _keep_replaced(stage: Stage) -> str | None:
    """Sets aside, as one item, copies of the files that a stage will replace, and says where.

    A move would leave the names empty if publishing fails, and publishing may write into a link.
    """
    disk, copies = local.by_path(), stage.staged(f"{PRIVATE}copy-{os.urandom(4).hex()}")
    old = [n for n in stage.sizes if disk.find(stage.staged(n)) and disk.find(stage.target(n))]
    if not (tops := sorted({name.partition("/")[0] for name in old})):
        return None
    try:
        for name in old:
            disk.copy(stage.target(name), disk.join(copies, name))
        if len(tops) == 1:
            name, source = tops[0], disk.join(copies, tops[0])
        else:  # Such as an index and its data, which belong together.
            name, source = tops[0].rpartition(".")[0].strip(".") or tops[0], copies
        return disposal.set_aside(stage.target(name), disposal.KEPT, source=source)
    finally:
        disposal.delete_own(copies)
