"""Finds the files that a path, a list or a pattern means, and reads blocks from them."""

from __future__ import annotations

import contextlib
import dataclasses
import fnmatch
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from surefoot.errors import DamagedError, NotFoundError, PathError, SurefootError
from surefoot.records.counts import (
    Count,
    counts_in,
    list_folder,
    lost_shards,
    mixed_sets,
    short_sets,
)
from surefoot.runtime.wording import quoted
from surefoot.storage import FileInfo, Store, find, open_store, retry
from surefoot.storage.explanations import unreadable
from surefoot.storage.file_kinds import is_special
from surefoot.storage.paths import as_text

_WILDCARD = re.compile(r"[*?\[]")
_SEPARATOR = re.compile(r"[/\\]" if os.name == "nt" else "/")
_LONG_PATH = "\\\\?\\"
_DEEPEST = 32  # This ends `**` in a folder that links to itself.


@dataclasses.dataclass
class RecordFile:
    store: Store
    name: str
    size: int
    count: Count | None = None
    _seen: FileInfo | None = None

    @property
    def path(self) -> str:
        return self.store.locate(self.name)

    def read_into(self, offset: int, buffer: memoryview) -> int:
        """Reads from the file as it was when first read, or raises. Leaves nothing open."""
        buffer = buffer[: max(0, self.size - offset)]
        if not buffer:
            return 0
        with _explained(self.store, self.name):
            # The listing's entry will not do, since a bucket lists times with another precision.
            if self._seen is None and len(buffer) < self.size:
                self._seen = self.store.stat(self.name)
            count = self.store.read_into(self.name, offset, buffer)
            now = self.store.stat(self.name)
        self._seen = self._seen or now
        if now != self._seen or now.size != self.size or count < len(buffer):
            raise PathError(
                f"{quoted(self.path)} changed while it was being read.",
                path=self.path,
                remedy="Let whatever writes it finish, then make a new reader.",
            )
        return count


@contextlib.contextmanager
def _explained(store: Store, name: str) -> Iterator[None]:
    try:
        yield
    except SurefootError:
        raise
    except FileNotFoundError:
        raise NotFoundError(
            f"{quoted(store.locate(name))} vanished while it was being read.",
            path=store.locate(name),
            remedy="Put it back, or make a new reader without it.",
        ) from None
    except OSError as error:
        raise unreadable(store, name, error) from error


def _is_refusal(error: PathError) -> bool:
    """Whether the path is forbidden or impossible. After any other error, nothing is known."""
    return retry.origin(error) is error or retry.is_refusal(retry.origin(error))


@contextlib.contextmanager
def _unless_refused() -> Iterator[None]:
    try:
        yield
    except PathError as error:
        if not _is_refusal(error):
            raise


def _find(folder: Store, name: str) -> FileInfo | None:
    with _explained(folder, name):
        return find(folder, name) if name else None


class Found(NamedTuple):
    files: list[RecordFile]  # The files are in the order given, and by name within a pattern.
    lost: dict[str, str]  # A message, by path, for each shard that would have been among them.
    faults: list[str]  # A message for each set that its names show to be short, or mixed.


def find_files(paths: object) -> list[RecordFile]:
    """Raises `DamagedError` unless a folder or a pattern has all of its shards, and no others."""
    files, lost, faults = search(paths)
    if messages := [*lost.values(), *faults]:
        more = f" ({len(messages) - 1} more like this.)" if messages[1:] else ""
        raise DamagedError(
            messages[0] + more,
            path=next(iter(lost), files[0].store.locate()),
            remedy="Restore the set or write it again. To read only some files, pass a list.",
        )
    return files


def search(paths: object) -> Found:
    several = isinstance(paths, Iterable) and not isinstance(paths, (str, bytes))
    texts = list(map(as_text, paths if several else [paths]))  # type: ignore[call-overload]
    if not texts:
        raise NotFoundError("The list of record files is empty.", remedy="Check how it was made.")
    if isinstance(paths, (set, frozenset)):  # A set's order differs from one process to the next.
        texts.sort()
    finder = _Finder()
    files = [file for text in texts for file in finder.find(text)]
    return Found(files, finder.lost, finder.faults())


def _shown(names: Iterable[str], part: str) -> list[str]:
    """Names such as `.DS_Store` and `_SUCCESS` count only for a part that starts as they do."""
    return [name for name in sorted(names) if name[0] not in "._" or name[0] == part[0]]


class _Finder:
    """Keeps each folder's listing, so that many paths in one folder cost one request."""

    def __init__(self) -> None:
        self._listings: dict[str, dict[str, FileInfo]] = {}
        self._counts: dict[str, dict[str, list[Count]]] = {}
        # Names with their patterns. This leaves out the files that were asked for by name.
        self._matched: list[tuple[str, str]] = []
        self._mixed: list[str] = []
        self.lost: dict[str, str] = {}

    def faults(self) -> list[str]:
        """A set may be spread over the folders."""
        present = (name for listing in self._listings.values() for name in listing)
        return [*self._mixed, *short_sets(self._matched, present)]

    def find(self, text: str) -> list[RecordFile]:
        wildcard = _WILDCARD.search(text, len(_LONG_PATH) if text.startswith(_LONG_PATH) else 0)
        found = None
        # Windows and some mounts refuse a name that has a wildcard in it.
        with _unless_refused() if wildcard else contextlib.nullcontext():
            found = self._literal(open_store(text))
        if found is None and wildcard:
            cut = max((m.end() for m in _SEPARATOR.finditer(text, 0, wildcard.start())), default=0)
            parts = [part for part in _SEPARATOR.split(text[cut:]) if part not in ("", ".")]
            matches = {
                file.path: file for file in self._match(open_store(text[:cut] or "."), parts)
            }
            found = [matches[path] for path in sorted(matches, key=_SEPARATOR.split)]
        if found is None and self._has_shards(text):
            raise NotFoundError(
                f"{quoted(text)} does not exist, but its shards do.",
                path=text,
                remedy=f"Pass {quoted(text + '-*')}.",
            )
        if not found:
            problem = "does not exist" if found is None else "holds no files"
            problem = "matches no files" if wildcard else problem
            raise NotFoundError(
                f"{quoted(text)} {problem}.",
                path=text,
                remedy="Check its spelling and the working directory; for files in folders below, "
                "use a pattern such as 'data/**/*.tfrecord*'.",
            )
        return found

    def _literal(self, place: Store) -> list[RecordFile] | None:
        folder, name = place.parent()
        entry = self._listings.get(folder.locate(), {}).get(name)
        if entry is None:
            try:
                entry = _find(folder, name)
            except PathError as error:
                # Access to a bucket may begin at this folder.
                if not (_is_refusal(error) and place.is_remote and self._list(place)):
                    raise
        if entry and not entry.is_folder:
            with _unless_refused():  # Reading may be allowed where listing is not.
                self._list(folder)
            return [self._file(folder, name, entry)]
        # A bucket has no entry for a folder: it exists if it lists anything.
        return list(self._match(place, ["*"])) if self._list(place) or entry else None

    def _has_shards(self, text: str) -> bool:
        folder, name = open_store(text).parent()
        with _unless_refused():
            return _find(folder, f"{name}-00000") is not None
        return False

    def _match(self, folder: Store, parts: list[str], depth: int = 0) -> Iterator[RecordFile]:
        part, rest = parts[0], parts[1:]
        listing = self._list(folder, part)
        names = _shown(listing, part)
        if part == "**":
            yield from self._match(folder, rest or ["*"], depth)
            for name in names:
                if listing[name].is_folder and depth < _DEEPEST:
                    yield from self._match(folder.child(name), parts, depth + 1)
            return
        matches = [part] if part in listing else fnmatch.filter(names, part)
        if not rest and part not in listing:
            absent = lost_shards(folder, listing, self._counts[folder.locate()])
            for name in fnmatch.filter(_shown(absent, part), part):
                self.lost[folder.locate(name)] = absent[name]
            self._matched += [(name, part) for name in matches]
            self._mixed += mixed_sets(matches, listing)
        for name in matches:
            if rest and listing[name].is_folder:
                yield from self._match(folder.child(name), rest, depth)
            elif not rest and not listing[name].is_folder:
                yield self._file(folder, name, listing[name])

    def _list(self, folder: Store, part: str = "*") -> dict[str, FileInfo]:
        """`part` of a pattern may spell out a name to look for, or that of a first shard."""
        path, name = folder.locate(), re.sub(r"-\*$", "-00000", part)
        expected = [] if _WILDCARD.search(name) or name == ".." or folder.is_remote else [name]
        listing = self._listings.get(path)
        if listing is None or any(n not in listing and _find(folder, n) for n in expected):
            with _explained(folder, ""):
                self._listings[path] = list_folder(folder, expected)
            self._counts[path] = counts_in(self._listings[path])
        return self._listings[path]

    def _file(self, folder: Store, name: str, entry: FileInfo) -> RecordFile:
        if not entry.size:  # A broken link lists as empty, and must not pass for no records.
            with _explained(folder, name):
                entry = folder.stat(name)
            if not folder.is_remote and is_special(folder.locate(name)):
                raise PathError(
                    f"{quoted(folder.locate(name))} is a pipe or a device, and records are read "
                    "by position.",
                    path=folder.locate(name),
                    remedy="Write them to a file, and pass that.",
                )
        counts = self._counts.get(folder.locate(), {}).get(name, [])
        return RecordFile(folder, name, entry.size, min(counts, default=None))
