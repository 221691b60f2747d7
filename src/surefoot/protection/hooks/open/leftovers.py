"""What a killed process left in a folder, which is looked for when a file there is first opened."""

from __future__ import annotations

import contextlib
import os

from surefoot.protection import destinations, disposal
from surefoot.protection.hooks.open import logs
from surefoot.protection.session import session
from surefoot.protection.stage import recovery
from surefoot.runtime.wording import quoted
from surefoot.storage import drafts, local, private_names

_FEW_NAMES = 1000

# Whether a file may have an earlier version aside, by its folder as the script spells it.
_visited: dict[str, bool] = {}
# The drafts of dead writers, by their folder, until the script first saves there.
_found: dict[str, list[drafts.Draft]] = {}
# Those that may be of use, by the file that each was for, until the script saves that again.
_kept: dict[str, list[drafts.Draft]] = {}


def visit(name: str) -> bool:
    """False in a large folder with nothing aside, so that reading a data set costs no more."""
    if (folder := _folder_of(name)) not in _visited:
        _visited[folder] = True
        with contextlib.suppress(OSError, ValueError):  # `open` reports a folder that is unusable.
            names = find(whole := destinations.absolute(folder or "."))
            _visited[folder] = len(names) < _FEW_NAMES or disposal.ASIDE in names
            if any(private_names.PRIVATE in each for each in names):
                recovery.recover(whole)
    return _visited[folder]


def may_be_aside(name: str) -> bool:
    """What is written through a link has its earlier version in another folder."""
    has_aside = os.access(_folder_of(name) + disposal.ASIDE, os.F_OK)
    return has_aside or os.path.islink(name)


def _folder_of(name: str) -> str:
    return name[: max(name.rfind("/"), name.rfind(os.sep)) + 1]


def find(folder: str) -> list[str]:
    """One bare listing, which it returns: a data set may have a folder for each sample."""
    names = local.SYSTEM.names(folder)
    for draft in drafts.among(folder, names):
        if draft.is_writer_alive() is False and not draft.is_kept:
            if draft.offset is None:
                _found.setdefault(folder, []).append(draft)
            else:
                logs.adopt(draft)
    return names


def settle(path: str) -> None:
    """The script is about to save `path`. A reader settles nothing."""
    for draft in _found.pop(os.path.dirname(path), ()):
        if recovery.first_record(draft.path).is_useless:
            disposal.delete_own(draft.path)
        elif draft.target:
            _kept.setdefault(draft.target, []).append(draft)
        if drafts.status(draft.path) and draft.target != path:
            session.report.warn(
                f"A process was killed while it had a file open. What it had written is at "
                f"{quoted(draft.path)}, and `surefoot repair` gives that a name."
            )
    for draft in _kept.pop(path, ()):
        with contextlib.suppress(OSError):  # Another rank may have been quicker.
            where = disposal.set_aside(path, disposal.UNFINISHED, source=draft.path)
            session.report.warn(
                f"A process was killed while it wrote {quoted(path)}. What it had written is at "
                f"{quoted(where)}, until that file is next saved in full."
            )
