"""Puts a script's failed save on a local disk, for the next protected run to take back in.

A rescued save is a sealed set that holds what the destination's folder would have gained. Its note
is written last, and says when it was made and what the folder was known to hold.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from surefoot._logging import log
from surefoot._text import cause, quoted
from surefoot.codec.seal import UNSEALED
from surefoot.errors import SurefootError
from surefoot.protection import destinations, outage, sets
from surefoot.protection.destinations import series
from surefoot.protection.session import session
from surefoot.protection.stage import recovery, transaction
from surefoot.storage import locks, outages, processes, rescue

_FOLDER = "script-"  # starts the name of one save's folder, in its destination's
_NOTE = ".surefoot-rescued"
_DECLINED = ".surefoot-declined"  # says why the save stays, so that no later run decides anew
_LARGEST_NOTE = 1 << 20
_SAME_CLOCK_SECONDS = 2.0
_MOST_KNOWN = 20  # names in each folder


class _Note(NamedTuple):
    name: str  # of the file, prefix or folder that the script saved
    patterns: list[str] | None  # for a set
    known: list[str]  # what the script had saved or loaded beside it
    time: float
    writer: dict[str, object]
    directory: str  # the script's working directory
    followers: Sequence[str] = ()  # like `known`, of the files that were due to be saved next


def note_use(path: str, *, is_save: bool = True) -> None:
    """If nothing like this is there when a save is to be taken back, the folder was cleared."""
    folder, name = os.path.split(path)
    counts = session.used_names.setdefault(folder, {})
    if (key := series(name)) in counts or len(counts) < _MOST_KNOWN:
        counts[key] = counts.get(key, 0) + is_save


def _followers(destination: str, name: str) -> list[str]:
    """What the script has so far saved after each such save, as an optimizer after its model."""
    counts = session.used_names.get(destination, {})
    later = list(itertools.dropwhile(series(name).__ne__, counts))
    return [each for each in later[1:] if counts[each] == counts[later[0]]]


def put_aside(
    path: str, write: Callable[[str], object], patterns: Sequence[str] | None
) -> str | None:
    """Has `write` save to a local path in place of `path`, and returns that. None if it fails."""
    (destination, name), kept = os.path.split(path), None
    try:
        with outage.never_waiting():
            kept = os.path.join(rescue.make(destination), _FOLDER + os.urandom(4).hex())
            with sets.writing(kept, None):
                write(os.path.join(kept, name))
            known = sorted(session.used_names.get(destination, ()))
            wanted = None if patterns is None else list(patterns)
            who, followers = (processes.identity(), os.getcwd()), _followers(destination, name)
            note = _Note(name, wanted, known, time.time(), *who, followers)
            with session.disk.child(kept).replace(_NOTE) as sink:
                sink.write(json.dumps(note._asdict()).encode())
    except BaseException as error:
        if kept:
            _discard(kept, destination)
        if not isinstance(error, Exception):
            raise
        log.info("Could not rescue %s: %s.", quoted(path), cause(error))
        return None
    forget(path)
    session.rescued[destination, series(name)] = kept
    return os.path.join(kept, name)


def forget(path: str) -> None:
    """Deletes this process's rescued save that one to `path` has made needless."""
    destination, name = os.path.split(path)
    if kept := session.rescued.pop((destination, series(name)), None):
        _discard(kept, destination)


def _discard(kept: str, destination: str) -> None:
    with contextlib.suppress(OSError):
        session.disk.delete(os.path.join(kept, _NOTE))
        session.disk.remove_scratch(kept)
    rescue.remove_if_empty(destination)


def take_back_all() -> None:
    """A script may look for its checkpoint in ways that no hook sees, so this comes before it."""
    for destination, _ in rescue.find_all():
        # Storage that is out may be another project's, and is not waited for.
        with contextlib.suppress(OSError), outage.never_waiting():
            with outages.Waiter(destination, 0).watching():
                is_there = session.disk.answers(destination)
            if is_there:
                take_back(destination, is_in_use=False)


def take_back(destination: str, *, is_in_use: bool = True) -> None:
    """Raises for an outage. A save that stays is warned of only to a script that it may concern."""
    if not (folder := rescue.find(destination)):
        return
    with locks.held(folder):  # All the ranks of a job start at once.
        saves = [os.path.join(folder, n) for n in session.disk.names(folder)]
        notes = {kept: note for kept in saves if (note := _read_note(kept))}
        ended = [kept for kept, note in notes.items() if not processes.is_alive(note.writer)]
        # All are judged first, since one that has been moved in looks like later work.
        rescued = {series(note.name) for note in notes.values()}
        verdicts = {kept: _why_not(kept, notes[kept], destination, rescued) for kept in ended}
        for kept in sorted(ended, key=lambda kept: notes[kept].time):
            note = notes[kept]
            path, source = (os.path.join(each, note.name) for each in (destination, kept))
            if not (why := verdicts[kept] or _try_moving_in(kept, note, destination)):
                _discard(kept, destination)
                session.report.warn(f"{quoted(path)} was rescued by an earlier run, and is back.")
            elif is_in_use or note.directory == os.getcwd():
                session.report.warn(
                    f"A save of {quoted(path)} was rescued to {quoted(source)}, and is left there, "
                    f"since {why}. Copy it by hand, or delete {quoted(kept)}."
                )


def _read_note(kept: str) -> _Note | None:
    with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
        return _Note(**json.loads(session.disk.read(os.path.join(kept, _NOTE), _LARGEST_NOTE)))
    return None


def _why_not(kept: str, note: _Note, destination: str, rescued: set[str]) -> str | None:
    disk, declined = session.disk, os.path.join(kept, _DECLINED)
    if disk.find(declined):
        return disk.read(declined, _LARGEST_NOTE).decode(errors="replace")
    names = disk.names(destination)
    knows_any = any(series(name).startswith(tuple(note.known)) for name in names)
    if not disk.is_folder(destination) or (note.known and not knows_any):
        why = "its folder has been cleared"
    elif later := _later_save(kept, note, destination, names):
        why = f"{quoted(later)} was saved after it"
    elif lacking := set(note.followers) - rescued:
        why = f"it may belong with a file like {quoted(min(lacking))}, which was not saved"
    else:
        return None
    disk.write(declined, why.encode(errors="replace"), flush=True)
    return why


def _later_save(kept: str, note: _Note, destination: str, names: list[str]) -> str | None:
    """One that is named like the rescued one, or has its suffix."""
    disk, moment = session.disk, note.time
    with contextlib.suppress(OSError):  # The storage's clock dates its files.
        ahead = disk.now(destination) - time.time()
        moment += ahead if abs(ahead) > _SAME_CLOCK_SECONDS else 0
    if note.patterns is not None:
        sets.recover(os.path.join(destination, note.name))
    files = [name.partition("/") for name, is_folder in disk.walk(kept) if not is_folder]
    for top, _, rest in (each for each in files if not each[0].startswith(".surefoot-")):
        suffix = "" if rest else os.path.splitext(top)[1]
        for name in names:
            if series(name) == series(top) or (suffix and name.endswith(suffix)):
                path = os.path.join(destination, name)
                is_unfinished = rest and disk.find(os.path.join(path, UNSEALED))
                info = None if is_unfinished else disk.find(disk.join(path, rest))
                if info and info.modified > moment:
                    return name
    return None


def _try_moving_in(kept: str, note: _Note, destination: str) -> str | None:
    try:
        _move_in(kept, note, destination)
    except (OSError, SurefootError) as error:
        if outages.is_outage(error):
            raise
        return f"it could not be moved in: {getattr(error, 'reason', cause(error)).rstrip('.')}"
    return None


def _move_in(kept: str, note: _Note, destination: str) -> None:
    from surefoot.formats import seals

    disk, path = session.disk, os.path.join(destination, note.name)
    if not (seal := seals.in_force(disk.child(kept))):
        raise SurefootError("Its seal is missing")
    seals.verify(disk.child(kept), seal)
    if disk.is_read_only(path):
        raise SurefootError(f"{quoted(path)} is read-only")
    if note.patterns is not None:
        with sets.writing(path, None, files=note.patterns):
            for name in seal.files:
                disk.delete(disk.join(destination, name))
                disk.copy(disk.join(kept, name), disk.join(destination, name))
        return
    recovery.recover(destination)
    if disk.is_link(path):
        path = destinations.absolute(os.path.realpath(path))
    with transaction.staged(path) as stage:
        for name in seal.files:
            renamed = stage.subject + name[len(note.name) :] if name.startswith(note.name) else name
            disk.copy(disk.join(kept, name), stage.staged(renamed))
    if note.name + ".index" in seal.files:
        _name_as_latest(destination, note.name)


def _name_as_latest(destination: str, prefix: str) -> None:
    """TensorFlow would have updated its state file next. Without one, the listing decides."""
    from surefoot.codec import state_file
    from surefoot.formats.tensorflow import state

    store = session.disk.child(destination)
    if (said := state.read(store)).suits_tensorflow:
        earlier = dict.fromkeys(map(state_file.base_name, said.paths))
        state.write(store, [*(each for each in earlier if each != prefix), prefix])
