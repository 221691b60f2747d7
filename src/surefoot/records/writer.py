"""`RecordWriter`: files that show under their names only once they are whole."""

from __future__ import annotations

import contextlib
import copy
import itertools
import os
import re
import weakref
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from surefoot.codec import example, framing
from surefoot.codec.crc import crc32c
from surefoot.errors import PathError, SaveError
from surefoot.records.counts import (
    Count,
    counts_in,
    list_folder,
    mixed_mark,
    note_written,
    surplus_mark,
)
from surefoot.runtime.arguments import whole_number
from surefoot.runtime.logging import log
from surefoot.runtime.wording import cause, quoted
from surefoot.storage import Store, open_store, write_bytes
from surefoot.storage.explanations import explain
from surefoot.storage.paths import PathArgument, as_text
from surefoot.storage.private_names import STAGED, is_leftover


class _Abandoned(Exception):
    """Ends a store's `replace` block so that it publishes nothing."""


class _Shard:
    """A file in the making."""

    def __init__(self, store: Store, name: str, compression: str | None) -> None:
        self.name = name
        self.records = self.size = self.first = 0
        bits = framing.WINDOW_BITS.get(compression or "")
        self._zlib = zlib.compressobj(wbits=bits) if bits else None
        self._block = store.replace(name)
        self._sink = self._block.__enter__()

    def add(self, payload: bytes) -> None:
        framed = framing.frame(payload)
        if data := self._zlib.compress(framed) if self._zlib else framed:
            self._sink.write(data)
        if not self.records:
            self.first = crc32c(payload)
        self.records += 1
        self.size += len(framed)

    def publish(self) -> None:
        if self._zlib:
            self._sink.write(self._zlib.flush())
        self._block.__exit__(None, None, None)

    def abandon(self) -> None:
        with contextlib.suppress(OSError, _Abandoned):
            self._block.__exit__(_Abandoned, _Abandoned(), None)


def _never_closed(shard: _Shard, path: str, pid: int) -> None:
    if os.getpid() != pid:  # A forked child is ending, and the file belongs to its parent.
        return
    shard.abandon()
    log.warning(
        "%s was not written, as its RecordWriter was never closed. Use a `with` block.",
        quoted(path),
    )


class RecordWriter:
    """Writes a TFRecord file, or shards named `path-00000`, `path-00001` and so on.

    A file replaces any of its name, and only once it is whole and flushed. So close the writer:
    an exception in its `with` block, or a crash, discards the file in the making. One thread may
    use it at a time.

    Args:
        path: The file, or what the shards' names start with. Its folder is made if need be.
        compression: "gzip", "zlib" or None.
        shard_records: A shard ends at this many records.
        shard_bytes: A shard ends at this many uncompressed bytes.

    Raises:
        PathError: The file cannot be begun.
        SaveError: From `write` or `close`, if a record cannot reach its file.

    >>> with surefoot.RecordWriter("data/train", shard_records=2) as writer:
    ...     for label in range(3):
    ...         writer.write({"label": label})
    >>> [path[-11:] for path in writer.paths]
    ['train-00000', 'train-00001']
    """

    def __init__(
        self,
        path: PathArgument,
        *,
        compression: str | None = None,
        shard_records: int | None = None,
        shard_bytes: int | None = None,
    ) -> None:
        self._compression = None if compression is None else str(compression).lower()
        if self._compression not in (None, *framing.WINDOW_BITS):
            raise ValueError(f"compression must be 'gzip', 'zlib' or None, not {compression!r}.")
        self._most_records, self._most_bytes = (
            float("inf") if value is None else whole_number(what, value, 1)
            for what, value in (("shard_records", shard_records), ("shard_bytes", shard_bytes))
        )
        self._sharded = shard_records is not None or shard_bytes is not None
        self._store, self._name = open_store(path, writing=True).parent()
        self.paths: list[str] = []  # The files published so far.
        self._shard: _Shard | None = None
        self._closed = False
        self._failure: SaveError | None = None
        with self._explained(PathError):
            if not self._name or as_text(path)[-1] in "/\\":
                raise IsADirectoryError("it names a folder, and needs a file's name added")
            self._before = list_folder(
                self._store, [self._name, f"{self._name}-00000", mixed_mark(self._name)]
            )
            self._counts = counts_in(self._before)
            marks = {self._name_of(1), mixed_mark(self._name)}
            self._is_over_older_set = self._sharded and not marks.isdisjoint(self._before)
            self._leftovers = [name for name in self._before if name.endswith(STAGED)]
            self._begin()

    def write(self, record: bytes | bytearray | memoryview | Mapping[str, Any]) -> None:
        """Adds bytes as they are, or a dict of features as an Example.

        A `TypeError` writes nothing and leaves the writer usable. A `SaveError` ends it.
        """
        if isinstance(record, (bytes, bytearray, memoryview)):
            payload = bytes(record)
        elif isinstance(record, Mapping):
            payload = example.encode(record)
        else:
            raise TypeError(
                f"A record must be bytes or a dict of features, not {type(record).__name__}. "
                "Encode text, and call SerializeToString() on a protobuf message."
            )
        if self._failure:
            raise copy.copy(self._failure)
        if self._closed:
            raise ValueError(f"The writer of {quoted(self._store.locate(self._name))} is closed.")
        with self._explained(SaveError):
            shard = self._shard or self._begin()
            shard.add(payload)
            if shard.records >= self._most_records or shard.size >= self._most_bytes:
                self._publish(shard)

    def close(self) -> None:
        """Publishes the last file. Raises `SaveError` if any record did not reach its file."""
        if self._failure:
            raise copy.copy(self._failure)
        if not self._closed:
            if self._shard:
                with self._explained(SaveError):
                    self._publish(self._shard)
            self._closed = True
            self._clear_older_set()

    def __enter__(self) -> RecordWriter:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._abandon()

    def _name_of(self, number: int) -> str:
        return f"{self._name}-{number:05d}" if self._sharded else self._name

    def _begin(self) -> _Shard:
        name = self._name_of(len(self.paths))
        if name in self._before and self._before[name].is_folder:
            raise IsADirectoryError("it is a folder")
        self._shard = _Shard(self._store, name, self._compression)
        path = self._store.locate(name)
        self._watch = weakref.finalize(self, _never_closed, self._shard, path, os.getpid())
        return self._shard

    def _publish(self, shard: _Shard) -> None:
        if (
            self._is_over_older_set
            and not self.paths
            and mixed_mark(self._name) not in self._before
        ):
            write_bytes(self._store, mixed_mark(self._name), b"")
            note_written(self._store, mixed_mark(self._name))
        # In this order a crash can leave a file without its count, but never with another's.
        self._delete_counts(shard.name)
        shard.publish()
        self._watch.detach()
        self._shard = None
        self.paths.append(self._store.locate(shard.name))
        note_written(self._store, shard.name)
        with self._housekeeping(f"record the count of {quoted(self.paths[-1])}"):
            count_file = Count(shard.records, shard.first).name_for(shard.name)
            write_bytes(self._store, count_file, b"")
            note_written(self._store, count_file)
        for name in self._leftovers:
            if is_leftover(name, of=shard.name):
                with self._housekeeping(f"remove {quoted(self._store.locate(name))}"):
                    self._store.delete(name)

    def _delete_counts(self, name: str, *, is_marked: bool = False) -> None:
        for count in self._counts.get(name, ()):
            self._store.delete(count.name_for(name), flush=True)
        if is_marked or surplus_mark(name) in self._before:
            self._store.delete(surplus_mark(name))

    def _clear_older_set(self) -> None:
        """Removes the shards left from an earlier set, which a reader would add to this set."""
        pattern = re.compile(re.escape(self._name) + r"(-[0-9]{5,})?")
        written = {self._name_of(number) for number in range(len(self.paths))}
        for name in filter(pattern.fullmatch, self._counts.keys() - self._before.keys() - written):
            with self._housekeeping(f"remove the count of {quoted(self._store.locate(name))}"):
                self._delete_counts(name)  # A count with no file would pass for a lost shard.
        older = set(filter(pattern.fullmatch, self._before)) - written
        if self._sharded:
            # Only names that continue the numbering go, since one that ends in a date is no shard.
            following = map(self._name_of, itertools.count(len(self.paths)))
            surplus = list(itertools.takewhile(older.__contains__, following))
            ours = [name for name in surplus if name in self._counts]  # Only a count shows that.
            older -= {*ours}
            with self._housekeeping(f"remove the older shards of {quoted(self._name)}"):
                self._delete_surplus(ours)
        elif f"{self._name}-00000" not in older:
            return
        if older:
            log.warning(
                "%s%s may be left from older data, and would be read with the rest of its folder. "
                "If so, delete it.",
                quoted(self._store.locate(min(older))),
                f" (and {len(older) - 1} more like it)" if len(older) > 1 else "",
            )

    def _delete_surplus(self, names: list[str]) -> None:
        # The last goes first, so that a crash leaves the numbering unbroken.
        for name in reversed(names):
            if surplus_mark(name) not in self._before:
                write_bytes(self._store, surplus_mark(name), b"")
            self._store.delete(name, flush=True)
        if self._is_over_older_set:
            self._store.delete(mixed_mark(self._name), flush=True)
        for name in names:
            self._delete_counts(name, is_marked=True)

    def _abandon(self) -> None:
        self._closed = True
        if self._shard:
            self._watch.detach()
            self._shard.abandon()
            self._shard = None

    @contextlib.contextmanager
    def _housekeeping(self, what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            log.warning("Could not %s: %s.", what, cause(error))

    @contextlib.contextmanager
    def _explained(self, error_class: type[PathError | SaveError]) -> Iterator[None]:
        """After any error, even an interrupt, the file may hold part of a record."""
        try:
            yield
        except BaseException as error:
            self._abandon()
            name = self._name_of(len(self.paths))
            usual = "Check the path, its permissions and the free space, then write it again."
            self._failure = explain(SaveError, "Cannot write", self._store, name, error, usual)
            if isinstance(error, OSError):
                raise explain(
                    error_class, "Cannot write", self._store, name, error, usual
                ) from error
            raise
