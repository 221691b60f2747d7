"""Before the script starts, makes the local folder the mirror's generation, unless it is ahead.

If a file in the mirror is missing or damaged, the others are brought back, with a warning. But if
it is the only checkpoint, or one that the script saves over, the script is not started.
"""

from __future__ import annotations

import contextlib
import errno
import os
import posixpath

from surefoot.codec.seal import SEAL
from surefoot.errors import DamagedError, PathError
from surefoot.formats import seals
from surefoot.protection.disposal import mirrored
from surefoot.protection.mirror import plans, records, survey, trees
from surefoot.protection.mirror.folder import Folder
from surefoot.protection.mirror.records import BASE, INCOMING, LOST, OWN, Base, Version
from surefoot.protection.mirror.remote import Remote
from surefoot.protection.mirror.trees import Kind, Tree
from surefoot.runtime.logging import log
from surefoot.runtime.wording import byte_size, counted, quoted, some
from surefoot.storage import (
    local,
    pinned_files,
    private_names,
    processes,
    retry,
    write_bytes,
)
from surefoot.storage.explanations import explain
from surefoot.storage.local import LocalStore
from surefoot.storage.protocol import failure


class _MismatchedFileError(Exception):
    pass


def restore(folder: Folder, mirror: Remote) -> None:
    """Raises if both sides have changed, and then neither has lost anything."""
    if isinstance(mirror.store, LocalStore):
        _refuse_bare_mount_point(folder, mirror.store)
        mirror.store.make_folders("")
        mirror.store.all_names()
    mirror.take_number()
    doubted: set[str] = set()
    while True:
        try:
            return _restore(folder, mirror, doubted)
        except _MismatchedFileError as error:
            mirror.require_current()
            if (name := error.args[0]) in doubted:
                path = mirror.store.locate(name)
                reason = f"{quoted(path)} is different each time that it is read."
                remedy = "Stop whatever is writing to it, and check its disk or connection."
                raise DamagedError(reason, path=path, remedy=remedy) from None
            doubted.add(name)
        finally:
            mirrored.delete_private(folder.store, INCOMING)


def _refuse_bare_mount_point(folder: Folder, store: LocalStore) -> None:
    """The system knows only the usual mount points, but an earlier run has seen this one."""
    folder.look()
    path = store.locate()
    mount = local.SYSTEM.mount_of(local.SYSTEM.resolve(path)).point
    earlier_path, earlier, *_ = *folder.base.place, "", ""
    if earlier_path == path and len(earlier) > len(mount) and not store.list():
        raise failure(
            errno.ENOTCONN,
            f"The storage that was mounted at {quoted(earlier)} is no longer there",
            "Mount it again or, if the mirror is now meant to be a plain folder, delete "
            f"{quoted(folder.store.locate(BASE))}.",
        )
    folder.place = path, mount


def _restore(folder: Folder, mirror: Remote, doubted: set[str]) -> None:
    store, tree = folder.store, folder.look(recover=True)
    base = folder.base.against(mirror.record, mirror.number)
    here = _versions(store, tree, base, mirror)
    survey.survey(mirror, here, base.files, doubted)
    record, there = mirror.record, mirror.record.generation()
    # A log that a shell has opened for this very run could not follow a new file.
    in_use = pinned_files.being_written(store)
    differing = (
        n for n in here.keys() & there.keys() if here[n] not in (there[n], base.files.get(n))
    )
    checkpoints = (n for n in differing if trees.kind(n) == Kind.CHECKPOINT and n not in in_use)
    torn = {name for name in checkpoints if trees.is_whole(store, name) is False}
    plan = plans.start({n: v for n, v in here.items() if n not in torn}, base.files, record)
    if plan.ours:
        both = f"{quoted(store.locate())} and its mirror {quoted(mirror.store.locate())}"
        raise PathError(
            f"Both {both} have changed since they last agreed: {some(plan.ours)} here, and "
            f"{some(plan.theirs)} there.",
            path=store.locate(),
            remedy=f"To go on from the mirror, move {quoted(store.locate())} away. To go on from "
            "this machine, name a new mirror, or move those files out of this one.",
        )
    # A save that was left unfinished here stays, unless the mirror has a later one in its place.
    later = [name for name in plan.fetch if there[name] != base.files.get(name)]
    unfinished = _give_way(store, tree, [name for name in later if tree.is_unfinished(name)])
    fetch = [n for n in plan.fetch if n not in in_use and not tree.is_unfinished(n)]
    hidden = {name: _download(store, mirror, name) for name in fetch}
    with mirrored.Changes(store) as changes:
        for name in unfinished:
            changes.remove(name, is_proved=False)
        for name in fetch:
            is_proved = name in base.files and here.get(name) == base.files[name]
            changes.put(hidden[name], name, is_proved=is_proved and record.files[name].state == OWN)
        for name in plan.stale:
            if not changes.in_the_way(name) and pinned_files.stamp(store, name):
                changes.remove(name, is_proved=not store.is_real_folder(name))

    _stand_in_for_damage(store, mirror, fetch)
    after = Tree(store).files if fetch else tree.files
    stamps = {n: tree.files[n] for n, v in here.items() if v and v == there.get(n)}
    stamps |= {name: after[name] for name in fetch if name in after}
    files = {n: v for n, v in there.items() if n in stamps or v == base.files.get(n)}
    for name, entry in record.files.items():
        if entry.state == LOST and name in after and not after[name].size:
            files[name], stamps[name] = Version(0, 0), after[name]
    folder.spared |= files.keys() - after.keys()  # Nothing shows that the script deleted these.
    folder.remember(Base(record.mirror, mirror.number, files, stamps, {}))
    if fetch:
        size = byte_size(sum(there[name].size for name in fetch))
        what, where = counted(len(fetch), "file"), quoted(mirror.store.locate())
        log.warning("brought back %s (%s) from %s.", what, size, where)
    if plan.stale:
        log.warning("deleted %s, which a later run has pruned.", some(plan.stale))


def _versions(
    store: LocalStore, tree: Tree, base: Base, mirror: Remote
) -> dict[str, Version | None]:
    """A file is read if it has changed, and also before the mirror may replace or delete it."""
    here: dict[str, Version | None] = {}
    there = mirror.record.generation()
    for name, found in tree.files.items():
        known = base.files.get(name)
        if known and known == there.get(name) and base.stamps.get(name) == found:
            here[name] = known
        elif found.link:
            here[name] = Version(0, 0, found.link)
        elif not (known or name in there or pinned_files.stamp(mirror.store, name)):
            here[name] = None
        else:
            with contextlib.suppress(FileNotFoundError):  # Another rank's script is running.
                here[name] = records.version_of(mirrored.chunks(store, name))
    return here


def _give_way(store: LocalStore, tree: Tree, names: list[str]) -> list[str]:
    """All of the unfinished saves that hold these names, which `tree` then no longer counts."""
    found: list[str] = []
    for folder in sorted(tree.unfinished):
        if any(name.startswith(posixpath.join(folder, "")) for name in names):
            marker, path = seals.read_unsealed(store.child(folder)), store.locate(folder)
            if marker and processes.is_alive(marker.writer):
                reason = f"Another process is saving to {quoted(path)}."
                raise PathError(reason, path=path, remedy="Let it end first.")
            for base in store.names(folder):
                name = posixpath.join(folder, base)
                is_part = name in tree.open_saves and base != INCOMING
                if (
                    is_part
                    or base == SEAL
                    or (tree.is_unfinished(name) and not private_names.is_private(base))
                ):
                    found.append(name)
            del tree.unfinished[folder]
    return found


def _stand_in_for_damage(store: LocalStore, mirror: Remote, fetched: list[str]) -> None:
    """An empty file fails its seal, so a load falls back. An absent one would pass as deleted."""
    for folder in (posixpath.dirname(name) for name in fetched if name.endswith(SEAL)):
        seal = seals.read_seal(store.child(folder))
        for name in (posixpath.join(folder, base) for base in (seal.files if seal else ())):
            is_lost = (entry := mirror.record.files.get(name)) and entry.state == LOST
            if is_lost and pinned_files.stamp(mirror.store, name) and not store.find(name):
                write_bytes(store, name, b"")


def _download(store: LocalStore, mirror: Remote, name: str) -> str:
    hidden, entry = f"{INCOMING}/{os.urandom(8).hex()}", mirror.record.files[name]
    if not store.allows(name):
        reason = f"Cannot bring back {quoted(name)}: no file here can have that name."
        raise PathError(reason, path=store.locate(), remedy="Rename it in the mirror.")
    mirrored.require_no_link(store, INCOMING)
    if entry.version.link:
        store.make_folders(INCOMING)
        pinned_files.make_link(store, hidden, entry.version.link)
        return hidden
    try:
        with store.create(hidden) as sink:
            pinned_files.dress(store, hidden, entry.mode)
            parts = mirrored.chunks(mirror.store, mirror.source(name))
            for part in records.checked(parts, entry.version):
                sink.write(part)
    except (pinned_files.ChangedError, FileNotFoundError):
        raise _MismatchedFileError(name) from None
    except OSError as error:
        if not retry.is_full(error):
            raise
        advice = "Free some space, or mirror a folder on a larger disk."
        raise explain(PathError, "Cannot bring files back to", store, "", error, advice) from error
    pinned_files.dress(store, hidden, None, entry.modified)
    return hidden
