"""What a killed process left in a folder, which is looked for when a file there is first opened."""

import contextlib

from surefoot._text import quoted
from surefoot.protection.hooks.open import logs
from surefoot.protection.session import session
from surefoot.protection.stage import recovery
from surefoot.storage import drafts

# A draft that grew for so long was hardly one save. It may be a log that was never flushed.
_LONGEST_SAVE_SECONDS = 300.0


def tidy(folder: str, *, recover: bool = True) -> None:
    with contextlib.suppress(OSError):  # `open` itself reports a folder that cannot be used.
        if not (names := drafts.private_names(folder)):
            return
        for draft in drafts.abandoned(folder, names):
            if draft.label == "draft":
                _clear_away(draft)
            else:
                logs.adopt(draft)
        if recover:
            recovery.recover(folder)


def _clear_away(draft: drafts.Draft) -> None:
    entry = session.disk.find(draft.path)
    if entry and entry.size and entry.modified - draft.begun > _LONGEST_SAVE_SECONDS:
        session.report.warn(
            f"An earlier process was killed while it had a file open. What it had written is at "
            f"{quoted(keep(draft.path))}. Delete that if you do not need it."
        )
    else:
        session.disk.delete_leftover(draft.path)


def keep(draft: str) -> str:
    """Gives a draft a name that nothing clears away, and returns where it is."""
    try:
        session.disk.rename(draft, f"{draft}.kept")
    except OSError:
        return draft
    return f"{draft}.kept"
