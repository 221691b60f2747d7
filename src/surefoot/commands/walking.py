"""Goes through folders, and tells record files from the rest."""

import collections
import contextlib
import os
import re
from collections.abc import Callable, Iterator

from surefoot.codec import framing
from surefoot.commands.inventory import Inventory
from surefoot.errors import DamagedError, SurefootError
from surefoot.records import streams
from surefoot.records.counts import counts_in
from surefoot.records.files import RecordFile
from surefoot.run import finding, names, reading
from surefoot.run.checkpoint import Location
from surefoot.run.folder import Folder
from surefoot.storage import Store, is_bucket, local, open_store, read_bytes

# Where TensorFlow writes a save before it merges the parts under the prefix.
TEMP_FOLDER = re.compile(r"(.+)_temp(?:_[0-9a-f]{32})?")

_RECORD_NAME = re.compile(r"\.tfrecords?(-\d+(-of-\d+)?)?(\.gz|\.z)?$|tfevents\.\d")
_LOOK = 1 << 20


def is_temp_folder(store: Store, name: str) -> bool:
    if not TEMP_FOLDER.fullmatch(name):
        return False
    with reading.explained(store, name):
        return all(file.startswith("part") for file in store.list(name))


def folders(store: Store, on_error: Callable[[str, SurefootError], None]) -> Iterator[Inventory]:
    """`store` and all below it, once each, but for hidden folders and TensorFlow's `_temp`.

    Links come last, so that a folder goes by its own name. One that leads above `store` is left.
    """
    waiting, top = collections.deque([store]), identity(store)
    seen: set[object] = set()
    files = local.LocalStore("", local.SYSTEM)
    while waiting:
        store = waiting.pop()
        if (real := identity(store)) in seen or (seen and top.startswith(real)):
            continue
        seen.add(real)
        try:
            inventory = Inventory(store)
            for name, entry in sorted(inventory.folder.entries.items(), reverse=True):
                if entry.is_folder and name[0] != "." and not is_temp_folder(store, name):
                    is_link = not is_bucket(store) and files.is_link(store.locate(name))
                    (waiting.appendleft if is_link else waiting.append)(store.child(name))
        except SurefootError as error:
            on_error(store.locate(), error)
        else:
            yield inventory


def identity(store: Store) -> str:
    """Equal for every spelling of a folder. Ends in a separator, so that it starts those below."""
    if is_bucket(store):
        return store.locate().rstrip("/") + "/"
    return os.path.join(os.path.normcase(os.path.realpath(store.locate())), "")


def resolve(path: str) -> Store | Location | RecordFile:
    """The folder, checkpoint or record file that a path means."""
    try:
        return finding.resolve(path)
    except DamagedError:
        store, name = open_store(path).parent()
        for file in record_files(Folder(store), only=name):
            return file
        raise


def record_files(folder: Folder, only: str | None = None) -> Iterator[RecordFile]:
    """Those that start with a record or are named like a record file; a file asked for by name
    also if its start is damaged and a record follows."""
    counts = counts_in(folder.entries)
    for name in sorted(folder.others) if only is None else filter(folder.has_file, [only]):
        if names.split(name)[1] or (name[0] == "." and only is None):
            continue
        size, count = folder.entries[name].size, min(counts.get(name, []), default=None)
        file = RecordFile(folder.store, name, size, count)
        if count or _RECORD_NAME.search(name) or _starts_with_record(file):
            yield file
        elif only:
            with reading.explained(folder.store, name):
                start = read_bytes(folder.store, name, 0, min(size, _LOOK))
            if framing.find_header(memoryview(start)) is not None:
                yield file


def _starts_with_record(file: RecordFile) -> bool:
    if file.size < framing.HEADER:
        return False
    with contextlib.suppress(SurefootError):  # Nothing shows that an unreadable file is one.
        stream, _ = streams.open_stream(RecordFile(file.store, file.name, file.size), 0, 4096)
        return framing.length_at(stream.peek(framing.HEADER)) is not None
    return False


def compression_of(file: RecordFile) -> str | None:
    with reading.explained(file.store, file.name):
        return framing.compression_of(read_bytes(file.store, file.name, 0, framing.HEADER))
