"""What every store can do.

A commit needs only `create`, `stat`, `read_into`, `list` and `delete`.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Union

if TYPE_CHECKING:
    from numpy.typing import NDArray

Buffer = Union[bytes, bytearray, memoryview, "NDArray[Any]"]  # flat, one byte an item


class FileInfo(NamedTuple):
    size: int
    modified: float
    is_folder: bool = False


class Sink(Protocol):
    def write(self, data: Buffer) -> None:
        """Appends all of `data` or raises. The caller may reuse `data` at once."""


class Store(Protocol):
    """A folder. Names are relative to it, literal, and use `/`.

    Calls raise `OSError`, may be made from any thread, and leave nothing open. They raise
    `FileNotFoundError` only where the storage that was opened has said that a name is absent.
    """

    is_remote: bool  # Every call is a slow request that is charged for, and no listing lags.

    @property
    def read_threads(self) -> int:
        """So many reads are begun at once. If they mostly wait, there may be up to `most_reads`."""

    def locate(self, name: str = "") -> str:
        """The path or URL by which a person or another program reaches `name`."""

    def parent(self) -> tuple[Store, str]:
        """The folder above, and this one's name in it. The name is empty at the root."""

    def child(self, name: str) -> Store:
        """A folder below, which need not exist."""

    def identity(self) -> str:
        """Equal for every spelling of this folder, and the start of those of the folders below."""

    def follow(self, path: str) -> tuple[Store, str] | None:
        """The folder and the name that a path in one of this folder's files leads to.

        None where it leads to another host or bucket: a file's contents never send Surefoot there.
        """

    def allows(self, name: str) -> bool:
        """Whether a file can have that name, which may have come from other storage."""

    def is_link(self, name: str) -> bool: ...

    def list(self, folder: str = "") -> dict[str, FileInfo]:
        """What is directly in `folder`; nothing if it is absent.

        A listing is no snapshot, and on a mount it may lag: only `stat` proves a name absent.
        """

    def catch_up(self, folder: str = "") -> bool:
        """Waits until listings show all that is there now. False if that takes too long."""

    def stat(self, name: str) -> FileInfo:
        """Raises `FileNotFoundError` if absent. A bucket knows only its files."""

    def read_into(self, name: str, offset: int, buffer: bytearray | memoryview) -> int:
        """Fills `buffer` and returns the count, which falls short only at the end of the file.

        A large buffer that starts where `offset` would in a page may be filled past the cache.
        """

    def create(
        self, name: str, size: int | None = None, *, flush: bool = True
    ) -> AbstractContextManager[Sink]:
        """Writes a file under a name never used before, making its folders.

        Once the block ends, the file and its name survive a power cut, if `flush`. An error
        removes the file where it can; a crash may leave any part of it. `size`, if known, lets
        the store reserve room, and must be exact.
        """

    def replace(self, name: str, size: int | None = None) -> AbstractContextManager[Sink]:
        """Like `create`, but the name may exist, and shows the new file only once it is whole.

        Fails while another process holds the old file, which then stays. On a mount that cannot
        rename, the old file is deleted first, and a crash may leave part of the new one.
        """

    def delete(self, name: str, *, flush: bool = False) -> None:
        """Removes a file; one that is absent is no error.

        Unless `flush`, a power cut may bring it back even if later deletions hold, and it may
        stay listed for as long as another process has it open.
        """

    def remove_folder(self, name: str) -> None:
        """Raises unless the folder is empty. A bucket's folders come and go by themselves."""

    def now(self) -> float:
        """The time by the storage's own clock, which is the one that dates its files."""

    def free_space(self) -> int | None:
        """Bytes that can still be written, where the store can tell."""

    def holders(self, name: str) -> tuple[str, ...]:
        """The processes known to have the file open, as `name (pid N)`. Slow: for messages."""


def find(store: Store, name: str) -> FileInfo | None:
    """None if the name is absent. Raises `OSError` if the storage could not tell."""
    try:
        return store.stat(name)
    except FileNotFoundError:
        return None


def read_bytes(store: Store, name: str, offset: int, size: int) -> bytes:
    """Up to `size` bytes. Allocates that many, so check a size that came from a file first."""
    buffer = bytearray(size)
    return bytes(memoryview(buffer)[: store.read_into(name, offset, buffer)])


def write_bytes(store: Store, name: str, data: bytes, *, flush: bool = True) -> None:
    with store.create(name, len(data), flush=flush) as sink:
        sink.write(data)


def failure(number: int, words: str, remedy: str) -> OSError:
    """An error of a store that knows what to do about it."""
    error = OSError(number, words)
    error.remedy = remedy  # type: ignore[attr-defined]
    return error
