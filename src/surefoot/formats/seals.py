"""Judges a folder by the markers that `surefoot run` left in it, and by contents alone."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from surefoot.codec import seal as codec
from surefoot.codec.dtypes import Array
from surefoot.codec.seal import SEAL, UNSEALED, Seal, Unsealed
from surefoot.errors import DamagedError
from surefoot.formats import read_errors, sealed_files
from surefoot.formats.foreign import ForeignReader
from surefoot.runtime.logging import log
from surefoot.runtime.wording import quoted
from surefoot.storage import Store, find, read_bytes

T = TypeVar("T")

# Users delete these to save space, and a model loads without them.
_TRAINING = re.compile(
    r"optim|scheduler|scaler|rng_state|random_states|sampler|dl_state|custom_checkpoint|global_step"
)
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".distcp", ".metadata", ".index.json")


def is_training_state(name: str) -> bool:
    return bool(_TRAINING.search(name))


def is_weights(name: str) -> bool:
    return name.endswith(_WEIGHTS) and not is_training_state(name) and name != "training_args.bin"


def read_seal(folder: Store) -> Seal | None:
    """None also if it is damaged, which says nothing of the files that it listed."""
    try:
        return _read(folder, SEAL, codec.decode_seal)
    except DamagedError as error:
        log.warning("%s Its folder is judged without it.", error.reason)
        return None


def read_unsealed(folder: Store) -> Unsealed | None:
    """None also if it is torn: nothing else is changed until the marker is whole."""
    try:
        return _read(folder, UNSEALED, codec.decode_unsealed)
    except DamagedError:
        return None


def _read(folder: Store, name: str, decode: Callable[[bytes], T]) -> T | None:
    def attempt() -> T | None:
        with read_errors.explained(folder, name):
            try:
                size = min(folder.stat(name).size, codec.LARGEST)
                return decode(read_bytes(folder, name, 0, size))
            except FileNotFoundError:
                return None

    return read_errors.twice(attempt)


def unfinished_save(folder: Store) -> Unsealed | None:
    """The marker of a save or a deletion that has begun here, and that no seal has committed."""
    marker = read_unsealed(folder)
    seal = read_seal(folder) if marker else None
    return None if marker and seal and seal.save == marker.save else marker


def has_last_files(folder: Store, marker: Unsealed, last: str) -> bool:
    """Whether an unsealed save got as far as the files that are written last.

    `last` is the one that the folder's format names, for a marker that does not say.
    """
    with read_errors.explained(folder, ""):
        if marker.needs is not None:
            return bool(marker.needs) and all(find(folder, name) for name in marker.needs)
        if not (marker.writer and last and find(folder, last)):
            return False
        # Version 1 left the earlier set's files in place, and kept a copy of each.
        copy, checksum = f"{marker.previous}/{last}", sealed_files.checksum
        if last in marker.before:
            return bool(find(folder, copy)) and checksum(folder, copy) != checksum(folder, last)
        return True


def unfinished(folder: Store, marker: Unsealed) -> DamagedError:
    path = folder.locate()
    what = "its save has not finished" if marker.writer else "it is partly deleted"
    outcome = "puts back the save before it" if marker.replaces else "sets it aside"
    remedy = f"Unless it is being saved just now, `surefoot repair` {outcome}."
    return DamagedError(f"{quoted(path)} is incomplete: {what}.", path=path, remedy=remedy)


def in_force(folder: Store, last: str = "") -> Seal | None:
    """The folder's seal, without the training state that has been deleted since.

    None if the folder is to be judged by its format. Only a file of another size is read. `last` is
    the file that the folder's library writes last.
    """
    if marker := unfinished_save(folder):
        if not has_last_files(folder, marker, last):
            raise unfinished(folder, marker)
        return None
    if not (seal := read_seal(folder)):
        return None
    with read_errors.explained(folder, ""):
        found = {name: info.size for name in seal.files if (info := find(folder, name))}
    files = {n: file for n, file in seal.files.items() if n in found or not is_training_state(n)}
    resized = [name for name, file in files.items() if found.get(name) != file.size]
    seal = seal._replace(files=files)
    return seal if verify(folder, seal, resized) else None


def verify(folder: Store, seal: Seal, names: Iterable[str] | None = None) -> bool:
    """Reads the files. False if the set has been saved again, so that its format must judge it."""
    for name in seal.files if names is None else names:
        try:
            read_errors.twice(functools.partial(_verify_file, folder, name, seal))
        except DamagedError:
            if _is_saved_again(folder, seal):
                return False
            raise
    return True


def _verify_file(folder: Store, name: str, seal: Seal) -> None:
    with read_errors.explained(folder, name):
        if not (info := find(folder, name)):
            raise _damage(folder, name, "it is missing")
        if sealed_files.matches(folder, name, seal.files[name]):
            return
        is_edited = sealed_files.is_text_that_parses(folder, name)
    if is_edited:
        path = quoted(folder.locate(name))
        log.warning("%s has been edited since it was saved, and is taken as it is.", path)
    elif info.size != (size := seal.files[name].size):
        raise _damage(folder, name, f"it has {info.size:,} bytes, and had {size:,}")
    else:
        raise _damage(folder, name, "it fails its checksum")


def _is_saved_again(folder: Store, seal: Seal) -> bool:
    with read_errors.explained(folder, ""):
        present = [name for name in seal.files if find(folder, name)]
        weights = set(filter(is_weights, seal.files))
        # The weights may have been saved in other shards, or converted to another format.
        if weights - {*present} and any(is_weights(n) and n not in weights for n in folder.list()):
            return True
        smallest_first = sorted(present, key=seal.files.__getitem__)
        return any(sealed_files.is_new(folder, n, seal.files[n]) for n in smallest_first)


def _damage(folder: Store, name: str, reason: str) -> DamagedError:
    damage = read_errors.damage(folder, name, reason)
    accept = f"To accept it as it is, run `surefoot repair --accept` on {quoted(folder.locate())}."
    return DamagedError(damage.reason, path=damage.path, remedy=f"{damage.remedy} {accept}")


class SealedReader(ForeignReader):
    """Adds a seal's checksums to a reader whose files may have none of their own."""

    def __init__(self, reader: ForeignReader, seal: Seal, names: Sequence[str]) -> None:
        """`names` are the files that `reader` takes for the checkpoint's."""
        super().__init__(reader.reference)
        self._reader, self._seal = reader, seal
        self._folder = self.reference.store.child(self.reference.prefix)
        self._unsealed = [name for name in names if name not in seal.files]
        self._unchecked = [] if reader.summary.checksummed else [*seal.files]
        covers = not any(name.endswith(".safetensors") for name in self._unsealed)
        self.summary = reader.summary._replace(checksummed=covers or reader.summary.checksummed)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)

    def _checked(self) -> ForeignReader:
        """A checksum covers a whole file, so the files are read before any tensor is returned."""
        verify(self._folder, self._seal, self._unchecked)
        self._unchecked = []
        return self._reader

    def read(self, names: Iterable[str]) -> dict[str, Array]:
        return self._checked().read(names)

    def blocks(self, name: str) -> Iterator[Array]:
        return self._checked().blocks(name)

    def stored_size(self, name: str) -> int:
        return self._reader.stored_size(name)

    def verify(self, copy: Store | None = None) -> None:
        holds = verify(self._folder, self._seal)
        self._unchecked = []
        if self._unsealed or not holds:
            self._reader.verify(copy)
