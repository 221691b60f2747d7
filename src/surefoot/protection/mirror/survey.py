"""Makes the mirror's record true of what is there, file by file. It moves and deletes nothing."""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Mapping

from surefoot.errors import DamagedError
from surefoot.protection.mirror import trees
from surefoot.protection.mirror.records import FOUND, LEFT, LOST, Entry, Version
from surefoot.protection.mirror.remote import Remote
from surefoot.protection.mirror.trees import Kind, Tree
from surefoot.runtime.logging import log
from surefoot.runtime.wording import quoted, some


def survey(
    mirror: Remote,
    here: Mapping[str, Version | None],
    base: Mapping[str, Version],
    doubted: Collection[str],
) -> None:
    """`here` and `base` are the local folder's. The `doubted` files are read, whatever their times.

    Raises `DamagedError` where the script would start over for want of a damaged file.
    """
    record, listed = mirror.record, Tree(mirror.store).files
    files, differing = dict(record.files), dict[str, "Version | None"]()
    for name in sorted(files.keys() | (listed.keys() - record.outgoing.keys())):
        entry, found = files.get(name), listed.get(name)
        if entry and (entry.version.link or entry.state == LEFT):
            if entry.state == LEFT and not found:
                del files[name]
        elif entry:
            version = mirror.version_at(mirror.source(name), None if name in doubted else entry)
            if version != entry.version:
                differing |= {} if entry.state == LOST else {name: version}
            elif found and not record.writer:
                state = FOUND if entry.state == LOST else entry.state
                files[name] = entry._replace(state=state, seen=found.modified)
        elif found and (
            version := Version(0, 0, found.link) if found.link else mirror.version_at(name)
        ):
            files[name] = Entry(
                version, found.modified, found.permissions, FOUND, seen=found.modified
            )
    mirror.require_current()  # Otherwise the differences may be another run's work.

    # A mount that uploads late may show a save's earlier files, which are of use only all together.
    late = {n for n, version in differing.items() if version and version == files[n].earlier}
    mixed = {e.number for n, e in files.items() if trees.may_be_checkpoint(n) and n not in late}
    damaged, verdicts = [], dict[str, list[str]]()
    for name, version in differing.items():
        entry, path = files[name], mirror.source(name)
        has_better = name in here and entry.version in (here[name], base.get(name))
        is_late = name in late and entry.number not in mixed
        if version and name not in late and trees.is_text(mirror.store, path):
            verdict = "has been edited, and is taken as it is"
        elif version and not has_better and (is_late or trees.kind(name) == Kind.LOG):
            verdict = "is not the version last copied there, and is taken as it is"
        else:
            verdict = (
                f"{'fails its checksum' if version else 'is missing'}, and is not brought back"
            )
            damaged += (
                [name] if version and not has_better and trees.may_be_checkpoint(name) else []
            )
            version = None
        verdicts.setdefault(verdict, []).append(name)
        files[name] = entry._replace(
            version=version or entry.version, state=FOUND if version else LOST, seen=None
        )
    for verdict, names in verdicts.items():
        log.warning("In the mirror %s, %s %s.", quoted(mirror.store.locate()), some(names), verdict)

    whole = [n for n, e in files.items() if e.state not in (LEFT, LOST) and not e.version.link]
    has_other = any(trees.kind(name) == Kind.CHECKPOINT for name in (*whole, *here))
    # A script that has saved over a name resumes by that name, and would not look for another.
    if needed := [name for name in damaged if files[name].earlier or not has_other]:
        path = mirror.store.locate(needed[0])
        raise DamagedError(
            f"The mirror has nothing whole to bring back as {some(needed)}: {quoted(path)} fails "
            "its checksum.",
            path=path,
            remedy=f"To go on without it, move it out of the mirror. {mirror.as_it_is}",
        )
    # The script may yet start over, and must not then cost the files that were whole.
    folders = {posixpath.dirname(n) for n in damaged}
    for name in whole:
        if posixpath.dirname(name) in folders:
            files[name] = files[name]._replace(state=FOUND)
    if files != record.files:
        mirror.commit(record._replace(files=files))
