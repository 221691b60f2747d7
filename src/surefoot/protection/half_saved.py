"""Has the error of a load name the half-saved folder that caused it."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from surefoot.errors import SurefootError
from surefoot.protection import failures
from surefoot.protection.session import session

# Scripts try many files that are not there, and most of those are worth no import and no listing.
_IN_A_NUMBERED_FOLDER = re.compile(r"[0-9]([/\\][^/\\]+){0,2}\Z")


@contextlib.contextmanager
def explaining(path: str) -> Iterator[None]:
    """The error stays an instance of its own class, with its `errno` and `filename`."""
    try:
        yield
    except Exception as error:
        if not (_IN_A_NUMBERED_FOLDER.search(path) and (told := _explained(path, error))):
            raise
        raise told.with_traceback(error.__traceback__) from error.__cause__


def _explained(path: str, error: Exception) -> Exception | None:
    from surefoot.catalog import step_folders

    try:
        found = step_folders.half_saved_around(session.disk.child(path))
    except (OSError, SurefootError):
        return None
    if not found or found.reason in str(error):  # One loader may call another.
        return None
    told = SurefootError(f"{error}\n{found.reason}", path=found.path, remedy=found.remedy)
    both = failures.also(told, error)
    if isinstance(error, OSError) and isinstance(both, OSError):
        both.errno, both.strerror, both.filename = error.errno, error.strerror, error.filename
    return both if isinstance(both, type(error)) else None
