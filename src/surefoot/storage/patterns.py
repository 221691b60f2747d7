"""Picks one save's files out of a folder that it may share.

A pattern is matched level by level, as by a shell. `**` as its last level stands for all below.
"""

import posixpath
from collections.abc import Sequence
from fnmatch import fnmatchcase

from surefoot.storage import private_names
from surefoot.storage.protocol import FileInfo, Store


def below(patterns: Sequence[str], folder: str) -> list[str]:
    """The patterns as they apply within a folder, which may be several levels down."""
    for level in folder.split("/") if folder else ():
        parts = [pattern.partition("/") for pattern in patterns]
        inner = [rest for first, _, rest in parts if rest and fnmatchcase(level, first)]
        patterns = ["**"] if "**" in patterns else inner
    return list(patterns)


def named(patterns: Sequence[str]) -> list[str]:
    """Those that say something of a file's name, and so do not match everything."""
    return [pattern for pattern in patterns if pattern.strip("*/")]


def matches(patterns: Sequence[str], name: str) -> bool:
    folder, base = posixpath.split(name)
    return any(fnmatchcase(base, pattern) for pattern in below(patterns, folder))


def matching(store: Store, patterns: Sequence[str], folder: str = "") -> dict[str, FileInfo]:
    """Leaves out Surefoot's own files, and does not follow links to folders."""
    found = {}
    for base, info in store.list(folder).items():
        name = posixpath.join(folder, base)
        if private_names.is_private(base):
            continue
        if not info.is_folder:
            if matches(patterns, name):
                found[name] = info
        elif below(patterns, name) and not store.is_link(name):
            found.update(matching(store, patterns, name))
    return found
