"""Findings about files that another program has open."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator

from surefoot.catalog.entries import Scan
from surefoot.commands.doctor.findings import Finding
from surefoot.formats import bundle
from surefoot.formats.tensorflow import state
from surefoot.runtime.wording import quoted, some
from surefoot.storage import local
from surefoot.storage.local import LocalStore

MOST_FILES = 20_000  # whose holders are asked for, since the path may be a whole disk


def held_files(scan: Scan, *, is_foreign: bool) -> Iterator[Finding]:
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
