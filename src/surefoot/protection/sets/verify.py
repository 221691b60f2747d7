"""Says whether one folder holds a whole set: by its seal, or without one, by its format."""

from __future__ import annotations

import contextlib
import re
from typing import Literal, NamedTuple

from surefoot._text import quoted
from surefoot.codec.seal import SEAL, UNSEALED, Unsealed
from surefoot.errors import DamagedError, NotFoundError, PathError, SurefootError
from surefoot.formats import FORMATS, folders, reading, seals
from surefoot.formats.base import Listing, Reference
from surefoot.formats.huggingface import PRETRAINED
from surefoot.protection.sets import seal as sealing
from surefoot.storage import patterns, staging
from surefoot.storage.local import LocalStore


class Fault(NamedTuple):
    kind: Literal["unfinished", "damaged"]  # What is unfinished never was a checkpoint.
    error: DamagedError


_TRAINING = re.compile(r"optim|scheduler|scaler|rng_state|train(er|ing)_")

# For each whole set, its files' sizes and times then, and whether they were read back to tell.
_whole: dict[str, tuple[object, bool]] = {}


def recover(folder: LocalStore) -> Unsealed | None:
    """See `sealing.recover`."""

    def is_saved_over(marker: Unsealed) -> bool:
        reference = _reference(folder)
        if not (reference and seals.is_outlived(folder, marker, folders.names_in(reference)[-1])):
            return False
        try:
            _verify_by_format(reference)
        except DamagedError:
            return False
        return True

    with reading.explained(folder, ""):
        return sealing.recover(folder, is_saved_over) if folder.find(UNSEALED) else None


def note_sealed(folder: LocalStore) -> None:
    with contextlib.suppress(OSError):
        _whole[folder.identity()] = _state(folder), False


def fault_of(folder: LocalStore, last: str = "", *, loading: bool) -> Fault | None:
    """None if it is whole. Raises `PathError` if the storage could not tell.

    Unless it is for `loading`, nothing is changed, and what this process sealed is not read again.
    """
    marker = recover(folder) if loading else seals.read_unsealed(folder)
    if marker and not sealing.is_committed(folder, marker):
        return Fault(
            "damaged" if marker.replaces else "unfinished", seals.unfinished(folder, marker)
        )
    with reading.explained(folder, ""):
        state = _state(folder)
    if _whole.get(folder.identity()) in ((state, True), (state, loading)):
        return None
    try:
        if seal := seals.in_force(folder):
            seals.verify(folder, seal)
        elif lack := _lack(folder, last):
            return Fault("damaged" if folder.find(SEAL) else "unfinished", lack)
        elif reference := _reference(folder):
            _verify_by_format(reference)
    except DamagedError as error:
        return Fault("damaged", error)
    _whole[folder.identity()] = state, True
    return None


def has_whole_model(folder: LocalStore) -> bool:
    """Whether the weights verify, whatever has become of the optimizer and the rest."""
    if recover(folder):
        return False
    try:
        if seal := seals.read_seal(folder):
            seals.verify(folder, seal, [name for name in seal.files if not _TRAINING.search(name)])
        elif reference := PRETRAINED.reference(*folder.parent(), Listing(folder)):
            _verify_by_format(reference)
        else:
            return False
    except (DamagedError, NotFoundError):
        return False
    return True


def _state(folder: LocalStore) -> object:
    return patterns.matching(folder, ["**"]), folder.find(SEAL)


def _lack(folder: LocalStore, last: str) -> DamagedError | None:
    with reading.explained(folder, ""):
        if folder.find(last) if last else not all(map(staging.is_private, folder.names())):
            return None
    path, what = folder.locate(), f"it has no {quoted(last)}" if last else "it is empty"
    return DamagedError(f"{quoted(path)} is incomplete: {what}.", path=path)


def _reference(folder: LocalStore) -> Reference | None:
    listing, (above, name) = Listing(folder), folder.parent()
    kinds = [each for each in FORMATS.values() if isinstance(each, folders.FolderFormat)]
    return next(filter(None, (kind.reference(above, name, listing) for kind in kinds)), None)


def _verify_by_format(reference: Reference) -> None:
    try:
        reading.twice(lambda: reference.open().verify())
    except DamagedError as error:
        remedy = "To accept it as it is, name it outright under `surefoot run --warn-only`."
        raise DamagedError(error.reason, path=error.path, remedy=remedy) from None
    except (NotFoundError, PathError):
        raise
    except SurefootError:
        pass  # What Surefoot declines to read is not damaged, and its library may well load it.
