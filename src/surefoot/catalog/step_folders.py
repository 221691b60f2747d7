"""A script's own folders, one for each step: which one a kill has left with half its files.

Such a folder records nothing, so it is compared with those before it. That is a guess, and may only
lead to a warning, or to a move that keeps the folder.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from surefoot.catalog.names import PRIVATE
from surefoot.catalog.scan import Catalog
from surefoot.codec.seal import SEAL, UNSEALED
from surefoot.formats import folders, foreign, read_errors, seals
from surefoot.formats.base import Listing
from surefoot.runtime.wording import quoted, some
from surefoot.storage import Store, find, private_names, processes, staging
from surefoot.storage.local import LocalStore

_COMPARED = 3  # folders before the highest, all of which must have what it lacks
# The numbers in `seed-3`, `fold3` and `version_3` count runs, which need not be alike.
_STEP = re.compile(
    r"((?:.*(?:step|epoch|iter|iteration|update|round|ckpt|checkpoint|snapshot|save|model)s?"
    r"[-_=. ]?)?)([0-9]{1,18})",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[0-9]+")
# Numbered folders of arrays, images or text are mostly data.
_STATE = (
    *(suffix for suffix in foreign.SUFFIXES if suffix != ".npy"),
    *(".th", ".bin", ".pkl", ".pickle", ".joblib", ".msgpack", ".index", ".distcp", ".pdparams"),
)
# An evaluator adds these later, and no script resumes from them.
_REPORT = re.compile(r"eval|result|metric|predict|sample|tfevents|\.(png|jpe?g|csv|log|md|html)$")


class HalfSaved(NamedTuple):
    parent: Store
    name: str
    missing: list[str]  # relative to the folder; an empty file counts

    @property
    def path(self) -> str:
        return self.parent.locate(self.name)

    @property
    def reason(self) -> str:
        return (
            f"{quoted(self.path)} lacks {some(self.missing)}, unlike the folders before it. Its "
            "save was probably cut off, unless it is still under way."
        )

    @property
    def remedy(self) -> str:
        return (
            f"Run `surefoot repair` on {quoted(self.parent.locate())}, which sets that folder "
            "aside and deletes nothing."
        )


class _Step(NamedTuple):
    number: int
    listing: Listing
    files: set[str]  # that are not empty

    def name_in(self, other: _Step, file: str) -> str:
        """Step 2's `model-02.pt` is step 3's `model-03.pt`."""
        return _NUMBER.sub(
            lambda n: str(other.number).zfill(len(n[0])) if int(n[0]) == self.number else n[0], file
        )

    def lacked_by(self, other: _Step) -> set[str]:
        return {f for f in self.files - other.files if self.name_in(other, f) not in other.files}


def half_saved(listing: Listing) -> list[HalfSaved]:
    """Of each series of numbered folders in a folder, the highest, if it lacks files."""
    series: dict[str, list[tuple[int, str]]] = {}
    for name, info in listing.entries.items():
        if info.is_folder and name[0] != "." and (match := _STEP.fullmatch(name)):
            series.setdefault(match[1], []).append((int(match[2]), name))
    found = (_compare(listing, sorted(steps)[-_COMPARED - 1 :]) for steps in series.values())
    return sorted(filter(None, found), key=lambda each: each.name)


def half_saved_around(path: Store) -> HalfSaved | None:
    """The half-saved folder that `path` is, or from which `path` is missing."""
    below: list[str] = []
    for _ in range(3):
        path, name = path.parent()
        if _STEP.fullmatch(name):
            for found in half_saved(Listing(path)):
                is_missing = any(file.split("/")[: len(below)] == below for file in found.missing)
                if found.name == name and is_missing:
                    return found
        below.insert(0, name)
    return None


def _compare(parent: Listing, numbered: list[tuple[int, str]]) -> HalfSaved | None:
    steps = []
    for number, name in numbered if len(numbered) > 1 else ():
        if not (listing := folders.subfolder(parent, name)):
            return None
        steps.append(_Step(number, listing, set(_files(listing))))
    if not steps or UNSEALED in steps[-1].listing.entries:  # A set has a record to go by.
        return None
    *earlier, before, last = steps
    usual = before.files.difference(*map(before.lacked_by, earlier))
    if not any(map(_is_state, usual)) or any(map(_is_state, last.lacked_by(before))):
        return None  # These are no checkpoints, or the script now saves in another way.
    lacking = (usual & before.lacked_by(last)) - _sealed(last, before)
    names = [before.name_in(last, file) for file in lacking]
    names = [name for name in names if _is_state(name) or not _REPORT.search(name.lower())]
    missing = [name for name in sorted(names) if _is_missing(last.listing.store, name)]
    if not missing or has_live_writer(last.listing.store):
        return None
    return HalfSaved(parent.store, numbered[-1][1], missing)


def _files(listing: Listing, depth: int = 1) -> Iterator[str]:
    yield from (name for name in listing.files if name[0] != "." and listing.entries[name].size)
    for name, inner in folders.subfolders(listing).items() if depth else ():
        yield from folders.under(name, _files(inner, depth - 1))


def _is_state(file: str) -> bool:
    return file.lower().endswith(_STATE)


def _sealed(last: _Step, before: _Step) -> set[str]:
    """A seal proves that a library's call ended, so no kill took that call's files."""
    if SEAL not in last.listing.entries:
        return set()
    found = (seals.read_seal(step.listing.store) for step in (last, before))
    return {name for seal in found if seal for name in seal.files}


def _is_missing(folder: Store, name: str) -> bool:
    """A listing may lag, so the name itself is asked for."""
    with read_errors.explained(folder, name):
        return not ((info := find(folder, name)) and info.size)


def has_live_writer(folder: Store) -> bool:
    """Whether a Run or a protected script that is provably alive has begun a save here."""
    if not isinstance(folder, LocalStore):
        return False
    with read_errors.explained(folder, ""):
        if not folder.is_folder(""):
            return False
        stages = (
            staging.Stage(folder, n) for n in filter(private_names.STAGE.fullmatch, folder.names())
        )
        if any(stage.is_writer_alive() for stage in stages):
            return True
        if folder.is_folder(PRIVATE) and any(Catalog(folder).scan().writers.values()):
            return True
    return bool((marker := seals.read_unsealed(folder)) and processes.is_alive(marker.writer))
