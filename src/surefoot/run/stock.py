"""Finds TensorFlow's own checkpoints in a folder."""

import ntpath
import os
import posixpath
import re

from surefoot.codec import state_file, table
from surefoot.codec.state_file import StateFile
from surefoot.errors import NotFoundError, PathError
from surefoot.run import names, reading
from surefoot.run.checkpoint import Location
from surefoot.run.folder import Folder
from surefoot.storage import Entry, Store, is_bucket, open_store, paths, read_bytes

# The last number in a name, unless it is a fraction, and so a score.
_COUNTER = re.compile(r"(?<![0-9])(?<![0-9]\.)[0-9]+(?=[^0-9]*$)")


def is_table(store: Store, file: str, size: int) -> bool:
    """Whether a file ends as an index or a V1 checkpoint does."""
    length = len(table.MAGIC)
    try:
        with reading.explained(store, file):
            return size >= length and read_bytes(store, file, size - length, length) == table.MAGIC
    except NotFoundError:
        return False


def _find(folder: Folder, state: StateFile | None) -> list[Location]:
    """Oldest first: by step, except that the state file's own order stands for what it lists.

    TensorFlow reuses names, so a high step may be left from an abandoned run.
    """
    listed = [*state.all, state.latest] if state else []
    rank = {names.stem(state_file.base_name(path)): n for n, path in enumerate(listed)}
    members = [names.split(file) for file in folder.others]
    with_data = {prefix for prefix, suffix in members if suffix.startswith(".data-")}
    found = {}
    for file, (prefix, suffix) in zip(folder.others, members, strict=True):
        size = folder.entries[file].size
        if suffix == names.INDEX:
            # Other programs write `.index` files too.
            if prefix in with_data or prefix in rank or is_table(folder.store, file, size):
                found[prefix] = Location(folder.store, prefix)
        elif not suffix and not file.startswith(".") and ".temp" not in file:
            pattern = names.v1_pattern(file)
            likely = "ckpt" in file or pattern != file or file in rank
            if likely and is_table(folder.store, file, size):
                found.setdefault(names.stem(pattern), Location(folder.store, pattern, is_v1=True))
    order = sorted(
        found, key=lambda stem: (rank.get(stem, -1), names.step_in(stem), _natural(stem))
    )
    return [found[stem] for stem in order]


def _natural(name: str) -> list[str]:
    """A sort key by which 9 comes before 10."""
    return [part.zfill(40) if part.isdigit() else part for part in re.split(r"([0-9]+)", name)]


def series(prefix: str) -> str:
    """What the checkpoints of one saver have in common: the prefix without its step."""
    return re.sub(r"-\d+(\.ckpt)?$", "", names.stem(prefix))


def in_order(folder: Folder, state: StateFile | None) -> list[Location]:
    """Oldest first. With no state file, names that differ in more than a number go by time."""
    found = _find(folder, state)
    if state is None:
        shapes = {each.prefix: _COUNTER.sub("", names.stem(each.prefix)) for each in found}
        times = {  # of the last of each shape
            shapes[each.prefix]: folder.entries.get(each.first_file, Entry(0, 0.0)).modified
            for each in found
        }
        found.sort(key=lambda each: times[shapes[each.prefix]])
    return found


def find_elsewhere(store: Store, path: str) -> Location | None:
    """The V2 checkpoint that a state file names in another folder, if it is there.

    A file's contents never send Surefoot to a bucket or to another host's share.
    """
    folder, base = posixpath.split(path.replace("\\", "/"))
    if not folder or paths.url_scheme(path) or folder.startswith("//"):
        return None
    if is_bucket(store):
        return None if ntpath.splitdrive(path)[0] else _find_below(store, folder, base)
    try:
        is_absolute = os.path.isabs(folder)
        there = open_store(folder if is_absolute else store.locate(folder))
        there.stat(base + names.INDEX)
    except (PathError, OSError, ValueError):
        return None
    return Location(there, base)


def _find_below(store: Store, folder: str, base: str) -> Location | None:
    steps = [step for step in folder.split("/") if step not in ("", ".")]
    if folder.startswith("/") or ".." in steps or not (folder + base).isprintable():
        return None
    there = store.child("/".join(steps))
    try:
        with reading.explained(there, base + names.INDEX):  # An outage does not mean it is lost.
            there.stat(base + names.INDEX)
    except NotFoundError:
        return None
    return Location(there, base)
