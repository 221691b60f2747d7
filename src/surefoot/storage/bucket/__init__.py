"""A folder in a bucket: the objects whose keys begin with its path and a slash.

Objects are deleted one at a time, so a provider need not have S3's call for several. obstore cannot
list a folder in which another program has put a name with a control character or `//`.
"""

from __future__ import annotations

import contextlib
import errno
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from surefoot.runtime import threads
from surefoot.storage import progress
from surefoot.storage.bucket.client import Client, for_bucket
from surefoot.storage.bucket.upload import Upload
from surefoot.storage.paths import Url
from surefoot.storage.private_names import leftover_name
from surefoot.storage.protocol import FileInfo, Sink, failure, write_bytes

_RANGE = 8 << 20
_ESCAPED = re.compile(r'[^ -}]|[\\{}\[\]<>^%`"#|*?]')


class BucketStore:
    """See `Store` for what each call guarantees. A put is durable once answered: no flushes."""

    is_remote = True
    read_threads = 16  # A request spends most of its time waiting, and one connection is slow.

    def __init__(self, url: Url, client: Client | None = None) -> None:
        self._url = url
        self._client = client or for_bucket(url)

    def _key(self, name: str) -> str:
        if not self.allows(key := self._joined(name)):
            words = "This release of obstore would give it another name"
            raise failure(errno.EINVAL, words, "Use a plainer name, or Python 3.10 or later.")
        return key

    def _joined(self, name: str) -> str:
        return "/".join(filter(None, (self._url.key, name)))

    def locate(self, name: str = "") -> str:
        return str(self._url._replace(key=self._joined(name)))

    def parent(self) -> tuple[BucketStore, str]:
        folder, name = posixpath.split(self._url.key)
        return BucketStore(self._url._replace(key=folder), self._client), name

    def child(self, name: str) -> BucketStore:
        return BucketStore(self._url._replace(key=self._joined(name)), self._client)

    def identity(self) -> str:
        return self.locate().rstrip("/") + "/"

    def follow(self, path: str) -> tuple[BucketStore, str] | None:
        *steps, name = path.split("/")
        if path == self.locate(name):
            return self, name
        leaves = steps and (not steps[0] or ":" in steps[0] or ".." in steps)
        if leaves or not path.isprintable():
            return None
        return self.child("/".join(step for step in steps if step not in ("", "."))), name

    def catch_up(self, folder: str = "") -> bool:
        return True

    def allows(self, name: str) -> bool:
        return not (self._client.escapes_names and _ESCAPED.search(name))

    def is_link(self, name: str) -> bool:
        return False

    def list(self, folder: str = "") -> dict[str, FileInfo]:
        key = self._key(folder)
        with self._client.request():
            found = self._client.store.list_with_delimiter(key or None)
        progress.proceed()  # A later save's files would look like garbage to abandoned work.
        entries = dict.fromkeys(found["common_prefixes"], FileInfo(0, 0.0, is_folder=True))
        for file in found["objects"]:
            if file["size"] or file["path"] not in entries:  # Some tools mark a folder so.
                entries[file["path"]] = _entry(file)
        # Others mark it with an object named `folder/`, which comes without its slash.
        start = f"{key}/" if key else ""
        return {path[len(start) :]: e for path, e in entries.items() if path.startswith(start)}

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[str]:
        try:
            with self._client.request(of_file=True):
                yield self._key(name)
        except PermissionError:
            # S3 may refuse to say that a key is absent to one who can list only a prefix.
            folder, base = posixpath.split(name)
            if base in self.list(folder):
                raise
            raise OSError(errno.ENOENT, "No such object") from None

    def stat(self, name: str) -> FileInfo:
        with self._reading(name) as key:
            return _entry(self._client.store.head(key))

    def read_into(self, name: str, offset: int, buffer: bytearray | memoryview) -> int:
        view = memoryview(buffer)
        if not 0 < len(view) <= _RANGE:
            view = view[: max(0, self.stat(name).size - offset)]
        ends = [len(view)]

        def fetch(start: int) -> None:
            part = view[start : start + _RANGE]
            if (count := self._read_range(name, offset + start, part)) < len(part):
                ends.append(start + count)

        threads.for_each(fetch, range(0, len(view), _RANGE), self.read_threads)
        return min(ends)

    def _read_range(self, name: str, offset: int, view: memoryview) -> int:
        progress.proceed()
        try:
            with self._reading(name) as key, progress.transferring(self.read_threads * len(view)):
                found = self._client.store.get_range(key, start=offset, end=offset + len(view))
        except OSError as error:
            if error.errno != errno.ERANGE:
                raise
            return 0
        view[: len(found)] = memoryview(found)
        return len(found)

    @contextlib.contextmanager
    def create(self, name: str, size: int | None = None, *, flush: bool = True) -> Iterator[Sink]:
        upload = Upload(self._client, self._key(name), size)
        try:
            yield upload
            upload.finish()
        finally:
            upload.abandon()

    @contextlib.contextmanager
    def replace(self, name: str, size: int | None = None) -> Iterator[Sink]:
        with self._client.paced(self._key(name)), self.create(name, size) as sink:
            yield sink

    def copy(self, source: str, target: str) -> None:
        """Within the bucket, with no bytes sent. S3 refuses it for an object of over 5 GB."""
        old, new, size = self._key(source), self._key(target), self.stat(source).size
        progress.proceed()
        with self._client.paced(new), self._client.request(), progress.transferring(size):
            self._client.store_for_uploads.copy(old, new)

    def delete(self, name: str, *, flush: bool = False) -> None:
        if flush and self._client.is_in_doubt(self._key(name)):
            # It could not be gone for good. Refusing keeps the data of an index that may yet come.
            raise failure(
                errno.EAGAIN, "An upload of it got no answer, and may yet arrive", "Try later."
            )
        with contextlib.suppress(FileNotFoundError), self._client.request(of_file=True):
            self._client.store.delete(self._key(name))

    def remove_folder(self, name: str) -> None:
        pass

    def now(self) -> float:
        write_bytes(self, marker := leftover_name(), b"")
        try:
            return self.stat(marker).modified
        finally:
            self.delete(marker)

    def free_space(self) -> int | None:
        return None

    def holders(self, name: str) -> tuple[str, ...]:
        return ()


def _entry(found: Any) -> FileInfo:
    return FileInfo(found["size"], found["last_modified"].timestamp())
