"""Puts a script's failed save on a local disk, for the next protected run to take back in.

A rescued save is a sealed set that holds what the destination's folder would have gained. Its note
is written last, and says how the process last saw the destination. The save is moved in only while
that still holds. Otherwise it stays, until a later rescue for the same path takes its place.

If the storage is out, the script must already have saved or loaded in that folder, or nothing is
known of the destination. A lone file is moved in only if the script used no other checkpoint and
none lies beside it: a rescued model would not match an older optimizer.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from surefoot.codec.seal import SEAL
from surefoot.errors import SaveError, SurefootError
from surefoot.protection import destinations, disposal, failures, outage, sets
from surefoot.protection.session import session
from surefoot.protection.stage import recovery, transaction
from surefoot.runtime.logging import log
from surefoot.runtime.wording import cause, quoted
from surefoot.storage import locks, outages, private_names, processes, rescue
from surefoot.storage.patterns import matching
from surefoot.storage.protocol import read_bytes

_FOLDER = "script-"  # starts the name of one save's folder, in its destination's
_NOTE = ".surefoot-rescued"
_LARGEST_NOTE = 64 << 20
_SAMPLE = 1 << 14  # bytes at each end of a file
_numbers = itertools.count(1)


class _Note(NamedTuple):
    name: str  # of the file, prefix or folder that the script saved
    patterns: list[str] | None  # for a set
    writer: dict[str, object]
    directory: str  # the script's working directory
    number: int = 0  # counts the writer's rescues; the notes of earlier releases end before it
    obstacle: str | None = "the release that rescued it kept no record of that folder"
    files: dict[str, list[float]] | None = None  # the fingerprints that must still hold
    beside: Sequence[str] = ()  # the names that the folder was seen to hold


def note_use(path: str, *, is_save: bool = True) -> None:
    """Looks at a checkpoint that was just saved or loaded, since an outage leaves no chance to."""
    seen, (folder, name) = session.seen, os.path.split(path)
    # One of several lone files is never moved in, and a data set may have millions.
    if (path in seen and not is_save) or (len(seen) > 2 and os.path.isfile(path)):
        return
    seen.pop(path, None)
    _count(path)
    with contextlib.suppress(OSError), outages.Waiter(path, 0).watching():
        disk, names = session.disk, [name]
        if not (info := disk.find(path)) or info.is_folder:
            session.seen_beside[folder] = beside = disk.names(folder)
            inside = disk.list(path).items() if info else ()
            names = [f"{name}/{each}" for each, entry in inside if not entry.is_folder]
            names += [each for each in beside if not info and each.startswith(name + ".")]
        kept = (each for each in names if each.endswith(SEAL) or not private_names.is_private(each))
        seen[path] = {each: _fingerprint(folder, each) for each in kept}


def _count(path: str) -> None:
    """A lone file that was rescued earlier is no longer the script's only checkpoint."""
    session.seen.setdefault(path, None)
    for other, kept in list(session.rescued.items()):
        is_lone = os.path.isfile(os.path.join(kept, os.path.basename(other)))
        if is_lone and (note := _read_note(kept)) and not note.obstacle:
            with contextlib.suppress(OSError):
                _write_note(kept, note._replace(obstacle=_other_checkpoint(other)))


def _other_checkpoint(path: str) -> str | None:
    # A search of its folder for the latest checkpoint is no use of another.
    others = [each for each in list(session.seen) if each not in (path, os.path.dirname(path))]
    return (
        f"the script also used {quoted(others[0])}, and the two may not match" if others else None
    )


def _fingerprint(folder: str, name: str) -> list[float]:
    """An equal size and time prove little, so the ends of a file are read too.

    An archive, an index and a seal keep their checksums there. A set's seal speaks for its files.
    """
    disk = session.disk
    if not (info := disk.find(path := disk.join(folder, name))):
        return []
    if not info.size or ("/" in name and not name.endswith(SEAL)):  # A pipe has no size.
        return [info.size, info.modified]
    count = min(info.size, _SAMPLE)
    ends = (read_bytes(disk, path, start, count) for start in {0, info.size - count})
    return [info.size, info.modified, *sorted(map(zlib.crc32, ends))]


def _note_for(path: str, patterns: Sequence[str] | None, *, is_lone: bool) -> _Note:
    seen, (folder, name) = dict(session.seen), os.path.split(path)
    files, beside = seen.get(path), [name]
    if not is_lone:
        # A new name proves nothing by being absent, so the last one that was there must stand too.
        used = [each for used, each in seen.items() if os.path.dirname(used) == folder]
        last = next(filter(None, reversed(used)), {})
        is_seen = folder in session.seen_beside and None not in used[-1:]
        files = {**last, **(files or {})} if is_seen else None
        beside = session.seen_beside.get(folder, [])
    obstacle = _other_checkpoint(path) if is_lone else None
    if files is None and not obstacle:
        obstacle = "the script had not seen what was there"
    wanted = None if patterns is None else list(patterns)
    who = processes.identity(), os.getcwd()
    return _Note(name, wanted, *who, next(_numbers), obstacle, files, beside)


def put_aside(
    path: str, write: Callable[[str], object], patterns: Sequence[str] | None
) -> str | None:
    """Has `write` save to a local path in place of `path`, and returns that. None if it fails."""
    (destination, name), kept = os.path.split(path), None
    try:
        with outage.never_waiting():
            saves = rescue.make(destination)
            earlier = [each for each, note in _notes_in(saves) if _is_superseded(note, name)]
            if not earlier and rescue.is_crowded(saves):
                raise SurefootError("Rescued saves take half of that disk's room already")
            kept = os.path.join(saves, _FOLDER + os.urandom(4).hex())
            with sets.writing(kept, None):
                write(copy := os.path.join(kept, name))
            _write_note(kept, _note_for(path, patterns, is_lone=os.path.isfile(copy)))
    except BaseException as error:
        if kept:
            _discard(kept, destination)
        if not isinstance(error, Exception):
            raise
        log.info("Could not rescue %s: %s.", quoted(path), cause(error))
        return None
    for each in earlier:
        _discard(each, destination)
    _count(path)
    session.rescued[path] = kept
    return copy


def _is_superseded(note: _Note, name: str) -> bool:
    """Another live process answers for its own, and what an earlier release rescued never goes."""
    is_others = processes.is_alive(note.writer) and note.writer != processes.identity()
    return note.name == name and bool(note.number) and not is_others


def telling(error: SaveError, where: str) -> SaveError:
    """The same error, saying where the save was rescued to."""
    kept = os.path.dirname(where)
    outcome = "The next protected run on this machine takes it in, if that folder has not changed."
    if (note := _read_note(kept)) and note.obstacle:
        outcome = f"It stays there, since {note.obstacle}. {_how_to_take(kept, error.path)}"
    advice = f"{error.remedy} The save was rescued to {quoted(where)}. {outcome}"
    told = SaveError(error.reason, path=error.path, remedy=advice.lstrip())
    told.errno, told.rescued = error.errno, where
    return failures.also(told, error)


def _how_to_take(kept: str, path: str | None) -> str:
    return (
        f"To go on from it, copy what is in {quoted(kept)}, without the hidden files, to the "
        f"folder of {quoted(path or '')}. Delete the first folder once you no longer need it."
    )


def forget(path: str) -> None:
    """Deletes this process's rescued save for `path`, now that a later one has arrived there."""
    if kept := session.rescued.pop(path, None):
        _discard(kept, os.path.dirname(path))


def _discard(kept: str, destination: str) -> None:
    if disposal.delete_own(os.path.join(kept, _NOTE)):
        disposal.delete_own(kept)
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
    if not (saves := rescue.find(destination)):
        return
    with locks.held(saves):  # All the ranks of a job start at once.
        ended = [each for each in _notes_in(saves) if not processes.is_alive(each[1].writer)]
        # The latest goes first. Once it is in, the folder is no longer as the others saw it.
        for kept, note in sorted(ended, key=lambda each: -each[1].number):
            path = os.path.join(destination, note.name)
            if not (why := note.obstacle or _try_moving_in(kept, note, destination)):
                _discard(kept, destination)
                session.report.warn(f"{quoted(path)} was rescued by an earlier run, and is back.")
            elif is_in_use or note.directory == os.getcwd():
                session.report.warn(
                    f"A save of {quoted(path)} was rescued to "
                    f"{quoted(os.path.join(kept, note.name))}, and is left there, since {why}. "
                    + _how_to_take(kept, path)
                )


def _notes_in(saves: str) -> list[tuple[str, _Note]]:
    folders = (os.path.join(saves, name) for name in session.disk.names(saves))
    return [(kept, note) for kept in folders if (note := _read_note(kept))]


def _write_note(kept: str, note: _Note) -> None:
    with session.disk.child(kept).replace(_NOTE) as sink:
        sink.write(json.dumps(note._asdict()).encode())


def _read_note(kept: str) -> _Note | None:
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError, RecursionError):
        fields = json.loads(session.disk.read(os.path.join(kept, _NOTE), _LARGEST_NOTE))
        return _Note(**{key: value for key, value in fields.items() if key in _Note._fields})
    return None


def _try_moving_in(kept: str, note: _Note, destination: str) -> str | None:
    """Returns why the save stays, if it does."""
    from surefoot.formats import seals

    store = session.disk.child(kept)
    try:
        if not (seal := seals.in_force(store)):
            raise SurefootError("Its seal is missing")
        if why := _change(note, destination, list(seal.files)):
            return why
        seals.verify(store, seal)
        _move_in(kept, note, destination, list(seal.files))
    except (OSError, SurefootError) as error:
        if outages.is_outage(error):
            raise
        return f"it could not be moved in: {getattr(error, 'reason', cause(error)).rstrip('.')}"
    return None


def _change(note: _Note, destination: str, rescued: list[str]) -> str | None:
    """How the destination differs from what the process last saw."""
    from surefoot.formats.foreign import SUFFIXES, VAGUE_SUFFIXES

    disk, seen = session.disk, note.files or {}
    if not disk.is_folder(destination):
        return "its folder is gone"
    recovery.recover(destination, again=True)
    for name, fingerprint in seen.items():
        if (now := _fingerprint(destination, name)) != fingerprint:
            return f"{quoted(name)} {'has changed' if now else 'is gone'}"
    replaced = [name for name in rescued if disk.find(disk.join(destination, name))]
    if disk.is_folder(path := os.path.join(destination, note.name)):
        inside = matching(disk.child(path), note.patterns or sets.EVERYTHING)
        replaced += [f"{note.name}/{name}" for name in inside]
    # Another checkpoint may be later work, or belong with the one that is there. A log is neither.
    own = os.path.splitext(note.name)[1] if note.name in rescued else ""
    suffixes = (*SUFFIXES, *VAGUE_SUFFIXES, own or ".index")
    others = [
        name
        for name in sorted(set(disk.all_names(destination)).difference(note.beside))
        if not private_names.is_private(name)
        if name.endswith(suffixes)
        or (note.name not in rescued and disk.is_folder(disk.join(destination, name)))
    ]
    unseen = [name for name in [*replaced, *others] if name not in seen]
    return f"the script had not seen {quoted(unseen[0])}" if unseen else None


def _move_in(kept: str, note: _Note, destination: str, rescued: list[str]) -> None:
    disk, path = session.disk, os.path.join(destination, note.name)
    if disk.is_read_only(path):
        raise SurefootError(f"{quoted(path)} is read-only")
    if note.patterns is not None:
        with sets.writing(path, None, files=note.patterns):
            for name in rescued:
                # The set has moved the earlier save's files away, so this one is no part of it.
                if disk.find(target := disk.join(destination, name)):
                    where = quoted(disposal.set_aside(target, disposal.KEPT))
                    session.report.warn(f"A rescued save replaces a file, which is now at {where}.")
                disk.copy(disk.join(kept, name), target)
        return
    if disk.is_link(path):
        path = destinations.absolute(os.path.realpath(path))
    with transaction.staged(path) as stage:
        for name in rescued:
            renamed = stage.subject + name[len(note.name) :] if name.startswith(note.name) else name
            disk.copy(disk.join(kept, name), stage.staged(renamed))
    if note.name + ".index" in rescued:
        _name_as_latest(destination, note.name)


def _name_as_latest(destination: str, prefix: str) -> None:
    """TensorFlow would have updated its state file next. Without one, the listing decides."""
    from surefoot.codec import state_file
    from surefoot.formats.tensorflow import state

    store = session.disk.child(destination)
    if (said := state.read(store)).suits_tensorflow:
        earlier = dict.fromkeys(map(state_file.base_name, said.paths))
        state.write(store, [*(each for each in earlier if each != prefix), prefix])
