"""Says whether a folder holds a whole set, and where that lies. It changes nothing there."""

from __future__ import annotations

import atexit
import os
import tempfile
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, TypeVar

from surefoot.codec.seal import SEAL, Seal, Unsealed
from surefoot.errors import DamagedError, NotFoundError, PathError, SurefootError
from surefoot.formats import FORMATS, folders, read_errors, sealed_files, seals
from surefoot.formats.base import Listing, Reference
from surefoot.formats.foreign import ForeignReader
from surefoot.formats.huggingface import PRETRAINED, WEIGHTS_ONLY
from surefoot.protection import disposal, outage
from surefoot.protection.session import session
from surefoot.protection.sets.ranks import Workers
from surefoot.protection.stage import recovery, transaction
from surefoot.runtime.wording import quoted, some
from surefoot.storage import FileInfo, file_kinds, patterns, private_names
from surefoot.storage.local import LocalStore

T = TypeVar("T")


class Fault(NamedTuple):
    kind: Literal["unfinished", "damaged"]  # What is unfinished never was a checkpoint.
    error: DamagedError


class Need(NamedTuple):
    """What a load asks of a set."""

    last: str = ""  # the file without which its save never finished
    reads: Callable[[str], bool] | None = None  # picks the files of a load that reads only some
    reading: bool = True  # False compares sizes only


class _Look(NamedTuple):
    """What a leader has found out without reading a tensor."""

    earlier: Unsealed | None  # the marker, if the set to load is the one before that save
    seal: Seal | None = None
    files: Mapping[str, FileInfo] = {}  # that the load needs
    fault: Fault | None = None


_views: dict[object, LocalStore] = {}


def locate(folder: LocalStore) -> LocalStore:
    """The folder itself, or a stand-in with links to where its newest whole version lies."""
    return _located(folder, _earlier(folder))


def _earlier(folder: LocalStore) -> Unsealed | None:
    recovery.readable(folder.locate())  # It finishes a save that is committed.
    marker = seals.unfinished_save(folder)
    with read_errors.explained(folder, ""):
        has_earlier = marker and marker.replaces and folder.is_real_folder(marker.previous)
    return marker if marker and has_earlier and not counts(folder, marker) else None


def _located(folder: LocalStore, marker: Unsealed | None) -> LocalStore:
    waiting = transaction.waiting_inside(folder.locate(), pin=True)
    if not (marker or waiting):
        return folder
    with read_errors.explained(folder, ""):
        own = patterns.named(marker.patterns) if marker else []
        names = [n for n in patterns.matching(folder, ["*"]) if not patterns.matches(own, n)]
        paths = {name: folder.locate(name) for name in (*names, SEAL)}
        for name in marker.before if marker else ():
            kept = f"{marker.previous}/{name}" if marker else name
            paths[name] = folder.locate(kept if folder.find(kept) else name)
        return _view(folder.parent()[1], paths if marker else paths | waiting)


def _view(name: str, paths: dict[str, str]) -> LocalStore:
    if (key := tuple(paths.items())) not in _views:
        atexit.register(disposal.delete_own, top := tempfile.mkdtemp(prefix="surefoot-"))
        (view := session.disk.child(os.path.join(top, name))).make_folders("")
        for each, path in paths.items():
            if session.disk.find(path):
                view.make_folders(view.folder_of(each))
                file_kinds.alias(path, view.locate(each))
        _views[key] = view
    return _views[key]


def counts(folder: LocalStore, marker: Unsealed) -> bool:
    """Whether every file that an unsealed save needs is there, and parses."""
    reference = _reference(folder)
    last = folders.names_in(reference)[-1] if reference else ""
    if not (reference and seals.has_last_files(folder, marker, last)):
        return False
    try:
        if stamps := _unverified(folder, _stamps(reference, folder)):
            _verify_by_format(reference)
            _note_verified(folder, stamps)
    except DamagedError:
        return False
    return True


def check(folder: LocalStore, need: Need, workers: Workers) -> LocalStore | Fault:
    """Where the set lies if it verifies. The ranks that share a disk share the reading.

    Raises `PathError` if the storage could not tell.
    """

    def each(work: Callable[[], T]) -> list[T]:
        return workers.each(lambda: outage.outlast(folder.locate(), work))

    looks = each(lambda: _look(folder, need) if workers.leads else None)
    if faults := [look.fault for look in looks if look and look.fault]:
        return faults[0]
    leaders = [rank for rank, look in enumerate(looks) if look] + [len(looks)]
    team = next(range(a, b) for a, b in zip(leaders, leaders[1:]) if workers.rank < b)
    look = looks[team.start] or _Look(None)
    if not need.reading:
        return folder

    def read_share() -> list[str]:
        where, seal = _located(folder, look.earlier), look.seal
        names = _share(look.files, len(team), workers.rank - team.start)
        return [name for name in names if seal and not _is_as_sealed(where, name, seal)]

    differing = each(read_share)
    suspects = [name for rank in team for name in differing[rank]]
    where = _located(folder, look.earlier)
    verdicts = each(lambda: _judge(where, need, look, suspects) if workers.leads else None)
    if fault := next(filter(None, verdicts), None):
        return fault
    _note_verified(where, look.files)
    return where


def _look(folder: LocalStore, need: Need) -> _Look:
    where = _located(folder, earlier := _earlier(folder))
    if earlier and need.reading:
        session.report.warn(
            f"The last save to {quoted(folder.locate())} has not finished, so the one before it is "
            "read. `surefoot repair` puts that back."
        )
    marker = seals.unfinished_save(where)
    if marker and not need.reads and not counts(where, marker):
        kind: Literal["unfinished", "damaged"] = "damaged" if marker.replaces else "unfinished"
        return _Look(None, fault=Fault(kind, seals.unfinished(where, marker)))
    seal = None if marker else seals.read_seal(where)
    with read_errors.explained(where, ""):
        if lack := _lack(where, need.last):
            return _Look(None, fault=Fault("damaged" if where.find(SEAL) else "unfinished", lack))
        if seal:
            names = list(filter(need.reads, seal.files)) if need.reads else list(seal.files)
            found = {name: info for name in names if (info := where.find(name))}
        else:
            found = _stamps(reference, where) if (reference := _reference(where, need)) else {}
    try:
        if seal and not _has_its_sizes(where, seal, names, found):
            seal = None
        if not seal and (reference := _reference(where, need)):
            _open_by_format(reference)
    except DamagedError as error:
        return _Look(None, fault=Fault("damaged", error))
    return _Look(earlier, seal, _unverified(where, found))


def _has_its_sizes(
    folder: LocalStore, seal: Seal, names: list[str], found: Mapping[str, FileInfo]
) -> bool:
    """False if the set has been saved again. Of the files that are gone, only weights matter."""
    gone = [name for name in names if name not in found]
    changed = _unverified(folder, found)
    resized = [name for name, info in changed.items() if info.size != seal.files[name].size]
    holds = seals.verify(folder, seal, [*filter(seals.is_weights, gone), *resized])
    if holds and gone:
        what = "only weights" if any(map(seals.is_training_state, gone)) else "fewer files"
        session.report.warn(
            f"{quoted(folder.locate())} has {what} now: {some(gone)} has been deleted from it."
        )
    return holds


def _share(stamps: Mapping[str, FileInfo], ranks: int, rank: int) -> list[str]:
    """Each file goes to the rank that has the least to read so far."""
    loads, own = [0] * ranks, []
    for name in sorted(stamps, key=lambda name: (-stamps[name].size, name)):
        least = loads.index(min(loads))
        loads[least] += stamps[name].size
        own += [name] * (least == rank)
    return own


def _is_as_sealed(folder: LocalStore, name: str, seal: Seal) -> bool:
    """A rank may not see what its leader does, so the leader has the last word on a no."""
    try:
        return sealed_files.matches(folder, name, seal.files[name])
    except OSError:
        return False


def _judge(folder: LocalStore, need: Need, look: _Look, suspects: list[str]) -> Fault | None:
    try:
        holds = look.seal and seals.verify(folder, look.seal, suspects)
        if not holds and look.files and (reference := _reference(folder, need)):
            _verify_by_format(reference)
    except DamagedError as error:
        return Fault("damaged", error)
    return None


def check_file(places: list[tuple[str, str]]) -> None:
    """Raises `DamagedError` if a seal in one of a file's `seal_places` shows it damaged."""
    for top, inner in places:
        folder = session.disk.child(top)
        if not (folder.find(SEAL) and (info := folder.find(inner))):
            continue
        seal = None if seals.unfinished_save(folder) else seals.read_seal(folder)
        if seal and inner in seal.files:
            seals.verify(folder, seal, _unverified(folder, {inner: info}))
            return _note_verified(folder, {inner: info})


def _unverified(folder: LocalStore, stamps: Mapping[str, FileInfo]) -> dict[str, FileInfo]:
    top, known = folder.identity(), session.verified_files
    return {name: info for name, info in stamps.items() if known.get((top, name)) != info}


def _note_verified(folder: LocalStore, stamps: Mapping[str, FileInfo]) -> None:
    top = folder.identity()
    session.verified_files.update({(top, name): info for name, info in stamps.items()})


def format_files(folder: LocalStore) -> list[str]:
    """The files that the folder's format takes for one save's."""
    return folders.names_in(reference) if (reference := _reference(folder)) else []


def _stamps(reference: Reference, folder: LocalStore) -> dict[str, FileInfo]:
    with read_errors.explained(folder, ""):
        return {name: info for name in folders.names_in(reference) if (info := folder.find(name))}


def _lack(folder: LocalStore, last: str) -> DamagedError | None:
    if folder.find(last) if last else not all(map(private_names.is_private, folder.names())):
        return None
    path, what = folder.locate(), f"it has no {quoted(last)}" if last else "it is empty"
    return DamagedError(f"{quoted(path)} is incomplete: {what}.", path=path)


def _reference(folder: LocalStore, need: Need | None = None) -> Reference | None:
    listing, (above, name) = Listing(folder), folder.parent()
    kinds = [each for each in FORMATS.values() if isinstance(each, folders.FolderFormat)]
    kinds = [PRETRAINED] if need and need.reads else kinds
    return next(filter(None, (kind.reference(above, name, listing) for kind in kinds)), None)


def _open_by_format(reference: Reference) -> None:
    def look(reader: ForeignReader) -> None:
        if reader.summary.kind.endswith(WEIGHTS_ONLY):
            path = quoted(reference.path)
            session.report.warn(f"{path} has only weights now: its optimizer has been deleted.")

    _by_format(reference, look)


def _verify_by_format(reference: Reference) -> None:
    _by_format(reference, lambda reader: reader.verify())


def _by_format(reference: Reference, use: Callable[[ForeignReader], None]) -> None:
    kind = reference.format
    assert isinstance(kind, folders.FolderFormat)
    try:
        read_errors.twice(lambda: use(kind.reader(reference)))
    except DamagedError as error:
        remedy = "To accept it as it is, name it outright under `surefoot run --warn-only`."
        raise DamagedError(error.reason, path=error.path, remedy=remedy) from None
    except (NotFoundError, PathError):
        raise
    except SurefootError:
        pass  # What Surefoot declines to read is not damaged, and its library may well load it.
