"""A set that one process saves in one call. It is staged and published like any other save."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from surefoot.codec import seal as codec
from surefoot.protection import disposal, failures
from surefoot.protection.session import session
from surefoot.protection.sets import begin
from surefoot.protection.stage import recovery, transaction
from surefoot.storage import file_kinds as file_tools
from surefoot.storage import patterns
from surefoot.storage.staging import Stage

T = TypeVar("T")


def save_staged(
    folder: Any,
    saver: str | None,
    write: Callable[[Any], T],
    *,
    files: Sequence[str],
    needs: Sequence[str],
    updates: Sequence[str] = (),
) -> T:
    """`write` saves to the folder that it is given, where it finds the files that it `updates`.

    The other arguments are those of `writing`.
    """
    from surefoot.formats import seals
    from surefoot.protection.sets import seal

    path = begin.real_path(folder)
    if path is None or begin.is_file(path) or begin.is_covered(path):
        return write(folder)
    disk, place = session.disk, session.disk.child(path)
    with failures.as_save_error(path):
        recovery.recover_around(path, again=True, saving=True)
        exists, marker = place.is_folder(""), seals.read_unsealed(place)
        old = patterns.matching(place, [*files, *updates])
        # A rename would get past a link or a read-only file, and past a writer that is at work.
        is_in_place = any(place.is_link(name) or place.is_read_only(name) for name in old)
        is_in_place |= bool(marker and seal.has_live_writer(marker))
        begun = seal.settle(place) if marker and not is_in_place else None
    if is_in_place:
        with begin.writing(folder, saver, files=files, needs=needs):
            return write(folder)

    def fill(stage: Stage) -> T:
        new = disk.child(stage.staged(stage.subject))
        for name in filter(old.__contains__, updates):
            disk.copy(place.locate(name), new.locate(name))
        result = write(new.locate())
        if sealed := seal.flush_and_checksum(new, list(patterns.matching(new, files))):
            kept = seal.still_sealed(place, seals.read_seal(place), files)
            record = codec.Seal(os.urandom(8).hex(), kept | sealed)
            new.write(codec.SEAL, codec.encode(record), flush=False)
        for name in old:
            file_tools.copy_permissions(place.locate(name), new.locate(name))
        # A later save withdraws one of the same subject that still waits, and a folder has several.
        stage.subject = stage.subject or needs[0]
        return result

    result = transaction.save(path, fill, lambda: write(folder), saver=saver, inside=exists)
    if begun:
        disposal.delete_own(place.locate(codec.UNSEALED))
    begin.note_sealed(path)
    return result
