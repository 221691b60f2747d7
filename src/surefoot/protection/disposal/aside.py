"""What protection may not delete goes into `.surefoot-aside`, beside where it was.

    .surefoot-aside/earlier/NAME      the last clean version of NAME
    .surefoot-aside/unfinished/NAME   its latest unfinished one
    .surefoot-aside/spared/NAME       a set that its library would have pruned too soon
    .surefoot-aside/kept-1/NAME       anything else that was in the way; the number counts up

The first two go at NAME's next clean save, so that a crash loop piles nothing up. A spared set goes
once another has outdone it. The rest go only when the user says so.
"""

from __future__ import annotations

import itertools
import os
from typing import Literal

from surefoot.protection.disposal.own import delete_own
from surefoot.protection.session import session
from surefoot.storage import file_kinds
from surefoot.storage.local import cannot_rename

ASIDE = ".surefoot-aside"
EARLIER: Literal["earlier"] = "earlier"
UNFINISHED: Literal["unfinished"] = "unfinished"
SPARED = "spared"
KEPT: Literal["kept"] = "kept"
Kind = Literal["earlier", "unfinished", "kept"]


def _place(path: str, shelf: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, ASIDE, shelf, name)


def aside_version(path: str, kind: Literal["earlier", "unfinished"]) -> str | None:
    """Where that version of `path` lies, if there is one."""
    return place if session.disk.find(place := _place(path, kind)) else None


def set_aside(path: str, kind: Kind, *, source: str | None = None, link: bool = False) -> str:
    """Moves a file or a folder aside, and returns where it is. The caller says so to the user.

    `source` is where it lies now, if that is not under its own name `path`. With `link` it also
    keeps its name where the file system allows that, for a caller that is about to replace it.
    """
    disk, source = session.disk, source or path
    if kind == KEPT:
        places = (_place(path, f"{KEPT}-{number}") for number in itertools.count(1))
        place = next(each for each in places if not disk.find(each))
    elif disk.find(place := _place(path, kind)):
        delete_own(place)
    disk.make_folders(os.path.dirname(place))
    if not (link and file_kinds.hard_link(source, place)):
        move(source, place)
    disk.flush_folder(os.path.dirname(place))
    return place


def move(source: str, target: str) -> None:
    """Where storage cannot rename, the source goes once its copy is flushed."""
    disk = session.disk
    try:
        disk.rename(source, target)
    except OSError as error:
        if not cannot_rename(error):
            raise
        if disk.is_real_folder(source):
            disk.make_folders(target)
            for name in disk.all_names(source):
                move(disk.join(source, name), disk.join(target, name))
            disk.remove_if_empty(source)
        else:
            disk.copy(source, target)
            disk.delete(source)


def drop_versions(path: str) -> None:
    """Call it once a clean save has the name `path`, and is flushed. It raises nothing."""
    _drop(path, EARLIER, UNFINISHED)


def drop_unfinished(path: str) -> bool:
    """Makes room on a full disk for a save that, in plain Python, would have destroyed this."""
    return _drop(path, UNFINISHED)


def _drop(path: str, *kinds: Literal["earlier", "unfinished"]) -> bool:
    disk, top = session.disk, os.path.join(os.path.dirname(path), ASIDE)
    try:
        places = [aside_version(path, kind) for kind in kinds] if disk.is_real_folder(top) else []
        for place in filter(None, places):
            # A folder may come from anywhere, and a link in it must not lead a deletion outside.
            if not disk.is_link(os.path.dirname(place)):
                delete_own(place)
                disk.remove_if_empty(os.path.dirname(place))
                disk.remove_if_empty(top)
    except OSError:
        return False  # Housekeeping never fails a save.
    return any(places)
