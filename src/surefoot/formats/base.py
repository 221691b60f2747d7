"""What every checkpoint format provides, and the listing that it is given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from surefoot.codec.dtypes import Array
from surefoot.codec.manifest import Manifest
from surefoot.codec.tensors import Stored
from surefoot.formats.read_errors import explained
from surefoot.storage import FileInfo, Store, find

T = TypeVar("T")


class Listing:
    """A folder's names. A listing may lag, so only `find` can show that a name is absent.

    Every method raises `PathError` where the storage could not tell.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        with explained(store, ""):
            self.entries = store.list()
        self.unlisted: set[str] = set()  # what only `find` has shown to be there
        self._derived: dict[object, Any] = {}

    @property
    def files(self) -> list[str]:
        """The names that were listed or found, and are not folders."""
        return [name for name, entry in self.entries.items() if not entry.is_folder]

    def lists_file(self, name: str) -> bool:
        return name in self.entries and not self.entries[name].is_folder

    def find(self, name: str, size: int = 0) -> FileInfo | None:
        """Asks for the name itself, unless it is listed with at least `size` bytes."""
        if name not in self.entries or self.entries[name].size < size:
            with explained(self.store, name):
                if not (entry := find(self.store, name)):
                    self.entries.pop(name, None)
                    return None
            if name not in self.entries:
                self.unlisted.add(name)
            self.entries[name] = entry
        return self.entries[name]

    def has_file(self, name: str) -> bool:
        return bool((entry := self.find(name)) and not entry.is_folder)

    def derived(self, work: Callable[[Listing], T]) -> T:
        """The result of `work`, which is called once, so that all who ask get the same answer."""
        if work not in self._derived:
            self._derived[work] = work(self)
        return self._derived[work]  # type: ignore[no-any-return]


class Reader(Stored, Protocol):
    """One checkpoint's contents. It holds no file open, and returns no unverified byte."""

    @property
    def data_files(self) -> Sequence[str]:
        """The files whose checksums are kept in the file that commits."""

    def verify(self, copy: Store | None = None) -> None:
        """Checks every checksum in bounded memory. With `copy`, reads the data files there."""

    def stored_size(self, name: str) -> int:
        """The bytes that a tensor takes in the files."""

    def blocks(self, name: str) -> Iterator[Array]:
        """A tensor as flat arrays, which are cut alike for all tensors of one shape.

        A checksum covers a whole tensor, so no block is to be trusted until the last has come.
        """


class Reference(NamedTuple):
    """Where a checkpoint is, or would be."""

    format: Format
    store: Store
    prefix: str
    files: tuple[str, ...]  # The file that commits is the last, whether or not it exists.

    @property
    def path(self) -> str:
        return self.store.locate(self.prefix)

    @property
    def index_file(self) -> str:
        """The file that commits."""
        return self.files[-1]

    def open(self) -> Reader:
        return self.format.open(self)

    def describe(self) -> Manifest:
        return self.format.describe(self)


class Format(ABC):
    name: str
    is_foreign = False  # whether it is a `ForeignFormat`
    uses_state_file = False  # whether TensorFlow's `checkpoint` file is to name its newest

    @abstractmethod
    def discover(self, listing: Listing) -> list[Reference]:
        """This format's checkpoints in a folder, oldest first, with those that lack their index."""

    @abstractmethod
    def resolve(self, listing: Listing, name: str) -> Reference | Store | None:
        """The checkpoint or the folder that a user means by `name`, if it is this format's.

        The empty name stands for the listed folder itself.
        """

    @abstractmethod
    def step_in(self, prefix: str) -> int:
        """The step by the name alone, or 0."""

    @abstractmethod
    def describe(self, reference: Reference) -> Manifest:
        """Reads just enough to give the step, the time and the metrics."""

    @abstractmethod
    def open(self, reference: Reference) -> Reader: ...

    def history(self, prefix: str, about: Manifest) -> str:
        """What the checkpoints of one run have in common."""
        return about.history

    def by_age(self, listing: Listing, references: list[Reference]) -> list[Reference]:
        """The order in which they were saved, where that is not the one that readers go by."""
        return references
