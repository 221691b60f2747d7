"""The names of a bundle's index and data files. Our format and TensorFlow's V2 are bundles."""

from __future__ import annotations

import re

from surefoot.formats.base import Listing

INDEX, META, DATA = ".index", ".meta", ".data-"
PENDING = ".pending"  # This mark stands from before a save until the pruning after it has ended.

_MEMBER = re.compile(r"(.+)(\.index|\.pending|\.meta|\.data-\d{5}-of-\d{5})", re.ASCII)


def data_file(prefix: str, shard: int, count: int) -> str:
    return f"{prefix}{DATA}{shard:05d}-of-{count:05d}"


def split(file: str) -> tuple[str, str]:
    """The prefix and the suffix of a file of a bundle; otherwise the name and nothing."""
    match = _MEMBER.fullmatch(file)
    return (match[1], match[2]) if match else (file, "")


def members(listing: Listing) -> dict[str, list[str]]:
    """The listed files that are named like part of a bundle, by prefix."""
    found: dict[str, list[str]] = {}
    for match in filter(None, map(_MEMBER.fullmatch, listing.files)):
        found.setdefault(match[1], []).append(match[0])
    return found
