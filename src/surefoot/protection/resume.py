"""`--resume`: which call to a trainer goes on from a checkpoint that it was not given."""

from __future__ import annotations

import os

from surefoot._text import quoted
from surefoot.protection.session import session


def is_first_call(folder: str) -> bool:
    """Ask once for each call that trains into `folder`.

    A later call would find what the first has just saved, and a trial what another trial has.
    """
    if session.is_searching:
        return False
    place = os.path.realpath(folder)
    is_first = place not in session.trained_into
    session.trained_into.add(place)
    return is_first


def announce(found: str | None, folder: str) -> None:
    if found:
        session.report.warn(f"Resuming from {quoted(found)}.")
    else:
        session.report.warn(f"{quoted(folder)} has no checkpoint to resume from. Starting afresh.")
