"""Protects a folder that one call of a library writes: a set. This is all that a hook needs.

    with sets.writing(folder, "Accelerate", workers=workers):   # `outlasting.save_set` calls it
        the library's own save, to its own path
    for old in sets.whole(folders)[:-limit]:
        sets.prune(old)
    folder = sets.newest(folders, workers=workers)              # for "the latest"
    sets.require(folder, beside=folders, workers=workers)       # for one that was named

Paths are as the script spelt them, and a URL passes through. Lists of folders are oldest first.
A call that takes `workers` must be made by all of them, and gives all the same answer or error.
`undo` has the steps on disk, and `judging` says what is whole. Both are slow to import.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from surefoot._text import quoted
from surefoot.codec.seal import SEAL
from surefoot.errors import DamagedError, SurefootError
from surefoot.protection import destinations, failures, launcher, outage
from surefoot.protection.session import session
from surefoot.storage import patterns, retry
from surefoot.storage.local import LocalStore

if TYPE_CHECKING:
    from surefoot.protection.sets import seal as sealing
    from surefoot.protection.sets import verify

T = TypeVar("T")

EVERYTHING = ("**",)


class Workers(NamedTuple):
    """The processes that save or load together."""

    leads: bool  # True for rank 0, and for one rank on each node if nodes have their own disks
    gather: Callable[[Any], list[Any]]  # everyone's value, by rank, and so a barrier too

    def each(self, work: Callable[[], T]) -> list[T]:
        """Everyone's result. An error of storage on one is raised on all, so that none waits."""
        outcome: Any
        try:
            outcome = work()
        except (OSError, SurefootError) as error:
            outcome = error
        outcomes = self.gather(outcome)
        for failure in (outcome, *outcomes):
            if isinstance(failure, Exception):
                raise failure
        return outcomes

    def leaders(self, work: Callable[[], T | None]) -> list[T]:
        """Like `each`, but only leaders work, and None is left out."""
        results = self.each(lambda: work() if self.leads else None)
        return [result for result in results if result is not None]


ALONE = Workers(True, lambda value: [value])


def torch_workers(leads: bool | None = None, group: Any = None) -> Workers:
    """The ranks of a process group, if there is one. Rank 0 leads, unless `leads` is given."""
    dist: Any = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized()):
        return ALONE
    if (size := dist.get_world_size(group)) == 1:
        return ALONE

    def gather(value: Any) -> list[Any]:
        values = [None] * size
        dist.all_gather_object(values, value, group=group)
        return values

    return Workers(dist.get_rank(group) == 0 if leads is None else leads, gather)


class OpenSet:
    """A set that is being written. Any thread may end it, and ending it again does nothing."""

    def __init__(
        self, path: str, saver: str | None, files: Sequence[str], workers: Workers
    ) -> None:
        self.path, self.files = path, files
        self._saver, self._workers = saver, workers
        self._save: sealing.Save | None = None

    def _begin(self) -> None:
        workers = self._workers
        own_id = os.urandom(8).hex()
        first, *others = workers.leaders(lambda: own_id) or [""]
        # Leaders may turn out to share a disk, so one goes first, and the others look for its mark.
        workers.leaders(lambda: self._take(first) if own_id == first else None)
        if others:
            workers.leaders(lambda: self._take(first) if own_id != first else None)

    def _take(self, save_id: str) -> None:
        from surefoot.formats import seals
        from surefoot.protection.sets import seal as sealing
        from surefoot.protection.sets import verify

        with failures.as_save_error(self.path):
            folder = session.disk.child(self.path)
            for _ in retry.attempts(retry.PATIENCE_SECONDS):
                marker = seals.read_unsealed(folder)
                if marker and marker.save == save_id:
                    return
                if marker and (marker := verify.recover(folder)):
                    if sealing.is_being_written(folder, marker):
                        return sealing.contest(folder)
                    sealing.go_back(folder, marker)
                with contextlib.suppress(FileExistsError):
                    self._save = sealing.Save(folder, self.files, save_id)
                    return
            sealing.go_on(folder)  # The marker has stayed torn, so its writer died making it.
            self._save = sealing.Save(folder, self.files, save_id)

    def seal(self, workers: Workers | None = None) -> None:
        """Returns once the set is durable. Raises `SaveError`, and then the earlier set stands.

        `workers` stands in for those given to `begin`, for a thread with a group of its own.
        """
        if self not in _open:
            return
        try:
            (workers or self._workers).each(self._flush)
            (workers or self._workers).each(self._seal)
        except BaseException:
            self.abandon()
            raise
        _open.remove(self)
        if self._saver:
            session.report.saved(self._saver)

    def _flush(self) -> None:
        """A rank may be on another host than its leader, whose flush would not reach its cache."""
        from surefoot.protection.sets import seal as sealing

        with failures.as_save_error(self.path):
            outage.wait_for(self.path)  # A flush that has failed cannot be tried again.
            if not self._save:
                folder = session.disk.child(self.path)
                sealing.flush(folder, list(patterns.matching(folder, self.files)))

    def _seal(self) -> None:
        from surefoot.protection.sets import verify

        if self._save:
            with failures.as_save_error(self.path):
                self._save.seal()
            verify.note_sealed(session.disk.child(self.path))

    def abandon(self) -> None:
        """For a save that has failed. It waits for no other worker, and raises nothing."""
        if self in _open:
            _open.remove(self)
            if self._save:
                # Other ranks may still be writing, so the next to use the folder goes back.
                self._save.abandon() if self._workers is ALONE else self._save.let_go()


_open: list[OpenSet] = []
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_open.clear)


def begin(
    folder: Any, saver: str | None, *, files: Sequence[str] = EVERYTHING, workers: Workers = ALONE
) -> OpenSet:
    """Call it before the library writes, and then `seal` or `abandon` what it returns.

    `saver` is the name that the save is counted under. `files` has patterns for all that the call
    may write or delete, such as `*.distcp` or `unet/**`: no other file is kept, sealed or undone.
    Within a set that is already open, this does nothing, and the outer one seals the files.
    """
    path = _path(folder)
    opened = OpenSet(path or "", saver, files, workers)
    if path is None or _is_file(path) or any(_reaches(each, path) for each in list(_open)):
        return opened
    _open.append(opened)
    try:
        opened._begin()
    except BaseException:
        opened.abandon()
        raise
    return opened


@contextlib.contextmanager
def writing(
    folder: Any, saver: str | None, *, files: Sequence[str] = EVERYTHING, workers: Workers = ALONE
) -> Iterator[OpenSet]:
    """`begin` and `seal` around a block. If the block raises, the earlier set stands."""
    opened = begin(folder, saver, files=files, workers=workers)
    earlier = sys.exc_info()[1]
    try:
        yield opened
    except BaseException as error:
        try:
            # It is judged first, since going back makes room on a disk that was full.
            if opened.path and (refused := failures.storage_failure(opened.path, error, earlier)):
                raise refused from error
        finally:
            opened.abandon()
        raise
    opened.seal()


@contextlib.contextmanager
def amending(folder: Any) -> Iterator[None]:
    """What the block replaces or deletes in a sealed set is meant, so the seal follows it."""
    from surefoot.formats import seals
    from surefoot.protection.sets import seal as sealing

    store, seal, before = None, None, {}
    with contextlib.suppress(OSError):  # The save stands, whatever the storage says now.
        if store := _existing(folder):
            # The seal is read now, since a file that the block saves again leaves it.
            before, seal = patterns.matching(store, EVERYTHING), seals.read_seal(store)
    yield
    if store and seal:
        with failures.as_save_error(store.locate()):
            sealing.amend(store, seal, before)


def release(path: str) -> None:
    """The script is about to save over this one file, which a seal must then not call damage."""
    folder, name = os.path.split(path)
    with contextlib.suppress(OSError, SurefootError):  # The save itself will meet the fault.
        if not _open and session.disk.find(os.path.join(folder, SEAL)):
            from surefoot.protection.sets import seal as sealing

            sealing.release(session.disk.child(folder), name)


def is_inside(path: Any) -> bool:
    """Whether an open set will flush and seal this file, so that it may be written in place."""
    if not (_open and (whole := _path(path))):
        return False
    from surefoot.protection.sets import seal as sealing

    if whole.endswith(sealing.LINKED) and session.disk.find(whole):
        return False  # The earlier set may share this very file, so it has to be replaced.
    names = [(each, _name_in(each, whole)) for each in list(_open)]
    return any(name and patterns.matches(each.files, name) for each, name in names)


def open_at(folder: Any) -> OpenSet | None:
    """The set that this process is writing to that very folder."""
    return next((each for each in list(_open) if each.path == _path(folder)), None)


def _path(path: Any) -> str | None:
    text = destinations.local_text(path)
    return text and os.path.realpath(text)


def _is_file(path: str) -> bool:
    """The library has its own words for that mistake."""
    with failures.as_save_error(path):
        outage.wait_for(path)
        return bool((info := session.disk.find(path)) and not info.is_folder)


def _name_in(opened: OpenSet, path: str) -> str | None:
    start = os.path.join(opened.path, "")
    return path[len(start) :].replace(os.sep, "/") if path.startswith(start) else None


def _reaches(opened: OpenSet, folder: str) -> bool:
    name = _name_in(opened, os.path.join(folder, ""))
    return name is not None and bool(patterns.below(opened.files, name.rstrip("/")))


def _existing(folder: Any) -> LocalStore | None:
    text = destinations.local_text(folder)
    store = session.disk.child(destinations.absolute(text)) if text else None
    try:
        return store if store and store.is_folder("") else None
    except OSError as error:
        if retry.is_refusal(error):
            return None  # The library will say so, unless it takes the name for something else.
        raise


def recover(folder: Any) -> None:
    """Puts back the earlier set, if a save over it was interrupted. It verifies nothing."""
    if (store := _existing(folder)) and store.find(".surefoot-unsealed") and not open_at(folder):
        from surefoot.formats import seals
        from surefoot.protection.sets import verify

        if marker := verify.recover(store):
            session.report.warn(str(seals.unfinished(store, marker)))


def _fault(folder: Any, last: str, *, loading: bool = True) -> verify.Fault | None:
    from surefoot.protection.sets import verify

    def judge() -> verify.Fault | None:
        store = _existing(folder)
        return verify.fault_of(store, last, loading=loading) if store else None

    return outage.outlast(folder, judge) if loading else judge()


def newest(folders: Sequence[Any], *, last: str = "", workers: Workers = ALONE) -> Any:
    """The last of `folders` that verifies, with a warning for each that is passed over.

    None if no save ever finished. Raises `DamagedError` if some did, and none verifies. A folder
    that has no seal, and lacks the file `last`, is taken for a save that never finished.
    """
    found, faults = _newest(folders, last, workers)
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


def _newest(folders: Sequence[Any], last: str, workers: Workers) -> tuple[Any, list[verify.Fault]]:
    from surefoot.catalog.scan import Catalog
    from surefoot.protection.sets import verify

    # Nodes with their own disks may each have other folders, and a set counts only if all have it.
    first, *others = workers.leaders(lambda: list(folders)) or [[]]
    faults: list[verify.Fault] = []

    def check(folder: Any) -> None:
        if found := workers.leaders(functools.partial(_fault, folder, last)):
            faults.append(found[0])
            raise found[0].error

    shared = [folder for folder in first if all(folder in theirs for theirs in others)]
    for folder in () if shared else first:
        reason = f"{quoted(folder)} is missing on another node."
        faults.append(verify.Fault("damaged", DamagedError(reason, path=os.fspath(folder))))
    found, _ = Catalog.newest_among(shared, check)
    return found and found[0], faults


def require(
    folder: Any,
    *,
    beside: Sequence[Any] | Callable[[], Sequence[Any]] = (),
    last: str = "",
    workers: Workers = ALONE,
) -> None:
    """Raises `DamagedError`, naming the newest good one `beside` it, unless `folder` verifies.

    A folder that is absent is left for the library to report. Under `--warn-only` it only warns.
    """
    if not (faults := workers.leaders(lambda: _fault(folder, last))):
        return
    error = faults[0].error
    if launcher.warn_only():
        return session.report.warn(f"{error.reason} It is taken as it is.")
    others = beside() if callable(beside) else beside
    good, _ = _newest([each for each in others if _path(each) != _path(folder)], last, workers)
    other = "" if good is None else f"The newest checkpoint that verifies is {quoted(good)}. "
    raise DamagedError(error.reason, path=error.path, remedy=f"{other}{error.remedy}".strip())


def whole(folders: Sequence[Any], *, last: str = "") -> list[Any]:
    """Those of `folders` that count towards a limit. One that cannot be read just now does not.

    A set is read once, and not at all if this process has sealed it.
    """

    def counts(folder: Any) -> bool:
        try:
            fault = _fault(folder, last, loading=False)
        except (OSError, SurefootError):
            return False
        if fault and fault.kind == "damaged":
            session.report.warn(f"{fault.error.reason} It does not count towards the limit.")
        return not fault

    return list(filter(counts, folders))


def is_broken(folder: Any, *, last: str = "") -> bool:
    """Whether it is known to be damaged or unfinished, and so not merely unreadable just now."""
    try:
        return _fault(folder, last, loading=False) is not None
    except (OSError, SurefootError):
        return False


def has_whole_model(folder: Any) -> bool:
    """Whether the weights verify. Scripts delete the optimizer of a set that they only evaluate."""
    from surefoot.protection.sets import verify

    return bool((store := _existing(folder)) and verify.has_whole_model(store))


def prune(folder: Any, *, keep_folder: bool = False) -> None:
    """Deletes a folder so that no part of it is ever taken for whole. What will not go, stays."""
    from surefoot.protection.sets import seal as sealing

    with contextlib.suppress(OSError):
        if (store := _existing(folder)) and not store.is_link(""):
            sealing.empty(store)
            if not keep_folder:
                store.remove_if_empty("")
