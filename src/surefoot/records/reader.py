"""`read_records`, and the iterator that it shares with `read_examples`."""

from __future__ import annotations

import contextlib
import hashlib
import mmap
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar, Union

from surefoot.codec.wire import NewerFormatError
from surefoot.errors import MismatchError, SurefootError
from surefoot.records.files import find_files
from surefoot.records.order import VERSION, Cursor, Order, Part, Position, Window, share
from surefoot.records.scanner import MAX_RECORD_BYTES, Gap
from surefoot.runtime.arguments import whole_number
from surefoot.runtime.logging import log
from surefoot.runtime.wording import quoted
from surefoot.storage.paths import PathArgument

Paths = Union[PathArgument, Iterable[PathArgument]]
Self = TypeVar("Self", bound="Reader")


def _loader_worker() -> Any:
    data = sys.modules.get("torch.utils.data")
    return data.get_worker_info() if data else None


class _SharedFlag:
    """A forked child shares it. A child that is spawned cannot, so sending it there sets it."""

    def __init__(self) -> None:
        self._byte = mmap.mmap(-1, 1)

    def __bool__(self) -> bool:
        return bool(self._byte[0])

    def set(self, value: bool) -> None:
        self._byte[0] = value

    def __reduce__(self) -> tuple[Any, ...]:
        context = sys.modules.get("multiprocessing.context")
        if context and context.get_spawning_popen() and "torch.utils.data" in sys.modules:
            self.set(True)
        return _SharedFlag, ()


class Reader:
    """Hands out windows of records, and keeps a position that no failed read moves."""

    _is_per_worker = True  # Each of several workers saves its own position.

    def __init__(
        self,
        paths: Paths,
        shuffle: int,
        seed: int,
        epochs: int | None,
        worker: tuple[int, int],
        skip_damaged: int,
        max_record_bytes: int,
    ) -> None:
        if shuffle is True:
            raise TypeError("shuffle is how many records to mix at a time, such as 10_000.")
        self._order = Order(
            whole_number("shuffle", shuffle or 0, 0),
            whole_number("seed", seed, 0),
            None if epochs is None else whole_number("epochs", epochs, 1),
            whole_number("skip_damaged", skip_damaged, 0),
            whole_number("max_record_bytes", max_record_bytes, 1),
        )
        self._worker = _checked_worker(worker)
        self._files = find_files(paths)
        # The digest leaves the folders out, since data may be mounted elsewhere after a restart.
        listed = ascii([(file.name, file.size) for file in self._files])
        self._digest = hashlib.sha256(listed.encode()).hexdigest()[:16]
        self._warned = False
        self._is_lent = _SharedFlag()  # whether a DataLoader's workers read in its place
        self._move_to(Position(), 0, self._workers())
        if data := sys.modules.get("torch.utils.data"):
            data.IterableDataset.register(Reader)

    @property
    def gaps(self) -> list[Gap]:
        """The damage that has been skipped so far."""
        return list(self._order.gaps)

    def state_dict(self) -> dict[str, Any]:
        """The position just after the last item handed out, as a few plain values."""
        if self._is_lent and not _loader_worker():
            raise SurefootError(
                f"The reader of {quoted(self._files[0].path)} has no position to save, since a "
                "DataLoader's workers read from copies of it.",
                path=self._files[0].path,
                remedy="Use num_workers=0, or torchdata's StatefulDataLoader and save that.",
            )
        self._follow_loader()
        start = self._window.start
        return {
            **self._settings(),
            **start._asdict(),
            "cursors": [list(cursor) for cursor in start.cursors],
            "taken": self._taken,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raises `MismatchError` unless the files, `shuffle`, `seed` and `worker` are as saved."""
        try:
            if state["version"] > VERSION:
                raise NewerFormatError(
                    "The position is from a later release.", remedy="Upgrade Surefoot."
                )
            differences = [
                f"{key} was {quoted(state[key])} and is {quoted(value)}"
                for key, value in self._settings().items()
                if state[key] != value
            ]
            epoch, window, skipped, taken = (
                whole_number(key, state[key], 0) for key in ("epoch", "window", "skipped", "taken")
            )
            cursors = tuple(
                Cursor(*(whole_number("cursors", n, 0) for n in cursor))
                for cursor in state["cursors"]
            )
            if not differences and len(cursors) not in (0, self._order.lanes(len(self._parts()))):
                raise ValueError
        except (LookupError, TypeError, ValueError):
            raise MismatchError(
                "This is not the state of a record reader.",
                remedy="Pass what its state_dict() returned.",
            ) from None
        if differences:
            raise MismatchError(
                f"Cannot resume reading {quoted(self._files[0].path)}: {'; '.join(differences)}.",
                path=self._files[0].path,
                remedy="Make the reader as it was, on files of the same names and sizes, or leave "
                "it out of the state to read from the start.",
            )
        self._move_to(Position(epoch, window, skipped, cursors), taken, self._workers())
        self._is_lent.set(False)

    def __iter__(self: Self) -> Self:
        self._follow_loader()
        if self._ended and not self._warned:
            self._warned = True
            log.warning(
                "The reader of %s has already reached its end. To read it again, pass epochs or "
                "make a new one.",
                quoted(self._files[0].path),
            )
        return self

    def __getstate__(self) -> dict[str, Any]:
        window = Window(self._window.start, [])
        return {**self.__dict__, "_windows": None, "_window": window, "_records": []}

    def _workers(self) -> list[tuple[int, int]]:
        """The caller's split, and within it that of the `DataLoader` whose worker this is."""
        info = _loader_worker()
        inner = [(info.id, info.num_workers)] if info and info.num_workers > 1 else []
        return [self._worker, *inner]

    def _parts(self) -> list[Part]:
        parts = [Part(file) for file in self._files]
        for worker, workers in self._workers():
            parts = share(parts, worker, workers)
        return parts

    def _settings(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "files": f"{len(self._files)} with digest {self._digest}",
            "shuffle": self._order.shuffle,
            "seed": self._order.seed if self._order.shuffle else 0,
            "worker": ", ".join(f"{worker} of {workers}" for worker, workers in self._workers()),
        }

    def _follow_loader(self) -> None:
        if (workers := self._workers()) != self._split:
            if self._taken or self._window.start != Position():
                raise MismatchError(
                    f"The reader of {quoted(self._files[0].path)} is partway through, and its "
                    "position cannot be split among a DataLoader's workers.",
                    path=self._files[0].path,
                    remedy="Pass a new reader, or use num_workers=0.",
                )
            self._move_to(Position(), 0, workers)

    def _move_to(self, start: Position, taken: int, split: list[tuple[int, int]]) -> None:
        self._windows: Iterator[Window] | None = None
        self._window = Window(start, [])
        self._records = self._window.records
        self._taken = taken  # This counts from the window's start, and may pass its end.
        self._split = split
        self._ended = False

    def _advance(self) -> bool:
        """Moves to the window that holds the next record. False if there is none."""
        self._is_lent.set(bool(_loader_worker()))
        if self._windows is None:
            self._follow_loader()
            rank = 0  # This numbers the workers of all the DataLoaders in turn.
            for worker, workers in self._split:
                rank = rank * workers + worker
            self._windows = self._order.windows(self._parts(), rank, self._window.start)
        try:
            for window in self._windows:
                taken = self._taken - len(self._records)
                self._window, self._records, self._taken = window, window.records, taken
                if taken < len(window.records):
                    return True
        except BaseException:
            # A generator that has raised is over, and that must not pass for the end of the data.
            self._move_to(self._window.start, self._taken, self._split)
            raise
        self._ended = True
        return False

    def _take(self, count: int) -> tuple[list[bytes], list[tuple[Window, range]]]:
        """Up to `count` records, and their places in their windows."""
        records: list[bytes] = []
        places = []
        while len(records) < count and (self._taken < len(self._records) or self._advance()):
            more = self._records[self._taken : self._taken + count - len(records)]
            places.append((self._window, range(self._taken, self._taken + len(more))))
            records += more
            self._taken += len(more)
        return records, places

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """Gives back what was taken if reading fails. Records that do not fit stay taken."""
        start, taken = self._window.start, self._taken
        try:
            yield
        except MismatchError:
            raise
        except BaseException:
            self._move_to(start, taken, self._split)
            raise


def _checked_worker(worker: Any) -> tuple[int, int]:
    if not isinstance(worker, (tuple, list)) or len(worker) != 2:
        raise TypeError(f"worker must be (index, count), such as (0, 4), not {worker!r}.")
    index = whole_number("A worker's index", worker[0], 0)
    return index, whole_number(f"The count of workers for index {index}", worker[1], index + 1)


class RecordReader(Reader):
    def __next__(self) -> bytes:
        if self._taken >= len(self._records) and not self._advance():
            raise StopIteration
        self._taken += 1
        return self._records[self._taken - 1]


def read_records(
    paths: Paths,
    *,
    shuffle: int = 0,
    seed: int = 0,
    epochs: int | None = 1,
    worker: tuple[int, int] = (0, 1),
    skip_damaged: int = 0,
    max_record_bytes: int = MAX_RECORD_BYTES,
) -> RecordReader:
    """Iterates over the records of TFRecord files, as bytes, checking every checksum.

    No file is open between records. Put the reader in the state given to `Run.save` and it resumes
    at the exact record. That save is refused if a `DataLoader`'s workers read from copies of it.

    Args:
        paths: A file, a folder, a pattern, or a list of those.
        shuffle: How many records to mix at a time.
        seed: The same seed and files give the same order.
        epochs: Passes over the data, or None for no end.
        worker: `(index, count)`, to read only one worker's share.
        skip_damaged: How many damaged records to skip in each epoch, with a warning.
        max_record_bytes: A record that claims more counts as damaged.

    Raises:
        NotFoundError: A path gives no file, or a file vanishes.
        PathError: A file cannot be read just now, or changes while it is read.
        DamagedError: A folder or a pattern lacks a shard, or while iterating, at damage beyond
            `skip_damaged`.

    >>> with surefoot.RecordWriter("letters.tfrecord") as writer:
    ...     writer.write(b"a")
    >>> list(surefoot.read_records("letters.tfrecord", epochs=2))
    [b'a', b'a']
    """
    return RecordReader(paths, shuffle, seed, epochs, worker, skip_damaged, max_record_bytes)
