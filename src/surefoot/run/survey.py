"""The checkpoints that a folder offers a reader, in order."""

from collections.abc import Iterator
from typing import NamedTuple

from surefoot._logging import log
from surefoot._text import quoted
from surefoot.codec import state_file
from surefoot.codec.wire import MalformedError
from surefoot.errors import DamagedError, PathError
from surefoot.run import names, stock
from surefoot.run.checkpoint import Location
from surefoot.run.folder import Folder
from surefoot.storage import Store


class Candidate(NamedTuple):
    location: Location
    unfinished: bool = False  # Damage to it would mean only that its save never finished.


class Survey:
    """What a folder offers a reader. The listing is the truth, and the state file a hint."""

    def __init__(self, store: Store, *, quiet: bool = False) -> None:
        self.folder = Folder(store)
        state = None
        try:
            state = self.folder.read_state_file()
        except (MalformedError, PathError) as error:
            # Surefoot's own checkpoints have no need of it.
            if not (quiet or self.folder.saves or self.folder.state_file_is_foreign()):
                where = quoted(store.locate(state_file.NAME))
                log.warning("Ignoring %s and going by the listing: %s", where, error)
        self.named = state_file.base_name(state.latest) if state else None
        self.candidates = [Candidate(location) for location in stock.in_order(self.folder, state)]
        indexed = [save for save in self.folder.saves.values() if save.index_size is not None]
        for save in indexed:
            prefix = save.name.prefix
            unfinished = save.pending and prefix != self.named
            self.candidates.append(Candidate(Location(store, prefix), unfinished))
        self.lost = None  # the prefix of the newest commit, if that has lost its index
        stems = {names.stem(candidate.location.prefix) for candidate in self.candidates}
        if state and self.named is not None and names.stem(self.named) not in stems:
            if elsewhere := stock.find_elsewhere(store, state.latest):
                self.candidates.insert(len(self.candidates) - len(indexed), Candidate(elsewhere))
            elif not indexed or ((name := names.parse(self.named)) and name > indexed[-1].name):
                self.lost = self.named
        if not (self.candidates or self.lost):
            # Data that is not pending, and that other commits came before, once had an index.
            orphans = [s.name for s in self.folder.saves.values() if not s.pending]
            self.lost = orphans[-1].prefix if orphans and orphans[-1].commit > 1 else None

    def is_torn_first_save(self) -> bool:
        """Whether the only index is commit 1's, does not parse, and has no state file beside it."""
        if len(self.candidates) != 1 or state_file.NAME in self.folder.entries:
            return False
        location = self.candidates[0].location
        try:
            location.reader()
        except DamagedError:
            name = names.parse(location.prefix)
            return name is not None and name.commit == 1
        return False

    def passed_over(self, used: Location | None) -> Iterator[str]:
        """Warnings about what looks newer than `used` but was never a candidate."""
        name = names.parse(used.prefix) if used else None
        for save in self.folder.saves.values():
            newer = name is None or save.name > name
            if newer and save.index_size is None and save.name.prefix != self.lost:
                where = quoted(self.folder.store.locate(save.name.prefix))
                yield f"The save {where} has no index: it never finished, or the index was lost."
        if used and name is None:
            step = names.step_in(used.prefix)
            position = [candidate.location for candidate in self.candidates].index(used)
            for other, _ in self.candidates[:position]:
                if names.step_in(other.prefix) > step:
                    yield (
                        f"{quoted(other.prefix)} has a higher step, but "
                        f"{'the state file puts' if self.named else 'the times of the files put'} "
                        f"{quoted(used.prefix)} later. Pass its path to use it instead."
                    )
