"""Where a save is staged, when its disk has room for the new files only once the old are gone."""

from __future__ import annotations

import os
from collections.abc import Iterator

from surefoot.protection.session import session
from surefoot.runtime.wording import quoted
from surefoot.storage import file_kinds

_GROWTH = 1.1  # A save of unknown size is expected to be no more than so many times the old one.


def places(path: str, size: int | None = None) -> Iterator[str | None]:
    """The folders to stage in, best first. None stands for the destination's own.

    `size` is that of the new files, if there is a better guess than the file now at `path`.
    """
    folder, old = os.path.dirname(path), file_kinds.size_of(path)
    expected = size or int(old * _GROWTH)
    is_roomy = not expected or _has_room(folder, expected)
    if is_roomy:
        yield None
    yield from (each for each in file_kinds.other_disks(folder) if _has_room(each, expected))
    if not is_roomy:
        yield None  # The size is only a guess.


def _has_room(folder: str, size: int) -> bool:
    free = session.disk.child(folder).free_space()
    return free is None or free > size


def fits_in_place(path: str, size: int) -> bool:
    """Whether a file of `size` bytes is known to fit once the one at `path` is gone."""
    old, free = file_kinds.size_of(path), session.disk.child(os.path.dirname(path)).free_space()
    return old > 0 and _in_blocks(size) - _in_blocks(old) <= (free or 0)


def _in_blocks(size: int) -> int:
    return size + -size % file_kinds.BLOCK


def warn_in_place(path: str) -> None:
    session.report.warn(
        f"No disk has room for a second copy of {quoted(path)}, so it is overwritten unprotected: "
        "a kill during the save would damage it. Free some space."
    )
