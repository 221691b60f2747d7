"""The hidden names that Surefoot gives its stages, its unfinished files and its deleted files."""

from __future__ import annotations

import os
import re
import zlib

PRIVATE = ".surefoot-"
SEAL = ".surefoot-seal"  # the one such name that is published with a set
STAGE = re.compile(r"\.surefoot-[0-9a-f]{8}")  # the name of a stage's folder
STAGED = ".surefoot-new"  # ends the name of a file until it is whole
DELETED = ".surefoot-old"  # ends the name of a file that is only waiting to be removed
_NAME_KEPT = 50  # characters of a name that go into its staged file's
_LEFTOVER = re.compile(
    rf"\.(?:(?P<target>.+)\.[0-9a-f]{{8}}{re.escape(STAGED)}|[0-9a-f]{{8}}{re.escape(DELETED)})"
)


def is_leftover(name: str, *, of: str) -> bool:
    """Whether an interrupted `delete`, or an interrupted `replace` of `of`, left this name."""
    match = _LEFTOVER.fullmatch(name)
    return match is not None and match["target"] in (None, _shortened(of))


def _shortened(name: str) -> str:
    """Short enough to be added to, and still its own: the names of shards differ at their ends."""
    digest = zlib.crc32(name.encode("utf-8", "replace"))
    return name if len(name) <= _NAME_KEPT else f"{name[: _NAME_KEPT - 8]}{digest:08x}"


def staged_name(name: str) -> str:
    """A new, hidden name for what is to become `name`."""
    return f".{_shortened(name)}.{os.urandom(4).hex()}{STAGED}"


def leftover_name() -> str:
    return f".{os.urandom(4).hex()}{DELETED}"


def is_private(name: str) -> bool:
    return any(part.startswith(".") and PRIVATE in part for part in name.split("/"))
