"""The earlier names of `ranges`."""

from surefoot.formats.ranges import Range as Span
from surefoot.formats.ranges import chunks, fill, peek, read, verify

__all__ = ["Span", "chunks", "fill", "peek", "read", "verify"]
