"""What a scan finds. It is plain data, so that deciding on it takes no further look."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from typing import Literal

from surefoot.catalog.leases import LeaseInfo
from surefoot.codec.manifest import Manifest
from surefoot.codec.wire import UnknownFormatError
from surefoot.errors import DamagedError, SurefootError
from surefoot.formats.base import Listing, Reference
from surefoot.formats.bundle import PENDING
from surefoot.formats.foreign import Summary
from surefoot.formats.native import Name
from surefoot.formats.tensorflow import state
from surefoot.runtime.logging import log
from surefoot.runtime.wording import quoted
from surefoot.storage import FileInfo

History = tuple[str, str]  # a format's name, and an id or a series of names


@dataclasses.dataclass(eq=False)
class Entry:
    """The files under one prefix, whether or not they make a checkpoint.

    Its condition is one of:
        whole: The index parses, and the data files are long enough. The data is not yet verified.
        unfinished: Its save is under way or was cut off, or pruning got only partway through it.
        damaged: It was committed, and the storage has said that part of it is missing or wrong.
        unknown: Its index was not read, could not be read, or is of a later format.
    """

    reference: Reference
    name: Name | None  # None for another library's, or for one that its user has renamed
    about: Manifest  # by the name alone, until the index has been read
    sizes: dict[str, int]  # of the files that are there, the index last
    modified: float  # when any of its files last changed
    pending: bool = False  # Its writer has not taken its mark away.
    condition: Literal["whole", "unfinished", "damaged", "unknown"] = "unknown"
    is_described: bool = False  # `about` is from its index.
    error: SurefootError | None = None  # why it is not whole
    failed_before: bool = False  # A run has found it damaged, and resumed past it.
    reports: list[str] = dataclasses.field(default_factory=list)  # files in `.surefoot`
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)  # saved and reported
    summary: Summary | None = None  # of one of a folder's `others`, once it has opened
    has_step: bool = True  # One of those may have none, and then counts as step 0.

    @property
    def prefix(self) -> str:
        return self.reference.prefix

    @property
    def path(self) -> str:
        return self.reference.path

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    @property
    def has_index(self) -> bool:
        return self.reference.index_file in self.sizes

    @property
    def trouble(self) -> str:
        """The commands' word for one that is not sound."""
        if isinstance(self.error, UnknownFormatError):
            return "unknown"
        words = {"unknown": "unreadable", "unfinished": "unfinished"}
        return words.get(self.condition, "damaged")

    @property
    def is_sound(self) -> bool:
        return self.condition == "whole" and not self.failed_before


@dataclasses.dataclass
class Scan:
    listing: Listing
    state: state.State
    entries: list[Entry]  # oldest first
    lost: str | None = None  # the prefix of the last commit, if that has lost its index
    # What is in `.surefoot`, if that was asked for.
    sidecars: dict[str, FileInfo] = dataclasses.field(default_factory=dict)
    leases: dict[str, LeaseInfo] = dataclasses.field(default_factory=dict)
    writers: dict[str, bool | None] = dataclasses.field(
        default_factory=dict
    )  # others, if alive, by id
    orphaned: set[str] = dataclasses.field(default_factory=set)  # sidecars whose checkpoint is gone

    @functools.cached_property
    def checkpoints(self) -> list[Entry]:
        """Those that have an index, in the order that readers go by."""
        return [entry for entry in self.entries if entry.has_index]

    @functools.cached_property
    def by_age(self) -> list[Entry]:
        """The same, but TensorFlow's are in the order in which they were saved."""
        found: list[Entry] = []
        for format, group in itertools.groupby(self.checkpoints, lambda e: e.reference.format):
            entries = {entry.reference: entry for entry in group}
            found += map(entries.__getitem__, format.by_age(self.listing, [*entries]))
        return found

    @property
    def finished(self) -> list[Entry]:
        """`by_age`, without the saves that never finished."""
        return [entry for entry in self.by_age if entry.condition != "unfinished"]

    @property
    def under_state_file(self) -> list[Reference]:
        """The checkpoints that a state file may name."""
        return [e.reference for e in self.checkpoints if e.reference.format.uses_state_file]

    @functools.cached_property
    def other_files(self) -> list[str]:
        """The files that are part of no checkpoint, and of no save of Surefoot's."""
        here = [e for e in self.entries if self.is_here(e) and (e.name or e.has_index)]
        taken = {file for entry in here for file in entry.reference.files}
        taken.update(entry.prefix + PENDING for entry in here if entry.pending)
        return sorted(set(self.listing.files) - taken)

    @property
    def highest_commit(self) -> int:
        return max((entry.name.commit for entry in self.entries if entry.name), default=0)

    def require_state(self) -> None:
        """Raises if the state file could change which is the newest, and could not be read.

        It warns where the file is passed over. Surefoot's own checkpoints seldom need it.
        """
        recorded = self.state
        if error := recorded.outage or (not self.checkpoints and recorded.error):
            raise error
        problem = recorded.error or recorded.broken
        if recorded.latest and not (
            self.lost or any(recorded.names(e.prefix) for e in self.entries)
        ):
            problem = "it names none of the checkpoints that are there"
        if problem and not (self.highest_commit or recorded.foreign):
            where = quoted(self.listing.store.locate(state.NAME))
            log.warning("Ignoring %s and going by the listing: %s", where, problem)

    def is_here(self, entry: Entry) -> bool:
        """False for a checkpoint in another folder, which the state file points to."""
        return entry.reference.store is self.listing.store

    def histories(self) -> dict[History, list[Entry]]:
        """The sound checkpoints of each, oldest first. TensorFlow's have one for each series."""
        found: dict[History, list[Entry]] = {}
        for entry in self.by_age:
            if entry.is_sound and self.is_here(entry):
                format = entry.reference.format
                history = format.name, format.history(entry.prefix, entry.about)
                found.setdefault(history, []).append(entry)
        return found

    def losses(self) -> list[DamagedError]:
        """An error for each checkpoint that was saved here, and has lost its index."""
        orphans = [e.prefix for e in self.entries if not (e.has_index or e.name)]
        remedies = dict.fromkeys(orphans, "delete its other files")
        if self.lost is not None:
            remedies[self.lost] = "run `surefoot repair` on the folder to use what is left"
        return [
            DamagedError(
                f"{quoted(path := self.listing.store.locate(prefix))} was saved, but its index is "
                "missing.",
                path=path,
                remedy=f"Restore it from a copy, or {remedy}.",
            )
            for prefix, remedy in remedies.items()
        ]
