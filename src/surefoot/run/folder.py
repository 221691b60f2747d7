"""One listing of a run folder, sorted into saves."""

import contextlib
import dataclasses

from surefoot.codec import state_file
from surefoot.codec.manifest import Manifest
from surefoot.codec.wire import MalformedError
from surefoot.errors import NotFoundError, PathError
from surefoot.run import names, reading
from surefoot.run.names import Name
from surefoot.storage import Store, read_bytes


@dataclasses.dataclass
class Save:
    """The files under one of Surefoot's names, whether or not they make a checkpoint."""

    name: Name
    index_size: int | None = None
    pending: bool = False
    data: dict[str, int] = dataclasses.field(default_factory=dict)  # sizes by file name

    def has_all_data(self, manifest: Manifest) -> bool:
        count = len(manifest.shards)
        return all(
            self.data.get(names.data_file(self.name.prefix, number, count), -1) >= shard.size
            for number, shard in enumerate(manifest.shards)
        )


class Folder:
    """With `only`, a glance at just those files, which says nothing of any other."""

    def __init__(self, store: Store, only: list[str] | None = None) -> None:
        self.store = store
        self.is_glance = only is not None
        with reading.explained(store, ""):
            self.entries = store.list() if only is None else {f: store.stat(f) for f in only}
            if only is None:
                self._add_what_is_not_listed_yet()
        self.others: list[str] = []  # files that are not under one of Surefoot's names
        saves: dict[Name, Save] = {}
        for file, entry in self.entries.items():
            if entry.is_folder:
                continue
            prefix, suffix = names.split(file)
            name = names.parse(prefix)
            if name is None or suffix in ("", ".meta"):
                self.others.append(file)
                continue
            save = saves.get(name) or saves.setdefault(name, Save(name))
            if suffix == names.INDEX:
                save.index_size = entry.size
            elif suffix == names.PENDING:
                save.pending = True
            else:
                save.data[file] = entry.size
        self.saves = {name: saves[name] for name in sorted(saves)}  # oldest first

    def _add_what_is_not_listed_yet(self) -> None:
        """A listing may lag, so the state file and the save that it names are looked up by name."""
        with contextlib.suppress(FileNotFoundError, MalformedError):
            if state_file.NAME not in self.entries:
                self.entries[state_file.NAME] = self.store.stat(state_file.NAME)
            with contextlib.suppress(PathError):
                if (state := self.read_state_file()) and names.parse(state.latest):
                    for file in (state.latest + names.INDEX, names.data_file(state.latest, 0, 1)):
                        self.entries[file] = self.entries.get(file) or self.store.stat(file)

    def has_file(self, name: str) -> bool:
        return name in self.entries and not self.entries[name].is_folder

    def state_file_is_foreign(self, *, sure: bool = False) -> bool:
        """Whether the name `checkpoint` belongs to a folder, or a file that is no state file.

        One that cannot be read is taken for a state file, or with `sure`, raises.
        """
        if not self.has_file(state_file.NAME):
            return state_file.NAME in self.entries
        try:
            return not state_file.resembles(read_bytes(self.store, state_file.NAME, 0, 4096))
        except OSError as error:
            if sure and not isinstance(error, FileNotFoundError):
                raise
            return False

    def read_state_file(self) -> state_file.StateFile | None:
        """None if there is none. Raises `MalformedError`, or `PathError` if it is unreadable."""
        if not self.has_file(state_file.NAME):
            return None
        with contextlib.suppress(NotFoundError):
            # It may have been replaced since the listing, so leave room for a longer one.
            size = min(self.entries[state_file.NAME].size + (64 << 10), state_file.MAX_SIZE + 1)
            with reading.explained(self.store, state_file.NAME):
                data = read_bytes(self.store, state_file.NAME, 0, size)
            if len(data) > state_file.MAX_SIZE:
                raise MalformedError("it is over 16 MiB, so it is some other kind of file")
            return state_file.parse(data)
        return None
