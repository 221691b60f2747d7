"""What a hook may need to know of a set's folder beyond whether it verifies, and how to tidy it.

Like `sets`, it imports what is slow only when it is needed.
"""

import contextlib
import os
import re
from collections.abc import Sequence
from typing import Any

from surefoot._text import natural
from surefoot.protection import destinations
from surefoot.protection.session import session
from surefoot.protection.stage import recovery
from surefoot.storage import patterns, retry
from surefoot.storage.local import LocalStore

_MARKING_SECONDS = 0.5  # A live writer gets from making a folder to marking it within so long.


def _store(folder: str) -> LocalStore:
    return session.disk.child(destinations.absolute(folder))


def named_like(folder: Any) -> list[str]:
    """The folders beside `folder` whose names differ from its own only in their numbers."""
    if not (text := destinations.local_text(folder)):
        return []
    parent, name = os.path.split(destinations.absolute(text))
    like = re.compile("[0-9]+".join(map(re.escape, re.split("[0-9]+", name))))
    with contextlib.suppress(OSError):  # They are only for a message.
        names = filter(like.fullmatch, session.disk.names(parent))
        return [os.path.join(parent, each) for each in sorted(names, key=natural)]
    return []


def sealed_names(folder: str) -> list[str]:
    """The files that the last save there wrote."""
    from surefoot.formats import seals

    store = _store(folder)
    seal = seals.read_seal(store) if store.is_folder("") else None
    return [*seal.files] if seal else []


def unseal_if_any(folder: str, files: Sequence[str]) -> None:
    """Leaves a folder to be judged by its format, if these sealed files are about to change."""
    from surefoot.codec.seal import SEAL

    if any(patterns.matches(files, name) for name in sealed_names(folder)):
        _store(folder).delete(SEAL, flush=True)


def was_only_begun(folder: str, *, writing: str, is_numbered: bool) -> bool:
    """Whether a protected run died in its first save here, which had the pattern `writing`.

    A folder that `is_numbered` by the library also counts if it is empty, or was being pruned.
    """
    from surefoot.codec.seal import UNSEALED
    from surefoot.formats import seals
    from surefoot.protection.sets import seal as sealing
    from surefoot.protection.sets import verify

    store = _store(folder)
    if not (is_numbered or store.find(UNSEALED)):
        return False
    if not (marker := seals.read_unsealed(store)):
        looks = (store.names() for _ in retry.attempts(_MARKING_SECONDS))
        return all({*names} <= {UNSEALED} and not seals.read_unsealed(store) for names in looks)
    is_its_own = writing in marker.patterns if marker.writer else is_numbered
    if not is_its_own or marker.replaces or sealing.is_being_written(store, marker):
        return False
    return verify.recover(store) is not None


def remove_beginning(folder: str) -> None:
    """Deletes only what the save of `was_only_begun` wrote, and the folder if that was all."""
    from surefoot.formats import seals
    from surefoot.protection.sets import seal as sealing

    store = _store(folder)
    recovery.recover(store.locate(), again=True)
    if marker := seals.read_unsealed(store):
        sealing.go_back(store, marker)
        for name, is_folder in list(store.walk()):
            if is_folder and patterns.below(marker.patterns, name):
                store.remove_if_empty(name)
    else:
        sealing.go_on(store)
    store.remove_if_empty("")
