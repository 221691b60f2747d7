"""What a killed script had written through `open`: `repair` gives it a name."""

from __future__ import annotations

import itertools
import os

from surefoot.codec import whole_records
from surefoot.runtime.wording import quoted
from surefoot.storage import Store, drafts, file_kinds, local


def left_in(store: Store, names: list[str]) -> list[drafts.Draft]:
    """Those whose writer is dead, or may be. A held log's lines are for the next run to add."""
    found = drafts.among(store.locate(), names) if isinstance(store, local.LocalStore) else []
    return [each for each in found if each.offset is None and not each.is_writer_alive()]


def name_all(store: Store, done: list[str], notes: list[str]) -> None:
    """No file is replaced, and only a whole record gets the name that a script would load."""
    for draft in left_in(store, list(store.list(""))):
        with drafts.reading(draft.path) as file:
            record = whole_records.first_record(file)
        if record.is_useless:
            notes.append(f"{quoted(draft.path)} holds no whole record; `prune --aside` deletes it.")
        else:
            done.extend(_name(draft, is_whole=record.is_whole))


def _name(draft: drafts.Draft, *, is_whole: bool) -> list[str]:
    disk, folder = local.by_path(), os.path.dirname(draft.path)
    is_dead = draft.is_writer_alive() is False
    name = os.path.basename(draft.target or "draft")
    others = (os.path.join(folder, f"recovered-{number}-{name}") for number in itertools.count(1))
    for path in itertools.chain([draft.target] if draft.target and is_whole else [], others):
        if not (found := drafts.status(path)):
            break
        is_alike = file_kinds.size_of(path) == found.st_size == file_kinds.size_of(draft.path)
        if not is_dead and is_alike and file_kinds.is_start_of(path, draft.path):
            return []  # An earlier repair has copied it.
    if is_dead:
        disk.rename(draft.path, path, flush=True)
        return [f"What a killed process had written is now {quoted(path)}. It may lack its end."]
    disk.copy(draft.path, copy := drafts.new_path(path))
    disk.rename(copy, path, flush=True)
    return [
        f"Copied {quoted(draft.path)} to {quoted(path)}. It may lack its end. The draft stays, "
        "since its writer may still be running on another host."
    ]
