"""Chooses among sets: the one to load, and those that count towards a limit."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from surefoot.codec.seal import SEAL
from surefoot.errors import DamagedError, SurefootError
from surefoot.protection import destinations, launcher, outage
from surefoot.protection.session import session
from surefoot.protection.sets import begin
from surefoot.protection.sets.ranks import ALONE, Workers
from surefoot.runtime.wording import natural, quoted
from surefoot.storage import patterns, retry
from surefoot.storage.local import LocalStore

if TYPE_CHECKING:
    from surefoot.protection.sets.verify import Fault


def existing(folder: Any) -> LocalStore | None:
    text = destinations.local_text(folder)
    store = session.disk.child(destinations.absolute(text)) if text else None
    try:
        return store if store and store.is_folder("") else None
    except OSError as error:
        if retry.is_refusal(error):
            return None  # The library will say so, unless it takes the name for something else.
        raise


def _check(folder: Any, workers: Workers, **need: Any) -> tuple[Any, Fault | None]:
    """What to give the library in place of `folder`, or what is wrong with it."""
    if not any(workers.leaders(lambda: bool(outage.outlast(folder, lambda: existing(folder))))):
        return folder, None
    from surefoot.protection.sets import verify

    store = session.disk.child(destinations.absolute(os.fsdecode(folder)))
    found = verify.check(store, verify.Need(**need), workers)
    if isinstance(found, verify.Fault):
        return folder, found
    return folder if found is store else found.locate(), None


def readable(folder: Any) -> Any:
    """What to give a library in place of `folder`: as a rule, that itself. It verifies nothing."""
    if begin.open_at(folder) or not (store := existing(folder)):
        return folder
    from surefoot.protection.sets import verify

    return folder if (found := verify.locate(store)) is store else found.locate()


def newest(folders: Sequence[Any], *, workers: Workers = ALONE, **need: Any) -> Any:
    """The last of `folders` that verifies, with a warning for each that is passed over.

    None if no save ever finished. Raises `DamagedError` if some did, and none verifies. `need` has
    the fields of `verify.Need`. To load the folder, pass it to `require`, which rereads nothing.
    """
    found, faults = _newest(folders, workers, need)
    damage = [fault.error for fault in faults if fault.kind == "damaged"]
    if found is None and damage:
        raise DamagedError(
            "\n".join(["No checkpoint verifies.", *map(str, damage)]),
            path=damage[0].path,
            remedy="To start over, move them away or use another folder.",
        )
    instead = "There is no earlier one." if found is None else f"Taking {quoted(found)}."
    for fault in faults if workers.leads else ():
        session.report.warn(f"Passing over a checkpoint. {fault.error} {instead}")
    return found


def _newest(
    folders: Sequence[Any], workers: Workers, need: dict[str, Any]
) -> tuple[Any, list[Fault]]:
    from surefoot.catalog.scan import Catalog
    from surefoot.protection.sets.verify import Fault

    # Nodes with their own disks may each have other folders, and a set counts only if all have it.
    first, *others = workers.leaders(lambda: list(folders)) or [[]]
    faults: list[Fault] = []

    def check(folder: Any) -> None:
        if fault := _check(folder, workers, **need)[1]:
            faults.append(fault)
            raise fault.error

    shared = [folder for folder in first if all(folder in theirs for theirs in others)]
    for folder in () if shared else first:
        reason = f"{quoted(folder)} is missing on another node."
        faults.append(Fault("damaged", DamagedError(reason, path=os.fspath(folder))))
    found, _ = Catalog.newest_among(shared, check)
    return found and found[0], faults


def require(folder: Any, *, workers: Workers = ALONE, **need: Any) -> Any:
    """Like `readable`, once the set has verified. A folder that is absent is left to the library.

    Raises `DamagedError`, which names the newest good one beside it. `--warn-only` only warns.
    """
    if begin.open_at(folder):
        return folder
    where, fault = _check(folder, workers, **need)
    if not fault:
        return where
    error = fault.error
    if launcher.warn_only():
        session.report.warn(f"{error.reason} It is taken as it is.")
        return folder
    good, _ = _newest(_named_like(folder), workers, need)
    other = "" if good is None else f"The newest checkpoint that verifies is {quoted(good)}. "
    raise DamagedError(error.reason, path=error.path, remedy=f"{other}{error.remedy}".strip())


def _named_like(folder: Any) -> list[str]:
    """The folders beside `folder` whose names differ from its own only in their numbers."""
    parent, name = os.path.split(os.path.normpath(os.fsdecode(folder)))
    like = re.compile("[0-9]+".join(map(re.escape, re.split("[0-9]+", name))))
    with contextlib.suppress(OSError):  # They are only for a message.
        names = filter(like.fullmatch, session.disk.names(destinations.absolute(parent or ".")))
        return [os.path.join(parent, each) for each in sorted(names, key=natural) if each != name]
    return []


def seal_places(path: str) -> list[tuple[str, str]]:
    """The folders whose seal may cover a file, each with the file's name there.

    A pipeline's models and named adapters lie one folder below their seal.
    """
    folder, name = os.path.split(path)
    above, between = os.path.split(folder)
    return [(folder, name), (above, f"{between}/{name}")]


def require_file(path: Any) -> None:
    """For a loader of one file. Raises `DamagedError` if a seal covers it, and it differs."""
    if not (text := destinations.local_text(path)):
        return
    places = seal_places(destinations.absolute(text))
    try:
        if any(session.disk.find(os.path.join(folder, SEAL)) for folder, _ in places):
            from surefoot.protection.sets import verify

            verify.check_file(places)
    except DamagedError as error:
        session.report.stop(error)
    except OSError as error:
        if not retry.is_refusal(error):
            raise


def is_verified(path: Any) -> bool:
    """Whether the check of a set has covered this file, which has not changed since."""
    if not (session.verified_files and (text := destinations.local_text(path))):
        return False
    folder, name = os.path.split(destinations.absolute(text))
    store = session.disk.child(folder)
    known = session.verified_files.get((store.identity(), name))
    return known is not None and known == store.find(name)


def _fault(folder: Any, **need: Any) -> Fault | None:
    """It does not wait, and does not read what this process has sealed."""
    with outage.never_waiting():
        store, sealed = existing(folder), session.sealed.get(begin.real_path(folder) or "")
        if store and sealed and sealed == patterns.matching(store, begin.EVERYTHING):
            return None
        return _check(folder, ALONE, **need)[1]


def whole(folders: Sequence[Any], **need: Any) -> list[Any]:
    """Those of `folders` that count towards a limit. One that cannot be read just now does not."""

    def counts(folder: Any) -> bool:
        try:
            fault = _fault(folder, **need)
        except (OSError, SurefootError):
            return False
        if fault and fault.kind == "damaged":
            session.report.warn(f"{fault.error.reason} It does not count towards the limit.")
        return not fault

    return list(filter(counts, folders))


def is_broken(folder: Any, **need: Any) -> bool:
    """Whether it is known to be damaged or unfinished, and so not merely unreadable just now."""
    try:
        return _fault(folder, **need) is not None
    except (OSError, SurefootError):
        return False
