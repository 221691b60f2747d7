"""Findings about a folder's checkpoints, its state file, and what interrupted saves left."""

from __future__ import annotations

import re
from collections.abc import Iterator

from surefoot.catalog import collect, divergence
from surefoot.catalog.entries import Entry, Scan
from surefoot.catalog.scan import Catalog
from surefoot.commands import targets, unmerged_saves
from surefoot.commands.doctor import resume_point
from surefoot.commands.doctor.findings import Diagnosis, Finding, from_error
from surefoot.commands.progress import Progress
from surefoot.formats.tensorflow import state
from surefoot.runtime import clock
from surefoot.runtime.wording import byte_size, counted, quoted, some
from surefoot.storage import local, private_names

MOST_DAMAGE = 20  # findings about other libraries' checkpoints
_REPAIR = "Run `surefoot repair` on the folder."


def own_checkpoints(scan: Scan, result: Diagnosis, progress: Progress) -> Iterator[Finding]:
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
        yield from_error("problem", "damage", error)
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


def other_checkpoints(examined: resume_point.Examination, result: Diagnosis) -> Iterator[Finding]:
    result.others, result.headers_only = examined.checkpoints, examined.headers_only
    result.newest, result.unchecked = examined.newest, examined.unchecked
    yield from (from_error("problem", "damage", error) for error in examined.errors[:MOST_DAMAGE])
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
        yield from_error("problem", "state file", scan.state.error)
    elif scan.state.broken and not scan.checkpoints:
        message = f"{where} is broken, and no checkpoint is beside it."
        yield Finding("problem", "state file", message, "Delete it to start over.")
    elif warning := targets.overlooked(scan):
        yield from_error("warning", "state file", warning)


def leftovers(scan: Scan) -> Iterator[Finding]:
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
