"""Puts a save that failed on a local disk, and takes it back in when the run is next opened.

A rescued save is an ordinary checkpoint, in a folder of its run's. A sidecar lists the checkpoints
that it continues, by step and time, which a copy or a mirror leaves as they were.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import os
from collections.abc import Iterator

from surefoot.catalog import collect, commit, names, order, sidecars
from surefoot.catalog.copy import copy_checked
from surefoot.catalog.entries import Entry
from surefoot.catalog.scan import Catalog
from surefoot.codec.manifest import Manifest
from surefoot.errors import PathError, SaveError, SurefootError
from surefoot.formats.base import Reference
from surefoot.formats.bundle import PENDING
from surefoot.formats.native import Name
from surefoot.formats.tensorflow import state
from surefoot.run import room
from surefoot.run.checkpoint import Checkpoint
from surefoot.runtime import rescue_root
from surefoot.runtime.logging import log
from surefoot.runtime.wording import cause, quoted
from surefoot.state import Captured
from surefoot.storage import Store, find, local, open_store, outages, rescue
from surefoot.storage.paths import PathArgument

_FOLDER = "run-"  # starts the name of one Run's folder, in its destination's
_CONTINUES = "continues."
_MOST_TRIES = 1000

Mark = tuple[int, float]  # a checkpoint's step and time


class Rescuer:
    """Keeps one run's newest failed save, until a later one commits."""

    def __init__(self, destination: str) -> None:
        self._destination = destination
        self._writer = names.new_id()
        self._count = 0
        self._base: Manifest | None = None  # of the checkpoint last saved or resumed from
        # A try that was reported as failed may have left a whole checkpoint all the same.
        self._tries: collections.deque[Mark] = collections.deque(maxlen=_MOST_TRIES)
        self._kept: Reference | None = None
        self._given: Manifest | None = None

    def note_try(self, about: Manifest) -> None:
        self._tries.append(_mark(about))

    def note_resume(self, checkpoint: Checkpoint) -> None:
        self._base = checkpoint._about

    def note_commit(self, checkpoint: Checkpoint) -> None:
        self._base = checkpoint._about
        self._tries.clear()
        kept, self._kept = self._kept, None
        if kept:
            with contextlib.suppress(OSError):
                self._watched().run(lambda: _discard(kept.store, self._destination))

    def rescue(self, captured: Captured, about: Manifest) -> None:
        """Does nothing for a save that it has already been given."""
        if self._given is about:
            return
        self._given = about
        try:
            self._kept = self._watched().run(lambda: self._write(captured, about))
        except Exception as error:
            where = quoted(rescue_root.root())
            log.info("Could not rescue step %d to %s: %s.", about.step, where, cause(error))

    def telling(self, error: SaveError) -> SaveError:
        """The same error, saying where the state has been rescued to."""
        if not self._kept:
            return error
        folder, step = self._kept.store.locate(), self._kept.format.step_in(self._kept.prefix)
        advice = (
            f"{error.remedy} Step {step} was rescued to {quoted(folder)}, and the next Run for "
            "this path on this machine takes it back in."
        )
        told = SaveError(error.reason, path=error.path, remedy=advice.lstrip())
        told.rescued, told.__cause__ = folder, error.__cause__
        return told

    def _watched(self) -> outages.Waiter:
        return outages.Waiter(rescue_root.root(), 0)

    def _write(self, captured: Captured, about: Manifest) -> Reference:
        folder = os.path.join(rescue.make(self._destination), _FOLDER + self._writer)
        store = open_store(folder, writing=True)
        self._count += 1
        target = Name(self._count, self._writer, about.step).at(store)
        history = self._base.history if self._base else ""
        about = about._replace(history=history or names.new_id() + names.new_id())
        note = {"base": self._base and _mark(self._base), "tries": [*self._tries, _mark(about)]}
        try:
            sidecars.write(store, _CONTINUES + target.prefix, note)
            if (free := store.free_space()) is not None and free < room.size_of(captured, about):
                raise OSError("There is too little room")  # Trying would fill the disk for all.
            write = functools.partial(commit.write_alone, target, captured.tensors, captured.tree)
            commit.save(Catalog(store), target, about, write)
        except Exception:
            if not self._kept:
                _discard(store, self._destination)
            raise
        removals = [collect.leftover(target.prefix + PENDING)]
        if self._kept:
            old_note = names.private(_CONTINUES + self._kept.prefix)
            removals += [collect.removal(self._kept), collect.leftover(old_note)]
        collect.apply(store, removals)
        return target


def take_back(store: Store, mirror: PathArgument | None) -> None:
    """Moves into `store` the rescued save that continues it, and warns of any other."""
    for entry in sorted(_rescued(store.locate()), key=lambda entry: -entry.about.time):
        try:
            why = outages.wait_out(functools.partial(_move_in, entry, store, mirror))
        except (OSError, SurefootError) as error:
            reason = getattr(error, "reason", f"{cause(error)}.")
            if outages.is_outage(error):  # Going on without it would pass over the newest work.
                raise PathError(
                    f"Cannot move the rescued save {quoted(entry.path)} into "
                    f"{quoted(store.locate())}: {reason}",
                    path=store.locate(),
                    remedy="Check the disk or connection. The rescued save is untouched.",
                ) from error
            why = f"it could not be moved in: {reason.rstrip('.')}"
        folder = entry.reference.store.locate()
        if why:
            log.warning(
                "Step %d of %s was rescued to %s, and is left there, since %s. To go on from it, "
                "call run.resume(state, %r); otherwise delete that folder.",
                entry.about.step,
                quoted(store.locate()),
                quoted(folder),
                why,
                folder,
            )
        else:
            _discard(entry.reference.store, store.locate())
            log.warning(
                "Step %d, which was rescued to %s, has been moved into %s.",
                entry.about.step,
                quoted(folder),
                quoted(store.locate()),
            )


def _rescued(destination: str) -> Iterator[Entry]:
    """The newest whole checkpoint in each of the destination's folders."""
    if folder := rescue.find(destination):
        for name in local.by_path().names(folder):
            with contextlib.suppress(OSError):
                if name.startswith(_FOLDER):
                    scan = Catalog(open_store(os.path.join(folder, name))).scan()
                    yield from [entry for entry in scan.checkpoints if entry.is_sound][-1:]


def _move_in(rescued: Entry, store: Store, mirror: PathArgument | None) -> str | None:
    """Returns why not, where the save does not continue the run."""
    source = rescued.reference
    note = sidecars.read(source.store, _CONTINUES + rescued.prefix)
    try:
        base = tuple(note["base"]) if note["base"] else None
        own = {base, *map(tuple, note["tries"])}
    except (LookupError, TypeError):
        return "nothing says which checkpoint it continues"
    entries, highest = [], 0
    for place in [open_store(mirror), store] if mirror is not None else [store]:
        (catalog := Catalog(place)).catch_up()
        (scan := catalog.scan()).require_state()
        highest = max(highest, scan.highest_commit)
        usable = [e for e in scan.checkpoints if e.is_sound or e.condition == "unknown"]
        if usable and usable[-1].error:
            raise usable[-1].error
        entries += usable[-1:]
    newest = order.oldest_first(entries)[-1] if entries else None
    if newest and _mark(newest.about) not in own:
        return f"it does not continue the newest checkpoint there, of step {newest.about.step}"
    # A first save continues no checkpoint, so only the loss of the folder shows a fresh start.
    if not newest and (base or not (store.is_remote or find(store, ""))):
        if not base:  # Opening makes the folder again, and the next Run must not be misled.
            source.store.delete(names.private(_CONTINUES + rescued.prefix))
        return "the run's folder has been cleared"
    source.open().verify()
    _copy(rescued, Name(highest + 1, names.new_id(), rescued.about.step).at(store))
    return None


def _copy(rescued: Entry, target: Reference) -> None:
    source, store = rescued.reference, target.store

    def copy(number: int) -> int:
        size = rescued.sizes[source.files[number]]
        copy_checked(source.store, source.files[number], size, store, target.files[number])
        return size

    try:
        commit.commit(target, lambda: {target.files[0]: copy(0)}, lambda: copy(1))
    except BaseException:
        collect.apply(store, [collect.removal(target)])
        raise
    with contextlib.suppress(OSError):
        if not state.read(store).foreign:
            state.write(store, [target.prefix])
    collect.apply(store, [collect.leftover(target.prefix + PENDING)])


def _discard(store: Store, destination: str) -> None:
    local.by_path().remove_scratch(store.locate())
    rescue.remove_if_empty(destination)


def _mark(about: Manifest) -> Mark:
    return about.step, about.time
