"""Other libraries' checkpoints in a tree of folders, and the files that no command can check."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable

from surefoot.catalog import names
from surefoot.catalog.entries import Entry, Scan
from surefoot.catalog.scan import Catalog
from surefoot.commands import targets
from surefoot.errors import PathError
from surefoot.formats import foreign
from surefoot.runtime.wording import counted, quoted, some
from surefoot.storage import Store

NEVER_CHANGED = "Surefoot never changes or deletes other libraries' checkpoints"
_MAY_MATTER = (
    *foreign.SUFFIXES,
    *foreign.VAGUE_SUFFIXES,
    *(".joblib", ".pickle", ".dill", ".onnx", ".gguf", ".pb", ".tflite", ".distcp"),
    *(".pdparams", ".nemo", ".model", ".zip", ".gz", ".tmp", ".part", ".incomplete"),
)


class Survey:
    """Gives each checkpoint once, if a folder is shown to it before the folders in it."""

    def __init__(self) -> None:
        self._given: set[str] = set()
        self._claimed: set[str] = set()

    def others(self, scan: Scan) -> list[Entry]:
        """Without those that are part of a checkpoint which was given before."""
        found = [
            entry
            for entry in Catalog(scan.listing.store).others(scan)
            if entry.path not in self._given
            and not (entry.sizes and self._claimed.issuperset(files_of(entry)))
        ]
        self._given.update(entry.path for entry in found)
        self._claimed.update(file for entry in found for file in files_of(entry))
        return found

    def unclaimed(self, scan: Scan) -> list[str]:
        """The folder's files that are part of no checkpoint."""
        locate = scan.listing.store.locate
        return [file for file in scan.other_files if locate(file) not in self._claimed]


@dataclasses.dataclass
class Unchecked:
    """What a report passed over, and so says nothing of."""

    files: int = 0
    notable: list[str] = dataclasses.field(default_factory=list)  # those that may hold weights
    folders: list[str] = dataclasses.field(default_factory=list)  # those that were not entered

    def add(self, scan: Scan, files: Iterable[str]) -> None:
        """Adds `files` of a folder, and its hidden folders."""
        locate = scan.listing.store.locate
        for file in files:
            self.files += 1
            if may_hold_weights(file):
                self.notable.append(locate(file))
        for name, info in sorted(scan.listing.entries.items()):
            if info.is_folder and name[0] == "." and name != names.PRIVATE:
                self.folders.append(locate(name))

    def __str__(self) -> str:
        files = counted(self.files, "other file") * bool(self.files)
        files += f", including {some(self.notable, 5)}" * bool(self.notable)
        folders = f"what is in {some(self.folders)}" * bool(self.folders)
        both = "; ".join(filter(None, [files, folders]))
        return both and f"Not checked: {both}."


def may_hold_weights(file: str) -> bool:
    return file.lower().endswith(_MAY_MATTER)


def any_below(top: Store) -> bool:
    """Whether `top` or a folder near it has one. Lightning's are three levels down."""
    near = itertools.islice(targets.folders(top, lambda *_: None, nearest_first=True), 200)
    return any(Survey().others(scan) for _, scan in near)


def files_of(entry: Entry) -> list[str]:
    return [entry.reference.store.locate(file) for file in entry.sizes]


def step_of(entry: Entry) -> int | None:
    return entry.about.step if entry.has_step or not entry.reference.format.is_foreign else None


def kind_of(entry: Entry) -> str | None:
    """What wrote it, if that is another library and its headers could be read."""
    return entry.summary.kind if entry.summary else None


def is_checksummed(entry: Entry) -> bool:
    if entry.summary:
        return entry.summary.checksummed
    return not entry.reference.format.is_foreign


def refusal(path: str, action: str) -> PathError:
    return PathError(
        f"{NEVER_CHANGED}, so there is nothing to {action} at {quoted(path)}.",
        path=path,
        remedy="`surefoot doctor` names those that are broken, and the newest that is whole.",
    )
