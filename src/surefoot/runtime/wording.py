"""Wording shared by every message."""

import re
from collections.abc import Sequence

from surefoot.errors import redacted


def printable(text: object) -> str:
    """Spells out control characters, so that a name from a file cannot drive a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in redacted(str(text)))


def quoted(text: object) -> str:
    """Like `repr`, but a Windows path keeps its single backslashes."""
    return f"'{printable(text)}'"


def byte_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.95:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: Sequence[str], most: int = 3) -> str:
    more = f" and {len(names) - most:,} more" * (len(names) > most)
    return ", ".join(map(quoted, names[:most])) + more


def natural(text: str) -> tuple[str, str]:
    """A key that puts layer 10 after layer 9."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), text), text


def cause(error: BaseException) -> str:
    """An error's own words, without the number and the path that `OSError` adds to them."""
    return printable(getattr(error, "strerror", None) or str(error) or type(error).__name__)


def remedy(error: BaseException, otherwise: str) -> str:
    """What to do about an error, where the store that raised it knows."""
    return str(getattr(error, "remedy", otherwise))
