"""What protection tells the user: warnings as they arise, and a summary at the end."""

import logging
import os
from collections.abc import Callable

from surefoot._logging import log
from surefoot._text import quoted
from surefoot.protection import launcher
from surefoot.storage import local, staging
from surefoot.storage.files import Files

_SHOWN = 5  # Also the number of files whose holders are looked up, which is slow.

_said: set[str] = set()
_averted: dict[str, None] = {}
_held: dict[str, tuple[str, ...]] = {}


def warn_only() -> bool:
    return os.environ.get(launcher.VARIABLE) == "warn"


def warn(message: str) -> None:
    """Says it once."""
    if message not in _said:
        _said.add(message)
        _say(logging.WARNING, message)


def error(message: str) -> None:
    _say(logging.ERROR, message)


def _say(level: int, message: str) -> None:
    log.log(level, "surefoot: %s", message)


def stop(message: str, kind: Callable[[str], BaseException]) -> None:
    if not warn_only():
        raise kind(f"{message} (`surefoot run --warn-only` carries on regardless.)") from None
    warn(message)


def averted(what: str) -> None:
    _averted[what] = None


def held(path: str) -> None:
    """Notes who has a file while they still do."""
    shown = os.sep.join(part for part in path.split(os.sep) if not staging.NAME.fullmatch(part))
    if shown not in _held and not staging.is_private(os.path.basename(path)):
        _held[shown] = Files(local.SYSTEM).holders(path) if len(_held) < _SHOWN else ()


def holder(path: str) -> str:
    return _named(Files(local.SYSTEM).holders(path))


def _named(holders: tuple[str, ...]) -> str:
    return ", ".join(map(quoted, holders)) or "another process"


def summarize() -> None:
    lines = [*_averted]
    lines += [f"Worked around {quoted(path)}, held by {_named(by)}." for path, by in _held.items()]
    if len(lines) > _SHOWN + 1:
        lines[_SHOWN:] = [f"And {len(lines) - _SHOWN} more."]
    if lines:
        _say(logging.WARNING, "\n  ".join(["what was averted in this run:", *lines]))
    forget()


def forget() -> None:
    _averted.clear()
    _held.clear()
