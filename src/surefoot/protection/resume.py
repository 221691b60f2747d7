"""`--resume`: which call to a trainer goes on from a checkpoint that it was not given."""

from __future__ import annotations

import os

from surefoot.protection import launcher
from surefoot.protection.session import session
from surefoot.runtime.wording import quoted


def is_first_call(folder: str, *, kind: str = "") -> bool:
    """Ask once for each call that trains into `folder`. Each `kind` of call counts for itself.

    A later call would find what the first has just saved, and a trial what another trial has.
    """
    if session.is_searching:
        if launcher.resumes():
            session.report.warn("A search has begun, so --resume resumes nothing from here on.")
        return False
    place = os.path.join(os.path.realpath(folder), kind)
    is_first = place not in session.trained_into
    session.trained_into.add(place)
    if not is_first and launcher.resumes():
        session.report.warn(
            f"The script trains into {quoted(folder)} a second time. --resume resumes only the "
            "first call, and after a restart may hand it this call's checkpoints. Give each stage "
            "or fold its own folder."
        )
    return is_first


def announce(found: str | None, folder: str) -> None:
    if found:
        session.report.warn(f"Resuming from {quoted(found)}.")
    else:
        session.report.warn(f"{quoted(folder)} has no checkpoint to resume from. Starting afresh.")
